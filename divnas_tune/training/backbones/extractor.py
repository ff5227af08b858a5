"""The part of a model that computes a pretrained backbone's feature map."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from divnas_tune.training.backbones.backbone import FeatureShape, OperatorGraph
from divnas_tune.training.backbones.graph_module import GraphModule, prune_graph
from divnas_tune.training.data.dataset import Dataset
from search_spaces.networks.layers import Cost

FROZEN_PARAMETER_FRACTION = 0.06
"""The first layers, up to this fraction of the parameters, are never trained.

Their features are generic and their maps are large, so training them would cost a third more time and gain nothing.
"""


class FeatureExtractor(nn.Module):
    """The backbone `name` as `graph`, which maps standardized images to feature maps, the last of `feature_shape`.

    `tensors` are the graph's weights, or None if a state dict will supply them.
    """

    input_scale: Tensor
    input_offset: Tensor
    """With `input_scale`, it converts the data set's standardization to the normalization of the pretraining."""

    def __init__(
        self,
        name: str,
        graph: OperatorGraph,
        feature_shape: FeatureShape,
        channel_count: int,
        tensors: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        super().__init__()
        self.name = name
        self.feature_shape = feature_shape
        self.graph_module = GraphModule(graph, tensors)
        preceding_count = 0
        for parameter in self.parameters():
            preceding_count += parameter.numel()
            parameter.requires_grad = preceding_count > FROZEN_PARAMETER_FRACTION * feature_shape.cost.params
        self.register_buffer("input_scale", torch.ones(channel_count, 1, 1))
        self.register_buffer("input_offset", torch.zeros(channel_count, 1, 1))

    @classmethod
    def from_dataset(cls, data: Dataset, resolution: int, cuts: list[int]) -> "FeatureExtractor":
        """Return the pretrained backbone of `data` at `resolution`, with one output for each of `cuts`."""
        backbone = data.backbone
        assert backbone and data.scale.range
        extractor = cls(
            backbone.name,
            prune_graph(backbone.graphs[resolution], cuts),
            backbone.feature_shapes[resolution][cuts[-1]],
            data.channels,
            backbone.tensors[resolution],
        )
        # The pretraining's pixel values from 0 to 1 correspond to the range of the training images.
        low, high = data.scale.range
        pretrained_mean = low + (high - low) * torch.tensor(backbone.mean)
        pretrained_std = (high - low) * torch.tensor(backbone.std)
        extractor.input_scale[:, 0, 0] = torch.tensor(data.std) / pretrained_std
        extractor.input_offset[:, 0, 0] = (torch.tensor(data.mean) - pretrained_mean) / pretrained_std
        return extractor

    @classmethod
    def from_description(cls, description: Mapping[str, Any], channel_count: int) -> "FeatureExtractor":
        """Return an extractor without weights, from the `description` that `serialize_description` wrote."""
        feature_shape = FeatureShape(
            size=tuple(description["size"]),
            channels=description["channels"],
            cost=Cost(description["params"], description["multiply_adds"]),
            activation_count=description["activations"],
        )
        return cls(description["name"], description["graph"], feature_shape, channel_count)

    def serialize_description(self) -> dict[str, Any]:
        """Return the JSON object that a model file stores under `backbone`."""
        shape = self.feature_shape
        return {
            "name": self.name,
            "size": shape.size,
            "channels": shape.channels,
            "params": shape.cost.params,
            "multiply_adds": shape.cost.multiply_adds,
            "activations": shape.activation_count,
            "graph": self.graph_module.graph,
        }

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the feature maps of the standardized `images`, all of shape (count, channels, height, width)."""
        return self.graph_module(images * self.input_scale + self.input_offset)
