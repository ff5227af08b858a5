"""Stores the remaining time of a search in its journal, so that a resume gets the rest of the time limit."""

import math
from typing import Any

from ray.tune import Callback

from divnas_tune.core.search import Search
from divnas_tune.integration.ray.searcher import DiverseMBestSearcher
from divnas_tune.training.countdown import Countdown


class RemainingTimeCallback(Callback):
    """Records the seconds that `countdown` has left in the search of `searcher`, whenever a trial reports."""

    def __init__(self, searcher: DiverseMBestSearcher, countdown: Countdown) -> None:
        self._searcher = searcher
        self._countdown = countdown

    def on_trial_result(self, *arguments: Any, **info: Any) -> None:
        """Record the remaining time in the journal."""
        if search := self._searcher.search:
            record_remaining_seconds(search, self._countdown)


def record_remaining_seconds(search: Search, countdown: Countdown) -> None:
    """Store the seconds that `countdown` has left in a note on the first job of `search`."""
    remaining_seconds = round(countdown.get_remaining_seconds(), 1) if countdown.seconds < math.inf else None
    search.add_note(search.jobs[0], seconds_left=remaining_seconds)


def read_remaining_seconds(search: Search, time_limit: float | None) -> float:
    """Return the seconds that `search` recorded last, or else `time_limit`. Without a limit they are infinite."""
    seconds = search.notes.get(0, {}).get("seconds_left", time_limit)
    return math.inf if seconds is None else max(seconds, 0)
