"""A space that is defined by a function that builds a torch module from keyword arguments."""

from __future__ import annotations

import copy
import json
import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from search_spaces.config import MAX_ENUMERATED_POINTS
from search_spaces.graph import Graph, make_node
from search_spaces.migrations import migrate_state
from search_spaces.models.choices import Choices, ChoiceValues
from search_spaces.space import Space, make_parse_error

if TYPE_CHECKING:
    import networkx as nx
    from torch import nn

    from search_spaces.models.tracing import Trace

MAX_PROBED_CELLS = 512
"""The number of samples without a valid model after which a new space raises an error."""
MAX_EXAMPLE_FAILURES = 24
"""The same limit for models that fail on the example. It is lower because each was built in full, which is slow."""
MAX_CACHED_TRACES = 2 * MAX_ENUMERATED_POINTS


def model_graph(module: nn.Module, example: Any) -> nx.DiGraph:
    """Return the graph of the torch functions that `module` applies to `example`, as `distance` reads it.

    `example` is a tensor, or a tuple or dict of arguments. The graph-level attributes are `params` and
    `multiply_adds`. `module` is not modified.
    """
    from torch import nn

    from search_spaces.models.tracing import check_example, trace_model

    if not isinstance(module, nn.Module):
        raise TypeError(f"model_graph needs a torch.nn.Module, got {type(module).__name__}")
    check_example(example)
    trace = trace_model(lambda: module, example)
    if trace.graph is None:
        raise ValueError(f"the model cannot be traced: {trace.untraceable_reason}")
    graph = trace.graph.to_networkx()
    graph.graph.update(params=trace.params, multiply_adds=trace.multiply_adds)
    return graph


class ModelCell:
    """The model of `space` with `choice_values`.

    Cells that build the same network are equal even though their strings differ, so comparing or hashing a cell
    traces its model.
    """

    def __init__(self, space: ModelSpace, choice_values: ChoiceValues) -> None:
        self._space = space
        self.choice_values = choice_values
        self._string = json.dumps(space.choices.serialize_values(choice_values))

    @property
    def choices(self) -> dict[str, Any]:
        """The keyword arguments of the space's `build` function."""
        return self._space.choices.build_arguments(self.choice_values)

    @cached_property
    def trace(self) -> Trace | None:
        """The model's trace, or None if the model cannot be built or does not run on the example."""
        return self._space._trace_cell(self)

    def trace_module_calls(self) -> Trace:
        """Trace the model again, with the submodules inside which each node of its graph was computed."""
        from search_spaces.models.tracing import trace_model

        space = self._space
        return trace_model(partial(space._build_module, self), space._example, should_record_calls=True)

    @cached_property
    def _fingerprint(self) -> int | None:
        """Cells with different fingerprints build different networks. It is None for an untraceable model."""
        return self.trace.fingerprint if self.trace and not self.trace.untraceable_reason else None

    def build_tuple_graph(self) -> Graph:
        """Return the traced graph.

        An untraceable model gets a path graph of its choices, so that distances are those between the choices.
        """
        if self.trace and self.trace.graph and not self.trace.untraceable_reason:
            return self.trace.graph
        nodes = tuple(
            make_node(op=name, value=value if type(value) in (int, float) else json.dumps(value))
            for name, value in self._space.choices.serialize_values(self.choice_values).items()
        )
        return Graph(nodes, tuple(pairwise(range(len(nodes)))))

    def graph(self) -> nx.DiGraph:
        """Return the cell's graph as a `networkx.DiGraph`."""
        return self.build_tuple_graph().to_networkx()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ModelCell) or self._fingerprint != other._fingerprint:
            return False
        if self._string == other._string:
            return True
        if self._fingerprint is None:
            return False
        digest = self._space._compute_digest(self)
        return digest is not None and digest == other._space._compute_digest(other)

    def __hash__(self) -> int:
        return hash(self._string) if self._fingerprint is None else self._fingerprint

    def __str__(self) -> str:
        return self._string

    def __repr__(self) -> str:
        return f"<ModelCell {self._string}>"

    def __reduce__(self) -> tuple:
        return self._space.parse, (self._string,)


class ModelSpace(Space):
    """The modules that `build(**choices)` returns, which are compared by tracing them on `example`.

    Each value of `choices` is a list of options or a Tune domain; dicts and lists of domains nest as in a Tune
    config. `example` is a tensor, or a tuple or dict of the model's arguments.

    Attributes:
        choices: The compiled choices.
        valid_cell_string: The string of a cell whose model runs on the example.
    """

    def __init__(self, build: Callable[..., nn.Module], choices: Mapping[str, Any], *, example: Any) -> None:
        from torch import nn

        from search_spaces.models.tracing import check_example

        if not callable(build) or isinstance(build, nn.Module):
            raise TypeError(
                f"build must be a function that returns a torch.nn.Module, got {type(build).__name__}"
            )
        check_example(example)
        self._build = build
        self._example = example
        self.choices = Choices(choices)
        self._traces: dict[str, Trace | None] = {}
        self._digests: dict[str, bytes | None] = {}
        self._issued_warnings: set[str] = set()
        self.valid_cell_string, params = self._find_valid_cell()
        # The parameter count is a proxy for `build`, so that a saved search is not resumed with another model.
        checksum = zlib.crc32(repr((self.choices.space, params)).encode())
        self._name = f"ModelSpace({', '.join(choices)}; checksum {checksum:08x})"

    def build(self, cell: Any) -> nn.Module:
        """Return a new module for `cell`, in any form that `resolve_cell` accepts."""
        module = self._build_module(self.parse(str(self.resolve_cell(cell))))
        if any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
            raise RuntimeError(
                "build returned layers that it kept from a trace, which have no weights; "
                "make the layers that its calls share outside it"
            )
        return module

    def sample(self, rng: np.random.Generator) -> ModelCell:
        """Return a cell whose choices are sampled with `rng`. Its model is not checked."""
        point = self.choices.space.sample(rng)
        return ModelCell(self, self.choices.complete_values(point, rng))

    def mutate(self, cell: ModelCell, rng: np.random.Generator) -> ModelCell:
        """Perturb the choices of `cell` with `rng`, and resample its `sample_from` functions."""
        point = self.choices.space.mutate(cell.choice_values.point, rng)
        return ModelCell(self, self.choices.complete_values(point, rng))

    def parse(self, text: str) -> ModelCell:
        """Return the cell of `text`, which is a JSON object of the choices."""
        try:
            serialized_values = json.loads(text)
            if not isinstance(serialized_values, dict):
                raise ValueError("it is not a JSON object")
            return ModelCell(self, self.choices.deserialize_values(serialized_values))
        except (ValueError, OverflowError) as error:
            raise make_parse_error(text, str(error), self.sample(np.random.default_rng(0))) from None

    def params(self, cell: Any) -> int | None:
        """Return the parameter count of `cell`, or None if its model does not work."""
        return cell.trace.params if cell.trace else None

    def multiply_adds(self, cell: Any) -> int | None:
        """Return the multiply-adds of `cell` on the example, or None if they are unknown."""
        trace = self.resolve_cell(cell).trace
        return trace.multiply_adds if trace else None

    def members(self) -> Sequence[ModelCell] | None:
        """Return every combination of the choices, or None if they cannot be enumerated.

        Only tracing shows which of them work, and which build the same network.
        """
        return self._members

    @cached_property
    def _members(self) -> list[ModelCell] | None:
        points = None if self.choices.has_draws else self.choices.space.members()
        return None if points is None else [ModelCell(self, ChoiceValues(point, {})) for point in points]

    def _compute_digest(self, cell: ModelCell) -> bytes | None:
        """Return the digest of `cell`. This builds real weights, so it is used only when fingerprints collide."""
        from search_spaces.models.equality import MAX_COMPARED_PARAMS, compute_module_digest

        if (self.params(cell) or 0) > MAX_COMPARED_PARAMS:
            return None
        if str(cell) not in self._digests:
            self._digests[str(cell)] = compute_module_digest(partial(self._build_module, cell))
        return self._digests[str(cell)]

    def _build_module(self, cell: ModelCell) -> nn.Module:
        from torch import nn

        # An option may itself be a layer, whose weights must not be shared between trials.
        module = self._build(**copy.deepcopy(cell.choices))
        if not isinstance(module, nn.Module):
            raise TypeError(f"build must return a torch.nn.Module, but it returned {type(module).__name__}")
        return module

    def _trace_cell(self, cell: ModelCell) -> Trace | None:
        from search_spaces.models.tracing import summarize_error, trace_model

        if len(self._traces) > MAX_CACHED_TRACES:
            self._traces.clear()
        cell_string = str(cell)
        if cell_string not in self._traces:
            try:
                self._traces[cell_string] = trace_model(partial(self._build_module, cell), self._example)
            except Exception as error:
                self._traces[cell_string] = None
                self._warn_once(
                    "choices that fail are left out, at no cost", f"{cell} raised {summarize_error(error)}"
                )
        trace = self._traces[cell_string]
        if trace and trace.untraceable_reason:
            self._warn_once(
                "a model cannot be traced, so the distance between its choices replaces that of its graph",
                trace.untraceable_reason,
            )
        return trace

    def _find_valid_cell(self) -> tuple[str, int]:
        """Return the string and the parameter count of the first sampled cell whose model works.

        If none works, the cause is in `build` or in the example and not in the choices, so it is raised.
        """
        from search_spaces.models.tracing import ExampleError, trace_model, verify_with_real_values

        rng = np.random.default_rng(0)
        errors: dict[str, Exception] = {}
        example_failure_count = 0
        for _ in range(MAX_PROBED_CELLS):
            cell = self.sample(rng)
            if str(cell) in errors or example_failure_count >= MAX_EXAMPLE_FAILURES:
                continue
            build_module = partial(self._build_module, cell)
            try:
                params = trace_model(build_module, self._example).params
                verify_with_real_values(build_module, self._example, params)
                return str(cell), params
            except Exception as error:
                errors[str(cell)] = error
                if isinstance(error, ExampleError):
                    example_failure_count += 1
        _raise_no_valid_cell(errors)

    def _warn_once(self, summary: str, detail: str) -> None:
        if summary not in self._issued_warnings:
            self._issued_warnings.add(summary)
            warnings.warn(f"{summary}: {detail}", stacklevel=2)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the traces: their fingerprints are valid only in one process, and trials do not need them."""
        return {name: value for name, value in vars(self).items() if name != "_members"} | {"_traces": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrate_state("ModelSpace", state))
        self._digests = {}  # Digests too are valid only in one process.

    def __repr__(self) -> str:
        return self._name


def _raise_no_valid_cell(errors: Mapping[str, Exception]) -> NoReturn:
    """Raise an error that quotes the first `ExampleError` in `errors`, by cell string, or else the first error."""
    from search_spaces.models.tracing import ExampleError, summarize_error

    example_failures = [
        cell_string for cell_string in errors if isinstance(errors[cell_string], ExampleError)
    ]
    cell_string = (example_failures or list(errors))[0]
    cause = errors[cell_string]
    reason = str(cause) if example_failures else summarize_error(cause)
    error_type = TypeError if isinstance(cause, TypeError) else ValueError
    raise error_type(f"none of the {len(errors)} models tried works. With {cell_string}, {reason}") from cause
