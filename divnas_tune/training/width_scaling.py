"""Chooses a network's width for its training time, without importing torch.

A network's compute cost is the time to train it on one image, in units of forward-pass multiply-adds. A machine's
training speed is the compute cost that it processes per second.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from divnas_tune.training.backbones.backbone import FeatureShape
from divnas_tune.training.data.dataset import DatasetShape
from divnas_tune.training.recipes import Recipe
from search_spaces.networks.factory import compute_activation_sizes, network_cost
from search_spaces.networks.layers import Cost
from search_spaces.space import Cell

MIN_WIDTH = 4
WIDTHS = (MIN_WIDTH, *range(8, 1025, 8))
"""The candidate widths are multiples of 8, because processors handle channels in groups of 8 or 16."""
COST_PER_ACTIVATION = 150
"""Storing and normalizing one activation takes a CPU as long as this many multiply-adds."""
OPTIMAL_COST_PER_IMAGE = 75
"""The approximate ratio of compute cost to images processed in the best network for a fixed training time.

Extra time is therefore best split evenly between a larger network and a longer training, as Hoffmann et al. (2022)
found for language models.
"""


def estimate_compute_cost(cell: Cell | str, dataset_shape: DatasetShape, recipe: Recipe) -> float:
    """Return the compute cost of the network that `recipe` builds from `cell` for a dataset of `dataset_shape`."""
    network_options = recipe.get_network_options(dataset_shape)
    multiply_adds = network_cost(cell, **network_options).multiply_adds
    activation_count = compute_activation_sizes(cell, **network_options).value_count
    cost = multiply_adds + COST_PER_ACTIVATION * activation_count
    if recipe.backbone_learning_rate and (feature_shape := recipe.get_feature_shape(dataset_shape)):
        return cost + estimate_backbone_cost(feature_shape)
    return cost


def estimate_backbone_cost(feature_shape: FeatureShape) -> float:
    """Return the compute cost of training a backbone up to `feature_shape`."""
    return feature_shape.cost.multiply_adds + COST_PER_ACTIVATION * feature_shape.activation_count


def compute_optimal_cost(speed: float, seconds: float) -> float:
    """Return the compute cost of the best network for a training of `seconds` at `speed`.

    A network of cost C processes N = speed * seconds / C images, and the optimum has C = OPTIMAL_COST_PER_IMAGE * N.
    """
    return math.sqrt(OPTIMAL_COST_PER_IMAGE * speed * seconds)


def compute_training_seconds(image_count: float, speed: float) -> float:
    """Return the training time whose best network processes `image_count` images at `speed`."""
    return OPTIMAL_COST_PER_IMAGE * image_count**2 / speed


def round_width_down(max_width: float) -> int:
    """Return the largest of `WIDTHS` that does not exceed `max_width`, or `MIN_WIDTH` if there is none."""
    return max((width for width in WIDTHS if width <= max_width), default=MIN_WIDTH)


@dataclass(frozen=True)
class WidthScaler:
    """Scales every cell's network to the same `compute_cost`, so a cheap cell is wide and an expensive one is narrow.

    `max_params` and `max_multiply_adds` are optional limits on the scaled network.
    """

    compute_cost: float
    max_params: float | None = None
    max_multiply_adds: float | None = None

    def allows_recipe(self, cell: Cell | str, dataset_shape: DatasetShape, recipe: Recipe) -> bool:
        """Return whether the network that `recipe` builds from `cell` for `dataset_shape` meets both limits."""
        if self.max_params is None and self.max_multiply_adds is None:
            return True
        return self.allows_cost(recipe.compute_model_cost(cell, dataset_shape))

    def allows_cost(self, cost: Cost) -> bool:
        """Return whether a network of this `cost` meets both limits."""
        max_params = self.max_params or math.inf
        max_multiply_adds = self.max_multiply_adds or math.inf
        return cost.params <= max_params and cost.multiply_adds <= max_multiply_adds

    def scale_recipe(
        self, cell: Cell | str, dataset_shape: DatasetShape, recipe: Recipe, size: float = 1
    ) -> Recipe:
        """Return `recipe` with the width at which `cell` costs closest to `size * compute_cost` on `dataset_shape`.

        Closeness is measured on a log scale, among the widths that meet the limits. If none does, the width is
        `MIN_WIDTH`.
        """

        def exceeds_limits(width: int) -> bool:
            return not self.allows_recipe(cell, dataset_shape, replace(recipe, width=width))

        @cache
        def compute_log_cost_ratio(width: int) -> float:
            cost = estimate_compute_cost(cell, dataset_shape, replace(recipe, width=width))
            return math.log(cost / (size * self.compute_cost))

        def is_too_wide(width: int) -> bool:
            return exceeds_limits(width) or compute_log_cost_ratio(width) > 0

        upper_index = 2  # Most networks are narrow, so the upper bound is found by doubling.
        while upper_index < len(WIDTHS) and not is_too_wide(WIDTHS[upper_index]):
            upper_index *= 2
        lower_index = upper_index // 2 if upper_index > 2 else 0
        first_too_wide_index = bisect_left(
            WIDTHS, True, lower_index, min(upper_index, len(WIDTHS)), key=is_too_wide
        )
        bracketing_widths = WIDTHS[max(first_too_wide_index - 1, 0) : first_too_wide_index + 1]
        feasible_widths = [width for width in bracketing_widths if not exceeds_limits(width)]
        best_width = min(
            feasible_widths, key=lambda width: abs(compute_log_cost_ratio(width)), default=MIN_WIDTH
        )
        return replace(recipe, width=best_width)


def serialize_width_scaler(scaler: WidthScaler) -> dict[str, Any]:
    """Return `scaler` as the JSON object that settings.json stores under `fit`."""
    return {
        "work": scaler.compute_cost,
        "max_params": scaler.max_params,
        "max_multiply_adds": scaler.max_multiply_adds,
    }


def deserialize_width_scaler(stored: Mapping[str, Any]) -> WidthScaler:
    """Return the scaler that `serialize_width_scaler` wrote as `stored`. Missing limits are None."""
    return WidthScaler(
        compute_cost=stored["work"],
        max_params=stored.get("max_params"),
        max_multiply_adds=stored.get("max_multiply_adds"),
    )
