"""The immutable records of a search: jobs, their reports and results, and sampled batches."""

from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Job:
    """A request to train `cell` from the step `resume_step` up to the step `steps`.

    `id` is the job's index in `Search.jobs`, `rung` is the index of `steps` among the search's rungs, and `level` is
    the cell's size in its space.
    """

    id: int
    cell: Any
    steps: int
    rung: int
    level: int
    delta: float | None = None
    """For a promotion, the distance kept from the rung's other cells."""
    trust: float | None = None
    """For a promotion, the estimated correlation between rungs, from 0 to 1."""
    given: bool = False
    """Whether the job represents an external result from `Search.add_result`, which costs this search nothing."""
    resume_step: int = 0
    """The step of the checkpoint from which the training continues, or 0 to train from scratch."""


class Report(NamedTuple):
    """The `values` of all objectives after `step` steps of a training. A missing or non-finite value is NaN."""

    step: float
    values: tuple[float, ...]


@dataclass(frozen=True)
class Result:
    """The outcome of `job`, as passed to `Search.tell`."""

    job: Job
    values: tuple[float, ...]
    """The value of each objective. All are NaN if the job failed."""
    cost: float
    steps: float
    """The step that the training reached."""
    error: str | None = None
    seconds: float | None = None
    reports: int | None = None
    """The number of steps that the trial reported. A resumed trial omits those before its checkpoint."""
    checkpoint: str | None = None
    failure_kind: str | None = None
    """The Tune integration's classification of `error`."""
    constraints: tuple[tuple[str, float], ...] = ()
    """The name and value of each measured constraint. A value above 0 is a violation."""
    checkpoint_step: int = 0
    """The step from which the training can continue, or 0 if it would have to start again."""
    is_stopped: bool = False
    """Whether the job was stopped before `job.steps`. Its values are then no result of the job's rung."""
    is_final: bool = False
    """Whether the training ended by itself before the last rung, and counts as a full training."""

    @property
    def violation(self) -> float:
        """The sum of the positive constraint values, which is 0 for a feasible result."""
        return sum(max(value, 0.0) for _, value in self.constraints)

    @property
    def value(self) -> float:
        """The value of the first objective."""
        return self.values[0]

    @property
    def cell(self) -> Any:
        """The cell that was trained."""
        return self.job.cell

    @property
    def ok(self) -> bool:
        """Whether the job succeeded."""
        return self.error is None


@dataclass(frozen=True)
class Batch:
    """Cells that were sampled together for the first rung. It is stored with the job of its first cell."""

    level: int | None
    """The level that the cells were sampled from, or None if any level was allowed."""
    cells: list[Any]
    runner_up_cells: list[Any]
    """The best candidates that were not selected. They seed the next batch's candidates."""
    rung_correlation: float
    """The estimated correlation between rungs when the batch was sampled."""
