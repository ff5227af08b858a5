"""Measures the rank correlation between short and full results, for each length of the short training."""

from argparse import Namespace

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import rankdata

from divnas_tune.report.rank_correlation import compute_rank_correlation
from experiments.evaluators import Evaluator
from experiments.reporting import PNAS_COLOR, Report, create_figure, format_interval, plot_mean
from experiments.runs import RandomCells, evaluate_random_cells
from search_spaces import Space


def _correlate_short_rungs(repeat: RandomCells) -> list[float]:
    """Return each short rung's correlation with the full results, or 0 where it is undefined."""
    *short_rungs, full_accuracies = repeat.accuracies.T
    return [compute_rank_correlation(accuracies, full_accuracies) or 0.0 for accuracies in short_rungs]


def _correlate_parameter_counts(repeat: RandomCells, space: Space) -> float:
    """Return the correlation of size with the full results, which tests the search's parameter-count prior."""
    parameter_counts = [space.params(cell) or 0 for cell in repeat.cells]
    return compute_rank_correlation(parameter_counts, repeat.accuracies[:, -1]) or 0.0


def _plot_correlations(evaluator: Evaluator, first_repeat: RandomCells, correlations: np.ndarray) -> Figure:
    """Plot the ranks of `first_repeat`, and `correlations`, which has shape (repeats, short rungs)."""
    figure, (rank_axes, correlation_axes) = create_figure(2)
    short_rung_steps = evaluator.rung_steps[:-1]
    short_ranks = rankdata(-first_repeat.accuracies[:, short_rung_steps.index(evaluator.short_steps)])
    full_ranks = rankdata(-first_repeat.accuracies[:, -1])
    rank_axes.scatter(short_ranks, full_ranks, s=12, color=PNAS_COLOR)
    rank_axes.set(
        xlabel=f"rank after {evaluator.short_steps} steps",
        ylabel=f"rank after {evaluator.full_steps} steps",
        title="The first repeat",
    )
    plot_mean(correlation_axes, short_rung_steps, correlations, PNAS_COLOR)
    correlation_axes.set(
        xlabel="steps of the short training",
        ylabel="rank correlation with full",
        title="All repeats",
        xticks=short_rung_steps,
    )
    return figure


def run_experiment(evaluator: Evaluator, arguments: Namespace) -> Report:
    """Return how well each short rung of `evaluator`, and the parameter count, rank random cells."""
    repeats = evaluate_random_cells(evaluator, arguments)
    correlations = np.array([_correlate_short_rungs(repeat) for repeat in repeats])
    size_correlations = [_correlate_parameter_counts(repeat, evaluator.space) for repeat in repeats]
    rows: list[list[object]] = [
        [steps, format_interval(rung_correlations)]
        for steps, rung_correlations in zip(evaluator.rung_steps[:-1], correlations.T, strict=True)
    ]
    rows.append(["none: by parameter count", format_interval(size_correlations)])
    return Report(
        _plot_correlations(evaluator, repeats[0], correlations),
        ["Short steps", f"Rank correlation with {evaluator.full_steps} steps"],
        rows,
        {"steps": evaluator.rung_steps, "correlations": correlations, "by_size": size_correlations},
    )
