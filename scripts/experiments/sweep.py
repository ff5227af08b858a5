"""Measures the gain of Divs-PNAS over PNAS in the short results at the last level, as a function of δ."""

from argparse import Namespace
from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.figure import Figure

from experiments.evaluators import Evaluator
from experiments.reporting import (
    DIVERSE_COLOR,
    NEUTRAL_COLOR,
    PNAS_COLOR,
    Report,
    create_figure,
    format_gain_columns,
    format_interval,
    plot_mean,
)
from experiments.runs import get_level_accuracies, resolve_delta, run_searches

DELTA_FACTORS = (0.5, 0.75, 1.0, 1.25, 1.5)
STATISTICS: dict[str, Callable] = {"mean": np.mean, "median": np.median, "best": np.max}
STATISTIC_COLORS = {"mean": DIVERSE_COLOR, "median": NEUTRAL_COLOR, "best": PNAS_COLOR}
HEADER = ["δ", "Gain in the mean", "p across repeats", "In the median", "In the best"]


def _resolve_deltas(evaluator: Evaluator, arguments: Namespace) -> list[float]:
    """Return the values of δ in increasing order. The first is 0, which is PNAS."""
    deltas = arguments.deltas
    if not deltas:
        base_delta = resolve_delta(evaluator, arguments)
        deltas = [round(base_delta * factor, 2) for factor in DELTA_FACTORS]
    return sorted({0.0, *deltas})


def _plot_gains(deltas: Sequence[float], gains: dict[str, np.ndarray], short_steps: int) -> Figure:
    """Plot each statistic's `gains`, which have shape (deltas, repeats)."""
    figure, [axes] = create_figure(1)
    for name, color in STATISTIC_COLORS.items():
        plot_mean(axes, deltas, gains[name].T, color, name)
    axes.axhline(0, color="black", linewidth=0.5)
    axes.set(xlabel="δ", ylabel=f"gain after {short_steps} steps, points")
    axes.legend(frameon=False)
    return figure


def run_experiment(evaluator: Evaluator, arguments: Namespace) -> Report:
    """Return the gain over PNAS in each of `STATISTICS` for every δ, with results from `evaluator`."""
    deltas = _resolve_deltas(evaluator, arguments)
    repeat_count = arguments.repeats or evaluator.scale.search_repeat_count
    histories_by_delta = run_searches(evaluator, arguments, deltas, evaluator.scale.beam_width, repeat_count)
    accuracies_by_delta = [
        [get_level_accuracies(history, evaluator.space.levels) for history in histories]
        for histories in histories_by_delta
    ]
    gains = {}
    for name, compute_statistic in STATISTICS.items():
        values = np.array([list(map(compute_statistic, repeats)) for repeats in accuracies_by_delta])
        gains[name] = values - values[0]
    rows = [
        [
            f"{delta:g}",
            *format_gain_columns(gains["mean"][index]),
            format_interval(gains["median"][index], sign="+"),
            format_interval(gains["best"][index], sign="+"),
        ]
        for index, delta in enumerate(deltas)
        if delta > 0
    ]
    figure = _plot_gains(deltas, gains, evaluator.short_steps)
    return Report(figure, HEADER, rows, {"deltas": deltas, "gains": gains})
