"""The baseline CNN, which measures a machine's training speed and gives a search a result to beat."""

import math
from dataclasses import replace

import numpy as np
import torch

from divnas_tune.training.data.cache import ImageCache
from divnas_tune.training.data.dataset import Dataset
from divnas_tune.training.export.latency import enforce_latency_limit
from divnas_tune.training.recipes import Recipe, resolve_recipe
from divnas_tune.training.trainer import train
from divnas_tune.training.width_scaling import WidthScaler, compute_optimal_cost, estimate_compute_cost
from search_spaces.networks.compact import BASELINE_CELL

UPDATES_PER_MEASURED_EPOCH = 3
MAX_MEASUREMENTS = 3
MAX_MEASURED_RESOLUTION = 64
MAX_COST_EXTRAPOLATION = 4
"""A measurement is accepted if the best network's compute cost is below this multiple of the measured network's."""


def measure_training_speed(data: Dataset, seconds: float, device: torch.device) -> float:
    """Return the compute cost that `device` processes per second when it trains on `data`.

    A small network underuses a GPU, so the measurement is repeated with wider networks until their size suits a
    training of `seconds`.
    """
    data = replace(data, backbone=None, cache=ImageCache(max_memory=math.inf))
    recipe = resolve_recipe(data, "fast", resolution=min(*data.image_size, MAX_MEASURED_RESOLUTION))
    sample_size = min(len(data.train), UPDATES_PER_MEASURED_EPOCH * recipe.batch_size)
    sample = data.train.take(np.arange(sample_size))
    sample_data = replace(data, train=sample, validation=sample.take(np.arange(2)))
    target_cost = estimate_compute_cost(BASELINE_CELL, data.shape, recipe)
    for _ in range(MAX_MEASUREMENTS):
        scaled_recipe = WidthScaler(target_cost).scale_recipe(BASELINE_CELL, data.shape, recipe)
        training = train(BASELINE_CELL, sample_data, steps=3, recipe=scaled_recipe, device=device)
        images_per_second = max(metrics["images_per_second"] for metrics in training)
        speed = images_per_second * estimate_compute_cost(BASELINE_CELL, data.shape, scaled_recipe)
        optimal_cost = compute_optimal_cost(speed, seconds)
        if optimal_cost < MAX_COST_EXTRAPOLATION * target_cost:
            break
        target_cost = optimal_cost
    return speed


def build_baseline_recipe(
    data: Dataset, recipe: Recipe, width_scaler: WidthScaler, max_latency_ms: float | None
) -> Recipe:
    """Return `recipe` with the baseline CNN's width on `data`, as `width_scaler` and `max_latency_ms` allow."""
    can_scale = not recipe.has_backbone
    if can_scale:
        recipe = width_scaler.scale_recipe(BASELINE_CELL, data.shape, recipe)
    if not max_latency_ms:
        return recipe
    return enforce_latency_limit(BASELINE_CELL, data, recipe, max_latency_ms, can_scale).recipe
