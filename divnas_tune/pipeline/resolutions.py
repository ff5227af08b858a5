"""Chooses the resolutions that suit a time limit, for a network from scratch and for one on a backbone."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from divnas_tune.pipeline.reporting import format_duration
from divnas_tune.pipeline.time_allocation import INFERENCE_SPEEDUP
from divnas_tune.training import Dataset
from divnas_tune.training.backbones.attachment import attach_backbone, list_backbone_resolutions
from divnas_tune.training.data.resolution import RESOLUTIONS, scale_image_size
from divnas_tune.training.width_scaling import estimate_backbone_cost

if TYPE_CHECKING:
    from divnas_tune.training.backbones.capture import BackboneSource

COST_PER_PIXEL = 2500
"""A network needs this compute cost for each input pixel. With less, its stem and the augmentation take the time."""
MIN_DEFAULT_RESOLUTION = 32
BACKBONE_RESOLUTION_COUNT = 3
MIN_FINE_TUNING_EPOCHS = 5
"""The time limit should hold this many epochs of fine-tuning, before the search takes its part."""


def list_scratch_resolutions(dataset: Dataset, compute_cost: float, *, is_size_relevant: bool) -> list[int]:
    """Return the resolutions to search on `dataset` for a network of `compute_cost`, with the default first.

    The default is the highest that the cost allows. The others are its neighbors, and if `is_size_relevant`, as under
    a latency limit, also one more below. None exceeds the images' own resolution.
    """
    native_resolution = min(dataset.image_size)
    resolutions = [
        native_resolution,
        *(value for value in reversed(RESOLUTIONS) if value < native_resolution),
    ]
    default_index = next(
        index
        for index, resolution in enumerate(resolutions)
        if resolution <= MIN_DEFAULT_RESOLUTION
        or COST_PER_PIXEL * math.prod(scale_image_size(dataset.image_size, resolution)) <= compute_cost
    )
    higher_resolutions = resolutions[:default_index][-1:]
    lower_resolutions = resolutions[default_index + 1 :][:2]
    if not is_size_relevant:
        lower_resolutions = [value for value in lower_resolutions[:1] if value >= MIN_DEFAULT_RESOLUTION]
    return [resolutions[default_index], *higher_resolutions, *lower_resolutions]


def attach_backbone_for_time(
    dataset: Dataset,
    source: BackboneSource,
    *,
    speed: float = math.inf,
    seconds: float = math.inf,
    resolution_count: int = BACKBONE_RESOLUTION_COUNT,
    is_size_relevant: bool = False,
) -> Dataset:
    """Return `dataset` with `source` at up to `resolution_count` resolutions, in descending order.

    The first is the highest at which `seconds` at the training `speed` suffice to fine-tune and test a model. If
    `is_size_relevant`, the others lie further apart. Raises `ValueError` if even the lowest takes too long.
    """
    resolutions = list_backbone_resolutions(source, dataset)
    reference = attach_backbone(dataset, source).backbone
    assert reference
    shapes_by_cut = reference.feature_shapes[resolutions[0]]
    reference_cost = estimate_backbone_cost(shapes_by_cut[max(shapes_by_cut)])

    def estimate_seconds(image_count: float, resolution: int) -> float:
        return image_count * reference_cost * (resolution / resolutions[0]) ** 2 / speed

    test_count = 2 * len(dataset.test) / INFERENCE_SPEEDUP  # For the best model and for the baseline.
    total_count = MIN_FINE_TUNING_EPOCHS * len(dataset.train) + test_count
    if (min_seconds := estimate_seconds(len(dataset.train) + test_count, resolutions[-1])) > seconds:
        raise ValueError(
            f"{source.name} needs at least {format_duration(min_seconds)} for these images; "
            "give a longer --time, or a smaller backbone"
        )
    affordable = [value for value in resolutions if estimate_seconds(total_count, value) <= seconds]
    candidates = (affordable or resolutions[-1:])[:: 2 if is_size_relevant else 1]
    supported = list(islice(_filter_supported(dataset, source, candidates), resolution_count))
    return attach_backbone(dataset, source, supported)  # Without any, this takes the reference's resolution.


def _filter_supported(dataset: Dataset, source: BackboneSource, resolutions: list[int]) -> Iterator[int]:
    """Yield those of `resolutions` at which `source` accepts the images of `dataset`."""
    from divnas_tune.training.backbones.capture import ResolutionError

    for resolution in resolutions:
        try:
            attach_backbone(dataset, source, [resolution])
        except ResolutionError:
            continue
        yield resolution
