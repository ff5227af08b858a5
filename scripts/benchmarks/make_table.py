"""Runs a short and a full training of random PNAS cells, and writes the results to a CSV table."""

import csv
import time
from argparse import Namespace
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from benchmarks.common import run_in_parallel
from benchmarks.downsampling import resize_dataset
from divnas_tune.training import Dataset, load_dataset, train
from divnas_tune.training.recipes import resolve_recipe
from divnas_tune.training.trial_spec import TrialSpec
from divnas_tune.training.width_scaling import WidthScaler, estimate_compute_cost
from search_spaces import PNASSpace
from search_spaces.networks.compact import BASELINE_CELL
from search_spaces.pnas.layout import OPERATIONS

MAX_BLOCK_COUNT = 5
CELLS_PER_SECOND_SEED = 5
"""One cell in this many is also trained with a second seed."""


class RowKey(NamedTuple):
    """Identifies a row of the table."""

    cell_string: str
    seed: int


def sample_cell_strings(cell_count: int) -> list[str]:
    """Return `cell_count` distinct random cells over all operations, whose block counts cycle from 1 to 5."""
    rng = np.random.default_rng(0)
    cell_strings: list[str] = []
    while len(cell_strings) < cell_count:
        space = PNASSpace(max_blocks=1 + len(cell_strings) % MAX_BLOCK_COUNT, operations=OPERATIONS)
        cell_string = str(space.sample(rng))
        if cell_string not in cell_strings:
            cell_strings.append(cell_string)
    return cell_strings


@cache
def _load_resized_dataset(
    source: str, test_source: str | None, image_size: int | None, training_image_count: int | None
) -> Dataset:
    return resize_dataset(load_dataset(source, test=test_source), image_size, training_image_count)


def _create_trial_spec(dataset: Dataset, arguments: Namespace) -> TrialSpec:
    """Size the networks as `divnas search` does: equal compute cost in full trainings, half the width in short."""
    recipe = resolve_recipe(
        dataset, "fast", width=arguments.width, stride=arguments.stride, batch_size=arguments.batch_size
    )
    width_scaler = WidthScaler(estimate_compute_cost(BASELINE_CELL, dataset.shape, recipe))
    return TrialSpec(dataset.shape, recipe, replace(recipe, width=None), width_scaler=width_scaler)


def _train_row(arguments: Namespace, key: RowKey) -> dict[str, object]:
    dataset = _load_resized_dataset(arguments.dataset, arguments.test, arguments.side, arguments.images)
    trial_spec = _create_trial_spec(dataset, arguments)
    row: dict[str, object] = {"arch": key.cell_string, "seed": key.seed}
    for rung_name, steps in zip(("short", "full"), arguments.steps, strict=True):
        start_time = time.process_time()
        recipe = trial_spec.build_recipe({"cell": key.cell_string, "full": rung_name == "full"})
        training = train(key.cell_string, dataset, steps=steps, recipe=recipe, seed=key.seed)
        *_, last_metrics = training
        for metric in ("accuracy", "loss", "train_loss"):
            row[f"{rung_name}_{metric}"] = f"{last_metrics[metric]:.4f}"
        row[f"{rung_name}_cpu_seconds"] = f"{time.process_time() - start_time:.4f}"
    # The remaining columns describe the full training, which ran last.
    row["test_accuracy"] = f"{training.model.compute_accuracy(dataset.test):.4f}"
    row["width"] = recipe.width
    row["params"] = training.model.params
    return row


def _append_row(arguments: Namespace, key: RowKey) -> None:
    row = _train_row(arguments, key)
    with FileLock(f"{arguments.out}.lock"), arguments.out.open("a", newline="") as file:
        writer = csv.DictWriter(file, row, lineterminator="\n")
        if file.tell() == 0:
            writer.writeheader()
        writer.writerow(row)


def _read_row_keys(path: Path) -> set[RowKey]:
    if not path.exists():
        return set()
    return {RowKey(row["arch"], int(row["seed"])) for row in csv.DictReader(path.read_text().splitlines())}


def main(arguments: Namespace) -> None:
    """Append the rows that the table at `arguments.out` lacks, so an interrupted run resumes."""
    cell_strings = sample_cell_strings(arguments.cells)
    second_seed_count = len(cell_strings) // CELLS_PER_SECOND_SEED
    keys = [RowKey(cell_string, 0) for cell_string in cell_strings]
    keys += [RowKey(cell_string, 1) for cell_string in cell_strings[:second_seed_count]]
    existing_keys = _read_row_keys(arguments.out)
    if runs := [(arguments, key) for key in keys if key not in existing_keys]:
        run_in_parallel(_append_row, runs, arguments.workers)
    print(f"{arguments.out} has {len(_read_row_keys(arguments.out))} rows")
