"""A pretrained backbone as plain data, which can be sent to workers. This module does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from search_spaces.networks.layers import Cost, Size

type OperatorGraph = dict[str, Any]
"""A JSON object that lists ATen operators and their arguments, with one output for each cut."""


class FeatureShape(NamedTuple):
    """The feature map at one cut and resolution, and the cost of the backbone up to that cut, for one image."""

    size: Size
    channels: int
    cost: Cost
    activation_count: int
    """The number of values that the convolutions and matrix products up to the cut output."""


type FeatureShapes = Mapping[int, Mapping[int, FeatureShape]]
"""By resolution, and then by cut. A cut is an index into timm's list of the model's feature maps."""


@dataclass(frozen=True)
class Backbone:
    """A pretrained network that was captured at one or more resolutions, for the images of one data set."""

    name: str
    """The model's name, without any directory."""
    checksum: str
    """A hash of the pretrained weights, which does not depend on the resolutions."""
    mean: tuple[float, ...]
    """The mean of each input channel that the backbone expects, for pixel values from 0 to 1."""
    std: tuple[float, ...]
    graphs: Mapping[int, OperatorGraph]
    """By resolution."""
    tensors: Mapping[int, Mapping[str, np.ndarray]]
    """The weights and constants that each resolution's graph names. Equal tensors are one object."""
    feature_shapes: FeatureShapes
