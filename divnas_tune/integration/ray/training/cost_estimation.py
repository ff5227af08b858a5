"""Estimates the size, the compute cost and the GPU memory of the built-in trainable's trials before they run."""

import math
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from divnas_tune.core.constraints import Constraints
from divnas_tune.core.search import Search
from divnas_tune.integration.ray.internals import ExperimentSpec
from divnas_tune.integration.ray.result_parsing import drop_null_values
from divnas_tune.integration.ray.training.gpus import check_gpu_share, find_smallest_gpu
from divnas_tune.integration.ray.training.metadata import TrainableMetadata
from divnas_tune.training.memory import compute_usable_memory, estimate_training_memory
from divnas_tune.training.network_key import NetworkKey
from divnas_tune.training.trial_spec import TrialSpec
from divnas_tune.training.width_scaling import estimate_compute_cost
from search_spaces import Choice, ConfigSpace, Point, Space, network_cost
from search_spaces.config import get_cell
from search_spaces.dimensions import Dimension
from search_spaces.networks.layers import Cost
from search_spaces.template import ConfigTemplate

SAMPLE_POINT_COUNT = 64
"""The number of random points that represent the space."""
NETWORK_KEYS = ("cell", "full", "preset", "width", "depth", "stride", "resolution", "cut")
"""The config keys that determine a network's size."""
_INVALID_CONFIG_ERRORS = (KeyError, TypeError, ValueError)
"""An estimate skips a config that raises any of these. Its trial will report the error."""


class _MemoryDemand(NamedTuple):
    """The GPU memory in bytes that a trial requires, also as a fraction of what its `gpu_share` allows."""

    fraction: float
    gpu_share: float
    required_memory: float


class TrialEstimator:
    """Estimates the size, cost and memory of the network that a trial trains, from its config and its resources.

    `metadata` describes the trainable of `experiment`, and `template` converts points to configs. `steps` are the
    rungs, or None in a search without them.
    """

    def __init__(
        self,
        metadata: TrainableMetadata,
        experiment: ExperimentSpec,
        template: ConfigTemplate,
        steps: tuple[int, ...] | None,
    ) -> None:
        if not experiment.has_repeat_indices:
            raise ValueError("with set_index=False every repeat would train with the same seed; leave it out")
        self._metadata = metadata
        self._experiment = experiment
        self._template = template
        self._default_spec = metadata.get_trial_spec(experiment.gpu_share)
        self._rung_configs: list[dict[str, Any]] = [{}]
        if steps:
            self._rung_configs = [{"steps": count, "full": count == steps[-1]} for count in steps]

    def build_search_options(
        self, options: Mapping[str, Any], saved_options: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        """Return the keywords of `Search` that describe the networks, to add to the user's `options`.

        A resumed search keeps the limits in `saved_options` that `options` omit.
        """
        spec = self._default_spec
        added_options: dict[str, Any] = {}
        user_network = options.get("network")
        # Scaled widths differ from cell to cell, so no single network describes them.
        if user_network is None and not (saved_options and spec.width_scaler):
            added_options["network"] = spec.full_recipe.get_network_options(spec.dataset_shape)
        merged_options = {**(saved_options or {}), **options}
        limit_names = [name for name in ("max_params", "max_multiply_adds") if merged_options.get(name)]
        drawn_keys = sorted(self._template.function_names.intersection(NETWORK_KEYS))
        if limit_names and drawn_keys:
            raise ValueError(
                f"{limit_names[0]} cannot be checked, because sample_from draws {drawn_keys[0]!r} after a cell "
                "is chosen; use a domain such as tune.choice for it"
            )
        if limit_names or spec.width_scaler or spec.full_recipe.has_backbone:
            added_options["network_costs"] = lambda point: self._compute_network_costs(point, user_network)
        return added_options

    def build_space(self) -> Space:
        """Return the space of the template, in which points that build the same network count as one.

        They are at distance 0, and only one of them is sampled.
        """
        space = self._template.space
        # Drawn values are unknown when a point is sampled, and could make two of them differ.
        if not self._default_spec.full_recipe.is_compact or self._template.function_names:
            return space
        return space.deduplicated_by(self._compute_network_key).canonicalized_by(self._canonicalize_point)

    def check_gpu_memory(self, search: Search) -> None:
        """Raise ValueError if a trial's share of a GPU is too small for a network that `search` may suggest.

        Trials that ran out of memory would bias the search against large cells.
        """
        if self._metadata.is_gpu_share_checked:
            return
        if not any(map(self._experiment.compute_gpu_share, self._sample_configs(search))):
            return
        gpu = find_smallest_gpu()
        if gpu is None:
            return
        demands: list[_MemoryDemand] = []

        def measure_memory_fraction(point: Any) -> float:
            point_demands = self._list_memory_demands(point, gpu.memory)
            demands.extend(point_demands)
            return max((demand.fraction for demand in point_demands), default=0.0)

        Constraints(search.space, search.options).maximize_over_feasible(measure_memory_fraction)
        if demands:
            peak_demand = max(demands)
            check_gpu_share(peak_demand.gpu_share, gpu, peak_demand.required_memory)

    def build_cost_function(self, search: Search) -> Callable[[Mapping[str, Any]], float | None]:
        """Return a function from a config to its cost, in full trainings of an average feasible cell of `search`."""
        if durations := self._default_spec.seconds:
            unit_seconds = durations.get_seconds(bool(self._rung_configs[-1].get("full")))
            return lambda config: durations.get_seconds(bool(config.get("full"))) / unit_seconds
        rung_count = len(self._rung_configs)
        full_configs = self._sample_configs(search)[rung_count - 1 :: rung_count]
        full_costs = list(filter(None, map(self._estimate_compute_cost, full_configs)))
        if not full_costs:
            return lambda config: None
        unit_cost = fmean(full_costs)
        return lambda config: self._estimate_compute_cost(config) / unit_cost

    def _sample_configs(self, search: Search) -> list[dict[str, Any]]:
        """Return the configs of random feasible points, each at every rung in turn."""
        rng = np.random.default_rng(0)
        sampled_points = [search.space.sample(rng) for _ in range(SAMPLE_POINT_COUNT)]
        points = list(filter(search.is_feasible, sampled_points))
        if not points:
            points = [Constraints(search.space, search.options).find_feasible_cell(search.space.roots())]
        return [config for point in points for config in self._build_configs(point)]

    def _build_configs(self, point: Any) -> list[dict[str, Any]]:
        """Return the config of `point` at each rung, without the values that `sample_from` draws later."""
        config = drop_null_values(self._template.build_partial_config(point, {}))
        return [{**config, **rung_config} for rung_config in self._rung_configs]

    def _get_trial_spec(self, config: Mapping[str, Any]) -> TrialSpec:
        return self._metadata.get_trial_spec(self._experiment.compute_gpu_share(config))

    def _compute_network_key(self, point: Any) -> Hashable:
        """Return the key of `point` at the first rung, where the most points share a network."""
        configs = self._build_configs(point)
        try:
            key = NetworkKey(self._get_trial_spec(configs[-1]), get_cell(point), configs[0])
        except (*_INVALID_CONFIG_ERRORS, AttributeError):
            return str(point)
        return key

    def _canonicalize_point(self, point: Any) -> Any:
        """Return `point` with the cell and the `size` of its network, which its key determines."""
        key = self._compute_network_key(point)
        if not isinstance(key, NetworkKey):
            return point
        space = self._template.space
        if not isinstance(space, ConfigSpace):
            return key.canonical_cell
        values = dict(point.values)
        if dimension := space.dimensions.get("size"):
            with suppress(*_INVALID_CONFIG_ERRORS):
                values["size"] = _convert_size(dimension, key.compute_size())
        return Point(values, key.canonical_cell)

    def _compute_network_costs(self, point: Any, user_network: dict[str, Any] | None) -> list[Cost]:
        try:
            costs = [
                self._get_trial_spec(config).compute_min_cost(config) for config in self._build_configs(point)
            ]
        except _INVALID_CONFIG_ERRORS:
            return []
        if user_network is not None:
            costs.append(network_cost(get_cell(point), **user_network))
        return costs

    def _list_memory_demands(self, point: Any, gpu_memory: float) -> list[_MemoryDemand]:
        """Return the demand of `point` at each rung whose trials request a GPU of `gpu_memory` bytes."""
        demands = []
        for config in self._build_configs(point):
            if gpu_share := self._experiment.compute_gpu_share(config):
                required_memory = self._estimate_gpu_memory(config)
                fraction = required_memory / max(compute_usable_memory(gpu_memory, gpu_share), 1)
                demands.append(_MemoryDemand(fraction, gpu_share, required_memory))
        return demands

    def _estimate_gpu_memory(self, config: Mapping[str, Any]) -> float:
        spec = self._metadata.gpu_spec
        try:
            recipe = spec.build_recipe(config)
            return estimate_training_memory(config["cell"], spec.dataset_shape, recipe, on_gpu=True)
        except _INVALID_CONFIG_ERRORS:
            return 0

    def _estimate_compute_cost(self, config: Mapping[str, Any]) -> float:
        config = drop_null_values(config)
        spec = self._get_trial_spec(config)
        try:
            step_cost = estimate_compute_cost(config["cell"], spec.dataset_shape, spec.build_recipe(config))
            return step_cost * config.get("steps", 1)
        except _INVALID_CONFIG_ERRORS:
            return 0


def _convert_size(dimension: Dimension, size: float) -> float:
    """Return the value of `dimension` for `size`. That of a choice is the index of the nearest on a log scale."""
    if not isinstance(dimension, Choice):
        return size
    options: tuple[Any, ...] = dimension.labels
    return min(range(len(options)), key=lambda index: abs(math.log(options[index] / size)))
