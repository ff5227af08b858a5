"""Resolves a training request to a data set and a `TrainingSpec`."""

import math
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from divnas_tune.pipeline.cells import resolve_cell
from divnas_tune.pipeline.evaluation import ModelEntry
from divnas_tune.pipeline.migrations import (
    FingerprintedDataset,
    load_versioned_dataset,
    supports_dataset_arguments,
)
from divnas_tune.pipeline.output_directory import read_output_file
from divnas_tune.pipeline.requests import TrainRequest
from divnas_tune.pipeline.resolutions import attach_backbone_for_time, list_scratch_resolutions
from divnas_tune.pipeline.serialization import read_settings, read_training_spec
from divnas_tune.pipeline.settings import (
    TIMED_FULL_STEPS,
    BackboneReference,
    FinalPlan,
    SearchSettings,
    TrainingSpec,
)
from divnas_tune.pipeline.time_allocation import compute_final_cost
from divnas_tune.training import Dataset, Recipe, attach_backbone
from divnas_tune.training.backbones.attachment import load_backbone
from divnas_tune.training.baseline import measure_training_speed
from divnas_tune.training.recipes import (
    get_default_family,
    get_default_steps,
    get_family_recipes,
    resolve_recipe,
)
from divnas_tune.training.regularization import build_long_recipe
from divnas_tune.training.width_scaling import WidthScaler
from divnas_tune.utils.files import RESULT_NAME, SETTINGS_NAME, TRAINING_NAME, get_format_version
from divnas_tune.utils.validation import check_count
from search_spaces import NB201Cell, network_cost
from search_spaces.networks.compact import BASELINE_CELL
from search_spaces.space import BuiltinCell

MOBILE_STEPS = 250
"""The default epochs of the mobile preset."""


class ResolvedTraining(NamedTuple):
    """The result of `resolve_training`."""

    dataset: Dataset
    spec: TrainingSpec


def resolve_training(
    request: TrainRequest, unfinished_spec: TrainingSpec | None, *, device: torch.device
) -> ResolvedTraining:
    """Load the data set of `request`, and resolve its defaults for a training on `device`.

    A setting that `request` omits comes from `unfinished_spec`, the interrupted training in its output directory, or
    else from the search that `request.cell` names, or else from the data set.
    """
    format_version = unfinished_spec.format_version if unfinished_spec else get_format_version(TRAINING_NAME)
    # The paper's networks cannot be built from the baseline's cell.
    cell = resolve_cell(request.cell, exclude_baseline=request.recipe_name not in (None, "fast"))
    source_directory = Path(request.cell).expanduser()
    search_settings = None
    if request.dataset.source is None and os.path.exists(source_directory / SETTINGS_NAME):
        search_settings = read_settings(source_directory)
    dataset, fingerprint = _load_dataset(request, search_settings, format_version)

    best_entry: ModelEntry = {}
    if source_directory.is_dir():
        best_entry = read_output_file(source_directory, RESULT_NAME)["best"]
    resolution = request.recipe_overrides.get("resolution")
    if resolution is not None:
        check_count("--resolution", resolution)
    dataset, backbone = _attach_backbone(request, dataset, unfinished_spec, best_entry, device)

    inherited_steps = None
    if request.recipe_name:
        recipe = resolve_recipe(dataset, request.recipe_name, resolution=resolution)
    elif unfinished_spec:
        recipe = unfinished_spec.recipe
        inherited_steps = unfinished_spec.steps
    else:
        recipe = _build_default_recipe(dataset, cell, best_entry, search_settings, device, resolution)
        if backbone or (search_settings and search_settings.final_plan):
            recipe = build_long_recipe(
                recipe, dataset, search_settings.metric if search_settings else "accuracy"
            )
        elif request.time_limit and recipe.is_compact and not best_entry:
            recipe = _fit_recipe_to_time(request, cell, dataset, device)
        # The epochs of a frozen head would be far too many for fine-tuning.
        if search_settings and not backbone:
            inherited_steps = math.ceil(best_entry.get("epochs") or best_entry["steps"])
    recipe = resolve_recipe(dataset, recipe, **request.recipe_overrides)
    network_cost(cell, **recipe.get_network_options(dataset))  # This rejects a network that cannot be built.

    spec = TrainingSpec(
        cell_string=str(cell),
        fingerprint=fingerprint,
        recipe=recipe,
        steps=check_count("--steps", _resolve_steps(request, dataset, recipe, inherited_steps)),
        seed=check_count("--seed", request.seed, 0),
        is_timed=bool(request.time_limit),
        format_version=format_version,
        backbone=backbone,
    )
    return ResolvedTraining(dataset, spec)


def _load_dataset(
    request: TrainRequest, search_settings: SearchSettings | None, format_version: int
) -> FingerprintedDataset:
    """Load the data set as a `training.json` of `format_version` does. The default is that of `search_settings`."""
    arguments = request.dataset.to_arguments()
    if not supports_dataset_arguments(arguments, format_version):
        raise ValueError(
            f"{request.output_directory} contains an unfinished training with other settings; "
            "repeat them, or choose another --out"
        )
    if search_settings:
        search_dataset = search_settings.load_dataset(arguments["root"])  # It verifies the fingerprint.
        explicit_arguments = {key: value for key, value in arguments.items() if value is not None}
        if explicit_arguments.keys() <= {"root"} and format_version == search_settings.format_version:
            return FingerprintedDataset(search_dataset, search_settings.fingerprint)
        arguments = {**search_settings.dataset_arguments, **explicit_arguments}
    elif not request.dataset.source:
        raise ValueError("specify the data set to train on, such as --dataset digits")
    return load_versioned_dataset(arguments, format_version)


def _build_default_recipe(
    dataset: Dataset,
    cell: BuiltinCell,
    best_entry: ModelEntry,
    search_settings: SearchSettings | None,
    device: torch.device,
    resolution: int | None,
) -> Recipe:
    """Return the recipe for `cell`, which is that of the model `best_entry` unless the entry is empty.

    A compact model keeps its macro-architecture, except for the stride and the resolution on a data set other than
    its search's. `resolution` is the one that the user gives.
    """
    architecture = dict(best_entry.get("network", {}))
    if dataset.backbone:
        recipe = resolve_recipe(
            dataset, "fast", balanced=search_settings and search_settings.full_recipe.balanced
        )
        return replace(recipe, **architecture) if "backbone" in best_entry else recipe
    is_compact = architecture.get("preset") == "compact"
    if search_settings and cell != BASELINE_CELL:
        recipe = search_settings.full_recipe
    elif is_compact or cell == BASELINE_CELL:
        is_balanced = search_settings.full_recipe.balanced if search_settings else None
        recipe = resolve_recipe(dataset, "fast", balanced=is_balanced, resolution=resolution)
    else:
        family = get_default_family(dataset, has_gpu=device.type == "cuda")
        recipe = get_family_recipes(family, dataset, resolution).full
        if isinstance(cell, NB201Cell) and recipe.preset == "mobile":
            recipe = replace(recipe, preset="cifar")
    if not is_compact:
        return recipe
    if search_settings is None:
        architecture |= {"stride": recipe.stride, "resolution": recipe.resolution}
    return replace(recipe, **architecture)


def _fit_recipe_to_time(
    request: TrainRequest, cell: BuiltinCell, dataset: Dataset, device: torch.device
) -> Recipe:
    """Return the recipe that a search would give a final training of `cell` with the time of `request`."""
    seconds = _get_remaining_seconds(request)
    compute_cost = compute_final_cost(
        FinalPlan(seconds, measure_training_speed(dataset, seconds, device)), dataset
    )
    resolution = request.recipe_overrides.get("resolution")
    if not (resolution or request.dataset.image_size):
        resolution = list_scratch_resolutions(dataset, compute_cost, is_size_relevant=False)[0]
    overrides = {
        **request.recipe_overrides,
        "resolution": None if resolution == min(dataset.image_size) else resolution,
    }
    recipe = resolve_recipe(dataset, "fast", **overrides)
    return build_long_recipe(WidthScaler(compute_cost).scale_recipe(cell, dataset.shape, recipe), dataset)


def _get_remaining_seconds(request: TrainRequest) -> float:
    return max(request.started_at + (request.time_limit or math.inf) - time.time(), 1)


def _attach_backbone(
    request: TrainRequest,
    dataset: Dataset,
    unfinished_spec: TrainingSpec | None,
    best_entry: ModelEntry,
    device: torch.device,
) -> tuple[Dataset, BackboneReference | None]:
    """Return `dataset` with the backbone that `request` names, or else that of the model `best_entry`, if any."""
    resolution = request.recipe_overrides.get("resolution")
    if unfinished_spec and unfinished_spec.backbone:
        resolution = resolution or unfinished_spec.recipe.resolution
    if "backbone" in best_entry:
        resolution = resolution or best_entry["network"]["resolution"]
    if request.backbone:
        source = load_backbone(request.backbone, dataset)
        if resolution or not request.time_limit:
            dataset = attach_backbone(dataset, source, [resolution] if resolution else None)
        else:
            seconds = _get_remaining_seconds(request)
            speed = measure_training_speed(dataset, seconds, device)
            dataset = attach_backbone_for_time(
                dataset, source, speed=speed, seconds=seconds, resolution_count=1
            )
        return dataset, BackboneReference.create(request.backbone, dataset)
    if "backbone" not in best_entry or request.recipe_name not in (None, "fast"):
        return dataset, None
    directory = Path(request.cell).expanduser()
    is_search = (directory / SETTINGS_NAME).exists()
    reference = (read_settings(directory) if is_search else read_training_spec(directory)).backbone
    assert reference and resolution
    return reference.attach(dataset, [resolution]), reference


def _resolve_steps(
    request: TrainRequest, dataset: Dataset, recipe: Recipe, inherited_steps: int | None
) -> int:
    """Return the steps that `request` sets, or else `inherited_steps`, or else the default of `recipe`."""
    if request.time_limit:
        return TIMED_FULL_STEPS
    if request.steps is not None:
        return request.steps
    if inherited_steps:
        return inherited_steps
    if recipe.preset == "mobile":
        return MOBILE_STEPS
    default_steps = get_default_steps(dataset, recipe)
    return default_steps.short if request.recipe_name == "proxy" else default_steps.full
