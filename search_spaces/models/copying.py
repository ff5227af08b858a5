"""Copies of a module and its example, so that a trace modifies neither."""

import copy
from collections import OrderedDict
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from search_spaces.models.calls import iterate_tensors

_IMMUTABLE_TYPES = frozenset((bool, int, float, str, type(None)))
_CONTAINER_TYPES = frozenset((dict, OrderedDict, set))
_COPY_METHOD_NAMES = ("__getstate__", "__reduce__", "__reduce_ex__")


class ModuleCopy(NamedTuple):
    """Copies of a module and an example, which a forward pass may modify."""

    module: nn.Module
    example: Any
    tensor_pairs: list[tuple[Tensor, Tensor]]
    """Each original tensor with its copy, except for lazy parameters."""


def copy_module(module: nn.Module, example: Any, use_meta_device: bool) -> ModuleCopy:
    """Copy `module` in evaluation mode and `example`, to the meta device or to the module's device."""
    submodules = list(module.modules())
    module_tensors: list[Any] = [
        value
        for submodule in submodules
        for values in (submodule._parameters, submodule._buffers, vars(submodule))
        for value in values.values()
        if issubclass(type(value), Tensor)
    ]
    device = "meta" if use_meta_device else next((tensor.device for tensor in module.parameters()), "cpu")
    originals = {id(tensor): tensor for tensor in (*iterate_tensors(example), *module_tensors)}
    memo: dict[int, Any] = {key: _copy_tensor(tensor, device) for key, tensor in originals.items()}
    tensor_pairs = [(tensor, memo[key]) for key, tensor in originals.items() if not is_lazy(tensor)]
    _copy_plain_modules([submodule for submodule in submodules if _is_plain_type(type(submodule))], memo)
    module, example = copy.deepcopy((module, example), memo)
    module.eval()
    return ModuleCopy(module, example, tensor_pairs)


def _is_plain_type(module_type: type[nn.Module]) -> bool:
    """Return whether `copy.deepcopy` copies a `module_type` by its attributes alone."""
    has_default_methods = all(
        getattr(module_type, name) is getattr(nn.Module, name) for name in _COPY_METHOD_NAMES
    )
    # In torch's own layers, `__setstate__` only adds the attributes that an old pickle lacks.
    has_default_setstate = module_type.__setstate__.__module__.startswith("torch.nn.modules.")
    return has_default_methods and has_default_setstate and not hasattr(module_type, "__deepcopy__")


def _copy_plain_modules(modules: list[nn.Module], memo: dict[int, Any]) -> None:
    """Add a deep copy of each of `modules` to `memo`, much faster than `copy.deepcopy` copies empty hook dicts."""
    memo.update((id(module), object.__new__(type(module))) for module in modules)
    for module in modules:
        state = module.__getstate__()
        for name, value in state.items():
            value_type = type(value)
            if value_type in _CONTAINER_TYPES and not value:
                state[name] = memo.setdefault(id(value), value_type())
            elif value_type not in _IMMUTABLE_TYPES:
                state[name] = copy.deepcopy(value, memo)
        vars(memo[id(module)]).update(state)


def _copy_tensor(tensor: Tensor, device: Any) -> Tensor:
    if is_lazy(tensor):
        lazy_type: Any = type(tensor)
        return lazy_type(requires_grad=False, device=device, dtype=tensor.dtype)
    copied_tensor = tensor.detach().to(device, copy=True)
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(copied_tensor, requires_grad=False)
    return copied_tensor
