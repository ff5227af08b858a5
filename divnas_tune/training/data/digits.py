"""The handwritten digits of scikit-learn, and a cluttered variant that small networks cannot solve."""

import numpy as np

from divnas_tune.training.data.labels import LabeledImages
from divnas_tune.training.data.splits import TEST_STRIDE, VALIDATION_STRIDE, select_held_out

CANVAS_SIDE = 12
COPIES_PER_DIGIT = 6
DISTRACTOR_COUNT = 4
DISTRACTOR_SIDE = 4


def load_plain_digits() -> LabeledImages:
    """Return the 1,797 digits of 8x8 pixels."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    return LabeledImages("digits", digits.images[..., None].astype(np.uint8), digits.target)


def load_cluttered_digits() -> tuple[LabeledImages, LabeledImages, LabeledImages]:
    """Return the training, validation and test images. Every copy and crop of a digit stays in that digit's split."""
    remaining, test = _partition_digits(load_plain_digits(), TEST_STRIDE)
    train, validation = _partition_digits(remaining, VALIDATION_STRIDE // 2)
    return _add_clutter(train), _add_clutter(validation), _add_clutter(test)


def _partition_digits(digits: LabeledImages, stride: int) -> tuple[LabeledImages, LabeledImages]:
    """Return the remaining `digits`, and the one in every `stride` that is held out."""
    is_held_out = select_held_out(digits.labels, stride)
    images = np.asarray(digits.images)
    remaining = LabeledImages("cluttered-digits", images[~is_held_out], digits.labels[~is_held_out])
    held_out = LabeledImages("cluttered-digits", images[is_held_out], digits.labels[is_held_out])
    return remaining, held_out


def _add_clutter(digits: LabeledImages) -> LabeledImages:
    """Paste each of `digits` onto several larger canvases at random positions, over random crops of other digits."""
    # The legacy generator's stream is frozen, so the images are the same in every NumPy release.
    rng = np.random.RandomState(0)
    images = np.asarray(digits.images)
    canvases = np.zeros((COPIES_PER_DIGIT * len(images), CANVAS_SIDE, CANVAS_SIDE, 1), np.uint8)
    for canvas, digit in zip(canvases, np.tile(images, (COPIES_PER_DIGIT, 1, 1, 1)), strict=True):
        for patch in (*_sample_distractors(images, rng), digit):
            y, x = rng.randint(CANVAS_SIDE - len(patch) + 1, size=2)
            canvas[y : y + len(patch), x : x + len(patch)] = patch
    return LabeledImages(digits.origin, canvases, np.tile(digits.labels, COPIES_PER_DIGIT))


def _sample_distractors(images: np.ndarray, rng: np.random.RandomState) -> list[np.ndarray]:
    """Return `DISTRACTOR_COUNT` random square crops of `images`."""
    indices = rng.randint(len(images), size=DISTRACTOR_COUNT)
    corners = rng.randint(images.shape[1] - DISTRACTOR_SIDE, size=(DISTRACTOR_COUNT, 2))
    return [
        images[index, y : y + DISTRACTOR_SIDE, x : x + DISTRACTOR_SIDE]
        for index, (y, x) in zip(indices, corners, strict=True)
    ]
