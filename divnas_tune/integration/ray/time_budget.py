"""The wall-clock limit of a Tune run."""

from typing import NamedTuple


class TimeBudget(NamedTuple):
    """The wall-clock budget of a run, and the part of it that remains."""

    total_seconds: float
    remaining_seconds: float
    durations: dict[int, float] | None = None
    """The seconds of a trial by the steps of its rung, if trials are timed and end at the deadline by themselves."""
    min_worker_count: int = 1
    """The number of concurrent trials that is known before the run has reached it."""

    @property
    def allows_queued_trial(self) -> bool:
        """Whether a trial may be suggested while every worker is busy.

        A queued trial discovers new workers, but late in a run its wait would make it miss the deadline. The planner
        predicts that wait only for timed trials.
        """
        return bool(self.durations) or self.remaining_seconds >= self.total_seconds / 2
