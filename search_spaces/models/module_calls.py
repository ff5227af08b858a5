"""A record of the submodules that a forward pass calls, by which a report groups a traced graph."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn


@dataclass(eq=False)
class ModuleCall:
    """One call of the submodule `name`, such as "stages.0.conv". A module that is called twice has two."""

    name: str
    class_name: str
    params: int = 0
    output_shape: tuple[int, ...] = ()
    """The shape of the first tensor in the output."""
    is_leaf: bool = True
    """Whether it called no other module."""


CallStack = tuple[ModuleCall, ...]
"""The calls that are in progress, outermost first."""


class ModuleCallRecorder:
    """Follows the calls of `module` and its submodules through hooks, which it never removes."""

    def __init__(self, module: nn.Module) -> None:
        self._calls: list[ModuleCall] = []
        for name, submodule in module.named_modules():
            submodule.register_forward_pre_hook(partial(self._enter_module, name))
            submodule.register_forward_hook(self._exit_module, always_call=True)

    def get_call_stack(self) -> CallStack:
        """Return the calls that are in progress."""
        return tuple(self._calls)

    def _enter_module(self, name: str, module: nn.Module, inputs: Any) -> None:
        if self._calls:
            self._calls[-1].is_leaf = False
        self._calls.append(ModuleCall(name, type(module).__name__))

    def _exit_module(self, module: nn.Module, inputs: Any, output: Any) -> None:
        from search_spaces.models.calls import count_parameters, iterate_tensors

        call = self._calls.pop()
        call.params = count_parameters(module)
        call.output_shape = next((tuple(tensor.shape) for tensor in iterate_tensors(output)), ())
