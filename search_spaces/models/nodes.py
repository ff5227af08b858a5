"""Conversion of a call of a torch function to a graph node."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from torch import Tensor

from search_spaces.graph import Node, make_node
from search_spaces.models.calls import Call

VALUE_PRESERVING_FUNCTIONS = frozenset(
    ("clone", "contiguous", "flatten", "float", "reshape", "to", "type", "type_as")
)
"""Like views, these change no value and get no node. Whether they copy depends on the memory layout."""
_OPERATION_ALIASES = {"cat": "concat", "concatenate": "concat", "multi_head_attention_forward": "attention"}
_RECURRENT_OPERATIONS = ("gru", "lstm", "rnn_relu", "rnn_tanh")
_CHANNELS_LAST_OPERATIONS = (
    *("attention", "bilinear", "einsum", "embedding", "linear", "matmul"),
    *_RECURRENT_OPERATIONS,
)
"""The operations whose width is the last dimension of their output."""
_ACTIVATIONS = (
    *("celu", "elu", "gelu", "hardswish", "hardtanh", "leaky_relu", "mish", "prelu", "relu", "relu6"),
    *("selu", "silu", "softplus", "hardsigmoid", "sigmoid", "tanh"),
)
_make_interned_node = lru_cache(maxsize=4096)(make_node)


def make_call_node(call: Call, output: Tensor, sources: Sequence[Node]) -> Node:
    """Return the node of `call`, which computed `output` from the outputs of the nodes `sources`.

    An operation that sets no width inherits `channels` from the last one that did, and names it in `after`. `depth`
    is the length of the longest path from the input; without it, repeated blocks would add no distance. Attributes
    whose value is zero are omitted.
    """
    operation = _OPERATION_ALIASES.get(call.name, call.name)
    source_attributes = list(map(dict, sources))
    depth = 1 + max(int(source.get("depth", 0)) for source in source_attributes)
    attributes = {"op": operation, "depth": depth, **_extract_attributes(operation, call, output)}
    if "channels" not in attributes:
        widths = [int(source.get("channels", 0)) for source in source_attributes]
        attributes["channels"] = sum(widths) if operation == "concat" else max(widths)
        attributes["after"] = source_attributes[0].get("after", source_attributes[0]["op"])
    return _make_interned_node(**{name: value for name, value in attributes.items() if value})


def _extract_attributes(operation: str, call: Call, output: Tensor) -> dict[str, Any]:
    """Return the attributes that are specific to `operation`, from the arguments of `call` and its `output`."""
    if (
        operation in _ACTIVATIONS
    ):  # The shared role makes activations closer to each other than to other layers.
        return {"role": "activation"}
    if operation.startswith("conv") and operation.endswith(("1d", "2d", "3d")):
        return _extract_conv_attributes(operation, call, output)
    if operation.startswith(("max_pool", "avg_pool")):
        kernel = call.get_argument(1, "kernel_size")
        stride = call.get_argument(2, "stride") or kernel
        return {"kernel": _get_max_size(kernel), "stride": _get_max_size(stride)}
    if "dropout" in operation:
        return {"rate": call.get_argument(1, "p")}
    if operation not in _CHANNELS_LAST_OPERATIONS or not output.dim():
        return {}
    attributes = {"channels": output.shape[-1]}
    if operation == "attention":
        attributes["heads"] = call.get_argument(4, "num_heads")
    if operation in _RECURRENT_OPERATIONS:
        attributes["weights"] = sum(tensor.numel() for tensor in call.tensors[1:])
    return attributes


def _extract_conv_attributes(operation: str, call: Call, output: Tensor) -> dict[str, Any]:
    """Return a convolution's attributes. `dilation` and `groups` are offset so that their defaults are zero."""
    weight = call.get_argument(1, "weight")
    groups = call.get_argument(6, "groups", 1)
    is_depthwise = groups > 1 and weight.shape[1] == 1
    dilation_index = 7 if "transpose" in operation else 5
    return {
        "op": f"depthwise_{operation}" if is_depthwise else operation,
        "channels": output.shape[1 - weight.dim()],
        "kernel": max(weight.shape[2:]),
        "stride": _get_max_size(call.get_argument(3, "stride", 1)),
        "dilation": _get_max_size(call.get_argument(dilation_index, "dilation", 1)) - 1,
        "groups": groups - 1,
    }


def _get_max_size(size: int | Sequence[int]) -> int:
    return max(size) if isinstance(size, Sequence) else int(size)
