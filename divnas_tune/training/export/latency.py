"""Measures a model's inference latency in ONNX Runtime, for one image on one thread."""

import io
import math
import os
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from divnas_tune.training.data.dataset import Dataset
from divnas_tune.training.export.exporters import ONNX_OPSET_VERSION
from divnas_tune.training.export.inference_model import InferenceModel
from divnas_tune.training.model import Model
from divnas_tune.training.recipes import Recipe
from divnas_tune.training.width_scaling import MIN_WIDTH, round_width_down
from search_spaces.space import Cell

MIN_RUN_COUNT = 10
MEASUREMENT_SECONDS = 0.1
MAX_MEASURED_CORES = 8
MAX_LIMIT_FRACTION = 0.95
"""A latency is accepted up to this fraction of its limit, because measurements vary by a few percent."""


class LatencyLimitError(ValueError):
    """Raised when no network of a cell meets the latency limit."""


class LatencyResult(NamedTuple):
    """A recipe and the measured latency of its network."""

    recipe: Recipe
    latency_ms: float


def latency_ms(model: Model) -> float:
    """Return the latency of `model` in milliseconds: the fastest of many runs, on the fastest core.

    Several cores are measured, because cores differ in type and in the load that shares their hardware.
    """
    # Otherwise onnxruntime stores an identifier in the home directory on import, and reports each model to Microsoft.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1
    image = np.ones((1, *model.input_shape), np.float32)
    session = onnxruntime.InferenceSession(
        _trace_to_onnx(model, image), session_options, ["CPUExecutionProvider"]
    )
    run_inference = partial(session.run, None, {"images": image})
    if not hasattr(os, "sched_setaffinity"):
        return _measure_fastest_run_ms(run_inference, MEASUREMENT_SECONDS, MIN_RUN_COUNT)
    return _measure_fastest_core_ms(run_inference)


def enforce_latency_limit(
    cell: Cell | str, data: Dataset, recipe: Recipe, max_latency_ms: float | None, can_reduce_width: bool
) -> LatencyResult:
    """Measure the network that `recipe` builds from `cell` for `data`, and check it against `max_latency_ms`.

    With `can_reduce_width`, the recipe's width is reduced until the network meets the limit. Raise
    `LatencyLimitError` if it cannot meet the limit.
    """
    while True:
        model = Model.create_untrained(cell, data, recipe)
        latency = latency_ms(model)
        if max_latency_ms is None or latency <= MAX_LIMIT_FRACTION * max_latency_ms:
            return LatencyResult(recipe, latency)
        width = model.architecture["width"]
        if not can_reduce_width or width <= MIN_WIDTH:
            raise LatencyLimitError(
                f"at width {width} it takes {latency:.3g} ms, and the limit is {max_latency_ms:g}"
            )
        # Latency falls no faster than the square of the width, so this skips no width that meets the limit.
        max_width = min(width - 1, width * math.sqrt(max_latency_ms / latency))
        recipe = replace(recipe, width=round_width_down(max_width))


def _measure_fastest_core_ms(run_inference: Callable[[], object]) -> float:
    """Return the lowest latency over evenly spaced cores, which split the measurement time between them."""
    allowed_cores = sorted(os.sched_getaffinity(0))
    measured_cores = allowed_cores[:: math.ceil(len(allowed_cores) / MAX_MEASURED_CORES)]
    seconds_per_core = MEASUREMENT_SECONDS / len(measured_cores)
    min_runs_per_core = max(2, MIN_RUN_COUNT / len(measured_cores))
    latencies = []
    try:
        for core in measured_cores:
            os.sched_setaffinity(0, {core})  # This pins only the calling thread.
            latencies.append(_measure_fastest_run_ms(run_inference, seconds_per_core, min_runs_per_core))
    finally:
        os.sched_setaffinity(0, allowed_cores)
    return min(latencies)


def _measure_fastest_run_ms(
    run_inference: Callable[[], object], seconds: float, min_run_count: float
) -> float:
    """Return the shortest wall time of `run_inference`, over at least `seconds` of CPU time and `min_run_count` runs.

    If other processes preempt every run, the mean CPU time is lower, and is returned instead.
    """
    fastest_seconds = math.inf
    run_count = 0
    start_cpu_time = time.thread_time()
    while run_count < min_run_count or time.thread_time() < start_cpu_time + seconds:
        start_time = time.perf_counter()
        run_inference()
        fastest_seconds = min(fastest_seconds, time.perf_counter() - start_time)
        run_count += 1
    mean_cpu_seconds = (time.thread_time() - start_cpu_time) / run_count
    return round(1000 * min(fastest_seconds, mean_cpu_seconds), 4)


def _trace_to_onnx(model: Model, image: np.ndarray) -> bytes:
    """Return `model` as ONNX, traced on `image`.

    The tracing exporter writes the same operators as `export_onnx`, in a twentieth of the time.
    """
    buffer: Any = (
        io.BytesIO()
    )  # The tracing exporter accepts a buffer, but its annotation allows only a path.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            InferenceModel(model).cpu(),
            (torch.from_numpy(image),),
            buffer,
            input_names=["images"],
            opset_version=ONNX_OPSET_VERSION,
            dynamo=False,
        )
    return buffer.getvalue()
