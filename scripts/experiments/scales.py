"""The sizes of the experiments, which `--scale` selects."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ExperimentScale:
    """The sizes of all experiments. The defaults are those of the paper."""

    cell_count: int = 100
    """The number of random cells in each repeat of `correlation` and `hits`."""
    pool_size: int = 100
    """The number of those cells from which `hits` selects at a time."""
    pool_repeat_count: int = 5
    search_repeat_count: int = 3
    mobile_repeat_count: int = 1
    beam_width: int = 64
    final_beam_width: int = 256
    """The beam width of the searches whose best cells get a full training."""
    max_blocks: int = 5
    short_steps: int = 20
    """The steps of each training in a search."""
    rung_steps: tuple[int, ...] = (5, 10, 20, 50, 100, 600)
    """The steps of the short trainings that `correlation` and `hits` compare, then those of a full training."""
    mobile_steps: int = 250
    image_size: int | None = None
    """The side length of the images, or None to keep it."""
    mobile_image_size: int = 224
    training_image_count: int | None = None
    """The number of training images, or None for all."""
    recipe_overrides: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The fields to replace in each named recipe."""

    def serialize(self) -> dict[str, object]:
        """Return the value of "scale" in an experiment's JSON file."""
        return {
            "cells": self.cell_count,
            "pool": self.pool_size,
            "pool_repeats": self.pool_repeat_count,
            "search_repeats": self.search_repeat_count,
            "mobile_repeats": self.mobile_repeat_count,
            "beam": self.beam_width,
            "final_beam": self.final_beam_width,
            "max_blocks": self.max_blocks,
            "short": self.short_steps,
            "steps": self.rung_steps,
            "mobile_steps": self.mobile_steps,
            "side": self.image_size,
            "mobile_side": self.mobile_image_size,
            "images": self.training_image_count,
            "changes": self.recipe_overrides,
        }


_SMALL_NETWORK: dict[str, Any] = {"width": 8, "depth": 3, "batch_size": 64, "learning_rate": 0.1}
_SMALL_RECIPE_OVERRIDES = {
    "proxy": _SMALL_NETWORK,
    "cifar": {**_SMALL_NETWORK, "drop_path": 0.1},
    "mobile": {**_SMALL_NETWORK, "width": 16, "crop": 0.5},
}

SCALES = {
    "paper": ExperimentScale(),
    "small": ExperimentScale(
        cell_count=24,
        pool_size=20,
        pool_repeat_count=5,
        search_repeat_count=5,
        mobile_repeat_count=5,
        beam_width=16,
        final_beam_width=16,
        short_steps=2,
        rung_steps=(1, 2, 4, 16),
        mobile_steps=8,
        image_size=16,
        mobile_image_size=64,
        training_image_count=2048,
        recipe_overrides=_SMALL_RECIPE_OVERRIDES,
    ),
    "tiny": ExperimentScale(
        cell_count=6,
        pool_size=5,
        pool_repeat_count=2,
        search_repeat_count=2,
        mobile_repeat_count=2,
        beam_width=3,
        final_beam_width=3,
        max_blocks=2,
        short_steps=1,
        rung_steps=(1, 2),
        mobile_steps=1,
        image_size=8,
        mobile_image_size=32,
        training_image_count=128,
        recipe_overrides=_SMALL_RECIPE_OVERRIDES,
    ),
}
