"""Conversion of a Tune parameter space to a `Space`, and between that space's points and trial configs."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from search_spaces.config import ConfigSpace, get_cell
from search_spaces.config_tree import Placeholder, get_children, has_placeholders, join_name, map_children
from search_spaces.dimensions import Choice, Condition, Dimension, get_label
from search_spaces.domains import convert_numeric_domain, get_categorical_options, is_instance_by_name
from search_spaces.guarded_config import UnsampledValue, guard_config, unguard_config
from search_spaces.migrations import migrate_state, resolve_stored_class
from search_spaces.models.randomness import seed_global_generators
from search_spaces.pnas.cell import PNASSpace
from search_spaces.space import Space

_MISSING = object()
_CELL_KEY = ""
"""The key of the cell among the values that are extracted from a config. No dimension has this name."""
_SCALAR_TYPES = (str, int, float, bool, type(None))


@dataclass(frozen=True)
class _Slot(Placeholder):
    """A config entry that each trial fills from a dimension, from the cell or from a `sample_from` function."""

    name: str
    domain: Any
    """The Tune domain or Optuna distribution, or the `Space` if the slot holds the cell."""
    options: tuple[Any, ...] = ()
    """The compiled options of a categorical domain, which may contain further slots."""


@dataclass(frozen=True)
class _Extraction:
    """The input and output of one pass that extracts the slots' values from a config."""

    config: Mapping[str, Any]
    """The whole config, in which flattened names such as "a/b" are looked up."""
    is_strict: bool
    """Whether every active dimension must have a value. If not, the config may hold no unknown keys."""
    values: dict[str, Any] = field(default_factory=dict)


class ConfigTemplate:
    """A Tune parameter space `config`, compiled to a tree of constants and slots.

    `cells` is the space that was passed to the searcher, if any. Its cell goes under the key "cell" unless `config`
    has a `cells(...)` domain. With neither dimensions nor cells, the space is `PNASSpace()`.

    Attributes:
        space: The space to search.
        function_names: The flattened names of the `sample_from` functions. Their values are called draws.
        top_level_keys: The keys of `config`.
        searched_paths: The key paths of the entries that a suggestion sets.
        has_domains: Whether `config` has any domain.
        has_hyperparameters: Whether `space` has any dimension besides the cell.
    """

    def __init__(self, config: Mapping[str, Any], cells: Space | None) -> None:
        self._cells: Space | None = None
        self._dimensions: dict[str, Dimension] = {}
        self.function_names: set[str] = set()
        self._tree = self._compile_node(dict(config), "", None)
        self.top_level_keys = set(config)
        self.has_domains = has_placeholders(self._tree)
        if self._cells is not None and cells is not None and repr(cells) != repr(self._cells):
            raise ValueError(
                f"the searcher has space={cells!r} but the config has {self._cells!r}; give only one"
            )
        if self._cells is None and (cells is not None or not self._dimensions):
            self._add_cell_slot(PNASSpace() if cells is None else cells)
        self.has_hyperparameters = bool(self._dimensions)
        self.space: Space
        if self._cells and not self._dimensions:
            self.space = self._cells
        else:
            self.space = ConfigSpace(self._dimensions, cells=self._cells)
        self.searched_paths = list(_iterate_searched_paths(self._tree, ()))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrate_state("ConfigTemplate", state))

    @property
    def cell_name(self) -> str | None:
        """The flattened name of the config entry that holds the cell, or None in a space without cells."""
        return next((slot.name for slot in _list_slots(self._tree) if isinstance(slot.domain, Space)), None)

    def list_constants(self) -> dict[str, Any]:
        """Return the config's fixed values by name, with the options of choices that no label describes."""
        return dict(_iterate_constants(self._tree, ""))

    def build_partial_config(self, point: Any, draws: dict[str, Any]) -> dict[str, Any]:
        """Return the config of `point` without calling `sample_from`: a value that `draws` lacks is None."""
        unsampled_slots = _list_slots(self._fill_slots(self._tree, point, draws))
        defaults = dict.fromkeys(slot.name for slot in unsampled_slots)
        return self._fill_slots(self._tree, point, {**defaults, **draws})

    def build_config(
        self, point: Any, draws: dict[str, Any], seeds: tuple[int, int] | None = None
    ) -> dict[str, Any]:
        """Return the complete config of `point`.

        `draws` holds the values of the `sample_from` functions, and missing ones are sampled and added to it. With
        `seeds` for Python's and NumPy's global generators, a draw does not depend on which others are made.
        """
        pending_slots = _list_slots(self._fill_slots(self._tree, point, draws))
        while pending_slots:
            blocked_slots = []
            for slot in pending_slots:
                try:
                    partial_config = self._fill_slots(self._tree, point, {**draws, slot.name: None})
                    with _seed_generators(slot.name, seeds):
                        draw = slot.domain.sample(config=guard_config(partial_config))
                        draws[slot.name] = unguard_config(draw)
                except UnsampledValue:
                    blocked_slots.append(slot)
            if len(blocked_slots) == len(pending_slots):
                names = ", ".join(slot.name for slot in blocked_slots)
                raise ValueError(f"the sample_from functions of {names} wait on each other")
            pending_slots = blocked_slots
        return self._fill_slots(self._tree, point, draws)

    def extract_suggestion(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return only the searched entries of `config`. Tune merges the constants back in."""
        suggestion: dict[str, Any] = {}
        for *parent_keys, key in self.searched_paths:
            source = config
            target = suggestion
            for parent_key in parent_keys:
                source = source[parent_key]
                target = target.setdefault(parent_key, {})
            target[key] = source[key]
        return suggestion

    def extract_point(self, config: Mapping[str, Any], rng: np.random.Generator | None = None) -> Any:
        """Return the point of `config`, which is nested or has flattened keys such as "a/b".

        Missing values are sampled with `rng`. Without `rng`, they raise `ValueError`.
        """
        values = self._extract_values(config, strict=rng is None)
        rng = rng or np.random.default_rng(0)
        cell = values.pop(_CELL_KEY, None)
        if isinstance(self.space, ConfigSpace):
            return self.space.complete_point(values, cell, rng)
        return self.space.sample(rng) if cell is None else cell

    def extract_draws(self, config: Mapping[str, Any], *, strict: bool) -> dict[str, Any]:
        """Return the values that `config` has for the `sample_from` functions.

        With `strict`, a missing dimension raises `ValueError`. Without it, an unknown key does.
        """
        values = self._extract_values(config, strict=strict)
        return {name: value for name, value in values.items() if name in self.function_names}

    def _add_cell_slot(self, cells: Space) -> None:
        if "cell" in self._dimensions:
            raise ValueError(
                "config['cell'] is a domain, but the searcher has a space of cells too; give only one"
            )
        existing_value = self._tree.get("cell")
        if existing_value is not None:
            _check_replaceable(existing_value, cells)
        self._cells = cells
        self._tree = {**self._tree, "cell": _Slot("cell", cells)}

    def _compile_node(self, node: Any, name: str, when: Condition | None) -> Any:
        """Return `node` with its domains replaced by slots, and register their dimensions as active `when`."""
        options = get_categorical_options(node)
        if options is not None:
            return self._compile_choice(node, _deduplicate_options(options), name, when)
        if get_children(node) is not None:
            return map_children(
                node, lambda key, child: self._compile_node(child, join_name(name, key), when)
            )
        if is_instance_by_name(node, "Float", "Integer", "FloatDistribution", "IntDistribution"):
            try:
                self._dimensions[name] = convert_numeric_domain(node, when)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
            return _Slot(name, node)
        if is_instance_by_name(node, "Cells"):
            if self._cells is not None or when is not None:
                raise ValueError(f"{name}: a config may hold cells(...) once, and not inside a choice")
            self._cells = node.space
            return _Slot(name, node.space)
        if is_instance_by_name(node, "Domain"):
            self.function_names.add(name)
            return _Slot(name, node)
        return node

    def _compile_choice(self, domain: Any, options: list[Any], name: str, when: Condition | None) -> _Slot:
        if not options:
            raise ValueError(f"{name} is a choice with no options")
        self._dimensions[name] = Choice(tuple(map(get_label, options)), when=when)
        compiled_options = tuple(
            self._compile_node(option, f"{name}[{index}]", (name, index))
            for index, option in enumerate(options)
        )
        return _Slot(name, domain, compiled_options)

    def _fill_slots(self, node: Any, point: Any, draws: dict[str, Any]) -> Any:
        """Return `node` with the values of `point` and `draws`. A slot that `draws` lacks stays a slot."""
        if not isinstance(node, _Slot):
            if get_children(node) is None:
                return node
            return map_children(node, lambda _, child: self._fill_slots(child, point, draws))
        if isinstance(node.domain, Space):
            return str(get_cell(point))
        if node.name not in self._dimensions:
            return draws.get(node.name, node)
        value = point.values[node.name]
        return self._fill_slots(node.options[value], point, draws) if node.options else value

    def _extract_values(self, config: Mapping[str, Any], *, strict: bool) -> dict[str, Any]:
        """Return the values in `config` by slot name, and the cell under `_CELL_KEY`."""
        extraction = _Extraction(config, strict)
        self._extract_node(self._tree, config, extraction)
        return extraction.values

    def _extract_node(self, node: Any, value: Any, extraction: _Extraction) -> None:
        """Add the values of the slots under `node` to `extraction`. `value` is the config's counterpart of `node`."""
        if isinstance(node, _Slot):
            self._extract_slot(node, value, extraction)
            return
        child_values = dict(get_children(value) or [])
        child_nodes = dict(get_children(node) or [])
        if not extraction.is_strict:
            self._check_entries(child_values, child_nodes)
        for key, child in child_nodes.items():
            self._extract_node(child, child_values.get(key, _MISSING), extraction)

    def _check_entries(self, child_values: dict[Any, Any], child_nodes: dict[Any, Any]) -> None:
        """Reject a misspelled key or a changed constant, which sampling the missing values would hide."""
        for key, value in child_values.items():
            if key in child_nodes:
                if get_children(child_nodes[key]) is None and not _is_compatible(child_nodes[key], value):
                    raise ValueError(f"the point sets {key!r} to {value!r}, but the config fixes it")
            elif key not in self._dimensions and key not in (*self.function_names, self.cell_name):
                raise ValueError(f"the point sets {key!r}, which is not in the config at that path")

    def _extract_slot(self, slot: _Slot, value: Any, extraction: _Extraction) -> None:
        if value is _MISSING:
            value = extraction.config.get(slot.name, _MISSING)
        dimension = self._dimensions.get(slot.name)
        if value is _MISSING:
            if extraction.is_strict and slot.name not in self.function_names:
                raise ValueError(f"the point has no value for {slot.name}")
        elif slot.name in self.function_names:
            extraction.values[slot.name] = value
        elif dimension is None:
            extraction.values[_CELL_KEY] = slot.domain.parse(str(value))
        elif isinstance(dimension, Choice):
            index = _find_option_index(slot.options, value)
            if index is None:
                raise ValueError(f"{value!r} is not one of the options of {slot.name}")
            extraction.values[slot.name] = index
            self._extract_node(slot.options[index], value, extraction)
        elif not isinstance(value, Real) or not dimension.contains(float(value)):
            raise ValueError(f"{value!r} is outside the domain of {slot.name}")
        else:
            extraction.values[slot.name] = dimension.canonicalize(float(value))


def _iterate_searched_paths(node: dict, path: tuple) -> Iterator[tuple]:
    """Yield the key path of each entry that contains slots. A list is one entry, since Tune merges only dicts."""
    for key, child in node.items():
        if isinstance(child, dict):
            yield from _iterate_searched_paths(child, (*path, key))
        elif has_placeholders(child):
            yield (*path, key)


def _iterate_constants(node: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, _Slot):
        for index, option in enumerate(node.options):
            if not isinstance(option, str | Real | None):
                yield from _iterate_constants(option, f"{name}[{index}]")
    elif (children := get_children(node)) is None:
        yield name, node
    else:
        for key, child in children:
            yield from _iterate_constants(child, join_name(name, key))


def _list_slots(node: Any) -> list[_Slot]:
    if isinstance(node, _Slot):
        return [node]
    return [slot for _, child in get_children(node) or [] for slot in _list_slots(child)]


def _seed_generators(name: str, seeds: tuple[int, int] | None) -> AbstractContextManager:
    """Return a context that seeds the global generators from `seeds` and the slot's `name`."""
    if seeds is None:
        return nullcontext()
    return seed_global_generators(*(zlib.crc32(ascii(name).encode(), seed) for seed in seeds))


def _check_replaceable(existing_value: Any, cells: Space) -> None:
    """Raise unless `existing_value` is a default cell of `cells`. An unrelated setting must not be overwritten."""
    try:
        cells.parse(str(existing_value))
    except ValueError:
        raise ValueError(
            "config['cell'] is where the searcher puts each trial's cell; give your own key another name"
        ) from None


def _deduplicate_options(options: list[Any]) -> list[Any]:
    """Return `options` without repeated scalars, which would give two points for one config."""
    distinct_options = {}
    for index, option in enumerate(options):
        key = (type(option), option) if type(option) in _SCALAR_TYPES else index
        distinct_options[key] = option
    return list(distinct_options.values())


def _can_produce(node: Any, value: Any) -> bool:
    """Return whether filling the slots of `node` could give `value`. Numeric ranges are not checked."""
    if isinstance(node, _Slot):
        return not node.options or any(_can_produce(option, value) for option in node.options)
    node_children = get_children(node)
    value_children = get_children(value)
    if node_children is None and value_children is None:
        return get_label(node) == get_label(value) and np.array_equal(node, value)
    if node_children is None or value_children is None or len(node_children) != len(value_children):
        return False
    child_values = dict(value_children)
    return all(key in child_values and _can_produce(child, child_values[key]) for key, child in node_children)


def _is_compatible(leaf: Any, value: Any) -> bool:
    """Return whether `leaf` is a slot, or a constant that has the label or the content of `value`."""
    return isinstance(leaf, _Slot) or get_label(leaf) == get_label(value) or np.array_equal(leaf, value)


def _find_option_index(options: tuple[Any, ...], value: Any) -> int | None:
    """Return the index of an option that can produce `value`, preferring constants to domains, or None."""
    indices = [index for index, option in enumerate(options) if _can_produce(option, value)]
    if not indices and get_children(value) is None:
        # Tune copies each trial's config, so an object without `__eq__` is identified only by a unique label.
        indices = [index for index, option in enumerate(options) if get_label(option) == get_label(value)]
        if len(indices) != 1:
            return None
    return min(indices, key=lambda index: has_placeholders(options[index]), default=None)


if not TYPE_CHECKING:  # A module's `__getattr__` would hide misspelled imports from the type checker.

    def __getattr__(name: str) -> type:
        return resolve_stored_class(__name__, name)
