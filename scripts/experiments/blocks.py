"""Compares PNAS and Divs-PNAS by a full training of each search's best cell at each level (block count)."""

from argparse import Namespace

import numpy as np
from benchmarks.common import run_in_parallel
from matplotlib.figure import Figure

from experiments.evaluators import Evaluator
from experiments.reporting import (
    METHOD_COLORS,
    Report,
    create_figure,
    format_gain_columns,
    format_interval,
    plot_mean,
)
from experiments.runs import METHOD_NAMES, find_best_cell, resolve_delta, run_searches

HEADER = [
    "Level",
    *(f"{name} error, %" for name in METHOD_NAMES),
    "Gain",
    "p across repeats",
    "Share of error",
]


def _compute_test_error(evaluator: Evaluator, cell_string: str, seed: int) -> float:
    return 100 - (evaluator.evaluate(cell_string, evaluator.full_steps, seed).test or 0.0)


def _plot_errors(levels: range, errors: np.ndarray, full_steps: int) -> Figure:
    """Plot `errors`, which has shape (methods, repeats, levels)."""
    figure, [axes] = create_figure(1)
    for method_errors, color, method_name in zip(errors, METHOD_COLORS, METHOD_NAMES, strict=True):
        plot_mean(axes, levels, method_errors, color, method_name)
    axes.set(xlabel="level", ylabel=f"error after {full_steps} steps, %", xticks=levels)
    axes.legend(frameon=False)
    return figure


def _format_row(title: int | str, errors: np.ndarray) -> list[object]:
    """Return the table row for `errors`, which has shape (methods, repeats)."""
    pnas_errors, diverse_errors = errors
    relative_reduction = 1 - diverse_errors.mean() / pnas_errors.mean()
    return [
        title,
        format_interval(pnas_errors),
        format_interval(diverse_errors),
        *format_gain_columns(pnas_errors - diverse_errors),
        f"{100 * relative_reduction:+.1f}%",
    ]


def run_experiment(evaluator: Evaluator, arguments: Namespace) -> Report:
    """Return the test errors from `evaluator` at each level, and their mean over the levels above the first."""
    delta = resolve_delta(evaluator, arguments)
    levels = range(1, evaluator.space.levels + 1)
    repeat_count = arguments.repeats or evaluator.scale.search_repeat_count
    histories_by_method = run_searches(
        evaluator, arguments, [0, delta], evaluator.scale.final_beam_width, repeat_count
    )
    best_cells = [
        [[find_best_cell(history, level) for level in levels] for history in histories]
        for histories in histories_by_method
    ]
    runs = [
        (evaluator, cell_string, seed)
        for method_cells in best_cells
        for seed, level_cells in enumerate(method_cells)
        for cell_string in level_cells
    ]
    errors = np.reshape(run_in_parallel(_compute_test_error, runs, arguments.workers), np.shape(best_cells))
    rows = [_format_row(level, errors[:, :, index]) for index, level in enumerate(levels)]
    rows.append(_format_row("above 1", errors[:, :, 1:].mean(axis=2)))
    raw_results = {"delta": delta, "methods": METHOD_NAMES, "cells": best_cells, "errors": errors}
    return Report(_plot_errors(levels, errors, evaluator.full_steps), HEADER, rows, raw_results)
