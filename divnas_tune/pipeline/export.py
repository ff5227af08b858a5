"""Exports a model from an output directory or a model file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from divnas_tune.pipeline.output_directory import read_output_file
from divnas_tune.training import Model, load_model
from divnas_tune.training.export.exporters import export_model
from divnas_tune.utils.files import MODEL_NAME, RESULT_NAME

EXPORT_FORMATS = ("onnx", "pt2")


class ExportedModel(NamedTuple):
    """A model and the files that it was exported to."""

    model: Model
    paths: dict[str, Path]
    """By format."""


def export_saved_model(
    source: Path,
    *,
    member: int | None = None,
    output_directory: Path | None = None,
    formats: Sequence[str] = EXPORT_FORMATS,
) -> ExportedModel:
    """Write the model at `source` in each of `formats`, to `output_directory` or else beside the model.

    `member` selects a model of a search's Pareto front, counting from 1. The default is the best model.
    """
    if member is not None:
        source = _find_front_member(source, member)
    model = load_model(source)
    if output_directory is None:
        output_directory = source if source.is_dir() else source.parent
    output_directory.mkdir(parents=True, exist_ok=True)
    stem = "model" if source.is_dir() else source.stem
    paths = {extension: output_directory / f"{stem}.{extension}" for extension in formats}
    export_model(model, paths)
    return ExportedModel(model, paths)


def _find_front_member(search_directory: Path, member: int) -> Path:
    front = read_output_file(search_directory, RESULT_NAME).get("front", [{"model": MODEL_NAME}])
    if len(front) == 1 and member > 1:
        raise ValueError("this directory has one model; a search with --trade-off gives several members")
    if not 1 <= member <= len(front):
        raise ValueError(f"--member must be from 1 to {len(front)}, the size of this search's front")
    return search_directory / front[member - 1]["model"]
