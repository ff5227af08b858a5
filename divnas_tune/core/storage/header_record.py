"""The first record of a saved search, which holds its format version, its space and its options.

Every stored key is spelled out, so that renaming an attribute cannot change the format. A user-defined function
cannot be stored, so the header only marks that the search needs it.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, is_dataclass
from typing import Any

from divnas_tune.core.options import Options
from divnas_tune.core.storage.serialization import FORMAT_NAME, FORMAT_VERSION, Record, StateError
from search_spaces import Choice, ConfigSpace, Normal, Number, Space
from search_spaces.dimensions import Dimension, get_label
from search_spaces.networks.factory import find_builtin_space
from search_spaces.networks.layers import Cost

_STORED_OPTIONS = (
    "delta",
    "mode",
    "steps",
    "max_steps",
    "min_steps",
    "continuation",
    "budget",
    "max_trials",
    "promotions",
    "beam",
    "p",
    "progressive",
    "use_size",
    "seed",
    "max_params",
    "max_multiply_adds",
    "network",
)
"""The options that are stored by value, under their public names."""


def build_header(space: Space, options: Options, missing_functions: Collection[str] = ()) -> Record:
    """Return the header of a search of `space` with `options`.

    `missing_functions` names the functions that a read-only search was loaded without. They stay marked as required.
    """
    header: Record = {"format": FORMAT_NAME, "format_version": FORMAT_VERSION, "space": repr(space)}
    if isinstance(space, ConfigSpace):
        header["space"] = None if space.cells is None else repr(space.cells)
        header["dimensions"] = {
            name: serialize_dimension(dimension) for name, dimension in space.dimensions.items()
        }
    has_custom_predictor = not isinstance(options.predictor, str) or "predictor" in missing_functions
    functions = {
        "constraint": options.constraint,
        "known": options.known,
        "network_costs": options.network_costs,
        "sized_by": space.get_size_function(),
    }
    header["options"] = {
        **{name: getattr(options, name) for name in _STORED_OPTIONS},
        "predictor": None if has_custom_predictor else options.predictor,
        **{name: function is not None or name in missing_functions for name, function in functions.items()},
    }
    # The round trip makes the header compare equal to one that is read from a file.
    return json.loads(json.dumps(header, default=get_label), parse_constant=str)


def serialize_dimension(dimension: Dimension) -> Record:
    """Return the stored fields of `dimension`."""
    match dimension:
        case Choice():
            labels = json.loads(json.dumps(dimension.labels, default=_serialize_label))
            return {"kind": "Choice", "when": dimension.when, "labels": labels}
        case Number():
            return {
                "kind": "Number",
                "when": dimension.when,
                "low": dimension.low,
                "high": dimension.high,
                "log": dimension.log,
                "step": dimension.step,
                "integer": dimension.integer,
            }
        case Normal():
            return {
                "kind": "Normal",
                "when": dimension.when,
                "mean": dimension.mean,
                "sd": dimension.sd,
                "step": dimension.step,
            }


def deserialize_dimension(record: Record) -> Dimension:
    """Return the dimension that `serialize_dimension` stored as `record`."""
    when = None if record["when"] is None else tuple(record["when"])
    match record["kind"]:
        case "Choice":
            return Choice(tuple(record["labels"]), when=when)
        case "Number":
            return Number(
                record["low"], record["high"], record["log"], record["step"], record["integer"], when=when
            )
        case "Normal":
            return Normal(record["mean"], record["sd"], record["step"], when=when)
        case kind:
            raise ValueError(f"unknown dimension kind {kind!r}")


def restore_space(header: Record, space: Space | None) -> Space:
    """Return `space` after checking it against `header`, or rebuild the stored space if `space` is None."""
    if space is not None:
        _check_space(header, space)
        return space
    cell_space = None
    if header["space"] is not None:
        cell_space = find_builtin_space(header["space"])
        if cell_space is None:
            raise StateError(f"it is a search of {header['space']}; pass that space to Search.load")
        if "dimensions" not in header:
            return cell_space
    dimensions = {name: deserialize_dimension(record) for name, record in header["dimensions"].items()}
    return ConfigSpace(dimensions, cells=cell_space)


def restore_options(header: Record, functions: Mapping[str, object]) -> Options:
    """Return the options in `header`, completed by the user-defined `functions`, which are keyed by option name."""
    stored_options = header["options"]
    network_costs = functions["network_costs"]
    if network_costs is None and stored_options["network_costs"]:
        network_costs = _get_no_costs
    return Options.from_keywords(
        {
            **{name: stored_options[name] for name in _STORED_OPTIONS},
            "predictor": stored_options["predictor"] or functions["predictor"] or "gp",
            "constraint": functions["constraint"],
            "known": functions["known"],
            "network_costs": network_costs,
        }
    )


def find_missing_functions(header: Record, functions: Mapping[str, object]) -> list[str]:
    """Return the names of the functions that `header` requires and that are None in `functions`."""
    is_required = {**header["options"], "predictor": not header["options"]["predictor"]}
    return [name for name, function in functions.items() if is_required[name] and function is None]


def describe_missing_functions(names: list[str]) -> str:
    """Return the error message for a search that cannot resume without the functions `names`."""
    if "network_costs" in names:
        return "its network sizes come from the built-in training; continue it with Tune or divnas resume"
    if names[0] == "sized_by":
        return "its space was made with sized_by, whose function a file cannot store; pass that space again"
    return f"it has a user-defined {names[0]}=, which a file cannot store; pass it again as {names[0]}="


def _serialize_label(label: Any) -> Any:
    """Return a JSON value for a `Choice` label that has none. A user's dataclass instance is stored by field."""
    if is_dataclass(label) and not isinstance(label, type):
        return asdict(label)
    return get_label(label)


def _check_space(header: Record, space: Space) -> None:
    space_header = build_header(space, Options())
    if space_header["space"] != header["space"] or space_header.get("dimensions") != header.get("dimensions"):
        raise StateError(
            f"it is a search of another space ({_describe_space(header)}, not {_describe_space(space_header)}); "
            "use that one"
        )


def _describe_space(header: Record) -> str:
    descriptions = [header["space"]] if header["space"] else []
    for name, record in header.get("dimensions", {}).items():
        values = [value for value in record.values() if value is not None and value is not False]
        descriptions.append(f"{name}={values}")
    return " and ".join(descriptions)


def _get_no_costs(point: object) -> list[Cost]:
    """Replace `network_costs` in a read-only search, so that its size limits reject nothing."""
    return []
