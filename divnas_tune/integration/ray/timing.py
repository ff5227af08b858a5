"""Measures for how long each job occupies a worker."""

import time
from collections import deque


class JobTimer:
    """Times the current job of each trial, by trial id.

    A job occupies a worker from its suggestion, or from the end of the worker's previous job.
    """

    def __init__(self) -> None:
        self._suggestion_times: dict[str, float] = {}
        self._start_times: dict[str, float] = {}
        self._end_times: dict[str, float] = {}
        self._worker_release_times: deque[float] = deque()

    def record_suggestion(self, trial_id: str, suggestion_time: float) -> None:
        """Record the `time.monotonic()` value `suggestion_time` at which `trial_id` began to wait for a worker."""
        self._suggestion_times[trial_id] = suggestion_time

    def record_start(self, trial_id: str, is_reusing_actors: bool) -> None:
        """Record that `trial_id` runs.

        If `is_reusing_actors`, the start-up happens once and predicts nothing about later jobs, so it is excluded.
        """
        start_time = time.monotonic()
        if not is_reusing_actors:
            start_time = self._suggestion_times.get(trial_id, start_time)
        if self._worker_release_times:
            start_time = max(start_time, self._worker_release_times.popleft())
        self._start_times[trial_id] = start_time
        self._end_times.pop(trial_id, None)

    def record_continuation(self, trial_id: str) -> None:
        """Record that `trial_id` starts its next job in the same worker."""
        self._start_times[trial_id] = time.monotonic()

    def record_release(self, trial_id: str) -> None:
        """Record that `trial_id` has released its worker."""
        self._end_times[trial_id] = time.monotonic()
        self._worker_release_times.append(time.monotonic())

    def measure_duration(self, trial_id: str) -> float | None:
        """Return the seconds of the current or last job of `trial_id`, or None if it has not started in this run."""
        start_time = self._start_times.get(trial_id)
        if start_time is None:
            return None
        return self._end_times.get(trial_id, time.monotonic()) - start_time
