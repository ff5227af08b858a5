"""Draws the figure of the `regret` benchmark."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.baselines import MATCHING_BUDGETS
from benchmarks.protocol import Curve

MAX_COLUMN_COUNT = 4
COST_TICKS = (5, 20, 80, 320)


class LineStyle(NamedTuple):
    """The legend entry and the appearance of one method's curve."""

    title: str
    color: str
    dash_pattern: str = "-"
    marker: str | None = None
    width: float = 1.2
    z_order: int = 2


LINE_STYLES = {
    "default": LineStyle("divnas-tune", "#d55e00", marker="o", width=2.5, z_order=3),
    "(optuna-)?tpe": LineStyle("Optuna TPE", "#0072b2"),
    "optuna-gp": LineStyle("Optuna GP", "#56b4e9"),
    ".*evolution": LineStyle("regularized evolution", "#009e73"),
    "forest": LineStyle("random forest", "#e69f00"),
    "syne": LineStyle("Syne Tune", "#000000"),
    "random": LineStyle("random", "#777777"),
    "largest-first": LineStyle("largest cells first", "#cc79a7", dash_pattern=":"),
}
"""Each key is a regular expression for the start of a curve's label."""


def _compute_mean_regret(curve: Curve) -> float:
    return float(np.mean([point.regret for point in curve[MATCHING_BUDGETS]]))


def _plot_task(axes: Axes, curves: Mapping[str, Curve]) -> dict[str, Line2D]:
    """Draw the best of each method's `curves`, and return the lines by their legend titles."""
    lines = {}
    for label_pattern, style in LINE_STYLES.items():
        method_curves = [curve for label, curve in curves.items() if re.match(label_pattern, label)]
        if not method_curves:
            continue
        costs, regrets, errors = np.array(min(method_curves, key=_compute_mean_regret)).T
        [line] = axes.plot(
            costs,
            regrets,
            style.dash_pattern,
            color=style.color,
            marker=style.marker,
            linewidth=style.width,
            zorder=style.z_order,
        )
        axes.fill_between(
            costs, regrets - errors, regrets + errors, color=style.color, alpha=0.15, linewidth=0
        )
        lines[style.title] = line
    min_cost, max_cost = axes.get_xlim()
    ticks = [tick for tick in COST_TICKS if min_cost < tick < max_cost]
    axes.set_xticks(ticks, labels=map(str, ticks))
    axes.minorticks_off()
    return lines


def plot_regret_curves(curves_by_task: Mapping[str, Mapping[str, Curve]], path: Path) -> None:
    """Save a figure with one panel for each task of `curves_by_task` to `path`.

    Each baseline appears in its best setting for the task, with a band of one standard error.
    """
    column_count = min(MAX_COLUMN_COUNT, len(curves_by_task))
    row_count = math.ceil(len(curves_by_task) / column_count)
    figure = Figure(figsize=(max(8, 3 * column_count), 2.2 * row_count + 0.7), layout="constrained")
    lines: dict[str, Line2D] = {}
    for panel_number, (task_name, curves) in enumerate(curves_by_task.items(), start=1):
        axes = figure.add_subplot(row_count, column_count, panel_number, title=task_name, xscale="log")
        lines.update(_plot_task(axes, curves))
    figure.supxlabel("cost, in full trainings")
    figure.supylabel("regret")
    figure.legend(
        list(lines.values()),
        list(lines),
        loc="outside upper center",
        ncols=2 * column_count + 2,
        frameon=False,
        fontsize=9,
    )
    figure.savefig(path, dpi=90)
