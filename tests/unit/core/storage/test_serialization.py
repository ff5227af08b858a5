"""Saving, journaling and loading a search, including damaged files and failed writes."""

import json
import math
import pickle
import resource
import signal
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from divnas_tune import Search, StateError
from search_spaces import Choice, ConfigSpace, NB201Space, Number, PNASSpace
from tests.helpers import describe_jobs, run_search

SMALL_SPACE = PNASSpace(max_blocks=2)


@contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk: a write beyond `max_bytes` raises `OSError`."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    previous_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
        signal.signal(signal.SIGXFSZ, previous_handler)


def test_a_change_is_journaled_and_only_mutable_options_can_change(tmp_path):
    search = Search(SMALL_SPACE, steps=(1, 5), budget=2)
    search.keep_journal(tmp_path / "journal")
    run_search(search)
    with pytest.raises(ValueError, match="mode='max', which cannot become 'min'"):
        search.change(budget=9, mode="min")
    search.change(budget=5, delta=0.5, seed=3, mode="max")
    loaded_search = Search.load(tmp_path / "journal")
    new_jobs = run_search(search)
    assert describe_jobs(run_search(loaded_search)) == describe_jobs(new_jobs)
    assert new_jobs[-1].delta == 0.5
    assert search.spent == pytest.approx(5, abs=0.5)


@settings(max_examples=20)
@given(
    trial_count=st.integers(0, 14),
    changes=st.fixed_dictionaries(
        {},
        optional={
            "max_trials": st.integers(1, 4),
            "budget": st.floats(1, 2),
            "promotions": st.integers(1, 3),
        },
    ),
)
def test_a_search_round_trips_after_any_change_of_limits(tmp_path_factory, trial_count, changes):
    path = tmp_path_factory.mktemp("changed") / "search.jsonl"
    search = Search(ConfigSpace({"x": Number(0, 99, integer=True)}), steps=(1, 3, 9), max_trials=14)
    run_search(search, max_jobs=trial_count)
    search.change(**changes)
    search.save(path)
    loaded_search = Search.load(path)
    assert loaded_search.to_records() == search.to_records()
    assert describe_jobs(run_search(loaded_search)) == describe_jobs(run_search(search))


def test_a_truncated_journal_keeps_every_complete_line_and_resumes(tmp_path):
    path = tmp_path / "journal"
    search = Search(PNASSpace(max_blocks=2, operations=["sep3", "max"]), max_trials=8)
    search.keep_journal(path)
    header_size = path.stat().st_size
    run_search(search, worker_count=2)
    content = path.read_bytes()
    for size in range(header_size, len(content), 353):
        path.write_bytes(content[:size])
        complete_lines = content[: content.rfind(b"\n", 0, size)]
        loaded_search = Search.load(path)
        assert len(loaded_search.results) == complete_lines.count(b'"event": "result"')
        run_search(loaded_search)
        assert len(set(describe_jobs(loaded_search.jobs))) == 8
        assert loaded_search.best.steps == 600


def test_a_full_disk_leaves_the_search_and_its_journal_consistent(tmp_path):
    path = tmp_path / "journal"
    search = Search(PNASSpace(), max_trials=20)
    search.keep_journal(path)
    with limit_file_size(9000), pytest.raises(OSError):
        run_search(search)
    with limit_file_size(500), pytest.raises(OSError):
        search.keep_journal(path)
    assert len(search.results) > 3
    assert len(Search.load(path).results) == len(search.results)
    run_search(search)
    assert len(Search.load(path).results) == 20
    assert [file.name for file in tmp_path.iterdir()] == ["journal"]


@pytest.fixture(scope="module")
def saved_content(tmp_path_factory):
    """The file content of a finished search."""
    path = tmp_path_factory.mktemp("saved") / "search"
    search = Search(SMALL_SPACE, max_trials=6)
    run_search(search)
    search.save(path)
    return path.read_bytes()


@pytest.mark.parametrize(
    ("corrupt_content", "message"),
    [
        (lambda content: b"", "damaged"),
        (lambda content: content[: len(content) // 2], "damaged"),
        (lambda content: pickle.dumps({"a": "\n"}), "damaged"),
        (lambda content: content.replace(b'"job": 2', b'"job": 1'), "damaged"),
        (lambda content: content.replace(b'"id": 2', b'"id": 7'), "damaged"),
        (
            lambda content: content.replace(b'"format_version": 5', b'"format_version": 6'),
            "version 6; upgrade",
        ),
        (lambda content: json.dumps({"format": "other"}).encode() + b"\n", "not a saved search"),
    ],
)
def test_a_corrupt_or_newer_file_is_rejected_and_not_modified(
    tmp_path, saved_content, corrupt_content, message
):
    path = tmp_path / "search"
    content = corrupt_content(saved_content)
    path.write_bytes(content)
    with pytest.raises(StateError, match=message):
        Search.load(path)
    assert path.read_bytes() == content


def test_values_of_non_json_types_can_be_saved(tmp_path):
    space = ConfigSpace({"activation": Choice((math.tanh, (1, 2), math.nan))})
    search = Search(space, steps=1)
    search.tell(search.ask(), np.float32(1), reports=np.int64(3), checkpoint=tmp_path)
    search.save(tmp_path / "search.jsonl")
    assert Search.load(tmp_path / "search.jsonl", space).results == search.results


def test_a_search_saves_to_and_loads_from_a_uri(tmp_path):
    search = Search(NB201Space(), max_trials=3)
    run_search(search)
    search.save((tmp_path / "search.jsonl").as_uri())
    assert Search.load(tmp_path.as_uri()).results == search.results
