"""Tracing: one forward pass of a copy of a module, which gives its graph, its sizes and its fingerprint."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import psutil
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from search_spaces.graph import Graph
from search_spaces.models.calls import TensorProvenance, count_parameters, has_tensors, iterate_tensors
from search_spaces.models.copying import copy_module
from search_spaces.models.modes import InitializationMode, TracingMode
from search_spaces.models.module_calls import CallStack, ModuleCallRecorder
from search_spaces.models.randomness import seed_global_generators

BYTES_PER_PARAMETER = 16
"""The memory for a model and its copy in single precision, times a safety factor of 2."""
MAX_VERIFIED_PARAMS = 30_000_000
"""Up to this size, a forward pass with real values takes about a second."""


class Trace(NamedTuple):
    """The result of tracing a module. Only `params` is known for every module that works."""

    params: int
    multiply_adds: int | None = None
    graph: Graph | None = None
    """The graph of the control-flow path that the example takes."""
    fingerprint: int | None = None
    """A hash that is equal, within one process, for identical networks. Different networks may collide."""
    untraceable_reason: str | None = None
    """The reason why the graph is missing, or may not be valid for other inputs."""
    call_stacks: tuple[CallStack, ...] = ()
    """For each node of `graph`, the module calls inside which it was computed, if they were recorded."""


class ExampleError(ValueError):
    """A module does not run on the example."""


class _GlobalFlopScope(nullcontext):
    """Replaces the module tracker of a `FlopCounterMode`, whose hooks are slow, since only the total is read."""

    parents = frozenset({"Global"})


def check_example(example: Any) -> None:
    """Raise `TypeError` unless `example` is or contains a tensor."""
    if not has_tensors(example):
        raise TypeError(
            "example must be a tensor such as torch.zeros(1, 20), or a tuple or dict of the model's "
            f"arguments, got {type(example).__name__}"
        )


def summarize_error(error: Exception) -> str:
    """Return the type of `error` and the first line of its message."""
    first_line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {first_line}"


def trace_model(build: Callable[[], nn.Module], example: Any, *, should_record_calls: bool = False) -> Trace:
    """Trace the module that `build` returns on `example`. `should_record_calls` fills `Trace.call_stacks`.

    It tries the meta device first, then real values, and last an untraced run that gives only the parameter count.
    It raises what `build` raises, or `ExampleError`.
    """
    trace_module = partial(_trace_module, example=example, should_record_calls=should_record_calls)
    params = 0
    with isolate_random_state():
        with suppress(Exception):  # Some code cannot run without real values.
            module, provenance = _build_with_provenance(build, use_meta_device=True)
            params = count_parameters(module)
            return trace_module(module, provenance, use_meta_device=True)
        if params * BYTES_PER_PARAMETER > psutil.virtual_memory().total:
            reason = "it does not run on the meta device, and is too large for the memory"
            return Trace(params, untraceable_reason=reason)
        try:
            module, provenance = _build_with_provenance(build, use_meta_device=False)
            # The FLOP counter does not know the fused CPU kernels for attention and for LSTMs.
            with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False):
                return trace_module(module, provenance, use_meta_device=False)
        except Exception as error:
            reason = summarize_error(error)
        return Trace(count_parameters(_run_untraced(build(), example)), untraceable_reason=reason)


def verify_with_real_values(build: Callable[[], nn.Module], example: Any, params: int) -> None:
    """Run the module of `build` on `example`, unless its parameter count `params` is too large.

    It raises `ExampleError` for errors that the meta device misses, such as an example of the wrong dtype.
    """
    if params <= MAX_VERIFIED_PARAMS:
        with isolate_random_state(), torch.no_grad():
            _run_untraced(build(), example)


@contextmanager
def isolate_random_state() -> Iterator[None]:
    """Seed every global generator and silence warnings, and restore both afterwards."""
    with ExitStack() as stack:
        gpu_indices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        stack.enter_context(torch.random.fork_rng(devices=gpu_indices))
        stack.enter_context(seed_global_generators(0))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        torch.default_generator.manual_seed(0)
        yield


def _build_with_provenance(
    build: Callable[[], nn.Module], use_meta_device: bool
) -> tuple[nn.Module, TensorProvenance]:
    provenance = TensorProvenance()
    with InitializationMode(provenance, use_meta_device):
        return build(), provenance


def _trace_module(
    original_module: nn.Module,
    provenance: TensorProvenance,
    example: Any,
    use_meta_device: bool,
    should_record_calls: bool,
) -> Trace:
    module, example, tensor_pairs = copy_module(original_module, example, use_meta_device)
    state_hashes = [
        hash((index, provenance[original], original.requires_grad))
        for index, (original, _) in enumerate(tensor_pairs)
    ]
    for state_hash, (_, copied_tensor) in zip(state_hashes, tensor_pairs, strict=True):
        provenance[copied_tensor] = state_hash
    flop_counter = FlopCounterMode(display=False)
    flop_counter.mod_tracker = _GlobalFlopScope()  # type: ignore[assignment]
    get_call_stack = ModuleCallRecorder(module).get_call_stack if should_record_calls else tuple
    tracer = TracingMode(provenance, list(iterate_tensors(example)), flop_counter, get_call_stack)
    with torch.no_grad(), flop_counter, tracer:
        outputs = list(iterate_tensors(_call_forward(module, example)))
    graph, call_stacks = tracer.build_graph(outputs)
    fingerprint = hash((*state_hashes, *map(provenance.__getitem__, outputs)))
    untraceable_reason = None
    if tracer.has_read_values:
        untraceable_reason = "its forward reads a tensor's values in Python"
    elif graph is None:
        untraceable_reason = "its output does not come from its input through torch's functions"
    return Trace(
        count_parameters(module), tracer.multiply_adds, graph, fingerprint, untraceable_reason, call_stacks
    )


def _run_untraced(module: nn.Module, example: Any) -> nn.Module:
    """Run a copy of `module` without tracing, to tell an error of the model from an error of the tracing.

    Return the copy, whose lazy parameters are then initialized, or `module` if it cannot be copied.
    """
    try:
        module, example, _ = copy_module(module, example, use_meta_device=False)
    except Exception:
        return module
    try:
        _call_forward(module, example)
    except Exception as error:
        raise ExampleError(_describe_example_error(example, error)) from error
    return module


def _describe_example_error(example: Any, error: Exception) -> str:
    shapes = " and ".join(str(tuple(tensor.shape)) for tensor in iterate_tensors(example))
    message = f"the model does not run on an example of shape {shapes}: {summarize_error(error)}"
    if isinstance(error, TypeError) and isinstance(example, Mapping | tuple):
        message += (
            f". A {type(example).__name__} example is unpacked into the arguments of forward; "
            "to pass it as one argument, wrap it in a tuple: example=(batch,)"
        )
    return message


def _call_forward(module: nn.Module, example: Any) -> Any:
    if isinstance(example, Mapping):
        return module(**example)
    return module(*example) if isinstance(example, tuple) else module(example)
