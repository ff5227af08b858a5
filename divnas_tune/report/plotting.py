"""Rendering of matplotlib figures as SVG images, and the drawing functions that the figures share."""

import base64
import io
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from divnas_tune.report.scales import FONT_SIZE, Scale, clip_values

FIGURE_SIZE = (4.8, 3.5)
"""In inches."""
MIN_AXIS_LENGTHS = {"x": 250, "y": 160}
"""The lengths in points that the axes have at least, once the labels and the legend have taken their space."""
MAX_VECTOR_POINTS = 400
"""A scatter plot with more points is rasterized."""
MAX_AXIS_LABEL_LENGTH = 40
FONT_FAMILIES = ["DejaVu Sans", "Verdana"]
_STYLE = {
    "svg.fonttype": "none",  # The browser has fonts for every script.
    "svg.hashsalt": "divnas",
    "text.parse_math": False,
    "font.sans-serif": FONT_FAMILIES,
    "font.size": FONT_SIZE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 9,
}


def render_figure(plot: Callable[..., None], *arguments: Any) -> str:
    """Call `plot(axes, *arguments)` on a new figure, and return the figure as the data URI of an SVG image."""
    buffer = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=FIGURE_SIZE, layout="constrained")
        axes = figure.add_subplot()
        plot(axes, *arguments)
        legend_handles, _ = axes.get_legend_handles_labels()
        if len(legend_handles) > 1:
            column_count = 6 if figure.get_figwidth() > FIGURE_SIZE[0] else 3
            figure.legend(loc="outside upper center", ncols=column_count, handletextpad=0.5, columnspacing=1)
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(buffer, format="svg", dpi=200, metadata=metadata)
    return encode_svg(buffer.getvalue())


def encode_svg(svg: bytes) -> str:
    """Return the data URI of the image `svg`."""
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"


def plot_points(axes: Axes, x: Any, y: Any, **style: Any) -> None:
    """Draw a scatter plot. Many points are drawn small, faint and rasterized, which keeps the file small."""
    default_style: dict[str, Any] = {"s": 20, "alpha": 0.8, "linewidths": 0, "rasterized": False}
    if len(x) > MAX_VECTOR_POINTS:
        default_style.update(s=5, alpha=0.4, rasterized=True)
    axes.scatter(clip_values(x), clip_values(y), **(default_style | style))


def configure_axis(axes: Axes, axis_name: str, scale: Scale, label: str) -> None:
    """Give the axis `axis_name`, "x" or "y", its `scale`, that scale's ticks and `label`."""
    options = {"linthresh": scale.linear_threshold} if scale.name == "symlog" else {}
    getattr(axes, f"set_{axis_name}scale")(scale.name, **options)
    axis = axes.xaxis if axis_name == "x" else axes.yaxis
    ticks = scale.list_ticks(MIN_AXIS_LENGTHS[axis_name], is_horizontal=axis_name == "x")
    axis.set_ticks([tick.value for tick in ticks], [tick.label for tick in ticks])
    axis.set_minor_locator(NullLocator())
    axis.set_label_text(format_label(label, MAX_AXIS_LABEL_LENGTH))
    getattr(axes, f"set_{axis_name}lim")(scale.low, scale.high)


def format_label(text: str, max_length: int) -> str:
    """Return `text` shortened in the middle to `max_length`, and without the characters that invalidate an SVG."""
    if len(text) > max_length:
        text = f"{text[: max_length // 2]}…{text[len(text) - (max_length - 1) // 2 :]}"
    return "".join(character if character.isprintable() else " " for character in text)
