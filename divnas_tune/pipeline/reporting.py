"""The interface through which the pipeline reports messages and progress, and the records that it passes."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from divnas_tune.training import Dataset, Training


class TrialSummary(NamedTuple):
    """A finished trial of a search."""

    cell_string: str
    level: int
    level_count: int
    is_full: bool
    metric_value: float | None
    """The validation value of the search's metric, or None if the trial failed."""
    error: str | None
    training_metrics: Mapping[str, Any]
    """What the training reported about its network and its result."""
    is_stopped: bool = False
    """Whether the search stopped the training before its last step."""


class TrialStep(NamedTuple):
    """The latest step of a running trial."""

    cell_string: str
    is_full: bool
    step: int
    step_count: int
    metric_value: float
    """The latest validation value of the search's metric."""


class SearchStatus(NamedTuple):
    """The progress of a search."""

    finished_count: int
    planned_count: int
    best_trial: TrialSummary | None
    remaining_seconds: float


class TrainingStatus(NamedTuple):
    """The progress of a single training."""

    step: int
    step_count: int
    metrics: Mapping[str, float]
    remaining_seconds: float


class Reporter:
    """Receives the pipeline's messages and progress events. This base class ignores all of them.

    A data-parallel training pickles its reporter, and calls the copy in the process of rank 0.
    """

    def show_message(self, message: str) -> None:
        """Handle a `message` for the user."""

    def on_dataset_loaded(self, dataset: Dataset) -> None:
        """Handle the `dataset` of the run, by default with a message that describes it."""
        self.show_message(dataset.describe())

    def on_resumable(self, output_directory: Path) -> None:
        """Handle the point after which an interrupted run can be resumed from `output_directory`."""

    def guard_ray_session(self) -> AbstractContextManager[object]:
        """Return a context that is entered after Ray has started, and exited before Ray shuts down."""
        return nullcontext()

    def display_search(self) -> AbstractContextManager[object]:
        """Return a context that is active while Tune runs trials."""
        return nullcontext()

    def on_trial_step(self, step: TrialStep, get_status: Callable[[], SearchStatus]) -> None:
        """Handle the `step` of a running trial. The cost of `get_status` grows with the number of trials."""

    def on_trial_end(self, trial: TrialSummary, get_status: Callable[[], SearchStatus]) -> None:
        """Handle a finished `trial`. `get_status` is as in `on_trial_step`."""

    def on_training_step(self, status: TrainingStatus) -> None:
        """Handle the `status` after a step of a single training, or of the final training of a search."""


def track_training(training: Training) -> Iterator[TrainingStatus]:
    """Run the remaining steps of `training`, and yield the status after each."""
    start_time = time.monotonic()
    for step_count, metrics in enumerate(training, 1):
        seconds_per_step = (time.monotonic() - start_time) / step_count
        remaining_seconds = seconds_per_step * (training.steps - training.step)
        yield TrainingStatus(training.step, training.steps, metrics, remaining_seconds)


def format_duration(seconds: float) -> str:
    """Return `seconds` in the form H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))
