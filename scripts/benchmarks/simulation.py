"""The event type of the benchmarks that simulate parallel workers."""

from dataclasses import dataclass, field

from benchmarks.tables import Evaluation
from divnas_tune import Job


@dataclass(frozen=True, order=True)
class RunningJob:
    """A job on a simulated worker. Instances are ordered by `end_time` and then by `job_id`, for a heap."""

    end_time: float
    job_id: int
    job: Job = field(compare=False)
    evaluation: Evaluation = field(compare=False)
