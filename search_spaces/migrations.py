"""Loading pickles that were written with other class or attribute names.

Ray Tune's `tuner.pkl` and pickled Optuna samplers hold spaces, cells and dimensions by module path, class name and
attribute name. Those classes therefore stay in their modules, and every renamed one is listed here.
"""

import sys
from collections.abc import Mapping
from typing import Any

from search_spaces.pnas.layout import PAPER_OPERATIONS

SIZE_FUNCTION_ATTRIBUTE = "favoured_params"
"""The instance attribute that holds the function of `Space.sized_by`.

It keeps its stored name, because a `__setstate__` on `Space` would change how users' subclasses are unpickled.
"""

_RENAMED_CLASSES = {"search_spaces.template": {"Template": "ConfigTemplate"}}
"""For each module, the current name of each stored class name."""

_RENAMED_ATTRIBUTES = {
    "ConfigTemplate": {"_functions": "function_names", "keys": "top_level_keys", "paths": "searched_paths"},
    "ModelSpace": {"_said": "_issued_warnings", "first": "valid_cell_string"},
    "Pool": {"_by_text": "_cells_by_string"},
    "StringIdentityMixin": {"_text": "_string"},
}
"""For each class, the current name of each stored attribute name."""

_ADDED_ATTRIBUTES = {"PNASSpace": {"operations": PAPER_OPERATIONS}}
"""For each class, the values of the attributes that a pickle may lack."""


def resolve_stored_class(module_name: str, stored_name: str) -> type:
    """Return the class that pickles call `stored_name`, for the `__getattr__` of the module `module_name`."""
    current_name = _RENAMED_CLASSES[module_name].get(stored_name)
    if current_name is None:
        raise AttributeError(f"module {module_name!r} has no attribute {stored_name!r}")
    return getattr(sys.modules[module_name], current_name)


def migrate_state(class_name: str, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return `state` with the current attributes of the class `class_name`, for its `__setstate__`."""
    current_names = _RENAMED_ATTRIBUTES.get(class_name, {})
    renamed_state = {current_names.get(name, name): value for name, value in state.items()}
    return {**_ADDED_ATTRIBUTES.get(class_name, {}), **renamed_state}
