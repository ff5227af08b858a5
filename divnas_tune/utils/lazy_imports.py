"""Package attributes that are imported on first use, so that Ray and torch load only where they are needed."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def lazy_attributes(package: str, modules: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a module-level `__getattr__`. `modules` maps each attribute to the submodule of `package` that has it."""

    def load_attribute(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        try:
            module = import_module(f"{package}.{modules[name]}")
        except ModuleNotFoundError as error:  # After an install with --no-deps.
            raise ModuleNotFoundError(
                f"{name} needs the package that provides {error.name!r}; "
                "install that, or install divnas-tune with its dependencies",
                name=error.name,
            ) from error
        return getattr(module, name)

    return load_attribute
