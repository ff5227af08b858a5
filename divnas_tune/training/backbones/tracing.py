"""Traces a torch module into an operator graph, and measures the graph's cost at each cut."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind

from divnas_tune.training.backbones.backbone import FeatureShape, OperatorGraph
from divnas_tune.training.backbones.graph_module import GRAPH_VERSION, INPUT_NAME, prune_graph
from divnas_tune.training.backbones.operators import encode_constant
from search_spaces.networks.layers import Cost

EXAMPLE_BATCH_SIZE = 2
"""torch.export specializes a dimension of size 0 or 1."""

_REPLACEMENTS = {
    # A view fails on strides other than the traced ones, such as those of channels-last tensors.
    "aten.view.default": "aten.reshape.default",
    "aten._unsafe_view.default": "aten.reshape.default",
    "aten.view_as.default": "aten.reshape_as.default",
    "aten.lift_fresh_copy.default": "aten.clone.default",
    "aten.sym_size.int": "python.size",
}
_DROPOUT_OPERATORS = {"aten.dropout.default", "aten.feature_dropout.default"}
_FUNCTIONAL_BATCH_NORM = "aten._native_batch_norm_legit_no_training.default"
"""Functionalization writes this for batch_norm. It returns a tuple, and the tracing ONNX exporter rejects it."""


class Trace(NamedTuple):
    """A network at one input size."""

    graph: OperatorGraph
    tensors: dict[str, np.ndarray]
    feature_shapes: dict[int, FeatureShape]
    """By cut."""


def trace_module(module: nn.Module, input_shape: Sequence[int], cuts: Sequence[int]) -> Trace:
    """Trace `module`, which is in evaluation mode and maps images of `input_shape` to an NCHW map for each cut."""
    example_images = torch.zeros(EXAMPLE_BATCH_SIZE, *input_shape)
    program = torch.export.export(
        module, (example_images,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=False
    )
    if any(_needs_functionalization(node) for node in program.graph.nodes):
        program = program.run_decompositions({})

    names = {node.name: node.name for node in program.graph.nodes}
    state = {**program.state_dict, **program.constants}
    tensors, descriptions = {}, {}
    for spec in program.graph_signature.input_specs:
        if spec.kind == InputKind.USER_INPUT:
            names[spec.arg.name] = INPUT_NAME
            continue
        tensor = state[spec.target]
        tensors[spec.arg.name] = tensor.detach().numpy()
        descriptions[spec.arg.name] = {
            "shape": list(tensor.shape),
            "dtype": encode_constant(tensor.dtype)["constant"],
            "trainable": spec.kind == InputKind.PARAMETER and tensor.requires_grad,
        }

    nodes = []
    for node in program.graph.nodes:
        if node.op != "call_function":
            continue
        operator = _get_operator_name(node)
        if operator in _DROPOUT_OPERATORS or (
            operator == "python.getitem" and str(node.args[0].target) == _FUNCTIONAL_BATCH_NORM
        ):
            names[node.name] = names[node.args[0].name]
            continue
        args = _encode_argument(node.args, names)
        kwargs = {key: _encode_argument(argument, names) for key, argument in node.kwargs.items()}
        if operator == _FUNCTIONAL_BATCH_NORM:
            operator, args = "aten.batch_norm.default", [*args[:5], False, *args[5:], True]
        elif operator == "aten.batch_norm.default":
            args[-1] = True  # cudnn_enabled, which torch.export turns off while it traces.
        nodes.append({"name": node.name, "operator": operator, "args": args, "kwargs": kwargs})

    output_names = [str(name) for name in program.graph_signature.user_outputs]
    outputs = [{"cut": cut, "value": names[name]} for cut, name in zip(cuts, output_names, strict=True)]
    graph = prune_graph(
        {"version": GRAPH_VERSION, "tensors": descriptions, "nodes": nodes, "outputs": outputs}, cuts
    )
    traced_nodes = {node.name: node for node in program.graph.nodes}
    return Trace(
        graph,
        {name: tensors[name] for name in graph["tensors"]},
        {cut: _measure_graph(prune_graph(graph, [cut]), traced_nodes) for cut in cuts},
    )


def _is_in_place(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _may_alias_input(node: fx.Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        is_view = any(result.alias_info is not None for result in node.target._schema.returns)
        return (is_view and not _is_in_place(node)) or str(node.target) in _DROPOUT_OPERATORS
    return node.op == "call_function"


def _needs_functionalization(node: fx.Node) -> bool:
    """Return whether `node` has a subgraph, or mutates memory that a later node reads through another value.

    Any other in-place operator is equivalent to its out-of-place variant, which avoids a second, slower trace.
    """
    if node.op == "get_attr":
        return True
    if not _is_in_place(node):
        return False
    aliases, pending = set(), [node.all_input_nodes[0]]
    while pending:
        alias = pending.pop()
        if alias in aliases:
            continue
        aliases.add(alias)
        if _may_alias_input(alias):
            pending.extend(alias.all_input_nodes[:1])
        pending.extend(user for user in alias.users if user < node and _may_alias_input(user))
    return any(user > node for alias in aliases for user in alias.users)


def _get_operator_name(node: fx.Node) -> str:
    if not isinstance(node.target, torch._ops.OpOverload):
        return f"python.{getattr(node.target, '__name__', node.target)}"
    namespace, function, overload = str(node.target).split(".")
    if _is_in_place(node):
        function = function.removesuffix("_")
    name = f"{namespace}.{function}.{overload}"
    return _REPLACEMENTS.get(name, name)


def _encode_argument(argument: Any, names: Mapping[str, str]) -> Any:
    match argument:
        case fx.Node():
            return {"value": names[argument.name]}
        case list() | tuple():
            return [_encode_argument(item, names) for item in argument]
        case torch.device():
            return {"device": "input"}
        case None | bool() | int() | str():
            return argument
        case float() if math.isfinite(argument):
            return float(argument)
    return encode_constant(argument)


def _get_shape(node: Any) -> list[int]:
    """Return the shape of the tensor that `node` outputs for the example batch."""
    value: Tensor = node.meta["val"]
    return [size.node.hint if isinstance(size, torch.SymInt) else size for size in value.shape]


def _count_multiply_adds(node: Any) -> int:
    """Return the multiply-adds of `node` for the example batch, or 0 unless it is a convolution or matrix product."""
    match str(node.target).split("."):
        case ["aten", "conv1d" | "conv2d" | "convolution" | "linear", _]:
            return math.prod(_get_shape(node)) * math.prod(_get_shape(node.args[1])[1:])
        case ["aten", "conv_transpose2d", _]:
            return math.prod(_get_shape(node.args[0])) * math.prod(_get_shape(node.args[1])[1:])
        case ["aten", "matmul" | "mm" | "bmm", _]:
            return math.prod(_get_shape(node)) * _get_shape(node.args[0])[-1]
        case ["aten", "addmm" | "baddbmm", _]:
            return math.prod(_get_shape(node)) * _get_shape(node.args[1])[-1]
        case ["aten", "scaled_dot_product_attention", _]:
            query, key, value = (_get_shape(argument) for argument in node.args[:3])
            return math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
        case ["aten", "einsum", _]:
            terms = node.args[0].replace(" ", "").split("->")[0].split(",")
            sizes: dict[str, int] = {}
            for term, operand in zip(terms, node.args[1], strict=True):
                shape = _get_shape(operand)
                prefix, _, suffix = term.partition("...")
                broadcast_size = math.prod(shape[len(prefix) : len(shape) - len(suffix)])
                sizes["..."] = max(sizes.get("...", 1), broadcast_size)
                sizes.update(zip(prefix, shape, strict=False))
                sizes.update(zip(suffix[::-1], shape[::-1], strict=False))
            return math.prod(sizes.values())
    return 0


def _measure_graph(graph: OperatorGraph, traced_nodes: Mapping[str, fx.Node]) -> FeatureShape:
    """Return the output shape and the cost per image of `graph`, which has one output."""
    multiply_adds = activation_count = 0
    for node in (traced_nodes[node["name"]] for node in graph["nodes"]):
        if node_multiply_adds := _count_multiply_adds(node):
            multiply_adds += node_multiply_adds
            activation_count += math.prod(_get_shape(node))
    parameter_count = sum(
        math.prod(tensor["shape"]) for tensor in graph["tensors"].values() if tensor["trainable"]
    )
    _, channels, height, width = _get_shape(traced_nodes[graph["outputs"][0]["value"]])
    cost = Cost(parameter_count, multiply_adds // EXAMPLE_BATCH_SIZE)
    return FeatureShape((height, width), channels, cost, activation_count // EXAMPLE_BATCH_SIZE)
