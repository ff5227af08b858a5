"""The values that `sample_from` drew for each point, in a form that a resume can restore."""

import math
import random
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from divnas_tune.core.search import Search
from divnas_tune.integration.ray.checksums import compute_checksum
from search_spaces.template import ConfigTemplate

TYPE_KEY = "__type__"
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "dict": dict,
    "float": float,
    "bytes": bytes.fromhex,
    "path": Path,
    "array": lambda fields: _decode_array(*fields),
}


class _DrawSeeds(NamedTuple):
    """The seeds of the global generators of `random` and of `numpy.random` for the draws of a point."""

    python_seed: int
    numpy_seed: int


class DrawStore:
    """Holds the values that the `sample_from` functions of `template` drew for the points of `search`.

    Plain data is stored in the search's notes as tagged JSON. Any other object is drawn again from the seeds of
    its first draw.
    """

    def __init__(self, template: ConfigTemplate, search: Search) -> None:
        self._template = template
        self._values: dict[str, dict[str, Any]] = {}
        self._seeds: dict[str, _DrawSeeds] = {}
        self._saved_notes = {
            str(job.cell): notes for job in search.jobs if "draws" in (notes := search.notes.get(job.id, {}))
        }

    def get_values(self, point: Any) -> dict[str, Any]:
        """Return the draws of `point` so far, by name. The caller may add to the dict."""
        if str(point) not in self._values:
            self._values[str(point)] = self._restore_values(point, self._saved_notes.get(str(point), {}))
        return self._values[str(point)]

    def build_config(self, point: Any) -> dict[str, Any]:
        """Return the whole config of `point`, drawing the values that it lacks."""
        values = self.get_values(point)
        if self._template.function_names and str(point) not in self._seeds:
            # From the global generators, so that users who seed those get repeatable draws.
            self._seeds[str(point)] = _DrawSeeds(
                random.getrandbits(32), int(np.random.randint(2**32, dtype=np.int64))
            )
        return self._template.build_config(point, values, self._seeds.get(str(point)))

    def build_notes(self, point: Any) -> dict[str, Any]:
        """Return the journal notes from which `get_values` restores the draws of `point`."""
        encoded_values = {}
        checksums = {}
        for name, value in self.get_values(point).items():
            try:
                encoded_values[name] = encode_value(value)
            except TypeError:
                checksums[name] = compute_checksum(value)
        if checksums and str(point) in self._seeds:
            seeds = tuple(self._seeds[str(point)])  # Notes are pickled, so they hold only built-in types.
            return {"draws": encoded_values, "redraws": checksums, "draw_seeds": seeds}
        return {"draws": encoded_values} if encoded_values else {}

    def _restore_values(self, point: Any, notes: Mapping[str, Any]) -> dict[str, Any]:
        values = {name: decode_value(encoded) for name, encoded in notes.get("draws", {}).items()}
        if "redraws" in notes:
            self._seeds[str(point)] = _DrawSeeds(*notes["draw_seeds"])
            self._template.build_config(point, values, self._seeds[str(point)])
            for name, checksum in notes["redraws"].items():
                if compute_checksum(values.get(name)) != checksum:
                    warnings.warn(
                        f"the sample_from of {name!r} returned a different object after the resume; "
                        "have it return plain data, or draw from the global random or numpy.random",
                        stacklevel=1,
                    )
        return values


def encode_value(value: Any) -> Any:
    """Return `value` as JSON data from which `decode_value` restores it. Raises TypeError if it is not data."""
    if isinstance(value, np.generic):
        value = value.item()
    value_type = type(value)
    if value is None or value_type in (str, int, bool):
        return value
    if value_type is float:
        return value if math.isfinite(value) else _tag_value("float", str(value))
    if value_type is list:
        return list(map(encode_value, value))
    if value_type in (tuple, set, frozenset):
        return _tag_value(value_type.__name__, list(value))
    if value_type is dict:
        if TYPE_KEY not in value and all(type(key) is str for key in value):
            return {key: encode_value(item) for key, item in value.items()}
        return _tag_value("dict", list(map(list, value.items())))
    if value_type is bytes:
        return _tag_value("bytes", value.hex())
    if isinstance(value, Path):
        return _tag_value("path", str(value))
    if value_type is np.ndarray and value.dtype.kind in "biufU":
        return _tag_value("array", [value.tolist(), value.dtype.str, list(value.shape)])
    raise TypeError(f"a value of type {value_type.__name__} is not data")


def _tag_value(type_name: str, content: Any) -> dict[str, Any]:
    return {TYPE_KEY: type_name, "value": encode_value(content)}


def _decode_array(elements: Any, dtype: str, shape: list[int]) -> np.ndarray:
    return np.array(elements, dtype).reshape(shape)


def decode_value(encoded: Any) -> Any:
    """Return the value for which `encode_value` gave `encoded`."""
    if isinstance(encoded, list):
        return list(map(decode_value, encoded))
    if not isinstance(encoded, dict):
        return encoded
    if encoded.keys() == {TYPE_KEY, "value"} and encoded[TYPE_KEY] in _DECODERS:
        return _DECODERS[encoded[TYPE_KEY]](decode_value(encoded["value"]))
    return {key: decode_value(item) for key, item in encoded.items()}
