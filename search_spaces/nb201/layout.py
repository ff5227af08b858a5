"""The layers of a NAS-Bench-201 network and their cost, computed without torch."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from search_spaces.networks.layers import (
    STAGE_COUNT,
    ActivationSizes,
    BatchNorm,
    Classifier,
    Cost,
    Layers,
    Measure,
    NetworkSpec,
    Pooling,
    ReLU,
    downsample_size,
    make_conv,
    make_relu_conv_norm,
    measure_activations,
    measure_cost,
)

OPERATIONS = ("none", "skip_connect", "nor_conv_1x1", "nor_conv_3x3", "avg_pool_3x3")
EDGES = ((0, 1), (0, 2), (1, 2), (0, 3), (1, 3), (2, 3))
OUTPUT_INDEX = 3

# The benchmark trains the same network on both of its schedules.
PRESETS = {"proxy": NetworkSpec(depth=15, width=16), "cifar": NetworkSpec(depth=15, width=16)}


class ReductionLayers(NamedTuple):
    """The two paths of a residual block, whose outputs are added."""

    main: Layers
    shortcut: Layers


class _MeasureTable[Total](NamedTuple):
    """A measure of all layers but the cells, and of each operation on one edge of every cell."""

    fixed_total: Total
    operation_totals: dict[str, Total]


def make_operation_layers(operation: str, width: int) -> Layers:
    """Return the layers of `operation` on an edge with `width` channels."""
    if operation.startswith("nor_conv"):
        return make_relu_conv_norm(width, width, kernel=int(operation[-1]))
    return (Pooling("avg"),) if operation == "avg_pool_3x3" else ()


def make_stem_layers(spec: NetworkSpec) -> Layers:
    """Return the layers before the first cell of the network `spec`."""
    return make_conv(spec.in_channels, spec.width, 3), BatchNorm(spec.width)


def make_reduction_layers(width: int) -> ReductionLayers:
    """Return the residual block between two stages, which doubles `width` and halves the resolution."""
    main = make_relu_conv_norm(width, 2 * width, 3, stride=2) + make_relu_conv_norm(2 * width, 2 * width, 3)
    shortcut = (Pooling("avg", kernel=2, stride=2, padding=0), make_conv(width, 2 * width))
    return ReductionLayers(main, shortcut)


def make_head_layers(spec: NetworkSpec) -> Layers:
    """Return the layers after the last cell of the network `spec`."""
    return BatchNorm(4 * spec.width), ReLU(), Classifier(4 * spec.width, spec.num_classes)


def compute_network_cost(operations: Sequence[str], spec: NetworkSpec) -> Cost:
    """Return the cost of the network `spec` whose cell has `operations` on `EDGES`."""
    table = _build_measure_table(spec, measure_cost)
    return sum((table.operation_totals[operation] for operation in operations), table.fixed_total)


def compute_network_activations(operations: Sequence[str], spec: NetworkSpec) -> ActivationSizes:
    """Return the activation sizes of the network `spec` whose cell has `operations` on `EDGES`."""
    table = _build_measure_table(spec, measure_activations)
    return sum((table.operation_totals[operation] for operation in operations), table.fixed_total)


@lru_cache(maxsize=64)
def _build_measure_table(spec: NetworkSpec, measure: Measure) -> _MeasureTable:
    size = spec.image_size
    fixed_total = measure(make_stem_layers(spec), spec.in_channels, size)
    operation_totals = dict.fromkeys(OPERATIONS, measure((), 0, size))
    for stage in range(STAGE_COUNT):
        width = spec.width * 2**stage
        for operation in OPERATIONS:
            layers = make_operation_layers(operation, width) * (spec.depth // STAGE_COUNT)
            operation_totals[operation] += measure(layers, width, size)
        if stage < STAGE_COUNT - 1:
            size = downsample_size(size)
            padded_input_size = (2 * size[0], 2 * size[1])
            for path in make_reduction_layers(width):
                fixed_total += measure(path, width, padded_input_size)
    fixed_total += measure(make_head_layers(spec), width, size)
    return _MeasureTable(fixed_total, operation_totals)
