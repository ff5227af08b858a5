"""Readable names for the options of a `Choice`, and for the dimensions that are nested in them.

They are derived from the dimensions alone, so a saved search has the same names as the config that defined it.
"""

import ast
import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from search_spaces.dimensions import Choice, Dimension, Normal

_SAMPLE_FROM_LABEL = "Function"


def list_option_names(dimensions: Mapping[str, Dimension], name: str) -> list[Any]:
    """Return a distinct name for each option of the choice `name` among `dimensions`.

    An option's name is its label, unless an option nests other dimensions. Then a dict or a list is named by its
    constants, so that {"kind": "attn", "heads": tune.choice([2, 4])} is "attn". Equal names are numbered.
    """
    choice = dimensions[name]
    assert isinstance(choice, Choice)
    names = list(choice.labels)
    if any(dimension.when and dimension.when[0] == name for dimension in dimensions.values()):
        names = _name_conditional_options(dimensions, name, names)
    keys = [json.dumps(option_name, default=repr) for option_name in names]
    counts = Counter(keys)
    return [
        f"{option_name} (option {index + 1})" if counts[key] > 1 else option_name
        for index, (option_name, key) in enumerate(zip(names, keys, strict=True))
    ]


def get_display_name(dimensions: Mapping[str, Dimension], name: str) -> str:
    """Return `name` with option names for indices, such as "block[attn]/heads" for "block[1]/heads"."""
    condition = dimensions[name].when
    if condition is None:
        return name
    parent_name, option_index = condition
    prefix = f"{parent_name}[{option_index}]"
    if not name.startswith(prefix):  # A user's `ConfigSpace` may name its conditional dimensions freely.
        return name
    option_name = list_option_names(dimensions, parent_name)[option_index]
    return f"{get_display_name(dimensions, parent_name)}[{option_name}]{name.removeprefix(prefix)}"


def _name_conditional_options(dimensions: Mapping[str, Dimension], name: str, labels: list[Any]) -> list[Any]:
    containers = list(map(_parse_container, labels))
    constants = [
        _select_constants(dimensions, f"{name}[{index}]", container)
        for index, container in enumerate(containers)
    ]
    identifying_key = _find_identifying_key(
        [entries for entries, container in zip(constants, containers, strict=True) if container]
    )
    names = []
    for index, (label, container, entries) in enumerate(zip(labels, containers, constants, strict=True)):
        if nested_dimension := dimensions.get(f"{name}[{index}]"):
            names.append(_describe_dimension(nested_dimension))
        elif not container:
            names.append(label)
        elif identifying_key is not None:
            names.append(entries[identifying_key])
        elif isinstance(container, list):
            names.append(f"{len(container)} item{'s' if len(container) > 1 else ''}")
        else:
            parts = [f"{key}={entries[key]}" if key in entries else str(key) for key in container]
            names.append(", ".join(parts))
    return names


def _parse_container(label: Any) -> dict | list | None:
    """Return the dict or list that `get_label` described as `label`, or None for any other label."""
    if not isinstance(label, str) or not label.startswith(("{", "[")):
        return None
    try:
        container = ast.literal_eval(label)
    except (ValueError, SyntaxError, TypeError):
        return None
    return container if isinstance(container, dict | list) else None


def _select_constants(
    dimensions: Mapping[str, Dimension], option_path: str, container: dict | list | None
) -> dict[Any, Any]:
    """Return the entries of `container`, the option at `option_path`, that contain no domain."""
    entries = container.items() if isinstance(container, dict) else enumerate(container or ())
    return {
        key: label
        for key, label in entries
        if label != _SAMPLE_FROM_LABEL
        and not any(f"{name}/".startswith(f"{option_path}/{key}/") for name in dimensions)
    }


def _find_identifying_key(constants: list[dict[Any, Any]]) -> Any:
    """Return the first key that has a different string in each of `constants`, or None."""
    for key in constants[0] if constants else ():
        labels = [entries.get(key) for entries in constants]
        if all(isinstance(label, str) for label in labels) and len(set(labels)) == len(labels):
            return key
    return None


def _describe_dimension(dimension: Dimension) -> str:
    if isinstance(dimension, Choice):
        return " or ".join(map(str, dimension.labels))
    if isinstance(dimension, Normal):
        return f"around {dimension.mean:g}"
    return f"{dimension.low:g} to {dimension.high:g}"
