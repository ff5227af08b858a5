"""Torch function modes that record a module's initialization and its forward pass."""

import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from search_spaces.graph import INPUT_NODE, OUTPUT_NODE, Edge, Graph, find_live_edges
from search_spaces.models.call_cache import CallExecutor
from search_spaces.models.calls import Call, TensorProvenance
from search_spaces.models.module_calls import CallStack
from search_spaces.models.nodes import VALUE_PRESERVING_FUNCTIONS, make_call_node

VALUE_READING_FUNCTIONS = frozenset(
    ("allclose", "array", "bool", "equal", "float", "index", "int", "item", "numpy", "tolist")
)
"""These functions return a tensor's values to Python, where a trace cannot follow them."""
_METADATA_FUNCTIONS = frozenset(("__get__", "__set__", "dim", "size"))


class InitializationMode(TorchFunctionMode):
    """Records in `provenance` how the weights are initialized.

    With `use_meta_device`, the weights of torch's layers are allocated on the meta device and take no memory.
    """

    def __init__(self, provenance: TensorProvenance, use_meta_device: bool) -> None:
        super().__init__()
        self._provenance = provenance
        self._use_meta_device = use_meta_device
        self._executor = CallExecutor()

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function.__name__ in _METADATA_FUNCTIONS or any(map(torch.nn.parameter.is_lazy, args)):
            return function(*args, **kwargs or {})
        # Other tensors keep their device, since `build` may read them or keep them for later calls.
        if self._use_meta_device and function is torch.empty:
            kwargs = {**(kwargs or {}), "device": "meta"}
        call = Call(function, args, kwargs)
        result = self._executor.execute(call)
        if written_tensors := call.list_written_tensors(result):
            self._provenance.record_call(call, written_tensors)
        return result


class TracingMode(TorchFunctionMode):
    """Records a graph node for each call whose arguments depend on `inputs`.

    Every call is also recorded in `provenance`. `flop_counter` must be active during the trace.
    `get_call_stack` returns the module calls that are stored with a node.

    Attributes:
        has_read_values: Whether Python code has read a value that depends on `inputs`.
    """

    def __init__(
        self,
        provenance: TensorProvenance,
        inputs: Sequence[Tensor],
        flop_counter: FlopCounterMode,
        get_call_stack: Callable[[], CallStack],
    ) -> None:
        super().__init__()
        self._provenance = provenance
        self._executor = CallExecutor(flop_counter)
        self._nodes = [INPUT_NODE]
        self._get_call_stack = get_call_stack
        self._call_stacks: list[CallStack] = [()]
        self._edges: list[Edge] = []
        self._producers = {tensor.untyped_storage(): 0 for tensor in inputs}
        """For each storage that depends on the inputs, the index of the node that last wrote it."""
        self.has_read_values = False

    @property
    def multiply_adds(self) -> int:
        """The multiply-adds of the calls so far, which is half of their FLOP count."""
        return self._executor.flop_count // 2

    def build_graph(self, outputs: Sequence[Tensor]) -> tuple[Graph | None, tuple[CallStack, ...]]:
        """Return the graph of the calls on a path from the inputs to `outputs`, and its nodes' call stacks.

        The graph is None if there is no path.
        """
        call_stacks = [*self._call_stacks, ()]
        nodes = [*self._nodes, OUTPUT_NODE]
        output_index = len(self._nodes)
        output_edges = [(source, output_index) for source in self._find_producers(outputs)]
        edges = find_live_edges([*self._edges, *output_edges], output_index)
        if not edges:
            return None, ()
        live_indices = sorted({index for edge in edges for index in edge})
        new_indices = {old_index: new_index for new_index, old_index in enumerate(live_indices)}
        graph = Graph(
            tuple(nodes[index] for index in live_indices),
            tuple((new_indices[source], new_indices[target]) for source, target in edges),
        )
        return graph, tuple(call_stacks[index] for index in live_indices)

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if function.__name__ in _METADATA_FUNCTIONS or any(map(torch.nn.parameter.is_lazy, args)):
            return function(*args, **kwargs or {})
        call = Call(function, args, kwargs)
        result = self._executor.execute(call)
        sources = self._find_producers(call.tensors)
        written_tensors = call.list_written_tensors(result)
        if not written_tensors:
            if sources and call.name in VALUE_READING_FUNCTIONS and not _is_called_by_torch_layer():
                self.has_read_values = True
            return result
        self._provenance.record_call(call, written_tensors)
        if sources and not _is_view(written_tensors[0], call):
            self._record_producer(call, sources, written_tensors)
        return result

    def _record_producer(self, call: Call, sources: list[int], written_tensors: list[Tensor]) -> None:
        """Attribute `written_tensors` to a new node for `call`, or to its source if it preserves the values."""
        if call.name in VALUE_PRESERVING_FUNCTIONS:
            producer = sources[0]
        else:
            producer = len(self._nodes)
            source_nodes = [self._nodes[source] for source in sources]
            self._nodes.append(make_call_node(call, written_tensors[0], source_nodes))
            self._call_stacks.append(self._get_call_stack())
            self._edges += [(source, producer) for source in sources]
        self._producers.update((tensor.untyped_storage(), producer) for tensor in written_tensors)

    def _find_producers(self, tensors: Sequence[Tensor]) -> list[int]:
        """Return the distinct indices of the nodes that wrote `tensors`, in order."""
        producers = (self._producers.get(tensor.untyped_storage()) for tensor in tensors)
        return [producer for producer in dict.fromkeys(producers) if producer is not None]


def _is_called_by_torch_layer() -> bool:
    """Return whether `torch.nn` made the current call.

    Its layers read only sizes, such as those of a packed batch, which does not invalidate the graph.
    """
    module_names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    dispatchers = (__name__, "torch.overrides", "torch._tensor")
    return next((name for name in module_names if name not in dispatchers), "").startswith("torch.nn.")


def _is_view(output: Tensor, call: Call) -> bool:
    """Return whether `output` is a view of an argument. An in-place call returns the argument itself instead."""
    return call.shares_storage(output) and not any(output is tensor for tensor in call.tensors)
