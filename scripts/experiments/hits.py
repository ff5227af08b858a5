"""Measures the hit rate: how often k cells selected by short result include the best cell at full training."""

from argparse import Namespace

import numpy as np
from matplotlib.figure import Figure

from divnas_tune import distance_matrix, diverse_m_best
from experiments.evaluators import Evaluator
from experiments.reporting import (
    METHOD_COLORS,
    NEUTRAL_COLOR,
    Report,
    create_figure,
    format_gain_columns,
    format_interval,
    plot_mean,
)
from experiments.runs import RandomCells, evaluate_random_cells, resolve_delta

SELECTION_SIZES = (1, 2, 3, 5, 10, 20)
POOL_DRAW_COUNT = 200
HEADER = ["Short steps", "Picks", "Top hit rate", "Diverse hit rate", "Gain", "p across repeats"]


def compute_hit_rates(
    repeat: RandomCells, pool_size: int, selection_sizes: list[int], delta: float
) -> np.ndarray:
    """Return the hit rates of top-k selection and of diverse selection with `delta`.

    The shape is (2, short rungs, len(selection_sizes)). If `repeat` has more cells than `pool_size`, the rates are
    means over random pools of that size.
    """
    distances = distance_matrix(repeat.cells)
    rng = np.random.default_rng(0)
    draw_count = POOL_DRAW_COUNT if pool_size < len(repeat.cells) else 1
    short_rung_count = repeat.accuracies.shape[1] - 1
    hit_counts = np.zeros((2, short_rung_count, len(selection_sizes)))
    for _ in range(draw_count):
        pool = rng.permutation(len(repeat.cells))[:pool_size]
        pool_distances = distances[np.ix_(pool, pool)]
        *short_rungs, full_accuracies = repeat.accuracies[pool].T
        for method_index, method_delta in enumerate((0.0, delta)):
            for rung, short_accuracies in enumerate(short_rungs):
                selection = diverse_m_best(
                    short_accuracies, pool_distances, selection_sizes[-1], delta=method_delta
                )
                for size_index, size in enumerate(selection_sizes):
                    if full_accuracies[selection[:size]].max() == full_accuracies.max():
                        hit_counts[method_index, rung, size_index] += 1
    return hit_counts / draw_count


def _get_default_size_index(selection_sizes: list[int]) -> int:
    """Return the index of the selection size at which the rungs are compared: the second largest."""
    return max(0, len(selection_sizes) - 2)


def _plot_hit_rates(
    evaluator: Evaluator, hit_rates: np.ndarray, pool_size: int, selection_sizes: list[int], delta: float
) -> Figure:
    """Plot `hit_rates`, of shape (repeats, methods, short rungs, sizes), against the size and the steps."""
    short_rung_steps = evaluator.rung_steps[:-1]
    default_rung = short_rung_steps.index(evaluator.short_steps)
    default_size_index = _get_default_size_index(selection_sizes)
    figure, (size_axes, step_axes) = create_figure(2)
    labels = ("top", f"diverse, δ = {delta:g}")
    for method_index, (color, label) in enumerate(zip(METHOD_COLORS, labels, strict=True)):
        plot_mean(size_axes, selection_sizes, hit_rates[:, method_index, default_rung], color, label)
        plot_mean(step_axes, short_rung_steps, hit_rates[:, method_index, :, default_size_index], color)
    size_axes.plot(
        selection_sizes, np.array(selection_sizes) / pool_size, ":", color=NEUTRAL_COLOR, label="random"
    )
    size_axes.set(
        xlabel=f"cells selected of {pool_size}",
        ylabel="hit probability",
        title=f"{evaluator.short_steps} steps",
        xticks=selection_sizes,
        ylim=(0, 1.02),
    )
    size_axes.legend(frameon=False)
    step_axes.set(
        xlabel="steps of the short training",
        title=f"{selection_sizes[default_size_index]} cells selected",
        xticks=short_rung_steps,
        ylim=(0, 1.02),
    )
    return figure


def _format_rows(
    evaluator: Evaluator, hit_rates: np.ndarray, selection_sizes: list[int]
) -> list[list[object]]:
    """Return a row for every size at the search's rung, and for every rung at the default size."""
    default_size_index = _get_default_size_index(selection_sizes)
    rows: list[list[object]] = []
    for rung, steps in enumerate(evaluator.rung_steps[:-1]):
        for size_index, size in enumerate(selection_sizes):
            if steps == evaluator.short_steps or size_index == default_size_index:
                top_rates, diverse_rates = hit_rates[:, :, rung, size_index].T
                gain_columns = format_gain_columns(diverse_rates - top_rates, digits=3)
                rows.append(
                    [steps, size, format_interval(top_rates), format_interval(diverse_rates), *gain_columns]
                )
    return rows


def run_experiment(evaluator: Evaluator, arguments: Namespace) -> Report:
    """Return the hit rates of top-k and diverse selection among random cells, with results from `evaluator`."""
    repeats = evaluate_random_cells(evaluator, arguments)
    delta = resolve_delta(evaluator, arguments)
    pool_size = min(evaluator.scale.pool_size, len(repeats[0].cells))
    selection_sizes = [size for size in SELECTION_SIZES if size <= max(1, pool_size // 2)]
    hit_rates = np.array([compute_hit_rates(repeat, pool_size, selection_sizes, delta) for repeat in repeats])
    return Report(
        _plot_hit_rates(evaluator, hit_rates, pool_size, selection_sizes, delta),
        HEADER,
        _format_rows(evaluator, hit_rates, selection_sizes),
        {
            "delta": delta,
            "steps": evaluator.rung_steps[:-1],
            "picks": selection_sizes,
            "hit_rates": hit_rates,
        },
    )
