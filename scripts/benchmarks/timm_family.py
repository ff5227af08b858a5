"""An image classifier with three stages of timm blocks, as a family whose models take long to trace."""

from typing import Any

import torch
from ray import tune
from timm.layers import Attention2d, ConvNormAct, SqueezeExcite
from timm.models._efficientnet_blocks import InvertedResidual
from timm.models.convnext import ConvNeXtBlock
from timm.models.resnet import BasicBlock
from torch import nn

from search_spaces import ModelSpace

STEM_WIDTH = 16
STAGE_WIDTHS = ([16, 24, 32], [32, 48, 64], [64, 96, 128])
BLOCK_OPTIONS = [
    {"kind": "basic"},
    {
        "kind": "mbconv",
        "kernel": tune.choice([3, 5]),
        "ratio": tune.choice([2, 4, 6]),
        "se": tune.choice([False, True]),
    },
    {"kind": "convnext", "kernel": tune.choice([3, 5, 7]), "ratio": tune.choice([2, 4])},
    {"kind": "attn", "heads": tune.choice([1, 2, 4])},
]


def _build_block(width: int, kind: str, **options: Any) -> nn.Module:
    match kind:
        case "basic":
            return BasicBlock(width, width)
        case "mbconv":
            se_layer = SqueezeExcite if options["se"] else None
            return InvertedResidual(
                width, width, options["kernel"], exp_ratio=options["ratio"], se_layer=se_layer
            )
        case "convnext":
            return ConvNeXtBlock(width, kernel_size=options["kernel"], mlp_ratio=options["ratio"])
        case _:
            return Attention2d(width, num_heads=options["heads"])


def build_classifier(**stages: dict[str, Any]) -> nn.Module:
    """Return a classifier with a stage for each of `stages`, which gives its "block", "depth" and "width"."""
    model = nn.Sequential(ConvNormAct(3, STEM_WIDTH, 3))
    in_channels = STEM_WIDTH
    for stage in stages.values():
        blocks = [_build_block(stage["width"], **stage["block"]) for _ in range(stage["depth"])]
        model.append(nn.Sequential(ConvNormAct(in_channels, stage["width"], 3, stride=2), *blocks))
        in_channels = stage["width"]
    return model.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(in_channels, 10)])


def create_timm_space() -> ModelSpace:
    """Return a new `ModelSpace` of `build_classifier` for 32x32 images, with 3 to 12 blocks."""
    choices = {
        f"stage{number}": {"block": tune.choice(BLOCK_OPTIONS), "depth": [1, 2, 3, 4], "width": widths}
        for number, widths in enumerate(STAGE_WIDTHS, start=1)
    }
    return ModelSpace(build_classifier, choices, example=torch.zeros(1, 3, 32, 32))
