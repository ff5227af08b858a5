"""Captures a pretrained timm model as a `Backbone`, which runs without timm."""

import contextlib
import importlib
import io
import logging
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from divnas_tune.training.backbones.backbone import Backbone
from divnas_tune.training.backbones.graph_module import GraphModule
from divnas_tune.training.backbones.timm_models import resolve_source
from divnas_tune.training.backbones.tracing import Trace, trace_module

CUT_COUNT = 3
MAX_RELATIVE_ERROR = 1e-3
"""The tolerance between a captured graph's feature maps and timm's, as a ratio of Euclidean norms."""


class ResolutionError(ValueError):
    """The backbone cannot take images of the requested size."""


class BackboneSource:
    """A pretrained timm model, adapted to images with `channel_count` channels.

    `source` is a timm name (`resnet18.a1_in1k`), a Hugging Face Hub name (`timm/resnet18.a1_in1k`), a directory with
    config.json and model.safetensors, or a weights file. A file's architecture comes from a config.json beside it, or
    else from its stem. A source that cannot be loaded raises ValueError.
    """

    def __init__(self, source: str | os.PathLike[str], channel_count: int) -> None:
        if channel_count < 1:
            raise ValueError(f"channel_count must be at least 1, got {channel_count}")
        try:
            with _suppress_output():
                importlib.import_module("timm")
        except ImportError as error:
            raise ValueError(
                "Pretrained backbones need timm: pip install 'divnas-tune[pretrained]'"
            ) from error

        with _suppress_output(), _convert_errors(f"Cannot load the backbone {os.fspath(source)}"):
            model = resolve_source(source)
            module = model.build_module(in_chans=channel_count)
            feature_info = getattr(module, "feature_info", [])
            strides = [entry["reduction"] for entry in getattr(feature_info, "info", feature_info)]
            if not strides:
                raise ValueError(f"{model.architecture} has no feature maps")
            config, weights = module.pretrained_cfg, module.state_dict()
            _, height, width = config["input_size"]
            self._mean = _adapt_statistics(config["mean"], channel_count)
            self._std = _adapt_statistics(config["std"], channel_count)

        self.name = model.name
        """The model's name, without any directory."""
        self.checksum = _hash_arrays({name: tensor.numpy() for name, tensor in weights.items()})
        """A hash of the weights, after their adaptation to `channel_count`."""
        self.native_resolution: int = min(height, width)
        """The side of the images that the model was pretrained on."""
        self._model = model.replace_weights(weights, input_size=(channel_count, height, width))
        self._channel_count = channel_count
        self._has_fixed_size = bool(config.get("fixed_input_size"))
        self._cuts = select_cuts(strides)
        self._traces: dict[tuple[int, int], Trace] = {}
        self._arrays_by_hash: dict[str, np.ndarray] = {}

    def capture(self, sizes: Mapping[int, tuple[int, int]]) -> Backbone:
        """Return the backbone at each resolution in `sizes`, whose values are the input's height and width.

        Each size is traced once. A size that the model cannot take raises ResolutionError.
        """
        traces = {}
        for resolution, (height, width) in sizes.items():
            if (height, width) not in self._traces:
                with _suppress_output():
                    self._traces[height, width] = self._trace_size(height, width)
            traces[resolution] = self._traces[height, width]
        return Backbone(
            name=self.name,
            checksum=self.checksum,
            mean=self._mean,
            std=self._std,
            graphs={resolution: trace.graph for resolution, trace in traces.items()},
            tensors={resolution: trace.tensors for resolution, trace in traces.items()},
            feature_shapes={resolution: trace.feature_shapes for resolution, trace in traces.items()},
        )

    def _build_extractor(self, **arguments: Any) -> nn.Module:
        module = self._model.build_module(
            features_only=True, out_indices=self._cuts, in_chans=self._channel_count, **arguments
        )
        return _FeatureExtractor(module).eval()

    def _trace_size(self, height: int, width: int) -> Trace:
        capture_message = f"Cannot capture the feature maps of {self.name}"
        try:
            arguments = {"img_size": (height, width)} if self._has_fixed_size else {}
            extractor = self._build_extractor(**arguments)
            images = torch.randn(1, self._channel_count, height, width)
            with torch.no_grad():
                expected_maps = extractor(images)
        except Exception as error:
            # The size is the cause only if the model works at its native size.
            with _convert_errors(capture_message), torch.no_grad():
                self._build_extractor()(torch.zeros(1, *self._model.pretrained_config["input_size"]))
            raise ResolutionError(
                f"{self.name} cannot take images of {height}x{width} pixels: {_summarize_error(error)}"
            ) from error

        with _convert_errors(capture_message):
            trace = trace_module(extractor, images.shape[1:], self._cuts)
            with torch.no_grad():
                actual_maps = GraphModule(trace.graph, trace.tensors)(images)
            for actual, expected in zip(actual_maps, expected_maps, strict=True):
                if not torch.dist(actual, expected) <= MAX_RELATIVE_ERROR * expected.norm():
                    raise ValueError("the graph's outputs are not finite, or differ from timm's")
        return trace._replace(
            tensors={name: self._intern_array(array) for name, array in trace.tensors.items()}
        )

    def _intern_array(self, array: np.ndarray) -> np.ndarray:
        """Return the one read-only array that is equal to `array`, so that resolutions share their weights."""
        array = np.asarray(array, order="C")
        array.flags.writeable = False
        return self._arrays_by_hash.setdefault(_hash_arrays({"": array}), array)


class _FeatureExtractor(nn.Module):
    """Returns the feature maps of a timm `features_only` model in NCHW order."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.channel_counts = model.feature_info.channels()
        self.is_nhwc = getattr(model, "output_fmt", None) == "NHWC"

    def forward(self, images: Tensor) -> list[Tensor]:
        feature_maps = []
        for output, channel_count in zip(self.model(images), self.channel_counts, strict=True):
            if output.ndim != 4 or 0 in output.shape[1:]:
                raise ValueError(f"an output of shape {tuple(output.shape)} is not a feature map")
            # Some NHWC models do not declare their format.
            is_nhwc = output.shape[3] == channel_count and (self.is_nhwc or output.shape[1] != channel_count)
            feature_maps.append(output.permute(0, 3, 1, 2) if is_nhwc else output)
        return feature_maps


def select_cuts(strides: Sequence[int]) -> tuple[int, ...]:
    """Return the indices of the feature maps to capture, given the stride of each of the model's feature maps.

    These are the last three. Consecutive maps with one stride are nearly equal, so in that case they are the maps at
    one half, three quarters and the end of the depth.
    """
    depth = len(strides)
    if depth <= CUT_COUNT or len(set(strides[-CUT_COUNT:])) == CUT_COUNT:
        return tuple(range(depth)[-CUT_COUNT:])
    return tuple(math.ceil(depth * fraction) - 1 for fraction in (0.5, 0.75, 1))


def _adapt_statistics(values: Sequence[float], channel_count: int) -> tuple[float, ...]:
    """Return one value per channel, as timm adapts the first convolution: merged for one channel, or else tiled."""
    if channel_count == 1:
        return (sum(values) / len(values),)
    return tuple(float(values[index % len(values)]) for index in range(channel_count))


def _hash_arrays(arrays: Mapping[str, np.ndarray]) -> str:
    digest = xxhash.xxh3_128()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _summarize_error(error: Exception) -> str:
    """Return the start of the message of `error` as one line."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    if not lines:
        return type(error).__name__
    return " ".join(lines[: 2 if lines[0].endswith(":") else 1])


@contextlib.contextmanager
def _convert_errors(message: str) -> Iterator[None]:
    """Raise a one-line ValueError in place of any exception, since timm, torch and the Hub client have many types."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{message}: {_summarize_error(error)}") from error


@contextlib.contextmanager
def _suppress_output() -> Iterator[None]:
    """Suppress logging, warnings and progress bars, and restore torch's random state afterwards."""
    disabled_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stderr(io.StringIO()),
            torch.random.fork_rng(devices=[]),
        ):
            yield
    finally:
        logging.disable(disabled_level)
