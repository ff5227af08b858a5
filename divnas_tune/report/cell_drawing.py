"""The drawing of a cell's graph as labeled boxes and arrows, with its inputs at the top."""

from collections.abc import Hashable
from itertools import pairwise
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path

from divnas_tune.report.model_diagram import build_model_diagram
from divnas_tune.report.plotting import format_label
from search_spaces import Cell, ModelCell, PNASCell
from search_spaces.graph import get_graph
from search_spaces.space import BuiltinCell

MAX_DRAWN_NODES = 200
"""A larger graph could not be read, and is not drawn."""
MAX_LINE_LENGTH = 48
OPERATION_COLOR = "#fbe3d0"
STRUCTURAL_NODE_COLOR = "#e8eaed"
EDGE_COLOR = "#52606d"
# All lengths are in points.
FONT_SIZE = 9
CHARACTER_WIDTH = 0.62 * FONT_SIZE
LINE_HEIGHT = 1.25 * FONT_SIZE
BOX_PADDING = 3
COLUMN_GAP = 10
MIN_ROW_GAP = 15
MAX_ROW_GAP = 34
_PNAS_LABELS = {"conv7": "1x7\n7x1", "max3": "max", "avg3": "avg"}
_STRUCTURAL_LABELS = {
    "add": "+",
    "concat": "concat",
    "input": "input",
    "input0": "input 0",
    "input1": "input 1",
    "output": "output",
}


class _DummyNode(NamedTuple):
    """The point at which the edge from `source` to `target` crosses a layer."""

    source: Hashable
    target: Hashable
    layer_index: int


class _GraphLayout(NamedTuple):
    """The geometry of a drawing."""

    centers: dict[Hashable, np.ndarray]
    """The (x, y) coordinates of each node, including the dummy nodes."""
    sizes: dict[Hashable, np.ndarray]
    """The (width, height) of each node."""
    routes: list[list[Hashable]]
    """For each edge, its source, its dummy nodes and its target."""


def build_diagram(cell: Cell) -> nx.DiGraph | None:
    """Return the graph of `cell` as `draw_diagram` reads it, or None if it has none that could be read."""
    if isinstance(cell, ModelCell):
        diagram = build_model_diagram(cell)
    else:
        diagram = get_graph(cell).to_networkx()
        for _, attributes in diagram.nodes(data=True):
            is_structural = attributes.get("op") in _STRUCTURAL_LABELS
            attributes.update(lines=_list_label_lines(cell, attributes), is_structural=is_structural)
    return diagram if diagram is not None and len(diagram) <= MAX_DRAWN_NODES else None


def draw_diagram(axes: Axes, diagram: nx.DiGraph) -> None:
    """Draw `diagram` on `axes`, and fit the figure's size to it.

    Each node has the `lines` of its label, and `is_structural` if it only connects others.
    """
    labels = {
        node: [format_label(line, MAX_LINE_LENGTH) for line in lines] or [""]
        for node, lines in diagram.nodes(data="lines")
    }
    layout = _compute_layered_layout(diagram, labels)
    for node, lines in labels.items():
        size = layout.sizes[node]
        color = STRUCTURAL_NODE_COLOR if diagram.nodes[node]["is_structural"] else OPERATION_COLOR
        box_style: dict[str, Any] = {
            "boxstyle": "round,pad=0,rounding_size=3",
            "fc": color,
            "ec": EDGE_COLOR,
            "lw": 0.6,
        }
        axes.add_artist(FancyBboxPatch(tuple(layout.centers[node] - size / 2), *size, zorder=2, **box_style))
        x, y = layout.centers[node]
        axes.text(
            x,
            y,
            "\n".join(lines),
            ha="center",
            va="center_baseline" if len(lines) == 1 else "center",
            fontsize=FONT_SIZE,
        )
    for route in layout.routes:
        arrow_style: dict[str, Any] = {
            "arrowstyle": "-|>",
            "mutation_scale": 10,
            "color": EDGE_COLOR,
            "lw": 0.9,
        }
        axes.add_artist(FancyArrowPatch(path=_trace_route(layout, route), zorder=1, **arrow_style))
    centers = np.array(list(layout.centers.values()))
    half_sizes = np.array([layout.sizes[node] for node in layout.centers]) / 2 + BOX_PADDING
    lower, upper = (centers - half_sizes).min(axis=0), (centers + half_sizes).max(axis=0)
    axes.set(xlim=(lower[0], upper[0]), ylim=(lower[1], upper[1]))
    axes.set_axis_off()
    figure: Any = axes.get_figure(root=True)
    figure.set_layout_engine("none")
    figure.set_size_inches((upper - lower) / 72)
    axes.set_position((0, 0, 1, 1))


def _list_label_lines(cell: Cell, attributes: dict[str, Any]) -> list[str]:
    """Return at most two lines of label for the node of `cell` that has `attributes`."""
    operation = attributes.get("op")
    if isinstance(cell, BuiltinCell):
        label = _STRUCTURAL_LABELS.get(str(operation), f"{operation}{attributes.get('kernel') or ''}")
        return (_PNAS_LABELS.get(label, label) if isinstance(cell, PNASCell) else label).split("\n")
    lines = [value for value in attributes.values() if isinstance(value, str)]
    lines += [f"{name}={value:g}" for name, value in attributes.items() if not isinstance(value, str)]
    return lines[:2]


def _trace_route(layout: _GraphLayout, route: list[Hashable]) -> Path:
    """Return the path from the edge of the first box of `route`, past its dummy nodes, to the edge of the last."""
    source, *dummy_nodes, target = route
    direction = np.array([0, 1 if layout.centers[target][1] > layout.centers[source][1] else -1])

    def get_port(node: Hashable, neighbor: Hashable, sign: int) -> np.ndarray:
        """Return the point on the top or bottom of `node` that is shifted toward `neighbor`."""
        center, size = layout.centers[node], layout.sizes[node]
        max_shift = 0.3 * size[0]
        shift = np.clip(0.4 * (layout.centers[neighbor][0] - center[0]), -max_shift, max_shift)
        return center + sign * direction * size / 2 + (shift, 0)

    points = [get_port(source, route[1], 1)]
    for node in dummy_nodes:
        points += [layout.centers[node] + sign * direction * layout.sizes[node] / 2 for sign in (-1, 1)]
    return Path([*points, get_port(target, route[-2], -1)])


def _assign_layers(graph: nx.DiGraph) -> list[list[Hashable]]:
    """Return the nodes of `graph` by their depth. An edge that closes a cycle does not count."""
    order = {node: index for index, node in enumerate(reversed(list(nx.dfs_postorder_nodes(graph))))}
    acyclic_graph = nx.subgraph_view(graph, filter_edge=lambda source, target: order[source] < order[target])
    return list(map(list, nx.topological_generations(acyclic_graph)))


def _compute_layered_layout(graph: nx.DiGraph, labels: dict[Hashable, list[str]]) -> _GraphLayout:
    """Return a Sugiyama-style layout of `graph` for its `labels`, with a dummy node where an edge crosses a layer."""
    layers = _assign_layers(graph)
    layer_indices = {node: index for index, layer in enumerate(layers) for node in layer}
    sizes = {
        node: np.array([CHARACTER_WIDTH * max(map(len, lines)), LINE_HEIGHT * len(lines)]) + 2 * BOX_PADDING
        for node, lines in labels.items()
    }
    # Equal columns keep the edges straight that pass several boxes.
    column_width = max(size[0] for size in sizes.values())
    heights = [max(sizes[node][1] for node in layer) for layer in layers]
    routes: list[list[Hashable]] = []
    for source, target in graph.edges:
        if source == target:
            continue
        step = 1 if layer_indices[target] > layer_indices[source] else -1
        crossed_layers = range(layer_indices[source] + step, layer_indices[target], step)
        dummy_nodes = [_DummyNode(source, target, index) for index in crossed_layers]
        routes.append([source, *dummy_nodes, target])
        for dummy_node in dummy_nodes:
            layers[dummy_node.layer_index].append(dummy_node)
            sizes[dummy_node] = np.array([0, heights[dummy_node.layer_index]])
    routed_graph = nx.Graph(segment for route in routes for segment in pairwise(route))
    routed_graph.add_nodes_from(graph)

    x_coordinates = dict.fromkeys(routed_graph, 0.0)
    # The barycenter heuristic, swept down and up four times, removes most edge crossings.
    for layer in (layers + layers[::-1]) * 4:
        layer.sort(
            key=lambda node: np.mean([x_coordinates[neighbor] for neighbor in routed_graph[node]] or [0])
        )
        is_box = np.array([node in graph for node in layer])
        widths = COLUMN_GAP + column_width * is_box
        offsets = widths.cumsum() - widths / 2
        x_coordinates.update(zip(layer, offsets - offsets[is_box].mean(), strict=True))

    centers = {}
    top = 0.0
    for layer, height in zip(layers, heights, strict=True):
        # Edges that run far sideways need a wider gap for their arrowheads to be seen.
        shifts = [
            abs(x_coordinates[node] - x_coordinates[neighbor])
            for node in layer
            for neighbor in routed_graph[node]
            if neighbor in centers
        ]
        top -= np.clip(0.25 * max(shifts, default=0), MIN_ROW_GAP, MAX_ROW_GAP)
        centers.update({node: np.array([x_coordinates[node], top - height / 2]) for node in layer})
        top -= height
    return _GraphLayout(centers, sizes, routes)
