"""Training on images that are streamed from the cache of decoded images."""

import numpy as np
import pytest

from divnas_tune.training import load_dataset, train
from divnas_tune.training.data.cache import DiskImages
from tests.helpers import run_python, write_noise_images

pytestmark = pytest.mark.slow

PEAK_MEMORY_SCRIPT = """
import sys
import torch
from divnas_tune.training import load_dataset
from divnas_tune.training.data.loader import BatchLoader

cache_root, *sources = sys.argv[1:]
for source in sources:
    dataset = load_dataset(source, root=cache_root, max_memory=1e6)
    indices = torch.randperm(len(dataset.train))[: len(dataset.train) // 16 * 16].view(-1, 16)
    batches = BatchLoader(dataset.train, torch.device("cpu")).load_batches(indices)
    assert sum(len(batch.images) for batch in batches) == indices.numel()
    print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
"""Prints the peak resident memory in KiB after one epoch on each source."""


def write_directory(root):
    for name in ("cats", "dogs"):
        write_noise_images(
            root / "images" / name, 40, lambda rng: rng.randint(0, 256, (7, 11, 3)).astype(np.uint8)
        )
    return root / "images"


def write_compressed_npz(root):
    images = np.random.default_rng(0).random((80, 3, 7, 11))
    np.savez_compressed(root / "data.npz", images=images, labels=np.arange(80) % 2)
    return root / "data.npz"


def write_large_npz(directory, image_count):
    """Write `image_count` images of 49 kB each."""
    path = directory / f"{image_count}.npz"
    images = np.random.default_rng(0).integers(256, size=(image_count, 128, 128, 3), dtype=np.uint8)
    np.savez(path, images=images, labels=np.arange(image_count) % 2)
    return path


def compute_losses(dataset):
    return [
        metrics["loss"] for metrics in train("sep3(0)+id(1)", dataset, steps=2, batch_size=8, device="cpu")
    ]


@pytest.mark.parametrize("write_source", [write_directory, write_compressed_npz])
def test_streamed_images_give_the_same_losses_as_images_in_memory(tmp_path, write_source):
    source = write_source(tmp_path)
    in_memory = load_dataset(source, root=tmp_path)
    streamed = load_dataset(source, root=tmp_path, max_memory=0)
    assert isinstance(in_memory.train.images, np.ndarray)
    assert isinstance(streamed.train.images, DiskImages)
    assert compute_losses(streamed) == compute_losses(in_memory)


def test_memory_stays_flat_at_ten_times_the_size(tmp_path):
    # Bounded buffers fill at about 1,500 images, so a much smaller first input measures those instead.
    sources = [write_large_npz(tmp_path, 800), write_large_npz(tmp_path, 8000)]  # 39 and 393 MB.
    small_peak_kib, large_peak_kib = map(int, run_python(PEAK_MEMORY_SCRIPT, tmp_path, *sources).split())
    assert (large_peak_kib - small_peak_kib) / 1024 < 40
