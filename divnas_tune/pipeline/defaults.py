"""Resolves a search request to settings, with defaults that suit the data set and the machine."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from divnas_tune.core.search import Search
from divnas_tune.pipeline.requests import SearchRequest
from divnas_tune.pipeline.settings import SIZE_FACTORS, TIMED_FULL_STEPS, BackboneReference, SearchSettings
from divnas_tune.training import Dataset, Recipe
from divnas_tune.training.data.resolution import scale_image_size
from divnas_tune.training.recipes import (
    RecipePair,
    get_default_family,
    get_default_steps,
    get_default_stride,
    get_family_recipes,
    list_cuts,
    resolve_recipe,
)
from divnas_tune.training.width_scaling import WidthScaler, estimate_compute_cost
from divnas_tune.utils.validation import check_count
from search_spaces import network_cost
from search_spaces.networks.compact import BASELINE_CELL
from search_spaces.networks.factory import STRIDES

DEFAULT_TRIAL_COUNT = 36
PAPER_TRIAL_COUNT = 400
DEFAULT_TIME_LIMIT = 600.0
TINY_IMAGE_TIME_LIMIT = 100.0
TRADE_OFF_SIZE_FACTORS = (0.03, 0.06, 0.12, 0.25)
"""The smaller compute costs that a search with a trade-off tries in addition to `SIZE_FACTORS`."""
DEPTH_CHOICES = (3, 6)
HEAD_CHOICES: dict[str, list[float]] = {"width": [128, 64, 256], "depth": [1, 2]}


def build_settings(
    request: SearchRequest, dataset: Dataset, *, has_gpu: bool, resolutions: Sequence[int] = ()
) -> SearchSettings:
    """Return the settings for `request` on `dataset`. `has_gpu` says whether trials can use a GPU.

    `resolutions` are those to search from scratch, with the default first. A backbone of `dataset` has its own.

    Raises `ValueError` if an option is invalid, or if no cell meets the size limits.
    """
    if request.max_trials is not None:
        check_count("--trials", request.max_trials)
    if request.max_latency_ms is not None and not 0 < request.max_latency_ms < math.inf:
        raise ValueError(f"--max-latency-ms must be a finite number above 0, got {request.max_latency_ms}")
    family = request.recipe_family or get_default_family(dataset, has_gpu and request.time_limit is None)
    resolutions = list(dataset.backbone.graphs) if dataset.backbone else list(resolutions)
    if resolutions == [min(dataset.image_size)] and not dataset.backbone:
        resolutions = []
    recipes = _build_recipes(request, dataset, family, resolutions)
    time_limit = _resolve_time_limit(request, dataset, family)
    has_timed_trials = bool(time_limit) and not (_has_compute_limit(request) or request.steps)
    steps: Sequence[int]
    if request.steps:
        steps = request.steps
    elif has_timed_trials:
        steps = (1, TIMED_FULL_STEPS)
    else:
        steps = tuple(get_default_steps(dataset, recipes.full))
    search_options: dict[str, Any] = {
        "delta": request.delta,
        "budget": request.budget,
        "promotions": request.promotions,
        "predictor": request.predictor,
        "beam": request.beam,
        "seed": request.seed,
        "max_params": request.max_params,
        "max_multiply_adds": request.max_multiply_adds,
        "steps": steps,
        "max_trials": _resolve_max_trials(request, dataset, family, time_limit),
    }
    baseline_recipe = resolve_recipe(dataset, "fast", resolution=recipes.full.resolution)
    baseline_cost = estimate_compute_cost(BASELINE_CELL, dataset.shape, baseline_recipe)
    settings = SearchSettings(
        # The resolved value of `flip` is stored, so that a resumed search does not infer it again.
        dataset_arguments={**request.dataset.to_arguments(), "flip": dataset.flip},
        fingerprint=dataset.fingerprint,
        space_name=request.space_name,
        max_blocks=request.max_blocks,
        search_options=search_options,
        short_recipe=recipes.short,
        full_recipe=recipes.full,
        metric=request.metric,
        trade_off=request.trade_off,
        max_latency_ms=request.max_latency_ms,
        width_scaler=WidthScaler(baseline_cost, request.max_params, request.max_multiply_adds),
        architecture_choices=_build_architecture_choices(request, dataset, recipes.full, resolutions),
        backbone=BackboneReference.create(request.backbone, dataset) if request.backbone else None,
        time_limit=time_limit,
        has_timed_trials=has_timed_trials,
    )
    _validate_settings(settings, dataset)
    return settings


def _has_compute_limit(request: SearchRequest) -> bool:
    """Return whether a budget or a beam schedule determines how much `request` trains."""
    return request.budget is not None or request.beam is not None


def _resolve_time_limit(request: SearchRequest, dataset: Dataset, family: str) -> float | None:
    """Return the requested time limit, or a default one if the fast recipes run without any other limit."""
    if request.time_limit is not None:
        return request.time_limit
    if family != "fast" or _has_compute_limit(request) or request.max_trials or request.steps:
        return None
    return TINY_IMAGE_TIME_LIMIT if dataset.has_tiny_images else DEFAULT_TIME_LIMIT


def _resolve_max_trials(
    request: SearchRequest, dataset: Dataset, family: str, time_limit: float | None
) -> int | None:
    """Return the requested number of trials, or a default one if nothing else ends the search."""
    if request.max_trials:
        return request.max_trials
    if time_limit or _has_compute_limit(request):
        return None
    if family == "paper" and not dataset.has_tiny_images:
        return PAPER_TRIAL_COUNT
    return DEFAULT_TRIAL_COUNT


def _build_recipes(
    request: SearchRequest, dataset: Dataset, family: str, resolutions: list[int]
) -> RecipePair:
    """Return both recipes of `family` at the first of any `resolutions`, with the overrides of `request`."""
    is_balanced = request.metric == "balanced_accuracy"
    resolution = request.resolution or next(iter(resolutions), None)
    family_recipes = get_family_recipes(family, dataset, resolution)
    short_recipe = replace(family_recipes.short, balanced=is_balanced)
    full_recipe = replace(family_recipes.full, balanced=is_balanced)
    if family == "fast" and not dataset.backbone:  # The width scaler sets each network's width.
        short_recipe = replace(short_recipe, width=None)
        full_recipe = replace(full_recipe, width=None)
    elif family != "fast" and request.space_name == "nb201":
        short_recipe = replace(short_recipe, preset="proxy")
        full_recipe = replace(full_recipe, preset="cifar")
    for name, values in request.recipe_overrides.items():
        if len(values) not in (1, 2):
            raise ValueError(f"--{name.replace('_', '-')} takes one value, or two: short,full")
        short_override: dict[str, Any] = {name: values[0]}
        full_override: dict[str, Any] = {name: values[-1]}
        short_recipe = replace(short_recipe, **short_override)
        full_recipe = replace(full_recipe, **full_override)
    return RecipePair(short_recipe, full_recipe)


def _build_architecture_choices(
    request: SearchRequest, dataset: Dataset, full_recipe: Recipe, resolutions: list[int]
) -> dict[str, list[float]]:
    """Return the macro-architecture hyperparameters to search, each with its default value first.

    The paper's beam schedule and its predictors support only cells, so they search none.
    """
    overrides = request.recipe_overrides
    if not full_recipe.is_compact or request.beam or request.predictor != "gp":
        return {}
    resolution_choices: dict[str, list[float]] = (
        {"resolution": [*resolutions]} if len(resolutions) > 1 else {}
    )
    if dataset.backbone:
        cuts = list_cuts(dataset.backbone.feature_shapes[resolutions[0]])
        head_choices: dict[str, list[float]] = {"cut": [*cuts], **resolution_choices, **HEAD_CHOICES}
        return {
            name: values for name, values in head_choices.items() if name not in overrides and len(values) > 1
        }
    if "width" in overrides:
        return {}
    size_factors = list(SIZE_FACTORS)
    if request.trade_off:
        size_factors += TRADE_OFF_SIZE_FACTORS
    choices: dict[str, list[float]] = {"size": sorted(size_factors, key=lambda size: abs(math.log(size)))}

    default_stride = get_default_stride(scale_image_size(dataset.image_size, full_recipe.resolution))
    strides: list[float] = [default_stride]
    if default_stride > 1:
        strides.append(default_stride // 2)
    if (request.trade_off or request.max_latency_ms) and default_stride < STRIDES[-1]:
        strides.append(2 * default_stride)
    if "stride" not in overrides and len(strides) > 1:
        choices["stride"] = strides

    if "depth" not in overrides:
        choices["depth"] = list(DEPTH_CHOICES)
    return choices | resolution_choices


def _validate_settings(settings: SearchSettings, dataset: Dataset) -> None:
    """Raise the `ValueError` that building a network or the search from `settings` would raise later."""
    space = settings.create_cell_space()
    for recipe in (settings.short_recipe, settings.full_recipe):
        network_cost(space.roots()[0], **recipe.get_network_options(dataset))
    Search(space, **settings.build_cell_search_options(dataset))
