"""The test that decides whether training images are flipped."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from divnas_tune.training import load_dataset
from divnas_tune.training.data.flip import decide_flip

RIGHT = (1, 0)
LEFT = (-1, 0)
DOWN = (0, 1)
UP = (0, -1)


def draw_arrows(directions, side):
    """Return an image of a triangle at a random position for each of the (x, y) `directions`."""
    rng = np.random.default_rng(0)
    images = []
    for direction in directions:
        image = Image.fromarray(rng.integers(128, 256, (side, side, 3), np.uint8))
        center = rng.integers(5, side - 5, 2)
        forward = 4 * np.array(direction)
        corners = [center + forward, center - forward + forward[::-1], center - forward - forward[::-1]]
        ImageDraw.Draw(image).polygon([tuple(corner.tolist()) for corner in corners], fill=0)
        images.append(np.asarray(image))
    return np.stack(images)


@pytest.mark.parametrize(
    ("directions", "side", "expected_flip"),
    [
        ([RIGHT, LEFT], 16, False),
        ([RIGHT, LEFT], 64, False),
        ([DOWN, UP, RIGHT, LEFT], 24, False),
        ([DOWN, UP], 16, True),
    ],
)
def test_images_are_flipped_only_if_every_class_is_symmetric(tmp_path, directions, side, expected_flip):
    labels = np.arange(80 * len(directions)) % len(directions)
    np.savez(tmp_path / "arrows.npz", images=draw_arrows(np.array(directions)[labels], side), labels=labels)
    dataset = load_dataset(tmp_path / "arrows.npz")
    assert dataset.flip is expected_flip
    assert ("are not flipped" in dataset.describe()) is not expected_flip


def test_handwritten_digits_are_not_flipped(digits):
    assert not digits.flip
    assert not decide_flip([digits.train], digits.classes).is_safe
