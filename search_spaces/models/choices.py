"""The choices of a `ModelSpace`: parsing them from lists and Tune domains, sampling them and serializing them."""

import json
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from search_spaces.config import ConfigSpace, Point
from search_spaces.dimensions import Choice
from search_spaces.domains import get_categorical_options, is_instance_by_name
from search_spaces.models.randomness import seed_global_generators
from search_spaces.option_names import list_option_names
from search_spaces.template import ConfigTemplate


class ChoiceValues(NamedTuple):
    """A value for every choice."""

    point: Point
    """The values of the dimensions."""
    draws: dict[str, Any]
    """The values of the `sample_from` functions."""


class Choices:
    """The compiled form of the `choices` of a `ModelSpace`.

    Attributes:
        space: The `ConfigSpace` of the choices' dimensions.
        has_draws: Whether any choice is a `sample_from` function.
    """

    def __init__(self, choices: Mapping[str, Any]) -> None:
        if not isinstance(choices, Mapping):
            raise TypeError(f"choices must be a dict such as {{'width': [32, 64]}}, got {choices!r}")
        config = _convert_lists_to_domains(dict(choices))
        self._template = ConfigTemplate(config, None)
        space = self._template.space
        if not isinstance(space, ConfigSpace) or space.cells is not None:
            raise ValueError(
                "choices need at least one list of options or Tune domain, and may not hold cells(...)"
            )
        self.space = space
        self.has_draws = any(is_instance_by_name(domain, "Function") for domain in _iterate_domains(config))
        self._labels = {
            name: list_option_names(space.dimensions, name)
            for name, dimension in space.dimensions.items()
            if isinstance(dimension, Choice)
        }

    def complete_values(self, point: Point, rng: np.random.Generator) -> ChoiceValues:
        """Return `point` with the values of the `sample_from` functions, which are seeded from `rng`."""
        if not self.has_draws:
            return ChoiceValues(point, {})
        draws: dict[str, Any] = {}
        with seed_global_generators(int(rng.integers(2**32))):
            self._template.build_config(point, draws)
        # The round trip through JSON gives the values that parsing the cell's string will give.
        return ChoiceValues(point, json.loads(json.dumps(draws, default=_convert_numpy_value)))

    def build_arguments(self, values: ChoiceValues) -> dict[str, Any]:
        """Return the keyword arguments of the user's `build` function for `values`."""
        return self._template.build_config(values.point, dict(values.draws))

    def serialize_values(self, values: ChoiceValues) -> dict[str, Any]:
        """Return the active choices of `values` as JSON data, by flattened names such as "a/b"."""
        dimension_values = {
            name: self._labels[name][value] if name in self._labels else value
            for name, value in values.point.values.items()
            if value is not None
        }
        return dimension_values | dict(sorted(values.draws.items()))

    def deserialize_values(self, serialized: Mapping[str, Any]) -> ChoiceValues:
        """Return the values that `serialize_values` converts to `serialized`, or raise `ValueError`."""
        dimension_values = {
            name: self._deserialize_value(name, serialized[name])
            for name in self.space.dimensions
            if name in serialized
        }
        # Completing the values shows which choices are active.
        rng = np.random.default_rng(0)
        completed = self.complete_values(self.space.complete_point(dimension_values, None, rng), rng)
        expected_names = self.serialize_values(completed).keys()
        for name in expected_names:
            if name not in serialized:
                raise ValueError(f"it has no value for {name}")
        for name in serialized:
            if name not in expected_names:
                raise ValueError(f"{name} is not one of its choices")
        return ChoiceValues(completed.point, {name: serialized[name] for name in completed.draws})

    def _deserialize_value(self, name: str, value: Any) -> Any:
        dimension = self.space.dimensions[name]
        if isinstance(dimension, Choice):
            # Saved searches may also hold an option's label or "#index".
            index_labels = [f"#{index}" for index in range(len(dimension.labels))]
            for labels in (self._labels[name], index_labels, dimension.labels):
                # Compare JSON strings, since 1, 1.0 and True are equal as values.
                label_strings = list(map(json.dumps, labels))
                if label_strings.count(json.dumps(value)) == 1:
                    return label_strings.index(json.dumps(value))
        elif isinstance(value, Real) and dimension.contains(float(value)):
            return dimension.canonicalize(float(value))
        raise ValueError(f"{name} cannot be {value!r}")


def _convert_numpy_value(value: Any) -> Any:
    """Convert a NumPy scalar or array for `json.dumps`, and reject any other value."""
    if not isinstance(value, np.generic | np.ndarray):
        raise TypeError(
            f"a sample_from among the choices must return numbers, strings, lists or dicts, got {value!r}"
        )
    return value.tolist()


def _iterate_domains(node: Any) -> Iterator[Any]:
    options = get_categorical_options(node)
    if options is not None or is_instance_by_name(node, "Domain"):
        yield node
        yield from _iterate_domains(list(options or ()))
    elif isinstance(node, dict | list | tuple):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _iterate_domains(child)


def _convert_lists_to_domains(node: Any) -> Any:
    """Convert each list of constants in `node` to a choice among them. A list that holds domains stays a list."""
    if isinstance(node, dict) and get_categorical_options(node) is None:
        return {name: _convert_lists_to_domains(child) for name, child in node.items()}
    if isinstance(node, list) and any(True for _ in _iterate_domains(node)):
        return list(map(_convert_lists_to_domains, node))
    return {"grid_search": list(node)} if isinstance(node, list | range) else node
