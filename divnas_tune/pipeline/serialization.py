"""Reads and writes `settings.json` and `training.json`. The keys listed here define those two formats."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from divnas_tune.pipeline.migrations import migrate_settings, migrate_training
from divnas_tune.pipeline.output_directory import read_output_file
from divnas_tune.pipeline.settings import BackboneReference, FinalPlan, SearchSettings, TrainingSpec
from divnas_tune.training.recipes import deserialize_recipe, serialize_recipe
from divnas_tune.training.trial_spec import TrialDurations
from divnas_tune.training.width_scaling import deserialize_width_scaler, serialize_width_scaler
from divnas_tune.utils.files import SETTINGS_NAME, TRAINING_NAME, write_json


def serialize_settings(settings: SearchSettings) -> dict[str, Any]:
    """Return the content of `settings.json`. The format version implies `objective_key` and `has_baseline`."""
    durations = settings.trial_durations
    return {
        "format_version": settings.format_version,
        "data": settings.dataset_arguments,
        "fingerprint": settings.fingerprint,
        "space_name": settings.space_name,
        "max_blocks": settings.max_blocks,
        "options": settings.search_options,
        "short": serialize_recipe(settings.short_recipe),
        "full": serialize_recipe(settings.full_recipe),
        "metric": settings.metric,
        "trade_off": settings.trade_off,
        "max_latency_ms": settings.max_latency_ms,
        "fit": serialize_width_scaler(settings.width_scaler),
        "outline": settings.architecture_choices,
        "time": settings.time_limit,
        "on_the_clock": settings.has_timed_trials,
        "speed": settings.training_speed,
        "seconds": [durations.short, durations.full] if durations else None,
        **_serialize_optional_records(final=settings.final_plan, backbone=settings.backbone),
    }


def deserialize_settings(stored: Mapping[str, Any]) -> SearchSettings:
    """Return the settings for the content `stored` of a `settings.json` of any supported format version."""
    migrated = migrate_settings(stored)
    settings = SearchSettings(
        format_version=migrated["format_version"],
        dataset_arguments=migrated["data"],
        fingerprint=migrated["fingerprint"],
        space_name=migrated["space_name"],
        max_blocks=migrated["max_blocks"],
        search_options=migrated["options"],
        short_recipe=deserialize_recipe(migrated["short"]),
        full_recipe=deserialize_recipe(migrated["full"]),
        metric=migrated["metric"],
        trade_off=migrated["trade_off"],
        max_latency_ms=migrated["max_latency_ms"],
        width_scaler=deserialize_width_scaler(migrated["fit"]),
        architecture_choices=migrated["outline"],
        time_limit=migrated["time"],
        has_timed_trials=migrated["on_the_clock"],
        training_speed=migrated["speed"],
        trial_durations=TrialDurations(*migrated["seconds"]) if migrated["seconds"] else None,
        final_plan=FinalPlan(**stored["final"]) if "final" in stored else None,
        backbone=_deserialize_backbone(stored),
        objective_key=migrated["objective_key"],
        has_baseline=migrated["has_baseline"],
    )
    _check_no_unknown_keys(stored, serialize_settings(settings))
    return settings


def serialize_training_spec(spec: TrainingSpec) -> dict[str, Any]:
    """Return the content of `training.json` for `spec`."""
    return {
        "format_version": spec.format_version,
        "cell": spec.cell_string,
        "fingerprint": spec.fingerprint,
        "recipe": serialize_recipe(spec.recipe),
        "steps": spec.steps,
        "seed": spec.seed,
        "timed": spec.is_timed,
        **_serialize_optional_records(backbone=spec.backbone),
    }


def deserialize_training_spec(stored: Mapping[str, Any]) -> TrainingSpec:
    """Return the spec for the content `stored` of a `training.json` of any supported format version."""
    migrated = migrate_training(stored)
    spec = TrainingSpec(
        format_version=migrated["format_version"],
        cell_string=migrated["cell"],
        fingerprint=migrated["fingerprint"],
        recipe=deserialize_recipe(migrated["recipe"]),
        steps=migrated["steps"],
        seed=migrated["seed"],
        is_timed=migrated["timed"],
        backbone=_deserialize_backbone(stored),
    )
    _check_no_unknown_keys(stored, serialize_training_spec(spec))
    return spec


def write_settings(output_directory: Path, settings: SearchSettings) -> None:
    """Write `settings` to `settings.json` in `output_directory`."""
    write_json(output_directory / SETTINGS_NAME, serialize_settings(settings))


def read_settings(output_directory: Path) -> SearchSettings:
    """Read `settings.json` in `output_directory`. Raise `ValueError` if it is missing, damaged or too new."""
    return _read_record(output_directory, SETTINGS_NAME, deserialize_settings, "damaged or not a search's")


def write_training_spec(output_directory: Path, spec: TrainingSpec) -> None:
    """Write `spec` to `training.json` in `output_directory`."""
    write_json(output_directory / TRAINING_NAME, serialize_training_spec(spec))


def read_training_spec(output_directory: Path) -> TrainingSpec:
    """Read `training.json` in `output_directory`. Raise `ValueError` if it is missing, damaged or too new."""
    return _read_record(output_directory, TRAINING_NAME, deserialize_training_spec, "damaged")


def _serialize_optional_records(**records: FinalPlan | BackboneReference | None) -> dict[str, Any]:
    """Return each of `records` that is set as a JSON object. The others are omitted, as in earlier formats."""
    return {key: record._asdict() for key, record in records.items() if record}


def _deserialize_backbone(stored: Mapping[str, Any]) -> BackboneReference | None:
    return BackboneReference(**stored["backbone"]) if "backbone" in stored else None


def _read_record[T](
    output_directory: Path, file_name: str, deserialize: Callable[[dict[str, Any]], T], error_description: str
) -> T:
    """Return the result of `deserialize` for the JSON file `file_name` in `output_directory`.

    If its keys or types are invalid, raise a `ValueError` that says that the file is `error_description`.
    """
    stored = read_output_file(output_directory, file_name)
    try:
        return deserialize(stored)
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"{output_directory / file_name} is {error_description} ({error}); restore it from a copy"
        ) from None


def _check_no_unknown_keys(stored: Mapping[str, Any], serialized: Mapping[str, Any]) -> None:
    """Raise `KeyError` if `stored` has a key that its re-serialized form `serialized` lacks."""
    if unknown_keys := stored.keys() - serialized.keys():
        raise KeyError(f"unknown key {min(unknown_keys)}")
