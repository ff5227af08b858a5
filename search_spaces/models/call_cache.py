"""A cache of calls on the meta device. Meta kernels are slow, and the models of one space repeat their layers."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch
from torch.utils.flop_counter import FlopCounterMode

from search_spaces.models.calls import Call, TensorLayout, get_layout, has_tensors

MAX_CACHED_CALLS = 1 << 15


class _CachedCall(NamedTuple):
    """A function that reproduces the result of a call, and the call's FLOP count."""

    replay: Callable[[Call], Any]
    flop_count: int


_cache: dict[Hashable, _CachedCall] = {}


class CallExecutor:
    """Executes calls, and replays those whose tensors are all on the meta device from the cache.

    `flop_counter`, if given, must be active during the calls.
    """

    def __init__(self, flop_counter: FlopCounterMode | None = None) -> None:
        self._flop_counter = flop_counter
        self._replayed_flop_count = 0

    @property
    def flop_count(self) -> int:
        """The FLOP count of the executed and the replayed calls."""
        return self._replayed_flop_count + (self._flop_counter.get_total_flops() if self._flop_counter else 0)

    def execute(self, call: Call) -> Any:
        """Return the result of `call`."""
        if not call.is_meta:
            return call()
        key = (call.function, call.signature, self._flop_counter is None)
        if cached_call := _cache.get(key):  # One lookup, because another thread may clear the cache.
            self._replayed_flop_count += cached_call.flop_count
            with no_dispatch():  # The FLOP counter would take longer than the replay.
                return cached_call.replay(call)
        initial_flop_count = self.flop_count
        initial_layout = get_layout(call.tensors[0])
        result = call()
        is_in_place = result is call.tensors[0] and get_layout(result) == initial_layout
        replay = _get_first_tensor if is_in_place else _make_allocator(result, call)
        if replay is not None:
            if len(_cache) > MAX_CACHED_CALLS:
                _cache.clear()
            _cache[key] = _CachedCall(replay, self.flop_count - initial_flop_count)
        return result


def _get_first_tensor(call: Call) -> Tensor:
    return call.tensors[0]


def _make_allocator(result: Any, call: Call) -> Callable[[Call], Any] | None:
    """Return a function that allocates a result like `result`, or None unless that is only new meta tensors."""
    is_tuple = type(result) is tuple
    outputs = result if is_tuple else (result,)
    if not has_tensors(outputs) or not all(
        output is None
        or (
            type(output) is Tensor
            and output.is_meta
            and not output.requires_grad
            and not call.shares_storage(output)
        )
        for output in outputs
    ):
        return None
    layouts = [None if output is None else get_layout(output) for output in outputs]

    def allocate_result(_: Call) -> Any:
        tensors = tuple(None if layout is None else _allocate_meta_tensor(layout) for layout in layouts)
        return tensors if is_tuple else tensors[0]

    return allocate_result


def _allocate_meta_tensor(layout: TensorLayout) -> Tensor:
    return torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device="meta")
