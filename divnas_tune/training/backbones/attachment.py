"""Attaches a pretrained backbone to a data set. Only the functions that load one import torch and timm."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from divnas_tune.training.data.dataset import Dataset
from divnas_tune.training.data.resolution import RESOLUTIONS, scale_image_size
from divnas_tune.utils.validation import check_count

if TYPE_CHECKING:
    from divnas_tune.training.backbones.capture import BackboneSource

MAX_ENLARGEMENT = 5
"""Enlarging small images up to this factor gains accuracy, because a backbone's filters expect larger objects."""
MIN_RESOLUTION = 32


def attach_backbone(
    data: Dataset, backbone: str | os.PathLike[str] | BackboneSource, resolutions: Sequence[int] | None = None
) -> Dataset:
    """Return `data` with the timm model `backbone`, on whose feature maps its trainings then run.

    `backbone` is a name such as "timm/resnet18.a1_in1k", which is downloaded, or a local file or directory. A recipe
    may use any of `resolutions`, and the first is its default. By default that is the one of the pretraining, or less
    for very small images.
    """
    source = load_backbone(backbone, data) if isinstance(backbone, str | os.PathLike) else backbone
    resolutions = resolutions or list_backbone_resolutions(source, data)[:1]
    sizes = {
        resolution: scale_image_size(data.image_size, check_count("resolution", resolution))
        for resolution in resolutions
    }
    return replace(data, backbone=source.capture(sizes))


def load_backbone(backbone: str | os.PathLike[str], data: Dataset) -> BackboneSource:
    """Return the pretrained model that `backbone` names, adapted to the channels of `data`."""
    from divnas_tune.training.backbones.capture import BackboneSource

    return BackboneSource(backbone, data.channels)


def list_backbone_resolutions(source: BackboneSource, data: Dataset) -> list[int]:
    """Return the resolutions that are worth trying for `source` on `data`, in descending order."""
    max_resolution = min(
        source.native_resolution, max(MAX_ENLARGEMENT * min(data.image_size), MIN_RESOLUTION)
    )
    lower_resolutions = [value for value in RESOLUTIONS if MIN_RESOLUTION <= value < max_resolution]
    return [max_resolution, *reversed(lower_resolutions)]
