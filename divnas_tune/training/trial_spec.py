"""The training settings that all trials of one search share. This module does not import torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

from divnas_tune.training.countdown import Countdown
from divnas_tune.training.data.dataset import DatasetShape
from divnas_tune.training.recipes import Recipe, apply_trial_config
from divnas_tune.training.width_scaling import MIN_WIDTH, WidthScaler
from divnas_tune.utils.timed_jobs import fit_duration_to_deadline
from search_spaces import parse_cell
from search_spaces.networks.compact import CanonicalCell
from search_spaces.networks.layers import Cost
from search_spaces.space import Cell

_scale_recipe_cached = lru_cache(maxsize=16384)(WidthScaler.scale_recipe)


class TrialDurations(NamedTuple):
    """The planned seconds of a short and of a full training."""

    short: float
    full: float

    def get_seconds(self, is_full: bool) -> float:
        """Return the duration of a full training if `is_full`, and otherwise that of a short one."""
        return self.full if is_full else self.short


@dataclass(frozen=True)
class TrialSpec:
    """Derives each trial's recipe, duration and score from its config. It holds no images.

    A trial's config has a `cell`, sets `full` for a full training, and may set `size` and any field of `Recipe`.
    """

    dataset_shape: DatasetShape
    short_recipe: Recipe
    full_recipe: Recipe
    seed: int = 0
    seconds: TrialDurations | None = None
    """The durations of timed trainings, whose steps are time intervals. None means that steps are epochs."""
    countdown: Countdown = field(default_factory=Countdown)
    """The time until the last trial must end."""
    width_scaler: WidthScaler | None = None
    """If set, it chooses the full network's width from the config's `size`."""
    should_measure_latency: bool = False
    max_latency_ms: float | None = None
    metric: str = "accuracy"
    best_model_path: str | None = None
    """A model file on shared storage, which every trial overwrites when it has a better model."""
    continues_short_trainings: bool = False
    """Whether a short training has the full network, and a promotion starts from its weights."""
    saves_every_step: bool = True
    """If False, only finished full trainings may replace `best_model_path`, which limits selection bias."""

    def build_full_recipe(self, config: Mapping[str, Any]) -> Recipe:
        """Return the recipe of a full training of `config`, whatever the config's rung."""
        recipe = apply_trial_config(self.full_recipe, config)
        if self.width_scaler is None:
            return recipe
        cell: Any = parse_cell(config["cell"]) if isinstance(config["cell"], str) else config["cell"]
        size = config.get("size", 1)
        if not (recipe.is_compact and hasattr(cell, "get_wiring")) or self.dataset_shape.feature_shapes:
            return self.width_scaler.scale_recipe(cell, self.dataset_shape, recipe, size)
        # A compact network's cost depends only on the cell's operations, so many cells share one cache entry.
        operations = sorted(operation for terms in cell.get_wiring() for _, operation in terms)
        parallel_cell = CanonicalCell(tuple(((1, operation),) for operation in operations))
        return _scale_recipe_cached(self.width_scaler, parallel_cell, self.dataset_shape, recipe, size)

    def count_full_params(self, cell: Cell | str) -> int:
        """Return the parameter count of the full network of `cell`, in the default macro-architecture.

        With a `width_scaler`, an expensive cell gets a narrow network, which may have fewer parameters than the
        network of a cheap cell.
        """
        recipe = self.build_full_recipe({"cell": cell})
        return recipe.compute_model_cost(cell, self.dataset_shape).params

    def build_recipe(self, config: Mapping[str, Any], full_recipe: Recipe | None = None) -> Recipe:
        """Return the recipe for the rung of `config`. `full_recipe` defaults to `build_full_recipe(config)`.

        With a `width_scaler`, a short training has half the width of the full training, as in the paper, unless
        `continues_short_trainings`.
        """
        if full_recipe is None:
            full_recipe = self.build_full_recipe(config)
        if config.get("full") or self.continues_short_trainings:
            return full_recipe
        short_recipe = apply_trial_config(self.short_recipe, config)
        if self.width_scaler is None:
            return short_recipe
        short_recipe = replace(short_recipe, width=max(MIN_WIDTH, (full_recipe.width or 0) // 2))
        if self.width_scaler.allows_recipe(config["cell"], self.dataset_shape, short_recipe):
            return short_recipe
        # A short recipe with a different depth or stride can exceed the limits even at half the width.
        return self.width_scaler.scale_recipe(config["cell"], self.dataset_shape, short_recipe)

    def compute_min_cost(self, config: Mapping[str, Any]) -> Cost:
        """Return the cost of the network for `config`, at `MIN_WIDTH` if a `width_scaler` may reduce its width."""
        base_recipe = self.full_recipe if config.get("full") else self.short_recipe
        recipe = apply_trial_config(base_recipe, config)
        if self.width_scaler is not None:
            recipe = replace(recipe, width=MIN_WIDTH)
        return recipe.compute_model_cost(config["cell"], self.dataset_shape)

    def compute_min_costs(self, config: Mapping[str, Any]) -> list[Cost]:
        """Return `compute_min_cost` for the short and for the full training of `config`."""
        return [self.compute_min_cost({**config, "full": is_full}) for is_full in (False, True)]

    def get_trial_seconds(self, is_full: bool) -> float | None:
        """Return the duration of a training that starts now, or None if trainings are not timed."""
        if self.seconds is None:
            return None
        return fit_duration_to_deadline(
            self.seconds.get_seconds(is_full), self.countdown.get_remaining_seconds(), is_full=is_full
        )

    def compute_score(self, metrics: Mapping[str, float], is_full: bool) -> float:
        """Return the value that the search optimizes, from a training's validation `metrics`.

        If `is_full`, this is `metric`. A short training of a compact network reports `compute_short_score`
        instead, a less noisy proxy, unless `metric` is the loss.
        """
        if is_full or self.metric == "loss" or not self.short_recipe.is_compact:
            return metrics[self.metric]
        return compute_short_score(metrics[self.metric], metrics["loss"])


def compute_short_score(accuracy: float, loss: float) -> float:
    """Return the mean of `accuracy` and exp(-`loss`), the geometric mean of the true class's probability.

    Accuracy ranks short trainings best, but it has ties and it saturates. The probability does neither.
    """
    return (accuracy + math.exp(-loss)) / 2


def get_signed_metric(metrics: Mapping[str, Any], metric: str) -> float:
    """Return the value of `metric` in `metrics`, negated if it is the loss, so that higher is always better."""
    if metric == "loss":
        return -metrics[metric]
    return metrics[metric]


def compute_ranking_key(metrics: Mapping[str, Any], metric: str) -> tuple[float, float]:
    """Return a key that is higher for the better of two models' validation `metrics`. The loss breaks a tie."""
    return get_signed_metric(metrics, metric), -metrics.get("loss", math.inf)
