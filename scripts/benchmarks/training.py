"""Times whole trials of `train`, compared with a standard PyTorch loop. Uses a GPU if there is one."""

import multiprocessing
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from threading import Barrier
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.common import format_mean_and_error, get_seeds, print_table
from benchmarks.downsampling import resize_dataset, subsample_split
from benchmarks.reference_loop import DEVICE, HAS_GPU, describe_hardware, run_reference_trial
from divnas_tune.training import Dataset, Recipe, Split, load_dataset, train
from divnas_tune.training.recipes import get_family_recipes, resolve_recipe
from search_spaces import Cell, PNASSpace

CELLS = [
    PNASSpace(max_blocks=block_count).sample(np.random.default_rng(10_000 + block_count))
    for block_count in range(1, 6)
]
LARGE_IMAGE_SIZE = 224
SHARED_GPU_TRIAL_COUNT = 4

TrialFunction = Callable[[Cell, Dataset, Recipe, int, int], float]


class Workload(NamedTuple):
    """The dataset, the recipe and the length of a timed trial."""

    dataset: Dataset
    recipe: Recipe
    epoch_count: int

    @property
    def image_count(self) -> int:
        """The number of training images that one trial processes."""
        return self.epoch_count * len(self.dataset.train)


class _TimeSpan(NamedTuple):
    """The wall-clock times at which a trial started and ended."""

    start: float
    end: float


def run_divnas_trial(cell: Cell, dataset: Dataset, recipe: Recipe, epoch_count: int, seed: int) -> float:
    """Train `cell` on `dataset` for `epoch_count` epochs with `train`, and return the last validation accuracy."""
    *_, last_metrics = train(cell, dataset, steps=epoch_count, recipe=recipe, seed=seed, device=DEVICE)
    return last_metrics["accuracy"]


TRIAL_FUNCTIONS: dict[str, TrialFunction] = {
    "standard loop": run_reference_trial,
    "divnas-tune": run_divnas_trial,
}


def _time_trial(run_trial: TrialFunction, cell: Cell, workload: Workload) -> float:
    start_time = time.perf_counter()
    run_trial(cell, workload.dataset, workload.recipe, workload.epoch_count, 0)
    return time.perf_counter() - start_time


def _subsample_dataset(dataset: Dataset, training_image_count: int, upscale_factor: int = 1) -> Dataset:
    """Return a subset of `dataset`, enlarged by `upscale_factor` with nearest-neighbor interpolation."""

    def convert_split(split: Split, image_count: int) -> Split:
        subset = subsample_split(split, image_count)
        images = np.asarray(subset.images).repeat(upscale_factor, axis=1).repeat(upscale_factor, axis=2)
        return Split(images, subset.labels)

    return replace(
        dataset,
        train=convert_split(dataset.train, training_image_count),
        validation=convert_split(dataset.validation, training_image_count // 9),
    )


def _create_workloads(dataset: Dataset) -> list[Workload]:
    """Return workloads of the 8-pixel digits, of `dataset`, and of `dataset` enlarged to `LARGE_IMAGE_SIZE`."""
    digits = load_dataset("digits")
    upscale_factor = LARGE_IMAGE_SIZE // dataset.image_size[0]
    if HAS_GPU:
        medium_dataset = dataset
        large_dataset = _subsample_dataset(dataset, 2048, upscale_factor)
        large_batch_size = 128
        epoch_count = 5
    else:
        medium_dataset = _subsample_dataset(dataset, 256)
        large_dataset = _subsample_dataset(dataset, 64, upscale_factor)
        large_batch_size = 32
        epoch_count = 1
    large_recipe = get_family_recipes("paper", large_dataset).short
    return [
        Workload(digits, resolve_recipe(digits, "proxy"), 3),
        Workload(medium_dataset, resolve_recipe(dataset, "proxy"), epoch_count),
        Workload(
            large_dataset,
            resolve_recipe(large_dataset, large_recipe, batch_size=large_batch_size),
            epoch_count,
        ),
    ]


def _compare_throughput(workload: Workload) -> list[object]:
    """Return the table row for `workload`. The two loops alternate, so that a change of load affects both."""
    reference_seconds = np.zeros(len(CELLS))
    divnas_seconds = np.zeros(len(CELLS))
    for index, cell in enumerate(CELLS):
        reference_seconds[index] = _time_trial(run_reference_trial, cell, workload)
        divnas_seconds[index] = _time_trial(run_divnas_trial, cell, workload)
    image_count = len(CELLS) * workload.image_count
    return [
        workload.dataset.image_size[0],
        f"{image_count / reference_seconds.sum():,.0f}",
        f"{image_count / divnas_seconds.sum():,.0f}",
        f"{reference_seconds.sum() / divnas_seconds.sum():.1f}x",
        " / ".join(f"{ratio:.1f}" for ratio in reference_seconds / divnas_seconds),
    ]


def _run_shared_gpu_trial(gpu_fraction: float, barrier: Barrier, cell: Cell, workload: Workload) -> _TimeSpan:
    torch.cuda.set_per_process_memory_fraction(gpu_fraction)
    # A warm-up trial, because a reused Ray actor has already initialized CUDA.
    run_divnas_trial(cell, workload.dataset, workload.recipe, epoch_count=1, seed=0)
    barrier.wait()
    start_time = time.time()
    run_divnas_trial(cell, workload.dataset, workload.recipe, workload.epoch_count, seed=0)
    return _TimeSpan(start_time, time.time())


def _measure_gpu_throughput(trial_count: int, workload: Workload) -> float:
    """Return the total images per second of `trial_count` concurrent trials that share one GPU."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(trial_count, context) as pool:
        barrier = manager.Barrier(trial_count)
        futures = [
            pool.submit(_run_shared_gpu_trial, 1 / trial_count, barrier, CELLS[-1], workload)
            for _ in range(trial_count)
        ]
        spans = [future.result() for future in futures]
    seconds = max(span.end for span in spans) - min(span.start for span in spans)
    return trial_count * workload.image_count / seconds


def _print_gpu_sharing(workload: Workload) -> None:
    single_throughput = _measure_gpu_throughput(1, workload)
    shared_throughput = _measure_gpu_throughput(SHARED_GPU_TRIAL_COUNT, workload)
    print(
        f"{SHARED_GPU_TRIAL_COUNT} trials that share the GPU: {shared_throughput:,.0f} images/s in total, "
        f"{shared_throughput / single_throughput:.2f}x a single trial\n"
    )


def _print_accuracies(dataset: Dataset, seeds: range) -> None:
    """Print the accuracy of both loops on a small version of `dataset`, to show that they learn equally well."""
    small_dataset = resize_dataset(dataset, image_size=16, training_image_count=2048)
    recipe = resolve_recipe(small_dataset, "proxy")
    epoch_count = 3
    rows = []
    for name, run_trial in TRIAL_FUNCTIONS.items():
        accuracies = [run_trial(CELLS[1], small_dataset, recipe, epoch_count, seed) for seed in seeds]
        rows.append([name, format_mean_and_error(accuracies)])
    print_table(["", f"Validation accuracy over {len(seeds)} seeds"], rows)


def main(arguments: Namespace) -> None:
    """Print the throughput of both loops at three image sizes, and their accuracy on `arguments.dataset`."""
    torch.set_num_threads(1)
    dataset = load_dataset(arguments.dataset)
    small_workload, medium_workload, large_workload = _create_workloads(dataset)
    for run_trial in TRIAL_FUNCTIONS.values():  # Warm up, so that neither loop pays for imports and start-up.
        _time_trial(run_trial, CELLS[0], small_workload._replace(epoch_count=1))
    rows = [_compare_throughput(workload) for workload in (small_workload, medium_workload, large_workload)]
    print(describe_hardware(), "\n")
    print_table(
        ["Pixels", "Standard loop, images/s", "divnas-tune, images/s", "Ratio", "With 1 to 5 blocks"], rows
    )
    if HAS_GPU:
        _print_gpu_sharing(medium_workload)
    _print_accuracies(dataset, get_seeds(arguments))
