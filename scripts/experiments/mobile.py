"""The ImageNet mobile experiment: trains PNASNet-5 and each search's best top-level cell on larger images."""

from argparse import Namespace

import numpy as np
from benchmarks.common import run_in_parallel
from matplotlib.figure import Figure

from experiments.evaluators import DatasetSpec, Evaluator, TrainingEvaluator, load_resized_dataset
from experiments.inference import compute_margin_of_error
from experiments.reporting import (
    METHOD_COLORS,
    NEUTRAL_COLOR,
    Report,
    create_figure,
    format_gain_columns,
    format_interval,
)
from experiments.runs import METHOD_NAMES, find_best_cell, resolve_delta, run_searches
from search_spaces import PNASNET5, network_cost

MODEL_NAMES = ("PNASNet-5", *METHOD_NAMES)
METRIC_NAMES = ("Top-1", "Top-5")
HEADER = ["Cell", *METRIC_NAMES, "Parameters at full size", "Divs-PNAS's top-1 gain", "p across repeats"]


def _resolve_target(evaluator: TrainingEvaluator, arguments: Namespace) -> DatasetSpec:
    """Return the dataset of `--target`, or by default the searched dataset, at the mobile image size."""
    if arguments.target is None and arguments.scale == "paper":
        raise ValueError(
            "--scale paper needs ImageNet: pass its class directories as --target and --target-test"
        )
    target = evaluator.dataset_spec._replace(image_size=evaluator.scale.mobile_image_size)
    if arguments.target:
        return target._replace(source=arguments.target, test_source=arguments.target_test)
    return target


def _compute_test_accuracies(
    evaluator: TrainingEvaluator, target: DatasetSpec, cell_string: str, seed: int
) -> list[float | None]:
    """Return the accuracies that `METRIC_NAMES` lists."""
    accuracy = evaluator.evaluate_recipe(cell_string, target, "mobile", evaluator.scale.mobile_steps, seed)
    return [accuracy.test, accuracy.test_top5]


def _plot_accuracies(accuracies: np.ndarray) -> Figure:
    """Plot `accuracies`, which has shape (models, repeats, metrics)."""
    figure, panels = create_figure(len(METRIC_NAMES))
    for axes, metric_accuracies, metric_name in zip(panels, accuracies.T, METRIC_NAMES, strict=True):
        axes.bar(
            MODEL_NAMES,
            metric_accuracies.mean(axis=0),
            yerr=np.nan_to_num(compute_margin_of_error(metric_accuracies)),
            color=[NEUTRAL_COLOR, *METHOD_COLORS],
            capsize=3,
        )
        axes.set(ylabel="test accuracy, %", title=metric_name)
    return figure


def _format_rows(cells_by_model: list[list[str]], accuracies: np.ndarray) -> list[list[str]]:
    diverse_index = MODEL_NAMES.index("Divs-PNAS")
    top1_accuracies = accuracies[:, :, 0]
    rows = []
    for index, model_name in enumerate(MODEL_NAMES):
        parameter_counts = [network_cost(cell, preset="mobile").params for cell in cells_by_model[index]]
        gain_columns = ["", ""]
        if index != diverse_index:
            gain_columns = format_gain_columns(top1_accuracies[diverse_index] - top1_accuracies[index])
        intervals = map(format_interval, accuracies[index].T)
        rows.append([model_name, *intervals, f"{np.mean(parameter_counts) / 1e6:.1f}M", *gain_columns])
    return rows


def run_experiment(evaluator: Evaluator, arguments: Namespace) -> Report:
    """Search with `evaluator`, and return the test accuracies of the best cells in the mobile network."""
    assert isinstance(evaluator, TrainingEvaluator)
    target = _resolve_target(evaluator, arguments)
    load_resized_dataset(target)  # Unreadable images should fail before the searches run.
    delta = resolve_delta(evaluator, arguments)
    repeat_count = arguments.repeats or evaluator.scale.mobile_repeat_count
    histories_by_method = run_searches(
        evaluator, arguments, [0, delta], evaluator.scale.final_beam_width, repeat_count
    )
    cells_by_model = [[str(PNASNET5)] * repeat_count]
    for histories in histories_by_method:
        cells_by_model.append([find_best_cell(history, evaluator.space.levels) for history in histories])
    runs = [(evaluator, target, cell, seed) for cells in cells_by_model for seed, cell in enumerate(cells)]
    results = run_in_parallel(_compute_test_accuracies, runs, arguments.workers)
    accuracies = np.array(results).reshape(len(MODEL_NAMES), repeat_count, len(METRIC_NAMES))
    raw_results = {"delta": delta, "names": MODEL_NAMES, "cells": cells_by_model, "top1_top5": accuracies}
    return Report(_plot_accuracies(accuracies), HEADER, _format_rows(cells_by_model, accuracies), raw_results)
