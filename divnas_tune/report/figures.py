"""The report's figures. Each `plot_` function draws on the axes that `render_figure` passes to it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from divnas_tune.core.encoding.encoders import Candidate
from divnas_tune.core.jobs import Job, Result
from divnas_tune.core.search import Search
from divnas_tune.report.diversity import DiversityComparison, embed_cells
from divnas_tune.report.plotting import configure_axis, plot_points
from divnas_tune.report.rank_correlation import RankCorrelation
from divnas_tune.report.result_styles import (
    FOREGROUND_COLOR,
    LAST_RUNG_COLOR,
    MUTED_COLOR,
    STOPPED_STYLE,
    ResultStyles,
)
from divnas_tune.report.scales import Scale, clip_values, fit_scale
from divnas_tune.report.trials import Reference, has_unequal_lengths

BEST_CELL_COLOR = "#f0e442"


def plot_optimization_history(axes: Axes, search: Search, metric_name: str) -> None:
    """Plot the best value of `metric_name` so far for each length of training against the cumulative cost."""
    results = search.results
    cumulative_costs = np.cumsum([result.cost for result in results])
    select_best = np.maximum if search.options.primary_sign > 0 else np.minimum
    plotted_values = []
    feasible_results = [None if result.violation else result for result in results]
    for style, indices in ResultStyles(search).group_indices(feasible_results).items():
        if style is STOPPED_STYLE:
            continue
        best_values = select_best.accumulate(clip_values([results[index].value for index in indices]))
        is_improvement = np.diff(best_values, prepend=np.inf) != 0
        x = cumulative_costs[indices][is_improvement]
        y = best_values[is_improvement]
        axes.step(
            [*x, cumulative_costs[-1]],
            [*y, y[-1]],
            "o-",
            where="post",
            color=style.color,
            label=style.label,
            ms=4,
            markevery=slice(-1),
            clip_on=False,
        )
        plotted_values += list(y)
    has_short_trainings = len(search.options.steps) > 1 or has_unequal_lengths(search)
    cost_label = "compute spent, in full trainings" if has_short_trainings else "trainings"
    configure_axis(axes, "x", Scale("linear", 0, 1.03 * cumulative_costs[-1] or 1), cost_label)
    configure_axis(axes, "y", fit_value_scale(search, plotted_values), f"best {metric_name}")


def plot_results_by_trial(
    axes: Axes, search: Search, results: Mapping[int, Result], metric_name: str
) -> None:
    """Plot the successful `results` of `search` against their keys, which are trial numbers."""
    _plot_results(axes, search, list(results), list(results.values()), metric_name)
    configure_axis(axes, "x", fit_scale([0, max(results)], is_integer=True), "trial")


def plot_results_by_level(
    axes: Axes, search: Search, results: Sequence[Result], reference: Reference, metric_name: str
) -> None:
    """Plot the successful `results` of `search` against their level, with each level's median at `reference`."""
    levels = np.array([result.job.level for result in results])
    jitter = np.random.default_rng(0).uniform(-0.25, 0.25, len(levels))
    _plot_results(axes, search, levels + jitter, results, metric_name)
    values_by_level: dict[int, list[float]] = {}
    for cell, values in reference.observations.values():
        values_by_level.setdefault(search.space.level(cell), []).append(values[0])
    for level, level_values in values_by_level.items():
        axes.hlines(np.median(clip_values(level_values)), level - 0.35, level + 0.35, color=FOREGROUND_COLOR)
    level_scale = Scale("linear", levels.min() - 0.5, levels.max() + 0.5, is_integer=True)
    configure_axis(axes, "x", level_scale, "level")


def plot_results_by_size(
    axes: Axes, search: Search, results: Sequence[Result], parameter_counts: Sequence[int], metric_name: str
) -> None:
    """Plot the successful `results` of `search` against their `parameter_counts`."""
    _plot_results(axes, search, parameter_counts, results, metric_name)
    configure_axis(axes, "x", fit_scale(parameter_counts, prefers_log=True, is_integer=True), "parameters")


def plot_rank_correlation(axes: Axes, correlation: RankCorrelation, metric_name: str) -> None:
    """Plot the full values of `metric_name` in `correlation` against the short ones."""
    plot_points(axes, correlation.short_values, correlation.full_values, color=LAST_RUNG_COLOR)
    configure_axis(axes, "x", fit_scale(correlation.short_values), f"{metric_name}, short")
    configure_axis(axes, "y", fit_scale(correlation.full_values), f"{metric_name}, full")


def plot_cell_embedding(
    axes: Axes, search: Search, reference: Reference, comparison: DiversityComparison
) -> None:
    """Plot a 2D embedding of the cells at `reference`, and highlight the best cell and those in `comparison`."""
    assert search.best is not None
    coordinates = embed_cells(
        search, [*comparison.promoted_cells, *comparison.top_m_best_cells, search.best.cell]
    )
    scores = reference.scores
    ranked_strings = sorted(coordinates.keys() & scores.keys(), key=lambda string: (scores[string], string))
    colors = matplotlib.colormaps["Blues"](np.linspace(0.25, 0.9, len(ranked_strings)))
    plot_points(axes, *np.array([coordinates[string] for string in ranked_strings]).T, color=colors)

    def highlight_cells(cells: Sequence[Candidate], label: str, **style: Any) -> None:
        if points := [coordinates[str(cell)] for cell in cells if str(cell) in coordinates]:
            axes.scatter(*np.array(points).T, label=label, **style)

    scale = 1 if len(comparison.promoted_cells) < 25 else 0.35
    highlight_cells(
        comparison.top_m_best_cells,
        "Top M-Best",
        marker="s",
        s=130 * scale,
        facecolors="none",
        edgecolors=FOREGROUND_COLOR,
        lw=scale,
    )
    highlight_cells(comparison.promoted_cells, "promoted", s=40 * scale, color=LAST_RUNG_COLOR, lw=0)
    highlight_cells(
        [search.best.cell], "best", marker="*", s=170, color=BEST_CELL_COLOR, edgecolors=FOREGROUND_COLOR
    )
    axes.set_aspect("equal", "datalim")
    axes.locator_params(nbins=5)
    axes.set(xlabel="distance", ylabel="distance")


def plot_delta_history(
    axes: Axes, search: Search, promotions: Sequence[Job], trial_numbers: Mapping[int, int]
) -> None:
    """Plot the δ of each of `promotions`, and the estimated rung correlation at those to the last rung.

    `trial_numbers` has the number of each job's trial, by job id.
    """
    plot_line = partial(axes.plot, ms=3, lw=1)
    styles = ResultStyles(search)
    last_rung_index = len(search.options.steps) - 1
    # A trial may have several jobs, so the time of a promotion is the latest trial that had started.
    times = np.maximum.accumulate([trial_numbers[job.id] for job in search.jobs])
    for style in sorted({styles.get_rung_style(job.rung) for job in promotions}):
        points = [
            (times[job.id], job.delta) for job in promotions if styles.get_rung_style(job.rung) is style
        ]
        label = "δ" if last_rung_index == 1 else f"δ, to {style.label}"
        plot_line(*clip_values(points).T, "o-", color=style.color, label=label)
    correlation_points = [
        (times[job.id], job.trust)
        for job in promotions
        if job.trust is not None and job.rung == last_rung_index
    ]
    if correlation_points:
        plot_line(*clip_values(correlation_points).T, "s--", color=FOREGROUND_COLOR, label="rung correlation")
    configure_axis(axes, "x", Scale("linear", 0, times[-1] + 1, is_integer=True), "trial")
    y_scale = Scale("linear", 0, 1.05 * axes.get_ylim()[1])
    configure_axis(axes, "y", y_scale, "δ and rung correlation" if correlation_points else "δ")


def plot_pareto_front(
    axes: Axes,
    search: Search,
    rung_results: Sequence[Result],
    objective_indices: tuple[int, int],
    metric_names: Sequence[str],
) -> None:
    """Plot two objectives, x and y in `objective_indices`, of `rung_results` and of the Pareto front of `search`."""
    rung_values = clip_values([result.values for result in rung_results])[:, objective_indices]
    front_values = clip_values([result.values for result in search.front])[:, objective_indices]
    plot_points(axes, *rung_values.T, color=MUTED_COLOR, label="dominated")
    plot_points(axes, *front_values.T, s=30, alpha=1, color=LAST_RUNG_COLOR, label="Pareto front")
    if len(metric_names) == 2:  # The steps are the boundary of the dominated region.
        axes.step(*front_values[::-1].T, where="post", color=LAST_RUNG_COLOR, lw=1)
    for axis_name, values, index in zip("xy", rung_values.T, objective_indices, strict=True):
        configure_axis(axes, axis_name, fit_scale(values), metric_names[index])


def _plot_results(axes: Axes, search: Search, x: Any, results: Sequence[Result], metric_name: str) -> None:
    values = clip_values([result.value for result in results])
    for style, indices in ResultStyles(search).group_indices(results).items():
        plot_points(axes, np.asarray(x)[indices], values[indices], color=style.color, label=style.label)
    configure_axis(axes, "y", fit_value_scale(search, values), metric_name)


def fit_value_scale(search: Search, values: Any) -> Scale:
    """Return the scale for `values` of the first objective of `search`. A loss prefers a logarithmic one."""
    return fit_scale(values, prefers_log=search.options.primary_sign < 0)
