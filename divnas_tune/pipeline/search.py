"""Starts a new search, or resumes or extends an existing one."""

import math
import time
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from divnas_tune.core.search import MUTABLE_OPTIONS, Search
from divnas_tune.pipeline.defaults import build_settings
from divnas_tune.pipeline.model_selection import revalidate_saved_model
from divnas_tune.pipeline.output_directory import (
    build_default_directory,
    check_directory_unused,
    check_outside_datasets,
    lock_directory,
    read_output_file,
)
from divnas_tune.pipeline.planning import fit_search_to_time, fit_settings_to_cluster, plan_run
from divnas_tune.pipeline.remaining_time import read_remaining_seconds, record_remaining_seconds
from divnas_tune.pipeline.report import write_report_page
from divnas_tune.pipeline.reporting import Reporter, format_duration
from divnas_tune.pipeline.requests import ResumeRequest, SearchRequest
from divnas_tune.pipeline.resolutions import attach_backbone_for_time
from divnas_tune.pipeline.resources import (
    allocate_trial_resources,
    find_trial_gpu,
    open_ray_session,
)
from divnas_tune.pipeline.runner import SearchRunner, StoppingCriterion
from divnas_tune.pipeline.serialization import read_settings, write_settings
from divnas_tune.pipeline.settings import SearchSettings
from divnas_tune.pipeline.tasks import compute_shared_inputs
from divnas_tune.training import Dataset, attach_backbone
from divnas_tune.training.backbones.attachment import load_backbone
from divnas_tune.training.countdown import Countdown
from divnas_tune.training.data.cache import ImageCache
from divnas_tune.training.data.dataset import load_dataset_without_warnings
from divnas_tune.utils.files import CACHE_NAME, JOURNAL_NAME, REPORT_NAME, RESULT_NAME, TRIALS_NAME
from divnas_tune.utils.validation import check_count

MIN_SECONDS_AFTER_LOADING = 10
"""The part of a time limit that must remain after the data set is loaded."""
RESUME_MARKER_NAME = ".resumed-at"


class SearchOutcome(NamedTuple):
    """A finished search."""

    output_directory: Path
    result: dict[str, Any]
    """The content of `result.json`."""
    previous_result: dict[str, Any] | None = None
    """The content that `result.json` had before a finished search was extended."""
    has_run_trials: bool = True
    """False if the search was already finished and was not extended."""

    @property
    def keeps_previous_best(self) -> bool:
        """Whether the search was extended without finding a better model."""
        if self.previous_result is None:
            return False
        previous_entry = self.previous_result["best"]
        return all(previous_entry[key] == self.result["best"][key] for key in ("cell", "accuracy", "params"))


def run_search(request: SearchRequest, reporter: Reporter) -> SearchOutcome:
    """Run the search that `request` describes, and send its progress to `reporter`.

    Raises `ValueError` for invalid input, before any output file is written.
    """
    if request.resolution is not None:
        check_count("--resolution", request.resolution)
    sources = request.dataset
    output_directory = request.output_directory or build_default_directory(sources.source or "")
    check_directory_unused(output_directory)
    check_outside_datasets(output_directory, sources.source, sources.validation, sources.test)
    dataset = load_dataset_without_warnings(**sources.to_arguments())
    dataset = _cache_in_directory(dataset, output_directory)
    backbone = None
    if request.backbone:
        reporter.show_message(f"Loading the backbone {request.backbone}.")
        backbone = load_backbone(request.backbone, dataset)
        if (
            request.is_size_relevant and not request.resolution
        ):  # A limit may be met only at a low resolution.
            dataset = attach_backbone_for_time(dataset, backbone, is_size_relevant=True)
        else:
            dataset = attach_backbone(dataset, backbone, [request.resolution] if request.resolution else None)
    start_time = _resolve_start_time(request)
    build_settings(request, dataset, has_gpu=False)  # Invalid options fail before Ray starts.
    reporter.on_dataset_loaded(dataset)
    with open_ray_session(request.resources.address, reporter):
        settings, resources = fit_settings_to_cluster(request, dataset, reporter)
        deadline = start_time + (settings.time_limit or math.inf)
        settings, dataset = fit_search_to_time(request, settings, dataset, backbone, resources, deadline)
        check_directory_unused(output_directory)  # Another process may have used it in the meantime.
        with lock_directory(output_directory):
            compute_shared_inputs(settings, dataset, resources.final, reporter)
            settings, stopping_criterion = plan_run(
                settings, dataset, resources, None, deadline, settings.search_options["max_trials"]
            )
            write_settings(output_directory, settings)
            reporter.on_resumable(output_directory)
            SearchRunner(output_directory, settings, dataset, resources, stopping_criterion, reporter).run()
    return SearchOutcome(output_directory, read_output_file(output_directory, RESULT_NAME))


def resume_search(request: ResumeRequest, reporter: Reporter) -> SearchOutcome:
    """Finish an interrupted search, or extend a search by the limits of `request`. Progress goes to `reporter`."""
    output_directory = request.output_directory
    if request.additional_trials is not None:
        check_count("--trials", request.additional_trials)
    settings = read_settings(output_directory)
    reporter.on_resumable(output_directory)
    with lock_directory(output_directory):
        previous_result = None
        if (output_directory / RESULT_NAME).exists():
            previous_result = read_output_file(output_directory, RESULT_NAME)
        if previous_result and not request.extends_search:
            reporter.show_message(
                f"{output_directory} is already finished; --time or --trials extends the search."
            )
            if not (output_directory / REPORT_NAME).exists():
                write_report_page(output_directory)
            return SearchOutcome(output_directory, previous_result, has_run_trials=False)
        _run_remaining_trials(request, settings, reporter)
    return SearchOutcome(output_directory, read_output_file(output_directory, RESULT_NAME), previous_result)


def _run_remaining_trials(request: ResumeRequest, settings: SearchSettings, reporter: Reporter) -> None:
    output_directory = request.output_directory
    earlier_search = _load_earlier_search(output_directory)
    dataset = _cache_in_directory(settings.load_dataset(), output_directory)
    if settings.backbone:
        dataset = settings.backbone.attach(dataset, settings.list_resolutions())
    start_time = _resolve_start_time(request)
    reporter.on_dataset_loaded(dataset)
    with open_ray_session(request.resources.address, reporter):
        gpu = find_trial_gpu(request.resources, reporter)
        resources = allocate_trial_resources(request.resources, dataset, settings, gpu)
        revalidate_saved_model(output_directory, settings, dataset, resources.driver_device)
        compute_shared_inputs(settings, dataset, resources.final, reporter)
        if earlier_search and earlier_search.jobs and not request.extends_search:
            stopping_criterion = _restore_stopping_criterion(earlier_search, settings, output_directory)
        else:
            if request.extends_search:
                time_limit = request.time_limit
                trial_count = request.additional_trials
            else:  # The search was interrupted before its first trial.
                time_limit = settings.time_limit
                trial_count = settings.search_options["max_trials"]
            deadline = start_time + (time_limit or math.inf)
            settings, stopping_criterion = plan_run(
                settings, dataset, resources, earlier_search, deadline, trial_count
            )
            _reopen_search(output_directory, settings, earlier_search, stopping_criterion)
        SearchRunner(output_directory, settings, dataset, resources, stopping_criterion, reporter).run()


def _cache_in_directory(dataset: Dataset, output_directory: Path) -> Dataset:
    """Return `dataset` with a cache in `output_directory`, which every node can read."""
    return replace(dataset, cache=ImageCache(output_directory.absolute() / CACHE_NAME, max_memory=0))


def _load_earlier_search(output_directory: Path) -> Search | None:
    """Return the search in the journal, or None if the run was interrupted before it wrote one."""
    if (output_directory / JOURNAL_NAME).exists():
        return Search.load(output_directory)
    if (output_directory / TRIALS_NAME).exists():
        raise ValueError(
            f"{output_directory} has trials but no {JOURNAL_NAME}; restore it, or search again in a new directory"
        )
    return None


def _resolve_start_time(request: SearchRequest | ResumeRequest) -> float:
    """Return the time from which the time limit counts, once the data set is loaded.

    An explicit limit counts from the start of `request`. A default limit excludes loading the images.
    """
    if not request.time_limit:
        return time.time()
    elapsed_seconds = time.time() - request.started_at
    if elapsed_seconds > request.time_limit - MIN_SECONDS_AFTER_LOADING:
        raise ValueError(
            f"startup and loading the images took {format_duration(elapsed_seconds)}; give a longer --time"
        )
    return request.started_at


def _restore_stopping_criterion(
    search: Search, settings: SearchSettings, output_directory: Path
) -> StoppingCriterion:
    """Return the remaining limits of the interrupted `search`. Its time counts from when a worker is ready."""
    search_options = {
        **settings.search_options,
        **{name: getattr(search.options, name) for name in MUTABLE_OPTIONS},
    }
    remaining_seconds = read_remaining_seconds(search, settings.time_limit)
    marker_path = output_directory.absolute() / RESUME_MARKER_NAME
    marker_path.unlink(missing_ok=True)
    return StoppingCriterion(search_options, Countdown(remaining_seconds, marker_path=marker_path))


def _reopen_search(
    output_directory: Path,
    settings: SearchSettings,
    earlier_search: Search | None,
    stopping_criterion: StoppingCriterion,
) -> None:
    """Store the new limits, and rename `result.json`, whose presence marks the search as finished."""
    if settings.has_timed_trials:
        write_settings(output_directory, settings)
    if earlier_search and earlier_search.jobs:
        search_options = stopping_criterion.search_options
        earlier_search.change(
            **{name: search_options[name] for name in ("max_trials", "promotions", "budget")}
        )
        record_remaining_seconds(earlier_search, stopping_criterion.countdown)
        earlier_search.save(output_directory / JOURNAL_NAME)
    result_path = output_directory / RESULT_NAME
    if result_path.exists():
        archive_paths = (output_directory / f"result-{number}.json" for number in count(1))
        result_path.rename(next(path for path in archive_paths if not path.exists()))
