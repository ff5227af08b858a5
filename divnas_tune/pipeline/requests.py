"""The inputs of a search, a resumed search and a training.

The fields correspond to the options of the `divnas` command. None selects a default that depends on the data set or
on the machine.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from divnas_tune.training.data.sources import BUILT_IN_DATASET_NAMES


@dataclass(frozen=True)
class DatasetRequest:
    """The images to load. Each field is the keyword of `load_dataset` that has the same name."""

    source: str | None = None
    test: str | None = None
    validation: str | None = None
    root: str | None = None
    labels: str | None = None
    flip: bool | None = None
    image_size: Sequence[int] | None = None
    layout: str | None = None
    label_column: str | None = None

    def to_arguments(self) -> dict[str, Any]:
        """Return the keywords of `load_dataset`, with paths that stay valid in another working directory."""
        return {
            "source": _resolve_source(self.source),
            "test": _resolve_source(self.test),
            "validation": _resolve_source(self.validation),
            "root": resolve_path(self.root),
            "labels": resolve_path(self.labels),
            "flip": self.flip,
            "image_size": self.image_size,
            "layout": self.layout,
            "label_column": self.label_column,
        }


@dataclass(frozen=True, kw_only=True)
class ResourceRequest:
    """Where trials run, and the resources that each of them reserves."""

    address: str | None = None
    """The address of a Ray cluster, or None to start a private Ray instance."""
    cpus_per_trial: int | None = None
    gpus_per_trial: float | None = None


@dataclass(frozen=True, kw_only=True)
class SearchRequest:
    """A new search."""

    output_directory: Path | None = None
    dataset: DatasetRequest = DatasetRequest("digits")
    resources: ResourceRequest = ResourceRequest()
    time_limit: float | None = None
    """The seconds from `started_at` to the last output file."""
    started_at: float = field(default_factory=time.time)
    metric: str = "accuracy"
    """One of "accuracy", "balanced_accuracy" and "loss"."""
    trade_off: str | None = None
    """The second objective: "latency", "params" or "multiply-adds"."""
    backbone: str | None = None
    """The name or the path of a pretrained timm model."""
    recipe_family: str | None = None
    space_name: str = "pnas"
    max_blocks: int | None = None
    steps: Sequence[int] | None = None
    max_trials: int | None = None
    budget: float | None = None
    promotions: int | None = None
    delta: float | str = "auto"
    predictor: str = "gp"
    beam: int | None = None
    max_params: float | None = None
    max_multiply_adds: float | None = None
    max_latency_ms: float | None = None
    seed: int = 0
    recipe_overrides: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For a field of `Recipe`, either one value or the values for short and for full trainings."""
    resolution: int | None = None

    @property
    def is_size_relevant(self) -> bool:
        """Whether a second objective or a limit may favor small networks."""
        return bool(self.trade_off or self.max_latency_ms or self.max_multiply_adds)


@dataclass(frozen=True, kw_only=True)
class ResumeRequest:
    """The continuation of the search in `output_directory`."""

    output_directory: Path
    resources: ResourceRequest = ResourceRequest()
    time_limit: float | None = None
    """The seconds from `started_at` to the last output file."""
    started_at: float = field(default_factory=time.time)
    additional_trials: int | None = None

    @property
    def extends_search(self) -> bool:
        """Whether the request sets new limits, instead of finishing within those of the interrupted run."""
        return bool(self.time_limit or self.additional_trials)


@dataclass(frozen=True, kw_only=True)
class TrainRequest:
    """The full training of one cell."""

    cell: str
    """A cell string, "pnasnet5", "plain", or the output directory of a search or a training."""
    output_directory: Path | None = None
    dataset: DatasetRequest = DatasetRequest()
    backbone: str | None = None
    recipe_name: str | None = None
    recipe_overrides: Mapping[str, Any] = field(default_factory=dict)
    """Values for fields of `Recipe`."""
    steps: int | None = None
    time_limit: float | None = None
    """The seconds from `started_at` to the last output file."""
    started_at: float = field(default_factory=time.time)
    seed: int = 0
    device: str | None = None
    worker_count: int = 1


def _resolve_source(source: str | None) -> str | None:
    """Return the name of a built-in data set unchanged, and any other `source` as `resolve_path` does."""
    if source is not None and source.lower() in BUILT_IN_DATASET_NAMES:
        return source
    return resolve_path(source)


def resolve_path(path: str | None) -> str | None:
    """Return `path` as an absolute path if it exists, and otherwise unchanged."""
    if path is None or not Path(path).expanduser().exists():
        return path
    return str(Path(path).expanduser().absolute())
