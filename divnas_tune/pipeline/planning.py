"""Fits the settings of a search to the cluster and to the time, and plans the limits of one run."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from divnas_tune.core.search import Search
from divnas_tune.pipeline.baseline import measure_trial_speed
from divnas_tune.pipeline.defaults import build_settings
from divnas_tune.pipeline.reporting import Reporter
from divnas_tune.pipeline.requests import SearchRequest
from divnas_tune.pipeline.resolutions import attach_backbone_for_time, list_scratch_resolutions
from divnas_tune.pipeline.resources import (
    TrialResources,
    allocate_trial_resources,
    find_trial_gpu,
    fit_batch_size_to_gpu,
)
from divnas_tune.pipeline.runner import StoppingCriterion
from divnas_tune.pipeline.settings import SearchSettings
from divnas_tune.pipeline.time_allocation import (
    FULL_TIME_FRACTION,
    allocate_time,
    estimate_finalization_seconds,
    plan_final_training,
)
from divnas_tune.training import Dataset
from divnas_tune.training.countdown import Countdown
from search_spaces.pnas.cell import MAX_BLOCKS

if TYPE_CHECKING:
    from divnas_tune.training.backbones.capture import BackboneSource

MIN_BLOCK_LIMIT = 2


class RunPlan(NamedTuple):
    """The settings and the limits of one run."""

    settings: SearchSettings
    stopping_criterion: StoppingCriterion


def fit_settings_to_cluster(
    request: SearchRequest, dataset: Dataset, reporter: Reporter
) -> tuple[SearchSettings, TrialResources]:
    """Return the settings for the connected cluster's GPUs and measured speed, and the resources of each trial."""
    gpu = find_trial_gpu(request.resources, reporter)
    settings = build_settings(request, dataset, has_gpu=bool(gpu or request.resources.gpus_per_trial))
    if gpu and "batch_size" not in request.recipe_overrides:
        fitted_settings = fit_batch_size_to_gpu(settings, dataset, gpu)
        if fitted_settings != settings:
            batch_size = fitted_settings.full_recipe.batch_size
            reporter.show_message(f"The batch size is reduced to {batch_size} images, to fit the {gpu.name}.")
        settings = fitted_settings
    resources = allocate_trial_resources(request.resources, dataset, settings, gpu)
    if settings.time_limit or settings.max_latency_ms:
        training_seconds = FULL_TIME_FRACTION * (settings.time_limit or 1)
        speed = measure_trial_speed(settings, dataset, resources.per_trial, training_seconds)
        settings = replace(settings, training_speed=speed)
    return settings, resources


def fit_search_to_time(
    request: SearchRequest,
    settings: SearchSettings,
    dataset: Dataset,
    backbone: BackboneSource | None,
    resources: TrialResources,
    deadline: float,
) -> tuple[SearchSettings, Dataset]:
    """Return `settings` with the space that suits the time until `deadline`, and `dataset` with its `backbone`."""
    if backbone and not request.resolution:
        dataset = attach_backbone_for_time(
            dataset,
            backbone,
            speed=(settings.training_speed or math.inf) * resources.final_speedup,
            seconds=deadline - time.time(),
            is_size_relevant=request.is_size_relevant,
        )
        settings = _rebuild_settings(request, settings, dataset)
    if not settings.has_timed_trials:
        return settings, dataset
    draft = plan_run(settings, dataset, resources, None, deadline, request.max_trials).settings
    if settings.scales_widths and not (request.resolution or request.dataset.image_size):
        resolutions = list_scratch_resolutions(
            dataset, draft.width_scaler.compute_cost, is_size_relevant=request.is_size_relevant
        )
        settings = _rebuild_settings(request, settings, dataset, resolutions)
    if draft.final_plan and settings.space_name == "pnas" and settings.max_blocks is None:
        # Each worker has time for about ten short trainings, which is what one more block needs to be explored.
        settings = replace(settings, max_blocks=min(max(resources.worker_count, MIN_BLOCK_LIMIT), MAX_BLOCKS))
    return settings, dataset


def _rebuild_settings(
    request: SearchRequest, settings: SearchSettings, dataset: Dataset, resolutions: Sequence[int] = ()
) -> SearchSettings:
    """Return the settings for `request` at `resolutions`, with what `settings` has learned about the cluster."""
    recipes = (settings.short_recipe, settings.full_recipe)
    fitted_values = {
        name: [getattr(recipe, name) for recipe in recipes] for name in ("batch_size", "learning_rate")
    }
    request = replace(request, recipe_overrides={**request.recipe_overrides, **fitted_values})
    rebuilt_settings = build_settings(request, dataset, has_gpu=False, resolutions=resolutions)
    return replace(rebuilt_settings, training_speed=settings.training_speed)


def _is_final_training_useful(settings: SearchSettings, resources: TrialResources) -> bool:
    """Return whether one long training after the trials is a better use of the time than more full trainings."""
    if settings.backbone:
        return True
    is_prescribed = settings.search_options["promotions"] or settings.search_options["max_trials"]
    can_use_most_workers = 2 * resources.final_speedup >= resources.worker_count
    return (
        settings.full_recipe.is_compact and can_use_most_workers and not (settings.trade_off or is_prescribed)
    )


def plan_run(
    settings: SearchSettings,
    dataset: Dataset,
    resources: TrialResources,
    earlier_search: Search | None,
    deadline: float,
    trial_count: int | None,
) -> RunPlan:
    """Plan a run that adds at most `trial_count` results to `earlier_search`, and ends at the time `deadline`."""
    results = earlier_search.results if earlier_search else ()
    finished_full_count = sum(result.job.steps == settings.full_steps for result in results)
    max_trials = None
    if trial_count:
        max_trials = max(len(results) + trial_count, earlier_search.trial_count if earlier_search else 0)
    search_options = {**settings.search_options, "max_trials": max_trials}

    new_full_count = 0
    final_seconds = 0.0
    if settings.has_timed_trials and deadline < math.inf:
        if settings.training_speed and (
            settings.final_plan or _is_final_training_useful(settings, resources)
        ):
            final_speed = settings.training_speed * resources.final_speedup
            settings = plan_final_training(settings, dataset, deadline - time.time(), final_speed)
            final_seconds = settings.final_plan.seconds if settings.final_plan else 0.0
        settings, new_full_count = allocate_time(
            settings, dataset, deadline - time.time(), resources.worker_count, trial_count
        )
    elif earlier_search and results:
        search_options["budget"] = None
        if earlier_search.options.promotions:  # The new trials keep the earlier fraction of full trainings.
            new_full_count = max(1, round((trial_count or len(results)) * finished_full_count / len(results)))
    if new_full_count:
        search_options["promotions"] = finished_full_count + new_full_count

    now = time.time()
    end_time = deadline - estimate_finalization_seconds(settings, dataset)
    countdown = Countdown(end_time - final_seconds - now, now)
    return RunPlan(
        settings, StoppingCriterion(search_options, countdown, end_time if final_seconds else None)
    )
