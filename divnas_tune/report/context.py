"""The input of a report: a search, and the metadata that are stored beside it."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from divnas_tune.core.search import Search, get_search
from divnas_tune.core.storage import serialization
from divnas_tune.core.storage.header_record import deserialize_dimension
from divnas_tune.core.storage.migrations import migrate_records
from divnas_tune.core.storage.serialization import StateError
from divnas_tune.report.rows import Networks
from divnas_tune.utils.files import (
    EXPERIMENT_NAME,
    JOURNAL_NAME,
    MODEL_NAME,
    RESULT_NAME,
    SETTINGS_NAME,
    read_json,
    resolve_checkpoint_path,
)
from search_spaces import ConfigSpace, Space
from search_spaces.networks import compact
from search_spaces.networks.factory import find_builtin_space

_TRADE_OFF_METRIC_NAMES = {
    "latency": "latency in ms",
    "params": "parameters",
    "multiply-adds": "multiply-adds",
}


@dataclass(frozen=True)
class ReportContext:
    """Everything that the report says about one search."""

    search: Search
    metric_names: list[str]
    """The name of each objective."""
    title: str
    networks: Networks | None = None
    """The networks that `divnas search` trained."""
    model_location: str | None = None
    """The directory or URI of the best model's weights, if they were kept."""
    result: dict[str, Any] | None = None
    """The contents of `result.json` of a finished `divnas search`."""
    full_training_metric: str | None = None
    """The metric that the score equals after a full training, if a short training reports a different one."""
    is_time_limited: bool = False
    """Whether a time limit ended each training, in which case the step counts are meaningless to the reader."""
    output_directory: Path | None = None
    """The absolute output directory of `divnas search`."""
    has_searcher: bool = False
    """Whether the source of the report is a searcher object."""


def build_report_context(
    source: Any, metric: str | Sequence[str] | None, space: Space | None
) -> ReportContext:
    """Return the context of the arguments `source`, `metric` and `space` of `write_report`."""
    if not isinstance(space, Space | None):
        raise TypeError(f"space must be a search_spaces.Space, got {space!r}")
    source = getattr(source, "experiment_path", source)
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    search = get_search(source) if path is None else _load_search(path, space)
    context = ReportContext(
        search=search,
        metric_names=_resolve_metric_names(search, metric),
        title=_describe_space(search.space),
        model_location=search.best.checkpoint if search.best else None,
        has_searcher=path is None and source is not search,
    )
    if path is None:
        return context
    directory = path if path.is_dir() else path.parent
    if (directory / SETTINGS_NAME).is_file() and (path == directory or path.name == JOURNAL_NAME):
        return _add_command_metadata(context, directory, has_metric_names=bool(metric))
    if context.model_location:
        # The experiment's directory may have moved since the checkpoint was recorded.
        checkpoint_directory = resolve_checkpoint_path(directory.absolute(), context.model_location)
        if checkpoint_directory.is_dir():
            return replace(context, model_location=str(checkpoint_directory))
    return context


def _describe_space(space: Space) -> str:
    if not isinstance(space, ConfigSpace):
        return re.sub(r"[;,] checksum \w+", "", repr(space)).removesuffix("()")
    if space.cells is None:
        return "hyperparameters"
    return f"{_describe_space(space.cells)} and hyperparameters"


def _resolve_metric_names(search: Search, metric: str | Sequence[str] | None) -> list[str]:
    """Return the names in `metric`, or else those that `search` recorded, or else generic ones."""
    objective_count = len(search.options.modes)
    default_names = ["result"]
    if objective_count > 1:
        default_names = [f"objective {index + 1}" for index in range(objective_count)]
    recorded_metrics = (metadata["metric"] for metadata in search.notes.values() if "metric" in metadata)
    metric = metric or next(recorded_metrics, default_names)
    names = [metric] if isinstance(metric, str) else list(metric)
    if len(names) != objective_count:
        raise ValueError(
            f"the search has {objective_count} objective(s), so metric needs as many names, got {metric!r}"
        )
    return names


def _load_search(path: Path, space: Space | None) -> Search:
    if not path.exists():
        raise ValueError(f"{path} does not exist; pass the output directory of a search")
    if path.is_dir() and not (path / JOURNAL_NAME).is_file():
        nested_journal = next(path.glob(f"*/{JOURNAL_NAME}"), None)
        expected_source = "a search that has started its first trial"
        if nested_journal:
            expected_source = f"one search, such as {nested_journal.parent}"
        raise ValueError(f"{path} has no {JOURNAL_NAME}; pass the directory of {expected_source}")
    records = serialization.read_records(path)
    with serialization.wrap_load_errors(path):
        header = migrate_records(records)[0]
        if space is None and header["space"] and not find_builtin_space(header["space"]):
            raise StateError(
                f"it is a search of {header['space']}, which a file cannot store; "
                "in Python, pass that space as write_report(..., space=space)"
            )
        if space is not None and "dimensions" in header and not isinstance(space, ConfigSpace):
            dimensions = {
                name: deserialize_dimension(record) for name, record in header["dimensions"].items()
            }
            space = ConfigSpace(dimensions, cells=space)
        return Search.from_records(records, space, read_only=True)


def _add_command_metadata(
    context: ReportContext, output_directory: Path, has_metric_names: bool
) -> ReportContext:
    """Return `context` with what `divnas search` stores beside the journal in `output_directory`."""
    settings = read_json(output_directory / SETTINGS_NAME)
    result_path = output_directory / RESULT_NAME
    result = read_json(result_path) if result_path.is_file() else None
    model_directory = _find_model_directory(output_directory, context.model_location)
    full_network = context.search.options.network or {}
    with serialization.wrap_load_errors(output_directory):
        short_overrides = {name: settings["short"][name] for name in ("preset", "width", "depth")}
        validation_metric = f"validation {(settings.get('metric') or 'accuracy').replace('_', ' ')}"
        # In any other case, a short training reports a score that differs from the full training's metric.
        is_same_metric = short_overrides["preset"] not in compact.PRESETS or validation_metric.endswith(
            "loss"
        )
        metric_names = [validation_metric if is_same_metric else "score"]
        if trade_off_name := _TRADE_OFF_METRIC_NAMES.get(settings.get("trade_off", "")):
            metric_names.append(trade_off_name)
        return replace(
            context,
            metric_names=context.metric_names if has_metric_names else metric_names,
            full_training_metric=None if is_same_metric else validation_metric,
            is_time_limited=bool(settings.get("seconds")),
            title=Path(settings["data"]["source"]).name,
            networks=({**full_network, **short_overrides}, full_network),
            model_location=str(model_directory.absolute()) if model_directory else None,
            result=result,
            output_directory=output_directory.absolute(),
        )


def _find_model_directory(output_directory: Path, checkpoint: str | None) -> Path | None:
    """Return the directory of the final model, or else that of the best trial's `checkpoint`."""
    if (output_directory / MODEL_NAME).is_file():
        return output_directory
    if checkpoint:
        return resolve_checkpoint_path(output_directory / EXPERIMENT_NAME, checkpoint)
    return None
