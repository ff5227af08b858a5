"""The interfaces that the search requires of a cell and of a space, and the base of the built-in cells."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import wraps
from types import FunctionType
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from search_spaces.config_tree import iterate_strings
from search_spaces.graph import Graph
from search_spaces.migrations import SIZE_FUNCTION_ATTRIBUTE, migrate_state

if TYPE_CHECKING:
    import networkx as nx

MAX_QUOTED_LENGTH = 160
"""The maximum number of characters of a cell string that an error message quotes."""
CELL_METHOD_NAMES = ("mutate", "params", "get_prior_size", "level", "expand", "grow")
"""The methods of a space whose first argument is a cell."""

Wiring = tuple[tuple[tuple[int, str], ...], ...]
"""A cell's intermediate values in order, each as the (source index, operation) terms whose sum it is.

Indices 0 and 1 are the cell's inputs, and the intermediate values are numbered from 2.
"""


class Cell(Protocol):
    """An architecture. `str(cell)` identifies it, so equivalent cells must have the same string."""

    def graph(self) -> nx.DiGraph:
        """Return the architecture as a directed graph whose node attributes describe the operations."""
        ...


class Space(ABC):
    """A set of cells. A subclass must define `sample` and `parse`; the other methods make the search faster.

    Cells are typed `Any` here, since each subclass has a cell type and a `ConfigSpace` has `Point`s instead. The
    methods in `CELL_METHOD_NAMES` accept every form that `resolve_cell` does, and a subclass receives the cell.
    """

    levels: int = 1
    """The number of cell sizes. If it is above 1, also define `level`, `roots` and `expand`."""
    network_key: Callable[[Any], Hashable] | None = None
    """If set, cells with equal keys build the same network, and the search samples only one of them."""
    canonicalize: Callable[[Any], Any] | None = None
    """If set, the search computes distances and features from `canonicalize(cell)` instead of the cell."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in CELL_METHOD_NAMES:
            if isinstance(method := vars(cls).get(name), FunctionType):
                setattr(cls, name, _wrap_cell_method(method))

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> Any:
        """Return a cell of the highest level, sampled with `rng`."""

    @abstractmethod
    def parse(self, text: str) -> Any:
        """Return the cell whose string is `text`. Raise `ValueError` if there is none."""

    def resolve_cell(self, cell: Any) -> Any:
        """Return the cell that `cell` denotes.

        That is a cell, its string, a trial's config that holds the string under any key, or an object with a
        `cell` attribute, such as a `Point` or a job.
        """
        if hasattr(cell, "graph"):
            return cell
        if isinstance(cell, str):
            return self.parse(cell)
        if isinstance(cell, Mapping):
            return self._find_cell_in_config(cell)
        if getattr(cell, "cell", None) is not None:
            return self.resolve_cell(cell.cell)
        raise TypeError(f"expected a cell of {self!r}, its string or a trial's config, got {cell!r}")

    def _find_cell_in_config(self, config: Mapping[str, Any]) -> Any:
        """Return the cell under the key "cell" of `config`, or else the only cell at any depth of it."""
        if isinstance(config.get("cell"), str):
            return self.parse(config["cell"])
        cells = {}
        for string in iterate_strings(config):
            # A user's `parse` may raise any error for the string of an unrelated hyperparameter.
            with suppress(Exception):
                cell = self.parse(string)
                if str(cell) == string:
                    cells[string] = cell
        if len(cells) != 1:
            raise ValueError(
                f"the config with the keys {list(config)} holds {len(cells)} cells of {self!r} instead of one; "
                "pass the cell's own entry"
            )
        return next(iter(cells.values()))

    def mutate(self, cell: Any, rng: np.random.Generator) -> Any:
        """Return a neighbor of `cell`, sampled with `rng`. The default is an independent sample."""
        return self.sample(rng)

    def params(self, cell: Any) -> int | None:
        """Return the parameter count of the network of `cell`, or None if it is unknown before training."""
        cell = self.resolve_cell(cell)
        return cell.params() if isinstance(cell, BuiltinCell) else None

    def get_prior_size(self, cell: Any) -> float | None:
        """Return the size of `cell` that the search's parameter-count prior uses."""
        size_function = vars(self).get(SIZE_FUNCTION_ATTRIBUTE)
        return self.params(cell) if size_function is None else size_function(self.resolve_cell(cell))

    def sized_by(self, params: Callable[[Any], float | None]) -> Self:
        """Return a copy of the space whose parameter-count prior uses `params(cell)`.

        Constraints and reports still use the sizes of `Space.params`.
        """
        if not callable(params):
            raise TypeError(f"sized_by needs a function from a cell to its parameter count, got {params!r}")
        sized_space = copy(self)
        vars(sized_space)[SIZE_FUNCTION_ATTRIBUTE] = params
        return sized_space

    def get_size_function(self) -> Callable[[Any], float | None] | None:
        """Return the function that was passed to `sized_by`, or None."""
        return vars(self).get(SIZE_FUNCTION_ATTRIBUTE)

    def deduplicated_by(self, network_key: Callable[[Any], Hashable]) -> Self:
        """Return a copy of the space with `network_key`, which receives what `sample` returns."""
        deduplicated_space = copy(self)
        deduplicated_space.network_key = network_key
        return deduplicated_space

    def canonicalized_by(self, canonicalize: Callable[[Any], Any]) -> Self:
        """Return a copy of the space with `canonicalize`, which maps what `sample` returns to the same kind of object.

        The result is never trained, so its cell may lie outside the space. A subclass's `params` and the
        function of `sized_by` still receive the original cell. The models of a `ModelSpace` cannot be replaced.
        """
        canonicalized_space = copy(self)
        canonicalized_space.canonicalize = canonicalize
        return canonicalized_space

    def members(self) -> Sequence[Any] | None:
        """Return every cell, or None if there are too many to enumerate."""
        return None

    def level(self, cell: Any) -> int:
        """Return the level of `cell`, which is its size from 1 to `levels`."""
        return 1

    def roots(self) -> Sequence[Any]:
        """Return every cell of level 1."""
        return ()

    def expand(self, cell: Any) -> Sequence[Any]:
        """Return every cell that extends `cell` by one level."""
        return ()

    def grow(self, cell: Any, rng: np.random.Generator) -> Any:
        """Return an element of `expand(cell)` sampled with `rng`, or `cell` if there is none."""
        children = self.expand(cell)
        return children[int(rng.integers(len(children)))] if children else self.resolve_cell(cell)

    def __repr__(self) -> str:
        # Saved searches identify their space by this string, so it must not contain a memory address.
        return f"{type(self).__name__}()"


def _wrap_cell_method(method: Callable[..., Any]) -> Callable[..., Any]:
    """Return `method` of a space with `Space.resolve_cell` applied to its cell argument."""

    @wraps(method)
    def call_with_cell(space: Space, /, *args: Any, **kwargs: Any) -> Any:
        if args:
            return method(space, space.resolve_cell(args[0]), *args[1:], **kwargs)
        if "cell" in kwargs:
            kwargs["cell"] = space.resolve_cell(kwargs["cell"])
        return method(space, **kwargs)

    return call_with_cell


class StringIdentityMixin:
    """Defines `str`, equality and hashing by a canonical string, which a subclass assigns to `_string`."""

    __slots__ = ("_string",)
    _string: str

    def __str__(self) -> str:
        return self._string

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._string}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StringIdentityMixin) and self._string == other._string

    def __hash__(self) -> int:
        return hash(self._string)

    def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        dict_state, slot_state = state
        if dict_state:
            vars(self).update(dict_state)
        for name, value in migrate_state("StringIdentityMixin", slot_state).items():
            setattr(self, name, value)


class BuiltinCell(StringIdentityMixin, ABC):
    """The base class of the cells of the built-in spaces."""

    __slots__ = ()

    @abstractmethod
    def build_tuple_graph(self) -> Graph:
        """Return the cell's graph as tuples, which is much faster than `graph`."""

    @abstractmethod
    def params(self) -> int:
        """Return the parameter count of the cell's standard CIFAR-10 network."""

    def graph(self) -> nx.DiGraph:
        """Return the cell's graph as a `networkx.DiGraph`."""
        return self.build_tuple_graph().to_networkx()


def normalize_cell_string(cell_string: str) -> str:
    """Return `cell_string` in lower case and without whitespace, since neither is significant."""
    if not isinstance(cell_string, str):
        raise TypeError(f"a cell's string must be a str, got {type(cell_string).__name__}")
    return "".join(cell_string.split()).lower()


def make_parse_error(cell_string: str, cause: str, example: object) -> ValueError:
    """Return the error for an invalid `cell_string`, which states the `cause` and shows a valid `example`."""
    if len(cell_string) > MAX_QUOTED_LENGTH:
        cell_string = cell_string[: MAX_QUOTED_LENGTH - 3] + "..."
    return ValueError(f"cannot parse the cell {cell_string!r}: {cause}. A cell looks like {str(example)!r}")


def describe_unknown_operation(operation: object, valid_operations: Sequence[str]) -> str:
    """Return the error message for an `operation` that is not in `valid_operations`."""
    return f"{operation!r} is not one of the operations {', '.join(valid_operations)}"
