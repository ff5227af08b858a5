"""The compact macro-architecture, which spends most of its compute cost in the cells' operations.

A stem downsamples the image by the stride, and three stages follow. Before the second and the third, a convolution
doubles the width and a pooling halves the resolution. Cells keep the width, so they need no adapters: a cell that
ends in several values returns their sum. Any cell with a `Wiring` can be used.

On the feature map of a pretrained backbone, the "head" preset has a 1x1 convolution and one stage, and the "linear"
preset only the classifier.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from search_spaces.graph import ADD_NODE, OUTPUT_NODE, Graph, make_node, make_operation_node
from search_spaces.networks.layers import (
    STAGE_COUNT,
    ActivationSizes,
    BatchNorm,
    Classifier,
    Cost,
    Layer,
    Layers,
    Measure,
    NetworkSpec,
    Pooling,
    ReLU,
    Size,
    downsample_size,
    make_conv,
    make_relu_conv_norm,
    measure_activations,
    measure_cost,
)
from search_spaces.pnas import layout as pnas_layout
from search_spaces.pnas.cell import OPERATION_NODES
from search_spaces.space import BuiltinCell, Wiring

PRESET = NetworkSpec(depth=3, width=32, stride=2)
HEAD_PRESET = NetworkSpec(depth=1, width=128, stride=1, stage_count=1)
LINEAR_PRESET = NetworkSpec(depth=0, width=0, stride=1, stage_count=0)
PRESETS = {"compact": PRESET, "head": HEAD_PRESET, "linear": LINEAR_PRESET}
MIN_STEM_WIDTH = 8
_OPERATION_NODES = {**OPERATION_NODES, "conv1": make_operation_node("conv", 1)}
_DOWNSAMPLING_POOL = Pooling("max", kernel=2, stride=2, padding=0, ceil_mode=True)


class BaselineCell(BuiltinCell):
    """A single 3x3 convolution, with the string "plain". Its compact network is the baseline CNN."""

    __slots__ = ()

    def __init__(self) -> None:
        self._string = "plain"

    def build_tuple_graph(self) -> Graph:
        """Return the graph of the input and the convolution."""
        return Graph((make_node(op="input1"), make_operation_node("conv", 3)), ((0, 1),))

    def get_wiring(self) -> Wiring:
        """Return the wiring of one convolution on the previous cell's output."""
        return (((1, "conv3"),),)

    def params(self) -> int:
        """Return the parameter count of the network with the "compact" preset."""
        return compute_network_cost(self.get_wiring(), PRESET).params


BASELINE_CELL = BaselineCell()


class CanonicalCell(BuiltinCell):
    """A compact network's cell whose `wiring` has one operation or a sum of identities as each value.

    `canonicalize_wiring` returns such wirings.
    """

    __slots__ = ("_wiring",)

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self._string = str(wiring)

    def build_tuple_graph(self) -> Graph:
        """Return the graph of the used inputs, the operations and the sums. A repeated summand has parallel edges."""
        used_inputs = sorted({source for terms in self._wiring for source, _ in terms if source < 2})
        nodes = [make_node(op=f"input{source}") for source in used_inputs]
        node_indices = {source: index for index, source in enumerate(used_inputs)}
        edges = []
        for value, terms in enumerate(self._wiring, start=2):
            node_indices[value] = len(nodes)
            edges += [(node_indices[source], len(nodes)) for source, _ in terms]
            operation = terms[0][1]
            nodes.append(ADD_NODE if operation == "id" else _OPERATION_NODES[operation])
        return Graph((*nodes[:-1], OUTPUT_NODE), tuple(edges))

    def get_wiring(self) -> Wiring:
        """Return the canonical wiring."""
        return self._wiring

    def params(self) -> int:
        """Return the parameter count of the network with the "compact" preset."""
        return compute_network_cost(self._wiring, PRESET).params


class Stage(NamedTuple):
    """The layers before a stage's first cell, and the channel count and resolution of its cells."""

    entry_layers: Layers
    width: int
    size: Size


def make_operation_layers(operation: str, width: int) -> Layers:
    """Return the layers of `operation`, a PNAS operation or "conv1", with `width` channels and stride 1."""
    if operation == "conv1":
        return make_relu_conv_norm(width, width)
    return pnas_layout.make_operation_layers(operation, width, width, 1)


def iterate_stages(spec: NetworkSpec) -> Iterator[Stage]:
    """Yield the stages of the network `spec`. The first stage's entry layers are the stem."""
    width = spec.width
    size = downsample_size(spec.image_size, spec.stride or 1)
    if spec.stage_count:
        yield Stage(_make_stem_layers(spec), width, size)
    for _ in range(1, spec.stage_count):
        entry_layers = (ReLU(), make_conv(width, 2 * width, 3), _DOWNSAMPLING_POOL, BatchNorm(2 * width))
        width *= 2
        size = downsample_size(size)
        yield Stage(entry_layers, width, size)


def _make_stem_layers(spec: NetworkSpec) -> Layers:
    """Return the stem, which halves the resolution log2(stride) times.

    Only the last halving is a pooling, since a convolution before a pooling costs four times a strided one.
    """
    if spec.stage_count < STAGE_COUNT:
        return make_conv(spec.in_channels, spec.width), BatchNorm(spec.width)
    stride = spec.stride or 1
    layers: list[Layer] = []
    in_channels = spec.in_channels
    for remaining_halvings in range(stride.bit_length() - 2, 0, -1):
        out_channels = max(spec.width >> remaining_halvings, min(spec.width, MIN_STEM_WIDTH))
        layers += (make_conv(in_channels, out_channels, 3, stride=2), BatchNorm(out_channels), ReLU())
        in_channels = out_channels
    layers.append(make_conv(in_channels, spec.width, 3))
    if stride > 1:
        layers.append(_DOWNSAMPLING_POOL)
    return (*layers, BatchNorm(spec.width))


def make_head_layers(spec: NetworkSpec) -> Layers:
    """Return the layers after the last cell of the network `spec`.

    The batch normalization gives every cell's output the same scale, so one learning rate suits all classifiers.
    """
    if not spec.stage_count:
        return BatchNorm(spec.in_channels), Classifier(spec.in_channels, spec.num_classes)
    width = spec.width * 2 ** (spec.stage_count - 1)
    return BatchNorm(width), ReLU(), Classifier(width, spec.num_classes)


def list_output_indices(wiring: Wiring) -> list[int]:
    """Return the values of `wiring` whose sum is the output: those that no branch reads, or else the newer input."""
    sources = {source for terms in wiring for source, _ in terms}
    return [index for index in range(2, 2 + len(wiring)) if index not in sources] or [1]


def compute_network_cost(wiring: Wiring, spec: NetworkSpec) -> Cost:
    """Return the cost of the network `spec` for the cell with `wiring`."""
    return _measure_network(wiring, spec, measure_cost)


def compute_network_activations(wiring: Wiring, spec: NetworkSpec) -> ActivationSizes:
    """Return the activation sizes of the network `spec` for the cell with `wiring`."""
    return _measure_network(wiring, spec, measure_activations)


def _measure_network(wiring: Wiring, spec: NetworkSpec, measure: Measure) -> Any:
    operations = [operation for terms in wiring for _, operation in terms] if spec.depth else []
    totals = (_measure_operation(operation, spec, measure) for operation in operations)
    return sum(totals, _measure_fixed_layers(spec, measure))


@lru_cache(maxsize=256)
def _measure_fixed_layers(spec: NetworkSpec, measure: Measure) -> Any:
    """Apply `measure` to all layers outside the cells."""
    entry_layers = (layer for stage in iterate_stages(spec) for layer in stage.entry_layers)
    return measure((*entry_layers, *make_head_layers(spec)), spec.in_channels, spec.image_size)


@lru_cache(maxsize=2048)
def _measure_operation(operation: str, spec: NetworkSpec, measure: Measure) -> Any:
    """Apply `measure` to one instance of `operation` in every cell."""
    cells_per_stage = spec.depth // spec.stage_count
    first_total, *other_totals = (
        measure(make_operation_layers(operation, stage.width) * cells_per_stage, stage.width, stage.size)
        for stage in iterate_stages(spec)
    )
    return sum(other_totals, first_total)
