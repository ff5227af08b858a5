"""Compares PNAS and Divs-PNAS by the short results of the cells that each trains at the last two levels."""

from argparse import Namespace

import numpy as np
from matplotlib.axes import Axes
from scipy.stats import ttest_ind

from experiments.evaluators import Evaluator
from experiments.reporting import (
    METHOD_COLORS,
    Report,
    create_figure,
    format_gain_columns,
    format_interval,
    format_p_value,
)
from experiments.runs import METHOD_NAMES, get_level_accuracies, resolve_delta, run_searches

HISTOGRAM_BIN_COUNT = 24
HEADER = [
    "Level",
    *(f"{name} accuracy, %" for name in METHOD_NAMES),
    "Gain",
    "p across repeats",
    "p across cells",
]

LevelAccuracies = dict[str, list[np.ndarray]]
"""For each method and each repeat, the accuracies of the cells at one level."""


def _format_row(level: int, accuracies: LevelAccuracies) -> list[object]:
    pnas_repeats = accuracies["PNAS"]
    diverse_repeats = accuracies["Divs-PNAS"]
    pnas_means = np.array([repeat.mean() for repeat in pnas_repeats])
    diverse_means = np.array([repeat.mean() for repeat in diverse_repeats])
    # The paper's test treats the cells as independent samples, although those of one search share their parents.
    cell_test = ttest_ind(
        np.concatenate(diverse_repeats), np.concatenate(pnas_repeats), equal_var=False, alternative="greater"
    )
    return [
        level,
        format_interval(pnas_means),
        format_interval(diverse_means),
        *format_gain_columns(diverse_means - pnas_means),
        format_p_value(cell_test.pvalue),
    ]


def _plot_histograms(axes: Axes, accuracies: LevelAccuracies) -> None:
    pooled_accuracies = [np.concatenate(accuracies[method_name]) for method_name in METHOD_NAMES]
    bin_edges = np.histogram_bin_edges(np.concatenate(pooled_accuracies), HISTOGRAM_BIN_COUNT)
    for values, color, method_name in zip(pooled_accuracies, METHOD_COLORS, METHOD_NAMES, strict=True):
        axes.hist(values, list(bin_edges), color=color, alpha=0.55, label=method_name)


def run_experiment(evaluator: Evaluator, arguments: Namespace) -> Report:
    """Return histograms and t-tests of the short results that both methods get from `evaluator`."""
    delta = resolve_delta(evaluator, arguments)
    levels = [evaluator.space.levels - 1, evaluator.space.levels]
    repeat_count = arguments.repeats or evaluator.scale.search_repeat_count
    histories_by_method = run_searches(
        evaluator, arguments, [0, delta], evaluator.scale.beam_width, repeat_count
    )
    figure, panels = create_figure(len(levels))
    rows = []
    raw_results: dict[str, object] = {"delta": delta}
    for level, axes in zip(levels, panels, strict=True):
        accuracies = {
            method_name: [get_level_accuracies(history, level) for history in histories]
            for method_name, histories in zip(METHOD_NAMES, histories_by_method, strict=True)
        }
        rows.append(_format_row(level, accuracies))
        raw_results[f"level {level}"] = accuracies
        _plot_histograms(axes, accuracies)
        axes.set(
            xlabel=f"accuracy after {evaluator.short_steps} steps, %", ylabel="cells", title=f"Level {level}"
        )
    panels[0].legend(frameon=False)
    return Report(figure, HEADER, rows, raw_results)
