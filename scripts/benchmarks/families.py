"""Three small model families for the 8x8 digits. Each is a builder function and the options of its arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from search_spaces import ModelSpace

IMAGE_SIZE = 8
CLASS_COUNT = 10
MAX_DEPTH = 4
DEPTHS = list(range(1, MAX_DEPTH + 1))
ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}
NORMALIZATIONS = {"none": nn.Identity, "batch": nn.BatchNorm1d, "layer": nn.LayerNorm}


class Family(NamedTuple):
    """A function that builds a model, and the options of each of its keywords."""

    build: Callable[..., nn.Module]
    choices: dict[str, Any]

    def create_space(self) -> ModelSpace:
        """Return a new `ModelSpace` of this family, with empty caches."""
        return ModelSpace(self.build, self.choices, example=torch.zeros(1, IMAGE_SIZE, IMAGE_SIZE))


def _create_layer_choices(prefix: str, options: list[int]) -> dict[str, list[int]]:
    return {f"{prefix}{layer}": options for layer in range(MAX_DEPTH)}


def build_perceptron(depth: int, act: str, norm: str, dropout: float, **layer_options: int) -> nn.Module:
    """Return a perceptron of `depth` hidden layers, whose widths are "width0", ... in `layer_options`."""
    model = nn.Sequential(nn.Flatten())
    in_features = IMAGE_SIZE * IMAGE_SIZE
    for layer in range(depth):
        width = layer_options[f"width{layer}"]
        model.append(nn.Linear(in_features, width))
        model.extend([NORMALIZATIONS[norm](width), ACTIVATIONS[act](), nn.Dropout(dropout)])
        in_features = width
    return model.append(nn.Linear(in_features, CLASS_COUNT))


def build_convolutional(depth: int, act: str, norm: bool, pool: str, **layer_options: int) -> nn.Module:
    """Return a 1-D CNN of `depth` layers that reads an image as the sequence of its columns.

    `layer_options` holds "width0", "kernel0" and so on.
    """
    model = nn.Sequential()
    in_channels = IMAGE_SIZE
    for layer in range(depth):
        width = layer_options[f"width{layer}"]
        kernel_size = layer_options[f"kernel{layer}"]
        model.append(nn.Conv1d(in_channels, width, kernel_size, padding=kernel_size // 2))
        model.extend([nn.BatchNorm1d(width) if norm else nn.Identity(), ACTIVATIONS[act]()])
        in_channels = width
    pooling = nn.AdaptiveMaxPool1d(1) if pool == "max" else nn.AdaptiveAvgPool1d(1)
    return model.extend([pooling, nn.Flatten(), nn.Linear(in_channels, CLASS_COUNT)])


class Transformer(nn.Module):
    """An encoder of `depth` layers whose tokens are an image's rows. Its feed-forward width is `ratio * width`."""

    def __init__(self, depth: int, width: int, heads: int, ratio: int, act: str, norm_first: bool) -> None:
        super().__init__()
        self.embed = nn.Linear(IMAGE_SIZE, width)
        self.head = nn.Linear(width, CLASS_COUNT)
        self.positions = nn.Parameter(0.1 * torch.randn(IMAGE_SIZE, width))
        options: dict[str, Any] = {"activation": act, "batch_first": True, "norm_first": norm_first}
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, heads, ratio * width, **options) for _ in range(depth))
        )

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of `images`, which have shape (batch, rows, columns)."""
        tokens = self.embed(images) + self.positions
        return self.head(self.layers(tokens).mean(dim=1))


FAMILIES = {
    "perceptron": Family(
        build_perceptron,
        {
            "depth": DEPTHS,
            "act": list(ACTIVATIONS),
            "norm": list(NORMALIZATIONS),
            "dropout": [0.0, 0.2, 0.5],
            **_create_layer_choices("width", [8, 16, 32, 64, 128]),
        },
    ),
    "convolutional": Family(
        build_convolutional,
        {
            "depth": DEPTHS,
            "act": list(ACTIVATIONS),
            "norm": [False, True],
            "pool": ["max", "mean"],
            **_create_layer_choices("width", [4, 8, 16, 32]),
            **_create_layer_choices("kernel", [1, 3, 5]),
        },
    ),
    "transformer": Family(
        Transformer,
        {
            "depth": DEPTHS,
            "width": [16, 24, 32, 48, 64],
            "heads": [1, 2, 4, 8],
            "ratio": [1, 2, 4],
            "act": ["relu", "gelu"],
            "norm_first": [False, True],
        },
    ),
}
