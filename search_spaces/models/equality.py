"""A digest of a built module's whole state, which proves that two choices build the same network.

A trace cannot prove that: it skips initializers that return early on the meta device, and does not observe
training-only branches, hooks and custom gradients.
"""

import hashlib
import pickle
import random
import sys
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from search_spaces.models.calls import compute_tensor_checksum, get_layout, iterate_tensors
from search_spaces.models.modes import VALUE_READING_FUNCTIONS
from search_spaces.models.tracing import isolate_random_state

MAX_COMPARED_PARAMS = 250_000_000
"""A larger model takes too much memory to build for a comparison."""
_ATOMIC_TYPES = (str, bytes, int, float, complex, bool, type(None), range, torch.dtype, torch.device)
_CLASS_INTERNALS = (
    "__dict__",
    "__weakref__",
    "__slotnames__",
    "__annotate_func__",
    "__annotations_cache__",
    "_abc_impl",
)
_HOOK_ATTRIBUTES = frozenset(name for name in vars(nn.Module()) if "hooks" in name)
"""A module's hooks are keyed by a global counter, so only their order and content count."""


def compute_module_digest(build: Callable[[], nn.Module]) -> bytes | None:
    """Call `build` with real weights and a fixed seed, and return a digest of the module's object graph.

    Equal digests, within one process, mean equal classes, weights, attributes, closures and hooks. None means
    that no proof is possible: an object cannot be inspected, or `build` may branch on a random number, so that
    one seed could hide a difference.
    """
    with isolate_random_state():
        initial_state = _get_generator_states()
        try:
            with _RandomReadDetector() as detector:
                module = build()
            if detector.has_read_random_value or _get_generator_states() != initial_state:
                return None
            hasher = _ObjectGraphHasher()
            hasher.add_value(module)
        except Exception:
            return None
    return hasher.get_digest()


def _get_generator_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


class _RandomReadDetector(TorchFunctionMode):
    """Records whether Python code reads a value that depends on torch's random generator."""

    def __init__(self) -> None:
        super().__init__()
        self.has_read_random_value = False
        self._random_storages: set[torch.UntypedStorage] = set()

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        generator_state = torch.get_rng_state()
        result = function(*args, **kwargs or {})
        has_used_generator = not generator_state.equal(torch.get_rng_state())
        if has_used_generator or not self._random_storages.isdisjoint(_list_storages((args, kwargs))):
            self._random_storages.update(_list_storages(result))
            if function.__name__.strip("_") in VALUE_READING_FUNCTIONS:
                self.has_read_random_value = True
        return result


def _list_storages(value: Any) -> list[torch.UntypedStorage]:
    return [tensor.untyped_storage() for tensor in iterate_tensors(value) if not nn.parameter.is_lazy(tensor)]


class _ObjectGraphHasher:
    """Computes a BLAKE2 digest of objects and of everything that they refer to."""

    def __init__(self) -> None:
        self._hash = hashlib.blake2b()
        self._visit_indices: dict[int, int] = {}
        """The visit index of each mutable object, by its id."""
        self._visited_objects: list[Any] = []
        """A reference to each of those objects, which prevents its id from being reused."""

    def get_digest(self) -> bytes:
        """Return the digest of the values added so far."""
        return self._hash.digest()

    def add_value(self, value: Any) -> None:
        """Add `value` and all that it refers to. Shared objects, such as tied weights, count as shared."""
        if type(value) in _ATOMIC_TYPES or value is Ellipsis:
            self._add_token(repr(value))
        elif type(value) is tuple:
            self._add_token(f"tuple {len(value)}")
            for item in value:
                self.add_value(item)
        elif id(value) in self._visit_indices:
            self._add_token(f"reference {self._visit_indices[id(value)]}")
        else:
            self._visit_indices[id(value)] = len(self._visited_objects)
            self._visited_objects.append(value)
            self._add_token(type(value).__qualname__)
            self.add_value(_decompose_object(value))

    def _add_token(self, token: str) -> None:
        self._hash.update(token.encode(errors="backslashreplace") + b"\0")


def _decompose_object(value: Any) -> tuple:
    """Return the parts that determine the behavior of `value`. Raise if it cannot be inspected."""
    if isinstance(value, ModuleType):
        return (value.__name__,)
    if isinstance(value, type):
        if _is_library_code(value):
            return (id(value),)
        # `build` may define a class anew in every call, or set its attributes.
        members = {name: item for name, item in vars(value).items() if name not in _CLASS_INTERNALS}
        return value.__bases__, members
    if isinstance(value, CodeType):
        return (id(value),)
    if isinstance(value, FunctionType):
        closure = tuple(cell.cell_contents for cell in value.__closure__ or ())
        return (
            value.__code__,
            closure,
            value.__defaults__,
            value.__kwdefaults__,
            vars(value),
            _list_global_values(value),
        )
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, BuiltinFunctionType):
        return value.__module__, value.__qualname__, value.__self__
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, Tensor):
        return _decompose_tensor(value)
    if isinstance(value, torch.UntypedStorage):
        return ()  # Its tensors give the values. Its identity shows which of them share memory.
    if isinstance(value, nn.Module):
        return _decompose_module(value)
    if type(value) in (list, set, frozenset):
        return tuple(value)
    if type(value) is dict:
        return tuple(value.items())
    # The pickle protocol's description: a constructor, its arguments, the state, and iterators of items.
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return (id(value),)
    return *reduced[:3], *(tuple(items or ()) for items in reduced[3:5])


def _is_library_code(definition: type | FunctionType) -> bool:
    """Return whether `definition` is a fixed part of the standard library or of an installed package."""
    package = (definition.__module__ or "").partition(".")[0]
    is_standard = package in sys.stdlib_module_names and package != "__main__"
    is_installed = "site-packages" in (getattr(sys.modules.get(package), "__file__", None) or "")
    return (is_standard or is_installed) and "<locals>" not in definition.__qualname__


def _list_global_values(function: FunctionType) -> tuple:
    """Return the global variables that the user's `function` reads, which `build` may have set."""
    if _is_library_code(function):
        return ()
    values = (function.__globals__.get(name) for name in function.__code__.co_names)
    return tuple(value for value in values if not callable(value))


def _decompose_module(module: nn.Module) -> tuple:
    attributes = {
        name: tuple(item.values()) if name in _HOOK_ATTRIBUTES and isinstance(item, Mapping) else item
        for name, item in vars(module).items()
    }
    if type(module) is nn.Sequential:  # Only the order of its layers counts, not their names.
        attributes["_modules"] = tuple(layer for layer in module if not _is_unmodified_identity(layer))
    return type(module), attributes


def _is_unmodified_identity(layer: nn.Module) -> bool:
    return type(layer) is nn.Identity and vars(layer) == vars(nn.Identity())


def _decompose_tensor(tensor: Tensor) -> tuple:
    if nn.parameter.is_lazy(tensor):
        return type(tensor), tensor.requires_grad, tensor.dtype
    hook_dicts = [getattr(tensor, name) or {} for name in ("_backward_hooks", "_post_accumulate_grad_hooks")]
    return (
        type(tensor),
        repr(get_layout(tensor)),
        tensor.untyped_storage(),
        tensor.storage_offset(),
        compute_tensor_checksum(tensor),
        tensor.requires_grad,
        vars(tensor),
        tuple(tuple(hooks.values()) for hooks in hook_dicts),
    )
