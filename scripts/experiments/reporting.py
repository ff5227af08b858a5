"""The report that an experiment returns, and helpers for its table and its figure."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from experiments.inference import compute_gain_p_value, compute_margin_of_error

PNAS_COLOR = "#0072b2"
DIVERSE_COLOR = "#d55e00"
NEUTRAL_COLOR = "#777777"
METHOD_COLORS = (PNAS_COLOR, DIVERSE_COLOR)


@dataclass
class Report:
    """The figure and the table of an experiment."""

    figure: Figure
    header: list[str]
    """The column titles, which are also keys in the experiment's JSON file."""
    rows: list[list[Any]]
    raw_results: dict[str, Any]
    """The values of each repeat, from which the table and the figure were computed."""


def create_figure(panel_count: int) -> tuple[Figure, list[Axes]]:
    """Return a figure and its row of `panel_count` axes."""
    figure = Figure(figsize=(4.2 * panel_count, 3.2), layout="constrained")
    return figure, list(figure.subplots(1, panel_count, squeeze=False)[0])


def format_interval(samples: ArrayLike, digits: int = 2, sign: str = "") -> str:
    """Return the mean of `samples` and its 95% confidence interval, with `digits` decimals.

    `sign` is the sign option of a format specification. A single sample has no interval.
    """
    formatted_mean = f"{np.mean(np.asarray(samples)):{sign}.{digits}f}"
    margin = float(compute_margin_of_error(samples))
    if math.isnan(margin):
        return formatted_mean
    return f"{formatted_mean} ± {margin:.{digits}f}"


def format_p_value(p_value: float) -> str:
    """Return `p_value` with two significant digits, or "none" for NaN."""
    return "none" if math.isnan(p_value) else f"{p_value:.2g}"


def format_gain_columns(gains: ArrayLike, digits: int = 2) -> list[str]:
    """Return two table columns: the interval of `gains` with `digits` decimals, and their p-value."""
    return [format_interval(gains, digits, sign="+"), format_p_value(compute_gain_p_value(gains))]


def plot_mean(axes: Axes, x: ArrayLike, samples: np.ndarray, color: str, label: str | None = None) -> None:
    """Plot the mean of `samples`, of shape (repeats, len(x)), against `x` with its 95% confidence interval."""
    axes.errorbar(
        x,
        samples.mean(axis=0),
        compute_margin_of_error(samples),
        color=color,
        label=label,
        marker="o",
        markersize=4,
        capsize=2,
    )
