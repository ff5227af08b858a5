"""Loading of real CIFAR-10 images, and the flip decision for them."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from divnas_tune.training import Split, load_dataset
from divnas_tune.training.data.flip import decide_flip
from tests.helpers import get_split_sizes

pytestmark = pytest.mark.slow


def draw_horizontal_arrows(labels):
    """Return a 32x32 image of a triangle for each of `labels`, pointing right for 0 and left for 1."""
    rng = np.random.default_rng(0)
    images = []
    for label in labels:
        image = Image.fromarray(rng.integers(128, 256, (32, 32, 3), np.uint8))
        x, y = rng.integers(5, 27, 2).tolist()
        offset = 4 if label == 0 else -4
        corners = [(x + offset, y), (x - offset, y + offset), (x - offset, y - offset)]
        ImageDraw.Draw(image).polygon(corners, fill=0)
        images.append(np.asarray(image))
    return np.stack(images)


@pytest.fixture(scope="module")
def cifar10(benchmark_data_directory):
    return load_dataset(
        benchmark_data_directory / "cifar10_train_10k.npz",
        test=benchmark_data_directory / "cifar10_test_2k.npz",
    )


def test_real_cifar10_loads_with_its_test_file_and_is_flipped(cifar10):
    assert get_split_sizes(cifar10) == (9000, 1000, 2000)
    assert cifar10.classes[0] == "airplane"
    assert np.array(cifar10.mean) / 255 == pytest.approx([0.491, 0.482, 0.447], abs=0.01)
    assert cifar10.flip


def test_two_mirrored_classes_among_many_make_flipping_unsafe(cifar10):
    labels = np.arange(100) % 2
    arrows = Split(draw_horizontal_arrows(labels), len(cifar10.classes) + labels)
    assert not decide_flip([cifar10.train, arrows], [*cifar10.classes, "right", "left"]).is_safe
