"""The operators that an operator graph may name, and the JSON encoding of their constant arguments.

Graphs come from model files, which are untrusted, so each name is resolved through an allowlist. Names may be added to
the allowlists, but never removed, because existing model files use them.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

ATEN_OPERATORS = frozenset(
    """
    conv1d conv2d convolution conv_transpose2d linear matmul mm bmm addmm baddbmm einsum outer
    scaled_dot_product_attention
    batch_norm group_norm instance_norm layer_norm rms_norm
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool2d avg_pool1d avg_pool2d max_pool1d max_pool2d
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest2d _upsample_bicubic2d_aa
    _upsample_bilinear2d_aa _upsample_nearest_exact2d im2col col2im pixel_shuffle pixel_unshuffle pad constant_pad_nd
    celu elu gelu glu hardsigmoid hardswish hardtanh leaky_relu log_sigmoid log_softmax mish prelu relu relu6 selu
    sigmoid silu softmax softplus tanh
    abs add addcmul ceil clamp clamp_max clamp_min cos div erf exp floor floor_divide fmod lerp log log1p log2 maximum
    minimum mul neg pow reciprocal remainder round rsqrt rsub sign sin sqrt square sub true_divide
    eq ge gt le lt ne logical_and logical_not logical_or bitwise_and bitwise_not bitwise_or __and__ __or__
    masked_fill where tril triu
    all amax amin any argmax argsort cumsum linalg_norm linalg_vector_norm max mean min norm sort std std_mean sum topk
    var var_mean
    alias broadcast_to cat chunk clone concat contiguous detach expand expand_as flatten flip movedim narrow numpy_T mT
    permute repeat repeat_interleave reshape reshape_as roll select slice split split_with_sizes squeeze stack swapaxes
    t tensor_split tile transpose unbind unflatten unfold unsqueeze
    copy embedding fill gather index index_put index_select scatter scatter_add select_scatter slice_scatter
    arange eye full full_like linspace meshgrid new_full new_ones new_zeros ones ones_like zeros zeros_like
    scalar_tensor _to_copy to type_as
    """.split()  # noqa: SIM905
)
"""ATen operators that only compute tensors from their arguments. Overloads that mutate an argument are excluded."""

PYTHON_OPERATORS: dict[str, Callable[..., Any]] = {
    "getitem": operator.getitem,
    "size": lambda tensor, dimension: tensor.size(dimension),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
}
"""Operators of two arguments, which select one result of an operator or compute sizes from the batch size."""

DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in (
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.bfloat16, torch.float16, torch.float32, torch.float64),
    )
}
_CONSTANTS: dict[str, Any] = {
    **DTYPES,
    "strided": torch.strided,
    "contiguous_format": torch.contiguous_format,
    "channels_last": torch.channels_last,
    "preserve_format": torch.preserve_format,
    "inf": math.inf,
    "-inf": -math.inf,
    "nan": math.nan,
}


def resolve_operator(name: str) -> Callable[..., Any]:
    """Return the operator `name`, which is `aten.<operator>.<overload>` or `python.<operator>`."""
    match name.split("."):
        case ["python", function] if function in PYTHON_OPERATORS:
            return PYTHON_OPERATORS[function]
        case ["aten", function, overload] if function in ATEN_OPERATORS:
            packet = getattr(torch.ops.aten, function, None)
            if packet is not None and overload in packet.overloads():
                resolved = getattr(packet, overload)
                if not resolved._schema.is_mutable:
                    return resolved
    raise ValueError(f"the operator {name!r} is unknown or not allowed")


def encode_constant(value: object) -> dict[str, str]:
    """Return the JSON object for a dtype, layout, memory format or non-finite float."""
    name = str(value).removeprefix("torch.")
    if name not in _CONSTANTS:
        raise ValueError(f"the argument {value!r} is not supported")
    return {"constant": name}


def decode_constant(name: str) -> Any:
    """Return the value that `encode_constant` stored as `name`."""
    if name not in _CONSTANTS:
        raise ValueError(f"the constant {name!r} is unknown")
    return _CONSTANTS[name]
