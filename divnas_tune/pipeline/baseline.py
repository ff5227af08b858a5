"""The two Ray tasks of the baseline: measuring the training speed, and training it for comparison.

The baseline is a plain CNN, or on a backbone the best linear head.
Each task reserves the resources of one trial. Only its worker imports torch.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import ray

from divnas_tune.pipeline.settings import SearchSettings
from divnas_tune.pipeline.tasks import submit_task
from divnas_tune.training import Dataset, Recipe
from divnas_tune.training.recipes import get_default_steps, resolve_recipe
from divnas_tune.training.width_scaling import compute_optimal_cost
from divnas_tune.utils.files import BASELINE_NAME, MODEL_NAME
from search_spaces.networks.compact import BASELINE_CELL


def measure_trial_speed(
    settings: SearchSettings, dataset: Dataset, resources: dict[str, float], training_seconds: float
) -> float:
    """Return the compute cost per second of a trial with `resources`, for a training of `training_seconds`.

    Raises `ValueError` if no network could meet the latency limit of `settings`.
    """
    speed_task = submit_task(_measure_speed, resources, settings, dataset.drop_test_split(), training_seconds)
    # This imports torch, which the final evaluation needs, while the driver would otherwise be idle.
    from divnas_tune.training.export.latency import LatencyLimitError

    try:
        return ray.get(speed_task)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, LatencyLimitError):
            raise ValueError(f"even the baseline CNN exceeds --max-latency-ms: {error.cause}") from None
        raise RuntimeError(f"the baseline CNN failed to train: {error.cause}") from error


def start_baseline_training(
    output_directory: Path,
    settings: SearchSettings,
    dataset: Dataset,
    resources: dict[str, float],
    training_seconds: float | None,
) -> ray.ObjectRef:
    """Start a task that trains the baseline for `training_seconds`, or by epochs if that is None.

    The task saves the model in `output_directory`, unless it diverges or violates a limit of `settings`.
    """
    return submit_task(
        _train_baseline,
        resources,
        output_directory.absolute(),
        settings,
        dataset.drop_test_split(),
        training_seconds,
    )


def _list_baseline_recipes(settings: SearchSettings, dataset: Dataset) -> list[Recipe]:
    """Return the CNN's recipe, or a linear head's for each resolution and each of the last two cuts."""
    resolve = partial(resolve_recipe, dataset, balanced=settings.full_recipe.balanced)
    if dataset.backbone is None:
        return [resolve("fast", resolution=settings.full_recipe.resolution)]
    feature_shapes = dataset.backbone.feature_shapes
    is_cut_fixed = "cut" not in settings.architecture_choices
    return [
        resolve("linear", resolution=resolution, cut=cut)
        for resolution in settings.list_resolutions()
        for cut in ([settings.full_recipe.cut] if is_cut_fixed else sorted(feature_shapes[resolution])[-2:])
    ]


def _measure_speed(
    resources: dict[str, float], settings: SearchSettings, dataset: Dataset, training_seconds: float
) -> float:
    from divnas_tune.integration.ray.training.trial import apply_resource_limits
    from divnas_tune.training.baseline import build_baseline_recipe, measure_training_speed

    device = apply_resource_limits(resources)
    if not dataset.backbone:
        [recipe] = _list_baseline_recipes(settings, dataset)
        # The largest stride gives the fastest network, so this raises LatencyLimitError if none can be fast enough.
        max_stride = int(max(settings.architecture_choices.get("stride", [recipe.stride or 1])))
        recipe = replace(recipe, stride=max_stride, resolution=min(settings.list_resolutions(), default=None))
        build_baseline_recipe(dataset, recipe, settings.width_scaler, settings.max_latency_ms)
    return measure_training_speed(dataset, training_seconds, device) * (resources["GPU"] or 1)


def _train_baseline(
    resources: dict[str, float],
    output_directory: Path,
    settings: SearchSettings,
    dataset: Dataset,
    training_seconds: float | None,
) -> None:
    from divnas_tune.integration.ray.training.trial import apply_resource_limits
    from divnas_tune.training import train
    from divnas_tune.training.baseline import build_baseline_recipe
    from divnas_tune.training.export.latency import LatencyLimitError

    device = apply_resource_limits(resources)
    width_scaler = settings.width_scaler
    if training_seconds and settings.training_speed:
        compute_cost = compute_optimal_cost(settings.training_speed, training_seconds)
        width_scaler = replace(width_scaler, compute_cost=compute_cost)
    recipes = []
    for recipe in _list_baseline_recipes(settings, dataset):
        with suppress(LatencyLimitError):
            recipes.append(build_baseline_recipe(dataset, recipe, width_scaler, settings.max_latency_ms))
    recipes = [
        recipe for recipe in recipes if width_scaler.allows_recipe(BASELINE_CELL, dataset.shape, recipe)
    ]
    for recipe in recipes:
        epochs = min(settings.full_steps, get_default_steps(dataset, recipe).full)
        training = train(
            BASELINE_CELL,
            dataset,
            steps=1 if training_seconds else epochs,
            seconds=training_seconds / len(recipes) if training_seconds else None,
            recipe=recipe,
            seed=settings.search_options["seed"],
            device=device,
        )
        list(training)
        for file_name in (BASELINE_NAME, MODEL_NAME):
            training.model.save_if_best(str(output_directory / file_name), settings.metric)
