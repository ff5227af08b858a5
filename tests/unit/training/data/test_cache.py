"""The cache of decoded images."""

import hashlib

import numpy as np
import pytest
from PIL import Image

from divnas_tune.training import load_dataset
from divnas_tune.training.data import legacy_v1
from tests.helpers import concatenate_images, write_noise_images


def write_dark_images(root):
    for name in ("cat", "dog"):
        write_noise_images(root / name, 12, lambda rng: rng.randint(0, 200, (8, 8)).astype(np.uint8))
    return root


def get_file_identity(path):
    return str(path), path.stat().st_size, path.stat().st_mtime_ns


def compute_file_name(cache_key):
    return hashlib.sha256(cache_key.encode()).hexdigest()[:24] + ".raw"


def test_a_changed_image_is_decoded_again(tmp_path):
    source = write_dark_images(tmp_path / "images")

    def load_max_value():
        return concatenate_images(load_dataset(source, root=tmp_path, max_memory=0)).max()

    assert load_max_value() == 199
    Image.new("L", (8, 8), "white").save(source / "cat" / "0.png")
    assert load_max_value() == 255


@pytest.mark.parametrize(
    ("load", "white_levels", "decoder_name"),
    [
        (load_dataset, "{'8-bit': 255}", "read_picture"),
        (legacy_v1.load_dataset, "{'8-bit': 255, 'deep integer': 65535}", "_eight_bits"),
    ],
)
def test_the_cache_file_of_a_directory_keeps_its_released_name(tmp_path, load, white_levels, decoder_name):
    source = write_dark_images(tmp_path / "images")
    identities = [get_file_identity(path) for path in sorted(source.glob("*/*.png"))]
    pixel_range = f"Scale(kind='8-bit', whites={white_levels}, range=(0, 255))"
    cache_key = f"(({identities}, {pixel_range}, '{decoder_name}'), (24, 8, 8, 1), dtype('uint8'))"
    dataset = load(str(source), root=tmp_path, max_memory=0)
    assert dataset.train.images.path.name == compute_file_name(cache_key)


def test_the_cache_file_of_an_npz_file_keeps_its_released_name(tmp_path):
    source = tmp_path / "data.npz"
    np.savez(source, images=np.random.default_rng(0).random((24, 3, 8, 8)), labels=np.arange(24) % 2)
    cache_key = f"(({get_file_identity(source)}, (0, 2, 3, 1)), (24, 8, 8, 3), dtype('float32'))"
    dataset = load_dataset(source, root=tmp_path, max_memory=0)
    assert dataset.train.images.path.name == compute_file_name(cache_key)
