"""Intercepted calls of torch functions, and the provenance of the tensors that they produce."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

_SCALAR_TYPES = frozenset((bool, int, float, str, type(None)))


class TensorLayout(NamedTuple):
    """The metadata that is needed to allocate an equivalent tensor."""

    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


def iterate_tensors(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in `value`, recursing into lists, tuples, mappings and dataclasses."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from iterate_tensors(item)
    elif hasattr(value, "__dataclass_fields__"):
        yield from iterate_tensors(vars(value))


def has_tensors(value: Any) -> bool:
    """Return whether `value` is or contains a tensor."""
    return any(True for _ in iterate_tensors(value))


def count_parameters(module: nn.Module) -> int:
    """Return the number of parameters of `module`, without the uninitialized lazy ones."""
    return sum(parameter.numel() for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))


def get_layout(tensor: Tensor) -> TensorLayout:
    """Return the layout of `tensor`."""
    return TensorLayout(tensor.shape, tensor.stride(), tensor.dtype)


class Call:
    """A call of the torch function `function` with `args` and `kwargs`. Calling the instance executes it.

    Attributes:
        name: The function's name without leading and trailing underscores.
        tensors: The tensors among the arguments.
        signature: A hashable description of the arguments, except for the tensors' values.
        is_meta: Whether there are tensors and all are on the meta device.
    """

    def __init__(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any] | None) -> None:
        self.function = function
        self.args = args
        self.kwargs = kwargs or {}
        self.name = function.__name__.strip("_")
        self.tensors: list[Tensor] = []
        # The memo argument of `__deepcopy__` holds partly constructed modules, whose `repr` may fail.
        if self.name == "deepcopy":
            self.signature = self._describe_arguments(args[:1])
        else:
            self.signature = (*self.kwargs, self._describe_arguments((*args, *self.kwargs.values())))
        self.is_meta = bool(self.tensors) and all(tensor.is_meta for tensor in self.tensors)

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def get_argument(self, index: int, name: str, default: Any = None) -> Any:
        """Return the positional argument `index`, or else the keyword argument `name`, or else `default`."""
        return self.args[index] if index < len(self.args) else self.kwargs.get(name, default)

    def list_written_tensors(self, result: Any) -> list[Tensor]:
        """Return the tensors that the call wrote: those in `result`, or the target of an item assignment."""
        if self.name == "setitem":
            return self.tensors[:1]
        return [result] if isinstance(result, Tensor) else list(iterate_tensors(result))

    def shares_storage(self, tensor: Tensor) -> bool:
        """Return whether `tensor` has the storage of one of the arguments."""
        storage = tensor.untyped_storage()
        return any(storage is argument.untyped_storage() for argument in self.tensors)

    def _describe_arguments(self, arguments: Iterable[Any]) -> tuple[Hashable, ...]:
        """Return the signature of each of `arguments`, and append their tensors to `tensors`."""
        signatures: list[Hashable] = []
        for argument in arguments:
            if type(argument) in _SCALAR_TYPES:
                signatures.append(repr(argument))  # As values, 1, 1.0 and True would be equal.
            elif isinstance(argument, Tensor):
                self.tensors.append(argument)
                signatures.append(
                    (argument.shape, argument.stride(), argument.dtype, argument.storage_offset())
                )
            elif isinstance(argument, (list, tuple)):
                signatures.append((type(argument), self._describe_arguments(argument)))
            else:
                signatures.append(
                    hash(argument.tobytes()) if isinstance(argument, np.ndarray) else repr(argument)
                )
        return tuple(signatures)


class TensorProvenance:
    """Maps each tensor to a hash of the calls that produced it.

    Tensors that are initialized or computed in the same way have equal hashes. The key is the tensor's storage, so
    a write through a view counts.
    """

    def __init__(self) -> None:
        self._hashes: dict[torch.UntypedStorage, int] = {}

    def __getitem__(self, tensor: Tensor) -> int:
        storage = tensor.untyped_storage()
        if storage not in self._hashes:
            # No recorded call produced it, as with pretrained weights, so only its values identify it.
            self._hashes[storage] = 0 if tensor.is_meta else compute_tensor_checksum(tensor)
        return self._hashes[storage]

    def __setitem__(self, tensor: Tensor, provenance_hash: int) -> None:
        self._hashes[tensor.untyped_storage()] = provenance_hash

    def record_call(self, call: Call, written_tensors: list[Tensor]) -> None:
        """Record that `call` produced `written_tensors`."""
        call_hash = hash((call.name, call.signature, *map(self.__getitem__, call.tensors)))
        for index, tensor in enumerate(written_tensors):
            self[tensor] = hash((call_hash, index))


def compute_tensor_checksum(tensor: Tensor) -> int:
    """Return a checksum of the values of `tensor`."""
    return xxhash.xxh3_64_intdigest(
        tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
    )
