"""Reads what earlier format versions of `settings.json` and `training.json` stored.

A migration fills in the keys that a version lacked, and keeps `format_version`, because the version also selects the
data set loader and the fingerprint function that the run has to keep using.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from divnas_tune.training import Dataset
from divnas_tune.training.data import legacy_v1, legacy_v3
from divnas_tune.training.data.dataset import load_dataset_without_warnings

FIRST_VERSION_WITH_METRIC = 3
"""An earlier search optimizes the accuracy, under that key, and trains no baseline."""
FIRST_VERSION_WITH_LABEL_FILES = 4
FIRST_VERSION_WITH_VALIDATED_MODEL = 4
"""In an earlier search, the best model's record may be missing or come from a part of the validation split."""


class FingerprintedDataset(NamedTuple):
    """A data set and its fingerprint, as one format version computes them."""

    dataset: Dataset
    fingerprint: str


def migrate_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content `stored` of a `settings.json` with all current keys, plus two that its version implies.

    The implied keys are `objective_key` and `has_baseline`; see `SearchSettings`.
    """
    if stored["format_version"] >= FIRST_VERSION_WITH_METRIC:
        return {**stored, "objective_key": "score", "has_baseline": True}
    return {
        "metric": "accuracy",
        "trade_off": None,
        "max_latency_ms": None,
        "fit": {"work": 0},
        "outline": {},
        "time": None,
        "on_the_clock": False,
        "speed": None,
        "seconds": None,
        **stored,
        "objective_key": "accuracy",
        "has_baseline": False,
    }


def migrate_training(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content `stored` of a `training.json` with all current keys."""
    return {"timed": False, **stored}


def supports_dataset_arguments(arguments: Mapping[str, Any], format_version: int) -> bool:
    """Return whether a run of `format_version` could have been started with these `load_dataset` `arguments`."""
    if format_version == 1 and (arguments["validation"] or arguments["layout"]):
        return False
    uses_label_file = arguments["labels"] or arguments["label_column"]
    return format_version >= FIRST_VERSION_WITH_LABEL_FILES or not uses_label_file


def load_versioned_dataset(arguments: Mapping[str, Any], format_version: int) -> FingerprintedDataset:
    """Load the images and splits that the `load_dataset` `arguments` describe in a file of `format_version`."""
    if format_version <= 1:
        dataset = legacy_v1.load_dataset(
            **{key: value for key, value in arguments.items() if value is not None}
        )
        return FingerprintedDataset(dataset, legacy_v1.compute_fingerprint(dataset))
    load_dataset = legacy_v3.load_dataset if format_version <= 3 else load_dataset_without_warnings
    dataset = load_dataset(**arguments)
    return FingerprintedDataset(dataset, dataset.fingerprint)
