"""Exports a model as ONNX or as a `torch.export` program. Both run without divnas-tune, at any batch size."""

import contextlib
import io
import json
import logging
import os
import warnings
from collections.abc import Mapping

import torch

from divnas_tune.training.export.inference_model import InferenceModel
from divnas_tune.training.export.input_spec import build_input_metadata
from divnas_tune.training.model import Model
from divnas_tune.utils.files import write_atomically

ONNX_OPSET_VERSION = 18
"""The native opset of torch's exporter. Converting to a later one would exclude older runtimes."""


def export_program(model: Model, path: str | os.PathLike[str]) -> None:
    """Write `model` to `path` as a `torch.export` program, with the extra files `classes.json` and `input.json`."""
    export_model(model, {"pt2": path})


def export_onnx(model: Model, path: str | os.PathLike[str]) -> None:
    """Write `model` to `path` as ONNX, with the input `images` and the output `logits`.

    The file's metadata names the classes and describes the input.
    """
    export_model(model, {"onnx": path})


def export_model(model: Model, paths: Mapping[str, str | os.PathLike[str]]) -> None:
    """Trace `model` once and write it to each of `paths`, whose keys are the formats "pt2" and "onnx"."""
    program = _trace_program(model)
    metadata = build_input_metadata(model)
    if "pt2" in paths:
        write_atomically(paths["pt2"], _serialize_program(program, metadata))
    if "onnx" in paths:
        write_atomically(paths["onnx"], _serialize_onnx(program, metadata))


def _trace_program(model: Model) -> torch.export.ExportedProgram:
    """Return `model` in evaluation mode as a program with a dynamic batch dimension."""
    example_images = model.mean.new_zeros(2, *model.input_shape)
    program = torch.export.export(
        InferenceModel(model), (example_images,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    # Both formats would store each node's stack trace, which contains this installation's paths.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    return program


def _serialize_program(program: torch.export.ExportedProgram, metadata: dict[str, str]) -> bytes:
    extra_files = {"classes.json": metadata["classes"], "input.json": json.dumps(metadata)}
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files=extra_files)
    return buffer.getvalue()


def _serialize_onnx(program: torch.export.ExportedProgram, metadata: dict[str, str]) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with (
        warnings.catch_warnings(action="ignore", category=FutureWarning),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        onnx_program = torch.onnx.export(
            program,
            input_names=["images"],
            output_names=["logits"],
            opset_version=ONNX_OPSET_VERSION,
            dynamo=True,
        )
    assert onnx_program is not None
    onnx_program.model.metadata_props.update(metadata)
    return onnx_program.model_proto.SerializeToString()
