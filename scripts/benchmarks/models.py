"""Searches two user-defined model families with real training.

It compares a `ModelSpace`, which sees each model's graph, with a search of the choices alone and with TPE.
"""

import json
import time
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import optuna
import torch
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy

from benchmarks.common import format_mean_and_error, get_seeds, print_table
from benchmarks.families import FAMILIES
from benchmarks.timm_family import create_timm_space
from divnas_tune import Search
from search_spaces import ModelCell, ModelSpace

TRAINED_FAMILY_NAMES = ("perceptron", "convolutional")
SHORT_EPOCHS = 1
FULL_EPOCHS = 6
BATCH_SIZE = 64
LEARNING_RATE = 0.01
BUDGET = 40
MILESTONES = (10, 20, 40)
"""The costs, in full trainings, at which the best validation loss is reported."""


class Losses(NamedTuple):
    """The cross-entropies of a trained model."""

    validation: float
    test: float


class Trial(NamedTuple):
    """One training that a method requested."""

    cell: ModelCell
    epochs: int


class _Split(NamedTuple):
    """The images and labels of one part of the digits."""

    images: torch.Tensor
    labels: torch.Tensor


TrainFunction = Callable[[ModelCell, int], Losses]


@cache
def _load_splits() -> list[_Split]:
    """Return the training, validation and test splits of the digits."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32) / 16
    labels = torch.tensor(digits.target)
    permutation = torch.from_numpy(np.random.default_rng(0).permutation(len(labels)))
    return [_Split(images[indices], labels[indices]) for indices in permutation.tensor_split([960, 1380])]


@cache
def compute_losses(space: ModelSpace, cell: ModelCell, epochs: int) -> Losses:
    """Train `cell` of `space` for `epochs`. The seed is fixed, so every method gets the same result."""
    torch.manual_seed(0)
    train_split, validation_split, test_split = _load_splits()
    model = space.build(cell)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    batches = torch.cat([torch.randperm(len(train_split.labels)) for _ in range(epochs)]).split(BATCH_SIZE)
    for step, batch in enumerate(batches):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / len(batches))
        optimizer.zero_grad()
        cross_entropy(model(train_split.images[batch]), train_split.labels[batch]).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        return Losses(
            validation=cross_entropy(model(validation_split.images), validation_split.labels).item(),
            test=cross_entropy(model(test_split.images), test_split.labels).item(),
        )


def _create_cell(space: ModelSpace, choice_values: Mapping[str, Any]) -> ModelCell:
    return space.parse(json.dumps(choice_values))


def _run_divnas(
    family_name: str,
    space: ModelSpace,
    train: TrainFunction,
    seed: int,
    *,
    should_use_graph: bool = True,
    **search_options: Any,
) -> list[Trial]:
    choices = FAMILIES[family_name].choices
    searched_space = space if should_use_graph else space.choices.space
    search = Search(searched_space, mode="min", budget=BUDGET, seed=seed, **search_options)
    trials = []
    while job := search.ask():
        cell = job.cell
        if not should_use_graph:
            cell = _create_cell(space, {name: choices[name][index] for name, index in cell.values.items()})
        trials.append(Trial(cell, job.steps))
        search.tell(job, train(cell, job.steps).validation)
    return trials


def _run_optuna(
    create_sampler: Callable[..., optuna.samplers.BaseSampler],
    family_name: str,
    space: ModelSpace,
    train: TrainFunction,
    seed: int,
) -> list[Trial]:
    study = optuna.create_study(sampler=create_sampler(seed=seed))
    trials = []
    for _ in range(BUDGET):
        optuna_trial = study.ask()
        for name, options in FAMILIES[family_name].choices.items():
            optuna_trial.suggest_categorical(name, options)
        cell = _create_cell(space, optuna_trial.params)
        trials.append(Trial(cell, FULL_EPOCHS))
        study.tell(optuna_trial, train(cell, FULL_EPOCHS).validation)
    return trials


METHODS: dict[str, Callable[[str, ModelSpace, TrainFunction, int], list[Trial]]] = {
    "ModelSpace": partial(_run_divnas, steps=FULL_EPOCHS),
    "ModelSpace, use_size=False": partial(_run_divnas, steps=FULL_EPOCHS, use_size=False),
    "divnas-tune on the choices alone": partial(_run_divnas, should_use_graph=False, steps=FULL_EPOCHS),
    "TPE": partial(_run_optuna, optuna.samplers.TPESampler),
    "Random": partial(_run_optuna, optuna.samplers.RandomSampler),
    "ModelSpace with rungs": partial(_run_divnas, steps=(SHORT_EPOCHS, FULL_EPOCHS)),
}
"""Each method takes a family name, its space, a training function and a seed, and returns its trials in order."""


def _find_best_losses(train: TrainFunction, trials: Sequence[Trial], max_cost: float) -> Losses:
    """Return the losses of the full training with the lowest validation loss within `max_cost`, or NaN."""
    cumulative_costs = np.cumsum([trial.epochs for trial in trials]) / FULL_EPOCHS
    full_losses = [
        train(trial.cell, trial.epochs)
        for trial, cost in zip(trials, cumulative_costs, strict=True)
        if trial.epochs == FULL_EPOCHS and cost <= max_cost
    ]
    return min(full_losses, default=Losses(np.nan, np.nan))


def _format_results(train: TrainFunction, trials_by_seed: Sequence[Sequence[Trial]]) -> list[str]:
    """Return the best validation loss at each milestone, the final test loss and the duplicate count."""
    best_losses = [
        [_find_best_losses(train, trials, milestone) for trials in trials_by_seed] for milestone in MILESTONES
    ]
    columns = [format_mean_and_error([losses.validation for losses in by_seed]) for by_seed in best_losses]
    columns.append(format_mean_and_error([losses.test for losses in best_losses[-1]]))
    duplicate_counts = [len(trials) - len(set(trials)) for trials in trials_by_seed]
    columns.append(f"{np.mean(duplicate_counts):.1f}")
    return columns


def _compute_synthetic_losses(cell: ModelCell, epochs: int) -> Losses:
    option_indices = cell.choice_values.point.values.values()
    loss = sum(np.sin(weight * (index or 0)) for weight, index in enumerate(option_indices, start=1))
    return Losses(loss, loss)


def _measure_overhead(method_name: str, family_name: str, seed: int) -> float:
    """Return the CPU milliseconds per trial, including the creation of the space, with a synthetic objective."""
    start_time = time.process_time()
    space = FAMILIES[family_name].create_space()
    trials = METHODS[method_name](family_name, space, _compute_synthetic_losses, seed)
    return 1000 * (time.process_time() - start_time) / len(trials)


def _measure_timm_overhead(seed: int) -> list[str]:
    """Return the CPU seconds that a search of timm blocks takes to start, and its CPU milliseconds per trial."""
    start_time = time.process_time()
    search = Search(create_timm_space(), mode="min", steps=FULL_EPOCHS, budget=BUDGET, seed=seed)
    first_job_time = time.process_time()
    while job := search.ask():
        search.tell(job, _compute_synthetic_losses(job.cell, job.steps).validation)
    trial_ms = 1000 * (time.process_time() - first_job_time) / search.trial_count
    return [f"{first_job_time - start_time:.1f}", f"{trial_ms:.0f}"]


def main(arguments: Namespace) -> None:
    """Print the losses of each method over `arguments.seeds` seeds, then the optimizers' overhead."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    torch.set_num_threads(1)
    milestone_titles = [f"Validation loss at {milestone}" for milestone in MILESTONES]
    for family_name in () if arguments.overhead_only else TRAINED_FAMILY_NAMES:
        space = FAMILIES[family_name].create_space()
        train = partial(compute_losses, space)
        rows = []
        for method_name, run_method in METHODS.items():
            trials_by_seed = [run_method(family_name, space, train, seed) for seed in get_seeds(arguments)]
            rows.append([method_name, *_format_results(train, trials_by_seed)])
        print_table([family_name, *milestone_titles, "Test loss", "Duplicates"], rows)

    rows = []
    for family_name in FAMILIES:
        divnas_ms = _measure_overhead("ModelSpace", family_name, arguments.first_seed)
        tpe_ms = _measure_overhead("TPE", family_name, arguments.first_seed)
        rows.append([family_name, f"{divnas_ms:.1f}", f"{tpe_ms:.1f}", f"{divnas_ms / tpe_ms:.1f}"])
    print_table(["", "Our ms per trial", "TPE's ms per trial", "Ratio"], rows)
    timm_row = ["three stages of timm blocks", *_measure_timm_overhead(arguments.first_seed)]
    print_table(["", "Seconds to start", "Our ms per trial"], [timm_row])
