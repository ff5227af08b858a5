"""The view of a partly sampled config that a `tune.sample_from` function receives.

These functions may read each other's values. Reading a value that is not sampled yet raises `UnsampledValue`, and
the caller retries the function after the others.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from search_spaces.config_tree import Placeholder, has_placeholders, map_children


class UnsampledValue(BaseException):
    """A `sample_from` function read a placeholder. This is no `Exception`, which that function might catch."""


def guard_config(node: Any) -> Any:
    """Return a view of `node` that raises `UnsampledValue` when a `Placeholder` is read."""
    if isinstance(node, Placeholder):
        raise UnsampledValue
    if isinstance(node, dict):
        return _GuardedDict(node)
    return _GuardedList(node) if has_placeholders(node) else node


def unguard_config(value: Any) -> Any:
    """Return `value` with every guarded view inside it converted to a built-in dict or list."""
    if isinstance(value, _GuardedList):
        value = list(value)
    if isinstance(value, _GuardedDict) or type(value) in (dict, list, tuple):
        return map_children(value, lambda _, child: unguard_config(child))
    return value


class _GuardedDict(dict):
    """A dict that guards each value when it is read, and that also allows attribute access."""

    # The methods of `Mapping` read through `__getitem__`, unlike those of `dict`.
    get = Mapping.get  # type: ignore[assignment]
    items = Mapping.items  # type: ignore[assignment]
    values = Mapping.values  # type: ignore[assignment]

    def __iter__(self) -> Iterator[Any]:
        # With `__iter__` overridden, `dict(self)` reads through `__getitem__` too.
        return super().__iter__()

    def __getitem__(self, key: Any) -> Any:
        return guard_config(super().__getitem__(key))

    def __getattr__(self, key: str) -> Any:
        if key not in self and key != "config":
            raise AttributeError(key)
        return self.get(key, self)  # Functions in Tune's older style read `spec.config`.


class _GuardedList(list):
    """A list that guards each element when it is read."""

    def __iter__(self) -> Iterator[Any]:
        return map(guard_config, super().__iter__())

    def __getitem__(self, index: Any) -> Any:
        return guard_config(super().__getitem__(index))
