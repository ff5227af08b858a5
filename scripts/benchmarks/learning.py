"""Measures time to accuracy: the "fast" recipe gets a fraction of the time of a standard PyTorch loop.

Both train the baseline CNN, on a GPU if there is one.
"""

import time
from argparse import Namespace
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.common import format_mean_and_error, get_seeds, print_table
from benchmarks.reference_loop import DEVICE, describe_hardware, run_reference_trial
from divnas_tune.training import Dataset, Recipe, load_dataset, train
from divnas_tune.training.recipes import resolve_recipe
from search_spaces.networks.compact import BASELINE_CELL

TIME_FRACTIONS = (1 / 2, 1 / 5, 1 / 10)
WARMUP_SECONDS = 0.5


class Measurement(NamedTuple):
    """The duration and the validation accuracy of one training."""

    seconds: float
    accuracy: float


def _measure_reference_loop(dataset: Dataset, recipe: Recipe, epoch_count: int, seed: int) -> Measurement:
    start_time = time.perf_counter()
    accuracy = run_reference_trial(BASELINE_CELL, dataset, recipe, epoch_count, seed)
    return Measurement(time.perf_counter() - start_time, accuracy)


def _measure_fast_recipe(dataset: Dataset, seconds: float, seed: int) -> Measurement:
    start_time = time.perf_counter()
    [metrics] = train(
        BASELINE_CELL, dataset, steps=1, seconds=seconds, recipe="fast", seed=seed, device=DEVICE
    )
    return Measurement(time.perf_counter() - start_time, metrics["accuracy"])


def main(arguments: Namespace) -> None:
    """Print the duration and the accuracy of each method on `arguments.dataset`."""
    torch.set_num_threads(1)
    dataset = load_dataset(arguments.dataset)
    sgd_recipe = resolve_recipe(
        dataset, "fast", optimizer="sgd", learning_rate=0.1, weight_decay=1e-3, clip_norm=5.0
    )
    # Warm up, so that neither method pays for imports and start-up.
    _measure_reference_loop(dataset, sgd_recipe, epoch_count=1, seed=0)
    _measure_fast_recipe(dataset, WARMUP_SECONDS, seed=0)

    reference_measurements = []
    measurements_by_fraction: dict[float, list[Measurement]] = {fraction: [] for fraction in TIME_FRACTIONS}
    for seed in get_seeds(arguments):
        reference = _measure_reference_loop(dataset, sgd_recipe, arguments.epochs, seed)
        reference_measurements.append(reference)
        for fraction, measurements in measurements_by_fraction.items():
            measurements.append(_measure_fast_recipe(dataset, fraction * reference.seconds, seed))

    rows = [[f"Standard loop, {arguments.epochs} epochs", *_format_measurements(reference_measurements)]]
    for fraction, measurements in measurements_by_fraction.items():
        rows.append([f"`train`, in 1/{1 / fraction:.0f} of that time", *_format_measurements(measurements)])
    print(describe_hardware(), "\n")
    print_table(["", "Seconds", f"Validation accuracy over {arguments.seeds} seeds"], rows)


def _format_measurements(measurements: list[Measurement]) -> list[str]:
    seconds, accuracies = np.array(measurements).T
    return [f"{seconds.mean():.1f}", format_mean_and_error(accuracies)]
