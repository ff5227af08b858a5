"""The remaining time that a search stores for its resume."""

import math
import time

import pytest

from divnas_tune import Search
from divnas_tune.pipeline.remaining_time import read_remaining_seconds, record_remaining_seconds
from divnas_tune.training.countdown import Countdown
from search_spaces import NB201Space


@pytest.mark.parametrize(
    ("seconds", "elapsed_seconds", "expected_seconds"),
    [(100, 40, 60), (100, 130, 0), (math.inf, 40, math.inf)],
)
def test_the_recorded_time_replaces_the_time_limit(seconds, elapsed_seconds, expected_seconds):
    search = Search(NB201Space())
    search.ask()
    record_remaining_seconds(search, Countdown(seconds, time.time() - elapsed_seconds))
    assert read_remaining_seconds(search, time_limit=500) == pytest.approx(expected_seconds, abs=2)


@pytest.mark.parametrize(("time_limit", "expected_seconds"), [(100, 100), (None, math.inf)])
def test_the_remaining_time_defaults_to_the_time_limit(time_limit, expected_seconds):
    assert read_remaining_seconds(Search(NB201Space()), time_limit) == expected_seconds


def test_resume_countdown_starts_with_the_first_worker_only(tmp_path):
    countdown = Countdown(5.0, marker_path=tmp_path / "marker")
    assert countdown.get_remaining_seconds() == 5
    countdown.start()
    remaining_seconds = countdown.get_remaining_seconds()
    countdown.start()
    assert countdown.get_remaining_seconds() < remaining_seconds < 5
