"""Decides whether a job that failed with a `FailureKind` runs again, counts as failed, or stops the run."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from divnas_tune.core.jobs import Job, Result
from divnas_tune.integration.ray.error_classification import Failure, FailureKind, InfrastructureError

MAX_RETRIES = {FailureKind.STORAGE: 2, FailureKind.NODE: 10, FailureKind.AMBIGUOUS: 1, FailureKind.CRASH: 1}
"""The number of immediate retries of a job, by the kind of its failure."""
MAX_SUSPENDED_JOBS = 8
"""At this count no new job starts until a control trial has shown whether there is an outage."""


class _Suspension(NamedTuple):
    """A suspended `job`, and the `message` of its last failure."""

    job: Job
    message: str
    concurrent_job_ids: frozenset[int]
    """These jobs may have started before an outage, so their success proves nothing."""


class RetryPolicy:
    """Holds the jobs that wait to run again, starting with `queued_jobs`.

    A job that keeps failing as `AMBIGUOUS` is suspended until a later job succeeds at its rung or above.
    It then runs once more, and another failure is attributed to its config. If no new job can supply that
    evidence, a config that succeeded earlier runs again as a control trial, and an infrastructure failure in the
    control stops the run.
    """

    def __init__(self, queued_jobs: Iterable[Job]) -> None:
        self.queued_jobs = list(queued_jobs)
        self._retry_counts: Counter[tuple[int, FailureKind]] = Counter()
        self._suspensions: list[_Suspension] = []
        self._last_attempt_ids: set[int] = set()

    @property
    def waiting_count(self) -> int:
        """The number of queued and suspended jobs."""
        return len(self.queued_jobs) + len(self._suspensions)

    @property
    def blocks_new_jobs(self) -> bool:
        """Whether so many jobs are suspended that an outage is likely."""
        return len(self._suspensions) >= MAX_SUSPENDED_JOBS

    def handle_failure(self, job: Job, failure: Failure, running_jobs: Iterable[Job]) -> bool:
        """Return whether `job`, which failed while `running_jobs` were active, will run again.

        Raises `InfrastructureError` if `failure` has to stop the run.
        """
        if failure.kind is None:
            return False
        if self._retry_counts[job.id, failure.kind] < MAX_RETRIES[failure.kind]:
            self._retry_counts[job.id, failure.kind] += 1
            self.queued_jobs.append(job)
            return True
        if failure.kind in (FailureKind.STORAGE, FailureKind.NODE):
            raise build_outage_error(failure.message)
        if failure.kind is FailureKind.CRASH or job.id in self._last_attempt_ids:
            return False
        running_ids = frozenset(running_job.id for running_job in running_jobs)
        self._suspensions.append(_Suspension(job, failure.message, running_ids))
        return True

    def handle_success(self, job: Job) -> None:
        """Queue the suspended jobs for which the success of `job` rules out an outage."""
        for suspension in list(self._suspensions):
            if job.rung >= suspension.job.rung and job.id not in suspension.concurrent_job_ids:
                self._queue_last_attempt(suspension)

    def resolve_suspensions(self, results: Sequence[Result]) -> Job | None:
        """Queue a suspended job, or return a control job, in a run with nothing else to start or wait for.

        Raises `InfrastructureError` if none of `results` is a success at the suspended jobs' rung.
        """
        if not self._suspensions:
            return None
        suspension = min(self._suspensions, key=lambda candidate: candidate.job.rung)
        successes = [
            result
            for result in results
            if result.ok and not result.job.given and result.job.rung >= suspension.job.rung
        ]
        if not successes:
            raise build_outage_error(suspension.message)
        if len(self._suspensions) == 1:  # A control would cost a training to decide about one trial.
            self._queue_last_attempt(suspension)
            return None
        self._suspensions = [entry._replace(concurrent_job_ids=frozenset()) for entry in self._suspensions]
        return min(successes, key=lambda result: (result.job.rung, result.seconds or 0)).job

    def _queue_last_attempt(self, suspension: _Suspension) -> None:
        self._suspensions.remove(suspension)
        self._last_attempt_ids.add(suspension.job.id)
        self.queued_jobs.append(suspension.job)


def build_outage_error(message: str) -> InfrastructureError:
    """Return the error that stops a run whose trials keep failing with `message`."""
    return InfrastructureError(f"a trial keeps failing for a reason outside the search: {message}")
