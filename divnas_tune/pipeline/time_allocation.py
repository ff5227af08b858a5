"""Divides a time limit among the trials, the final training and finalization, given the measured speed."""

import math
from dataclasses import replace
from typing import NamedTuple

from divnas_tune.pipeline.settings import SIZE_FACTORS, FinalPlan, SearchSettings
from divnas_tune.training import Dataset
from divnas_tune.training.trial_spec import TrialDurations
from divnas_tune.training.width_scaling import (
    compute_optimal_cost,
    compute_training_seconds,
    estimate_backbone_cost,
)

FULL_TIME_FRACTION = 0.7
"""Of every worker's time, for full trainings. Longer trainings gain more accuracy than more candidates do."""
FINAL_TIME_FRACTION = 0.8
"""Of the time limit, for a final training. The trials then only select its config."""
SELECTION_TIME_FRACTION = 0.45
"""It replaces `FULL_TIME_FRACTION` before a final training, as a fraction of the time that remains for trials."""
MIN_FINAL_SECONDS = 30.0
MIN_SELECTION_SECONDS = 20.0
"""For the trials before a final training, including the start of their workers."""
MIN_FINAL_COST_FACTOR = 2
"""Over tens of epochs, a network of this many times the optimum's cost learns more than further epochs give."""
MAX_FINAL_COST_FACTOR = 4
"""To stay within `MAX_EPOCHS`, the final network may cost this many times the optimum. Further time goes to trials."""
MAX_FINE_TUNING_EPOCHS = 30
BASELINE_TIME_FRACTION = 0.08
"""Of one worker's time, for the baseline."""
SHORT_TIME_FRACTION = 1 / 100
"""Of the time limit, for each short training."""
MIN_SHORT_SECONDS = 1.0
TARGET_FRONT_SIZE = 6
"""The full trainings needed to approximate a Pareto front, if each can have `MIN_FRONT_MEMBER_SECONDS`."""
MIN_FRONT_MEMBER_SECONDS = 10.0
MAX_EPOCHS = 300
"""Time beyond these epochs goes to more full trainings, unless they would be shorter than `MIN_FULL_SECONDS`."""
MIN_FULL_SECONDS = 60.0
SHUTDOWN_SECONDS = 4.0
"""For writing the report and stopping Ray."""
LATENCY_MEASUREMENT_SECONDS = 0.5
"""For measuring the latency of one model."""
TRIAL_STARTUP_SECONDS = 0.3
"""For Tune to start one trial."""
INFERENCE_SPEEDUP = 0.95
"""The speed of inference relative to that of training, which may run in half precision."""


class TimeAllocation(NamedTuple):
    """The result of `allocate_time`."""

    settings: SearchSettings
    """With the trial durations and the networks' compute cost."""
    full_trial_count: int


def estimate_finalization_seconds(settings: SearchSettings, dataset: Dataset) -> float:
    """Return the seconds from the end of the last training of `settings` on `dataset` to the last output file."""
    searched_model_count = TARGET_FRONT_SIZE if settings.trade_off else 1
    model_count = searched_model_count + 1  # One more for the baseline.
    model_costs = [settings.width_scaler.compute_cost] * model_count
    speed = settings.training_speed or math.inf
    if settings.final_plan:
        model_costs[0] = max(SIZE_FACTORS) * compute_final_cost(settings.final_plan, dataset)
        speed = settings.final_plan.speed
    if dataset.backbone:
        # The members of a front halve in cost from one to the next, so together they cost as much as two.
        model_costs = [_estimate_backbone_cost(settings, dataset)] * (3 if settings.trade_off else 2)
    test_seconds = _estimate_inference_seconds(len(dataset.test), sum(model_costs), speed)
    return SHUTDOWN_SECONDS + model_count * LATENCY_MEASUREMENT_SECONDS + test_seconds


def compute_final_cost(plan: FinalPlan, dataset: Dataset) -> float:
    """Return the compute cost of the best network for `plan` that sees at most `MAX_EPOCHS` of `dataset`."""
    optimal_cost = compute_optimal_cost(plan.speed, plan.seconds)
    min_cost = plan.speed * plan.seconds / (MAX_EPOCHS * len(dataset.train))
    return min(max(MIN_FINAL_COST_FACTOR * optimal_cost, min_cost), MAX_FINAL_COST_FACTOR * optimal_cost)


def plan_final_training(
    settings: SearchSettings, dataset: Dataset, seconds: float, speed: float
) -> SearchSettings:
    """Return `settings` with the plan of a final training at `speed`, in a run of `seconds` on `dataset`.

    A new search gets none if that training would be too short. A started search has one only if it began with one.
    """
    seconds = max(seconds, MIN_SHORT_SECONDS)
    if dataset.backbone:
        image_count = MAX_FINE_TUNING_EPOCHS * len(dataset.train)
        max_seconds = image_count * _estimate_backbone_cost(settings, dataset) / speed
    else:
        max_seconds = compute_training_seconds(MAX_FINAL_COST_FACTOR * MAX_EPOCHS * len(dataset.train), speed)
    max_seconds = max(max_seconds, MIN_FULL_SECONDS)
    draft_settings = replace(settings, final_plan=FinalPlan(min(seconds, max_seconds), speed))
    usable_seconds = max(seconds - estimate_finalization_seconds(draft_settings, dataset), MIN_SHORT_SECONDS)
    # The members of a front come from the trials, which then need half of the time.
    fraction = 0.5 if settings.trade_off else FINAL_TIME_FRACTION
    final_seconds = min(fraction * usable_seconds, usable_seconds - MIN_SELECTION_SECONDS, max_seconds)
    plan = FinalPlan(max(final_seconds, MIN_SHORT_SECONDS), speed)
    has_final_training = (
        settings.final_plan if settings.trial_durations else plan.seconds >= MIN_FINAL_SECONDS
    )
    return replace(settings, final_plan=plan if has_final_training else None)


def allocate_time(
    settings: SearchSettings, dataset: Dataset, seconds: float, worker_count: int, max_trials: int | None
) -> TimeAllocation:
    """Plan at most `max_trials` trials on `dataset` for `worker_count` workers, in a run of `seconds`.

    `settings` must have a `training_speed`. If it already has trial durations, the search has started, and it keeps
    its compute cost and its short duration, so that new results are comparable with earlier ones.
    """
    speed = settings.training_speed
    assert speed
    usable_seconds = max(seconds - estimate_finalization_seconds(settings, dataset), MIN_SHORT_SECONDS)
    trial_seconds = usable_seconds
    full_fraction = FULL_TIME_FRACTION
    if settings.final_plan:
        trial_seconds = max(usable_seconds - settings.final_plan.seconds, MIN_SHORT_SECONDS)
        full_fraction = SELECTION_TIME_FRACTION
    total_full_seconds = full_fraction * trial_seconds

    full_trial_count = settings.search_options["promotions"]
    if not full_trial_count:
        max_full_seconds = max(
            MIN_FULL_SECONDS, compute_training_seconds(MAX_EPOCHS * len(dataset.train), speed)
        )
        min_full_count = 2.0 if settings.final_plan else 1.0  # The incumbent and a challenger.
        if settings.trade_off:
            min_full_count = min(
                TARGET_FRONT_SIZE, worker_count * (total_full_seconds // MIN_FRONT_MEMBER_SECONDS)
            )
        full_trials_per_worker = max(
            math.ceil(min_full_count / worker_count), math.ceil(total_full_seconds / max_full_seconds)
        )
        full_trial_count = worker_count * full_trials_per_worker
    if max_trials:
        full_trial_count = min(full_trial_count, max(max_trials // 2, 1))
    full_seconds = total_full_seconds / math.ceil(full_trial_count / worker_count)

    if settings.trial_durations:
        durations = TrialDurations(settings.trial_durations.short, full_seconds)
        return TimeAllocation(replace(settings, trial_durations=durations), full_trial_count)

    width_scaler = replace(settings.width_scaler, compute_cost=compute_optimal_cost(speed, full_seconds))
    settings = replace(settings, width_scaler=width_scaler)
    if max_trials:
        total_short_seconds = (1 - full_fraction) * trial_seconds * worker_count
        short_trial_count = max(max_trials - full_trial_count, 1)
        short_seconds = min(full_seconds / 2, total_short_seconds / short_trial_count - TRIAL_STARTUP_SECONDS)
    else:
        short_seconds = min(SHORT_TIME_FRACTION * usable_seconds, full_seconds / 4)
    validation_seconds = _estimate_inference_seconds(
        len(dataset.validation), width_scaler.compute_cost, speed
    )
    durations = TrialDurations(max(short_seconds, MIN_SHORT_SECONDS, validation_seconds), full_seconds)
    return TimeAllocation(replace(settings, trial_durations=durations), full_trial_count)


def _estimate_inference_seconds(image_count: int, compute_cost: float, training_speed: float) -> float:
    """Return the seconds in which a network of `compute_cost` classifies `image_count` images."""
    return image_count * compute_cost / (INFERENCE_SPEEDUP * training_speed)


def _estimate_backbone_cost(settings: SearchSettings, dataset: Dataset) -> float:
    """Return the highest compute cost of the backbone of `dataset`, at the default resolution of `settings`."""
    assert dataset.backbone and settings.full_recipe.resolution
    return max(
        map(estimate_backbone_cost, dataset.backbone.feature_shapes[settings.full_recipe.resolution].values())
    )
