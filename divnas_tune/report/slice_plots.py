"""The plots of the results against each hyperparameter.

A report may have hundreds of them, so they are written as SVG directly, which is much faster than matplotlib.
"""

import html
import math
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from divnas_tune.core.jobs import Result
from divnas_tune.core.search import Search
from divnas_tune.report.figures import fit_value_scale
from divnas_tune.report.hyperparameters import Hyperparameters
from divnas_tune.report.plotting import (
    FIGURE_SIZE,
    FONT_FAMILIES,
    MAX_AXIS_LABEL_LENGTH,
    MAX_VECTOR_POINTS,
    encode_svg,
    format_label,
)
from divnas_tune.report.result_styles import FOREGROUND_COLOR, ResultStyles
from divnas_tune.report.scales import CHARACTER_WIDTH, FONT_SIZE, Scale, Tick, find_tick_stride, fit_scale
from search_spaces import Choice, Number

MIN_POINT_COUNT = 4
"""A hyperparameter that was active in fewer successful trials gets no plot."""
MAX_OPTION_NAME_LENGTH = 18
JITTER = 0.2
"""The largest random offset of a point from its option, in units of the distance between options."""
# All lengths are in points.
WIDTH, HEIGHT = (72 * inches for inches in FIGURE_SIZE)
RIGHT = WIDTH - 16
TOP = 26
TICK_LENGTH = 3.5
LINE_HEIGHT = 1.5 * FONT_SIZE
ROTATION_DEGREES = 40


class _HorizontalAxis(NamedTuple):
    """The `scale` and the `ticks` of a hyperparameter, and the position `x` of each of its values."""

    scale: Scale
    ticks: list[Tick]
    x: np.ndarray
    has_rotated_labels: bool = False


class SlicePlots:
    """The plots of `results` of `search`, in `metric_name`, against its `hyperparameters`. All share one scale."""

    def __init__(
        self, search: Search, results: Sequence[Result], hyperparameters: Hyperparameters, metric_name: str
    ) -> None:
        self._hyperparameters = hyperparameters
        self._metric_name = metric_name
        self._points = [hyperparameters.get_point(result.cell) for result in results]
        self._groups = ResultStyles(search).group_indices(results)
        self._is_failed = np.array([not result.ok for result in results])
        values = np.array([result.value for result in results])
        self._y_scale = fit_value_scale(search, values[~self._is_failed])
        self._y_fractions = self._y_scale.to_fractions(np.where(self._is_failed, self._y_scale.low, values))
        self._y_ticks = self._y_scale.list_ticks(HEIGHT / 2, is_horizontal=False)
        label_width = CHARACTER_WIDTH * max((len(tick.label) for tick in self._y_ticks), default=0)
        self._left = LINE_HEIGHT + label_width + 3 * TICK_LENGTH

    def render_plot(self, name: str) -> str | None:
        """Return the data URI of the plot for the dimension `name`, or None if it has too few distinct values."""
        values = np.array([point.values[name] for point in self._points], float)  # None becomes NaN.
        is_active = ~np.isnan(values)
        if (is_active & ~self._is_failed).sum() < MIN_POINT_COUNT or len(set(values[is_active])) < 2:
            return None
        axis = self._build_horizontal_axis(name, np.where(is_active, values, values[is_active][0]))
        label_height = LINE_HEIGHT
        if axis.has_rotated_labels:
            label_width = CHARACTER_WIDTH * max(len(tick.label) for tick in axis.ticks)
            label_height += math.sin(math.radians(ROTATION_DEGREES)) * label_width
        bottom = HEIGHT - LINE_HEIGHT - label_height - 2 * TICK_LENGTH
        elements = [*self._draw_axes(name, axis, bottom), *self._draw_points(axis, is_active, bottom)]
        svg = (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH:g} {HEIGHT:g}" width="{WIDTH:g}pt" '
            f'height="{HEIGHT:g}pt" font-size="{FONT_SIZE}" font-family="{", ".join(FONT_FAMILIES)}, sans-serif">'
            f"{''.join(elements)}</svg>"
        )
        return encode_svg(svg.encode())

    def _build_horizontal_axis(self, name: str, values: np.ndarray) -> _HorizontalAxis:
        assert self._hyperparameters.space is not None
        dimension = self._hyperparameters.space.dimensions[name]
        length = RIGHT - self._left
        if isinstance(dimension, Choice):
            return _build_option_axis(self._hyperparameters.option_names[name], values.astype(int), length)
        if isinstance(dimension, Number):
            scale = fit_scale(
                [dimension.low, dimension.high], prefers_log=dimension.log, is_integer=dimension.integer
            )
        else:
            scale = fit_scale([values.min(), values.max()])
        return _HorizontalAxis(scale, scale.list_ticks(length, is_horizontal=True), values)

    def _to_x(self, scale: Scale, values: Any) -> np.ndarray:
        return self._left + (RIGHT - self._left) * scale.to_fractions(values)

    def _draw_axes(self, name: str, axis: _HorizontalAxis, bottom: float) -> Iterator[str]:
        left = self._left
        path = f"M{left:.1f} {TOP}V{bottom:.1f}H{RIGHT:.1f}"
        for tick in axis.ticks:
            [x] = self._to_x(axis.scale, [tick.value])
            path += f"M{x:.1f} {bottom:.1f}v{TICK_LENGTH}"
            if axis.has_rotated_labels:
                yield _draw_text(
                    tick.label, x + TICK_LENGTH, bottom + FONT_SIZE + TICK_LENGTH, "end", ROTATION_DEGREES
                )
            else:
                yield _draw_text(tick.label, x, bottom + LINE_HEIGHT, "middle")
        for tick in self._y_ticks:
            [y] = bottom - (bottom - TOP) * self._y_scale.to_fractions([tick.value])
            path += f"M{left:.1f} {y:.1f}h{-TICK_LENGTH}"
            yield _draw_text(tick.label, left - 2 * TICK_LENGTH, y + 0.35 * FONT_SIZE, "end")
        yield f'<path d="{path}" fill="none" stroke="black" stroke-width="0.8"/>'
        x_label = format_label(self._hyperparameters.display_names[name], MAX_AXIS_LABEL_LENGTH)
        yield _draw_text(x_label, (left + RIGHT) / 2, HEIGHT - FONT_SIZE / 2, "middle")
        y_label = format_label(self._metric_name, MAX_AXIS_LABEL_LENGTH)
        yield _draw_text(y_label, FONT_SIZE + 1, (TOP + bottom) / 2, "middle", 90)

    def _draw_points(self, axis: _HorizontalAxis, is_active: np.ndarray, bottom: float) -> Iterator[str]:
        """Yield the points of each style, the failed trials along the bottom, and a legend if it is needed."""
        coordinates = np.column_stack(
            [self._to_x(axis.scale, axis.x), bottom - (bottom - TOP) * self._y_fractions]
        )
        coordinates[self._is_failed, 1] = bottom - FONT_SIZE / 2
        series = [(style.label, style.color, np.array(indices)) for style, indices in self._groups.items()]
        series.append(("failed", FOREGROUND_COLOR, np.flatnonzero(self._is_failed)))
        series = [(label, color, indices[is_active[indices]]) for label, color, indices in series]
        series = [entry for entry in series if len(entry[2])]
        legend_width = sum(2 * FONT_SIZE + 0.8 * CHARACTER_WIDTH * len(label) for label, _, _ in series)
        legend_x = max(FONT_SIZE / 2, (WIDTH - legend_width) / 2)
        for label, color, indices in series:
            yield _draw_markers(coordinates[indices], color, is_cross=color == FOREGROUND_COLOR)
            if len(series) > 1:
                yield _draw_markers(
                    np.array([[legend_x, FONT_SIZE]]), color, is_cross=color == FOREGROUND_COLOR
                )
                text = _draw_text(label, legend_x + FONT_SIZE / 2 + 1, 1.3 * FONT_SIZE, "start")
                yield f'<g font-size="{0.9 * FONT_SIZE:g}">{text}</g>'
                legend_x += 2 * FONT_SIZE + 0.8 * CHARACTER_WIDTH * len(label)


def _build_option_axis(
    option_names: Sequence[Any], option_indices: np.ndarray, length: float
) -> _HorizontalAxis:
    """Return an axis of `length` points with evenly spaced options, which are sorted if they are numbers."""
    order = list(range(len(option_names)))
    if all(isinstance(name, Real | None) for name in option_names):
        order.sort(key=lambda index: -math.inf if option_names[index] is None else option_names[index])
    labels = [
        f"{name:.6g}" if isinstance(name, float) else format_label(str(name), MAX_OPTION_NAME_LENGTH)
        for name in (option_names[index] for index in order)
    ]
    positions = length * (np.arange(len(order)) + 0.5) / len(order)
    stride = find_tick_stride(positions, [CHARACTER_WIDTH * len(label) for label in labels])
    should_rotate = stride > 1
    if should_rotate:
        stride = find_tick_stride(positions, [FONT_SIZE] * len(labels))
    x = np.argsort(order)[option_indices] + np.random.default_rng(0).uniform(
        -JITTER, JITTER, len(option_indices)
    )
    ticks = [Tick(position, label) for position, label in enumerate(labels)][::stride]
    return _HorizontalAxis(Scale("linear", -0.5, len(order) - 0.5), ticks, x, should_rotate)


def _draw_text(text: str, x: float, y: float, anchor: str, degrees: float = 0) -> str:
    rotation = f' transform="rotate({-degrees} {x:.1f} {y:.1f})"' if degrees else ""
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{rotation}>{html.escape(text)}</text>'


def _draw_markers(coordinates: np.ndarray, color: str, is_cross: bool) -> str:
    """Return one path with a dot or a cross at each row of `coordinates`. Many dots are small, on a grid."""
    width = 1 if is_cross else 4.5
    if len(coordinates) > MAX_VECTOR_POINTS:
        coordinates = 2 * np.unique((coordinates / 2).round(), axis=0)
        width = min(width, 2)
    shape = "m-2.5 -2.5l5 5m0 -5l-5 5" if is_cross else "h0"
    path = "".join(f"M{x:g} {y:g}{shape}" for x, y in coordinates.round(1).tolist())
    return f'<path d="{path}" stroke="{color}" stroke-width="{width}" stroke-linecap="round" opacity="0.8"/>'
