"""Identifies the network that a trial's config builds, so that a search does not train it under two names."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from divnas_tune.training.recipes import Recipe
from divnas_tune.training.trial_spec import TrialSpec
from divnas_tune.training.width_scaling import MIN_WIDTH, estimate_compute_cost
from search_spaces import parse_cell
from search_spaces.networks import compact
from search_spaces.networks.canonical import canonicalize_wiring


class NetworkKey:
    """Equal for configs that get the same training of the same network under `spec`, at the rung of `config`.

    `cell` is the config's built-in cell or its string, and `config` has the other keys. In the compact
    macro-architecture, many cells compute the same function, and several values of `size` can round to one width.
    Configs of different depths always have different keys. `canonicalize_wiring`'s module states the other limits.

    Attributes:
        canonical_cell: The cell's canonical form in a compact network, and otherwise the cell itself.
    """

    def __init__(self, spec: TrialSpec, cell: Any, config: Mapping[str, Any]) -> None:
        self._spec = spec
        parsed_cell: Any = parse_cell(cell) if isinstance(cell, str) else cell
        self.canonical_cell = parsed_cell
        self._config = {**config, "cell": parsed_cell}
        recipes = (spec.short_recipe, spec.full_recipe)
        preset_name, *other_names = {config.get("preset", recipe.preset) for recipe in recipes}
        if not other_names and (preset := compact.PRESETS.get(preset_name)):
            depth = max(config.get("depth", recipe.depth) or preset.depth for recipe in recipes)
            wiring = canonicalize_wiring(parsed_cell.get_wiring(), depth // max(preset.stage_count, 1))
            self.canonical_cell = compact.CanonicalCell(wiring)
        other_values = sorted(
            (name, repr(value)) for name, value in config.items() if name not in ("cell", "size")
        )
        self._key_without_width: Hashable = (str(self.canonical_cell), *other_values)

    def compute_size(self) -> float:
        """Return the `size` that the rounded width amounts to, which is equal for equal keys."""
        spec = self._spec
        if spec.width_scaler is None:
            return 1.0
        cost = estimate_compute_cost(self.canonical_cell, spec.dataset_shape, self._full_recipe)
        return cost / spec.width_scaler.compute_cost

    @cached_property
    def _full_recipe(self) -> Recipe:
        """The widest full recipe with this network. Scaling is slow, so it is computed only on demand."""
        spec = self._spec
        recipe = spec.build_full_recipe(self._config)
        if spec.width_scaler and not (self._config.get("full") or spec.continues_short_trainings):
            # A short network has half the full width, but at least `MIN_WIDTH`.
            return replace(recipe, width=max(recipe.width or 0, 2 * MIN_WIDTH))
        return recipe

    def __hash__(self) -> int:
        return hash(self._key_without_width)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, NetworkKey) or self._key_without_width != other._key_without_width:
            return False
        return self._full_recipe.width == other._full_recipe.width
