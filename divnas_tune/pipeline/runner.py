"""Runs a planned search on Tune, from its first trial to its last output file."""

import math
import shutil
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray import tune

from divnas_tune.core.search import Search, ShortResultWarning
from divnas_tune.integration.ray.error_classification import InfrastructureError
from divnas_tune.integration.ray.scheduler import DiversePromotionScheduler
from divnas_tune.integration.ray.searcher import DiverseMBestSearcher
from divnas_tune.integration.ray.training.metadata import TrainableMetadata
from divnas_tune.integration.ray.training.trainable import build_trainable
from divnas_tune.pipeline.baseline import start_baseline_training
from divnas_tune.pipeline.final_training import run_final_training
from divnas_tune.pipeline.model_selection import select_final_model
from divnas_tune.pipeline.progress import ProgressCallback
from divnas_tune.pipeline.remaining_time import RemainingTimeCallback
from divnas_tune.pipeline.report import write_report_page
from divnas_tune.pipeline.reporting import Reporter, format_duration
from divnas_tune.pipeline.resources import TrialResources
from divnas_tune.pipeline.settings import SearchSettings
from divnas_tune.pipeline.tasks import get_last_line
from divnas_tune.pipeline.time_allocation import BASELINE_TIME_FRACTION, MIN_SHORT_SECONDS
from divnas_tune.training import Dataset
from divnas_tune.training.countdown import Countdown
from divnas_tune.training.network_key import NetworkKey
from divnas_tune.training.trial_spec import TrialSpec
from divnas_tune.utils.files import (
    BASELINE_NAME,
    CACHE_NAME,
    EXPERIMENT_NAME,
    JOURNAL_NAME,
    MODEL_NAME,
    RESULT_NAME,
    format_resume_command,
    write_json,
)

RESIDUAL_CELLS = {
    "pnas": "conv3(1)+id(1)",
    "nb201": "|nor_conv_3x3~0|+|none~0|none~1|+|skip_connect~0|skip_connect~1|none~2|",
}
"""Each space's conventional residual block. It is the first trial, and the incumbent that others have to beat."""


class StoppingCriterion(NamedTuple):
    """The limits at which one run of a search ends."""

    search_options: dict[str, Any]
    """The keywords of `Search` for this run."""
    countdown: Countdown
    """The time until the end of the last trial."""
    final_deadline: float | None = None
    """The time at which any final training ends. Without it, that training gets the rest of its planned seconds."""


class SearchRunner:
    """One run of the search in `output_directory`, which continues from the journal there if one exists.

    Trials train on `dataset` as `settings` describe, with `resources`, until `stopping_criterion` is met. Ray must
    be initialized, and the caller must hold the directory's lock.
    """

    def __init__(
        self,
        output_directory: Path,
        settings: SearchSettings,
        dataset: Dataset,
        resources: TrialResources,
        stopping_criterion: StoppingCriterion,
        reporter: Reporter,
    ) -> None:
        self._output_directory = output_directory
        self._settings = settings
        self._dataset = dataset
        self._resources = resources
        self._stopping_criterion = stopping_criterion
        self._reporter = reporter
        self._available_seconds = stopping_criterion.countdown.get_remaining_seconds()
        self._has_deadline = self._available_seconds < math.inf
        self._search_options = stopping_criterion.search_options
        self._trial_spec = replace(
            settings.build_trial_spec(dataset),
            countdown=stopping_criterion.countdown,
            best_model_path=str(output_directory.absolute() / MODEL_NAME),
        )

    def run(self) -> None:
        """Run the trials, the baseline and any final training, and write `result.json` and the report.

        Raises `KeyboardInterrupt` if Tune was interrupted, and `RuntimeError` after an infrastructure failure.
        """
        searcher = self._create_searcher()
        self._reporter.show_message(self._describe_plan())
        baseline_task = self._start_baseline()
        try:
            search = self._run_trials(searcher)
            if baseline_task:
                self._wait_for_baseline(baseline_task)
            if self._settings.final_plan:
                run_final_training(
                    self._output_directory,
                    self._settings,
                    self._dataset,
                    searcher,
                    self._resources.final,
                    self._stopping_criterion.final_deadline,
                    self._reporter,
                )
            result = select_final_model(
                self._output_directory, self._settings, self._dataset, search, self._resources.driver_device
            )
            write_json(self._output_directory / RESULT_NAME, result)
            shutil.rmtree(self._output_directory / CACHE_NAME, ignore_errors=True)
            write_report_page(self._output_directory)
        except (tune.TuneError, OSError, InfrastructureError) as error:
            raise RuntimeError(
                f"the search stopped ({get_last_line(error)}); fix that, then run: "
                f"{format_resume_command(self._output_directory)}"
            ) from error

    def _create_searcher(self) -> DiverseMBestSearcher:
        space = self._settings.create_cell_space()
        if self._trial_spec.width_scaler:
            space = space.sized_by(self._trial_spec.count_full_params)
        objectives = self._settings.objectives
        initial_points = build_initial_points(self._settings, self._trial_spec)
        # Short trainings of a few seconds favor cells without weights, so the residual cell might not be promoted.
        has_incumbent = initial_points and self._search_options["delta"] == "auto"
        return DiverseMBestSearcher(
            space,
            metric=list(objectives),
            mode=list(objectives.values()),
            journal=self._output_directory / JOURNAL_NAME,
            points_to_evaluate=initial_points,
            incumbent=initial_points[0] if has_incumbent else None,
            **self._search_options,
        )

    def _describe_plan(self) -> str:
        if durations := self._settings.trial_durations:
            plan = (
                f"with short trainings of {durations.short:.3g} s "
                f"and full ones of about {format_duration(durations.full)}"
            )
        else:
            plan = f"with rungs of {' and '.join(map(str, self._settings.search_options['steps']))} steps"
        if self._has_deadline:
            plan = f"for {format_duration(max(self._available_seconds, 0))}, {plan}"
        final_plan = self._settings.final_plan
        final_sentence = (
            f" A final training of {format_duration(final_plan.seconds)} follows." if final_plan else ""
        )
        return (
            f"Searching {plan}, {self._resources.worker_count} at a time on "
            f"{self._resources.device_description}.{final_sentence} Output: {self._output_directory}"
        )

    def _start_baseline(self) -> ray.ObjectRef | None:
        """Start the baseline's training, unless the search has no baseline or has trained it already."""
        if not self._settings.has_baseline or (self._output_directory / BASELINE_NAME).exists():
            return None
        training_seconds = None
        if self._has_deadline:
            training_seconds = max(BASELINE_TIME_FRACTION * self._available_seconds, MIN_SHORT_SECONDS)
        return start_baseline_training(
            self._output_directory, self._settings, self._dataset, self._resources.per_trial, training_seconds
        )

    def _wait_for_baseline(self, baseline_task: ray.ObjectRef) -> None:
        """Wait for `baseline_task`. Its failure is only reported, because the search's result is still valid."""
        try:
            ray.get(baseline_task)
        except ray.exceptions.RayError as error:
            self._reporter.show_message(
                f"There is no baseline: its training failed ({get_last_line(error)})."
            )

    def _run_trials(self, searcher: DiverseMBestSearcher) -> Search:
        """Run Tune until the search finishes or its deadline passes, and return the search."""
        trial_spec = self._trial_spec
        progress = ProgressCallback(
            searcher, trial_spec, self._output_directory, self._resources.worker_count, self._reporter
        )
        callbacks: list[tune.Callback] = []
        if self._has_deadline:
            callbacks.append(RemainingTimeCallback(searcher, trial_spec.countdown))
        callbacks.append(progress)
        metadata = TrainableMetadata(
            trial_spec, trial_spec, is_gpu_share_checked=True, min_worker_count=self._resources.worker_count
        )
        # Timed trainings end at the deadline by themselves.
        stopper = None if trial_spec.seconds else _CountdownStopper(trial_spec.countdown)

        # A search without a full result raises an error in `select_final_model` instead.
        warnings.simplefilter("ignore", ShortResultWarning)
        with self._reporter.display_search(), _restore_interrupt_handler():
            # The journal holds the whole state, so a resumed search needs nothing from Tune's previous run.
            tune.run(
                build_trainable(self._dataset, metadata),
                config={
                    name: tune.choice(values) for name, values in self._settings.architecture_choices.items()
                },
                search_alg=searcher,
                scheduler=DiversePromotionScheduler(
                    steps=self._search_options["steps"],
                    continuation=trial_spec.continues_short_trainings or None,
                ),
                num_samples=-1,
                stop=stopper,
                resources_per_trial=self._resources.per_trial,
                storage_path=str(self._output_directory.absolute()),
                name=EXPERIMENT_NAME,
                trial_dirname_creator=lambda trial: trial.trial_id,
                callbacks=callbacks,
                raise_on_failed_trial=False,
                verbose=0,
            )
        progress.flush_results()

        search = searcher.search
        is_timed_out = stopper is not None and stopper.stop_all()
        if search is None or not (search.finished or is_timed_out):
            raise KeyboardInterrupt  # Tune handles SIGINT by returning early.
        return search


@contextmanager
def _restore_interrupt_handler() -> Iterator[None]:
    """Restore the SIGINT handler after the block. Tune leaves its own installed, which would ignore one Ctrl-C."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)


class _CountdownStopper(tune.Stopper):
    """Stops every trial when `countdown` expires."""

    def __init__(self, countdown: Countdown) -> None:
        self._countdown = countdown

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        """Return whether the countdown has expired."""
        return self._countdown.get_remaining_seconds() <= 0


def build_initial_points(settings: SearchSettings, trial_spec: TrialSpec) -> list[dict[str, Any]]:
    """Return the first configs to train, which have distinct networks in `trial_spec` within the size limits.

    All have the residual cell: in the default macro-architecture of `settings`, at some smaller sizes, and with each
    other stride, cut and resolution.
    """
    choices = settings.architecture_choices
    if not choices:
        return []
    default_point = {
        "cell": RESIDUAL_CELLS[settings.space_name],
        **{name: values[0] for name, values in choices.items()},
    }
    # Every second size below the default, except the smallest.
    smaller_sizes = sorted(choices.get("size", []))[1:-2:2]
    points = [
        default_point,
        *({**default_point, "size": size} for size in smaller_sizes),
        *(
            {**default_point, name: value}
            for name in ("stride", "cut", "resolution")
            for value in choices.get(name, [])[1:]
        ),
    ]
    points_by_network: dict[NetworkKey, dict[str, Any]] = {}
    for point in points:
        if all(map(settings.width_scaler.allows_cost, trial_spec.compute_min_costs(point))):
            points_by_network.setdefault(NetworkKey(trial_spec, point["cell"], point), point)
    return list(points_by_network.values())
