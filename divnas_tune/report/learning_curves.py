"""The figure of a search's learning curves, with its rungs and promotions."""

import math
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from divnas_tune.core.jobs import Job, Result
from divnas_tune.core.search import Search
from divnas_tune.report.figures import fit_value_scale
from divnas_tune.report.plotting import configure_axis, plot_points
from divnas_tune.report.result_styles import (
    FIRST_RUNG_COLOR,
    FOREGROUND_COLOR,
    LAST_RUNG_COLOR,
    MIDDLE_RUNG_COLOR,
    MUTED_COLOR,
)
from divnas_tune.report.scales import (
    CHARACTER_WIDTH,
    clip_values,
    find_tick_stride,
    fit_scale,
    format_ticks,
)
from divnas_tune.report.trials import has_unequal_lengths, list_promotions, subsample_evenly

MAX_PLOTTED_CELLS = 300
"""The limit on the cells with a full training, and separately on the others."""
FIGURE_SIZE = (8, 4.2)
MIN_STEP_AXIS_LENGTH = 480
"""In points."""


class Curve(NamedTuple):
    """The course of the first objective in `job`, as an array of (step, value) `points`."""

    job: Job
    result: Result | None
    points: np.ndarray


def list_curves(search: Search) -> list[Curve]:
    """Return the curve of each job of `search` that has a finite value.

    A job without reports has the point of its result. Its curve, like that of a resumed job, starts at the result
    from which it was promoted.
    """
    results = {result.job.id: result for result in search.results}
    sources = {job.id: source for source, job in list_promotions(search)}
    curves = []
    for job in search.jobs:
        result = results.get(job.id)
        reports = search.get_curve(job)
        points = [(step, values[0]) for step, values in reports if math.isfinite(values[0])]
        if not reports and result and result.ok:
            points = [(result.steps, result.value)]
        source = sources.get(job.id)
        if points and source and source.steps < points[0][0] and (job.resume_step or not reports):
            points.insert(0, (source.steps, source.value))
        if points:
            curves.append(Curve(job, result, clip_values(points)))
    return curves


def plot_learning_curves(axes: Axes, search: Search, curves: list[Curve], metric_name: str) -> None:
    """Plot `curves` of `search`, with a line at each rung and a marker at each promotion and each stop."""
    assert search.best is not None
    axes.get_figure(root=True).set_size_inches(FIGURE_SIZE)  # type: ignore[union-attr]
    full_strings = _find_full_training_cells(search)
    other_strings = list(
        dict.fromkeys(str(curve.job.cell) for curve in curves if str(curve.job.cell) not in full_strings)
    )
    best_string = str(search.best.cell)
    line_styles: list[tuple[list[str], dict[str, Any]]] = [
        (other_strings, {"color": FIRST_RUNG_COLOR, "lw": 0.8, "alpha": 0.45, "label": "short training"}),
        (list(full_strings), {"color": LAST_RUNG_COLOR, "lw": 1.1, "alpha": 0.8, "label": "full training"}),
        ([best_string], {"color": FOREGROUND_COLOR, "lw": 2.2, "alpha": 1, "label": "best"}),
    ]
    plotted_curves = []
    for cell_strings, style in line_styles:
        plotted_strings = set(subsample_evenly(cell_strings, MAX_PLOTTED_CELLS))
        if group := [curve for curve in curves if str(curve.job.cell) in plotted_strings]:
            axes.add_collection(LineCollection([curve.points for curve in group], **style))
            ends = np.array([curve.points[-1] for curve in group])
            plot_points(axes, *ends.T, s=10, color=style["color"], alpha=style["alpha"])
            plotted_curves += group
    _mark_decisions(axes, search, plotted_curves)
    steps, values = np.concatenate([curve.points for curve in plotted_curves]).T
    configure_axis(axes, "y", fit_value_scale(search, values), metric_name)
    _configure_step_axis(axes, search, steps)


def _find_full_training_cells(search: Search) -> dict[str, None]:
    """Return the strings of the cells that started a full training, as the keys of a dict, which keeps their order."""
    last_rung_index = len(search.options.steps) - 1
    results = [result for result in search.results if result.job.rung == last_rung_index or result.is_final]
    if has_unequal_lengths(search):
        full_length = max(result.steps for result in results if result.ok)
        results = [result for result in results if result.steps == full_length]
    return dict.fromkeys(str(result.cell) for result in results)


def _mark_decisions(axes: Axes, search: Search, curves: list[Curve]) -> None:
    plotted_strings = {str(curve.job.cell) for curve in curves}
    sources = [source for source, job in list_promotions(search) if str(job.cell) in plotted_strings]
    promotion_points = [(source.steps, source.value) for source in sources]
    source_job_ids = {source.job.id for source in sources}
    stop_points = [
        curve.points[-1]
        for curve in curves
        if curve.result
        and (curve.result.is_stopped or not curve.result.ok)
        and curve.job.id not in source_job_ids
    ]
    if promotion_points:
        style = {"marker": ">", "s": 32, "alpha": 1, "color": MIDDLE_RUNG_COLOR, "zorder": 3}
        plot_points(axes, *np.array(promotion_points).T, label="promoted", **style)
    if stop_points:
        style = {"marker": "x", "s": 20, "linewidths": 0.8, "color": FOREGROUND_COLOR, "zorder": 3}
        plot_points(axes, *np.array(stop_points).T, label="stopped or failed", **style)


def _configure_step_axis(axes: Axes, search: Search, steps: np.ndarray) -> None:
    """Set the horizontal axis for `steps`. With several rungs, it has its ticks and a dashed line at each."""
    rung_steps = search.options.steps
    if len(rung_steps) == 1:
        scale = fit_scale(
            [steps.min(), steps.max()], prefers_log=has_unequal_lengths(search), is_integer=True
        )
        configure_axis(axes, "x", scale, "step")
        return
    tick_steps = sorted({min(steps.min(), rung_steps[0]), *rung_steps})
    scale = fit_scale([tick_steps[0], max(steps.max(), tick_steps[-1])], prefers_log=True)
    configure_axis(axes, "x", scale, "step")
    labels = format_ticks(tick_steps)
    positions = MIN_STEP_AXIS_LENGTH * scale.to_fractions(tick_steps)
    stride = find_tick_stride(positions, [CHARACTER_WIDTH * len(label) for label in labels])
    axes.set_xticks(tick_steps[::stride], labels[::stride])
    line_style = {"colors": MUTED_COLOR, "linestyles": "dashed", "lw": 0.8, "zorder": 0, "label": "rung"}
    axes.vlines(rung_steps, 0, 1, transform=axes.get_xaxis_transform(), **line_style)  # type: ignore[arg-type]
