"""The layers of a PNAS network, their cost and their activation sizes, computed without torch."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from search_spaces.networks.layers import (
    STAGE_COUNT,
    ActivationSizes,
    BatchNorm,
    Classifier,
    Conv,
    Cost,
    FactorizedReduction,
    Layers,
    NetworkSpec,
    Pooling,
    ReLU,
    Size,
    compute_cost,
    downsample_size,
    list_activation_sizes,
    make_conv,
    make_relu_conv_norm,
    measure_activations,
)

Branch = tuple[int, str]
"""A source index and the operation on it. Source 0 is the cell two back, 1 the previous cell, 2 + j block j."""
Block = tuple[Branch, Branch]
"""Two branches whose outputs are added."""

INPUT_COUNT = 2
"""The number of a cell's inputs, and so the source index of its first block."""
PAPER_OPERATIONS = ("sep3", "sep5", "sep7", "1x7-7x1", "dil3", "max", "avg", "id")
OPERATIONS = (*PAPER_OPERATIONS, "conv3")

PRESETS = {
    "proxy": NetworkSpec(depth=6, width=24),
    "cifar": NetworkSpec(depth=9, width=48),
    "mobile": NetworkSpec(
        depth=9, width=54, num_classes=1000, image_size=(224, 224), imagenet_stem_width=32, dropout=0.5
    ),
    "large": NetworkSpec(
        depth=12, width=216, num_classes=1000, image_size=(331, 331), imagenet_stem_width=96, dropout=0.5
    ),
}

_DISTINCT_BRANCHES = tuple(
    (source, operation) for source in range(INPUT_COUNT + 1) for operation in OPERATIONS
)
"""The branches whose layers differ. All blocks have one output shape, so source 2 represents every block."""


class FeatureMap(NamedTuple):
    """The shape of one image's activation."""

    channels: int
    size: Size


class CellLayout(NamedTuple):
    """One instance of the cell, at index `position` among the cells of a network."""

    position: int
    width: int
    stride: int
    inputs: tuple[FeatureMap, FeatureMap]
    adapters: tuple[Layers | None, Layers | None]
    """The layers that bring each input to the cell's width and resolution, or None for an unused input."""
    output: FeatureMap

    def get_source_map(self, source: int) -> FeatureMap:
        """Return the shape of the value `source` as the branches receive it, after any adapter."""
        channels = self.inputs[0].channels if source == 0 and not self.adapters[0] else self.width
        size = self.inputs[1].size if source < INPUT_COUNT else self.output.size
        return FeatureMap(channels, size)

    def make_branch_layers(self, source: int, operation: str) -> Layers:
        """Return the layers of `operation` on the value `source`. Only a branch on an input is strided."""
        stride = self.stride if source < INPUT_COUNT else 1
        return make_operation_layers(operation, self.get_source_map(source).channels, self.width, stride)


class NetworkLayout(NamedTuple):
    """The stem, the cells and the head of a network."""

    stem: Layers
    cells: tuple[CellLayout, ...]
    """Only the instances that reach the output. If the cell does not use input 1, that is every second one."""
    head: Layers
    position_count: int
    """The number of instances, including those that do not reach the output."""
    auxiliary_cell: CellLayout
    """The instance whose output the auxiliary head reads."""


class _LayoutKey(NamedTuple):
    """Everything that the layers outside the branches depend on."""

    block_count: int
    is_input_used: tuple[bool, bool]
    spec: NetworkSpec


class _CostTable(NamedTuple):
    """The cost of all layers but the branches, and of each of `_DISTINCT_BRANCHES` over the whole network."""

    fixed_cost: Cost
    branch_costs: dict[Branch, Cost]


class _ActivationTable(NamedTuple):
    """The activation sizes of all layers but the branches, and of each of `_DISTINCT_BRANCHES` in two parts."""

    fixed_sizes: ActivationSizes
    first_layer_sizes: dict[Branch, ActivationSizes]
    remaining_sizes: dict[Branch, ActivationSizes]


def make_operation_layers(operation: str, in_channels: int, out_channels: int, stride: int) -> Layers:
    """Return the layers of `operation` from `in_channels` to `out_channels` with `stride`."""
    match operation:
        case "sep3" | "sep5" | "sep7":
            kernel = int(operation[-1])
            first_layers = _make_separable_conv(in_channels, out_channels, kernel, stride)
            return first_layers + _make_separable_conv(out_channels, out_channels, kernel, 1)
        case "dil3":
            return _make_separable_conv(in_channels, out_channels, 3, stride, dilation=2)
        case "conv3":
            return make_relu_conv_norm(in_channels, out_channels, 3, stride)
        case "1x7-7x1":
            horizontal = Conv(in_channels, in_channels, kernel=(1, 7), stride=(1, stride), padding=(0, 3))
            vertical = Conv(in_channels, out_channels, kernel=(7, 1), stride=(stride, 1), padding=(3, 0))
            return ReLU(), horizontal, vertical, BatchNorm(out_channels)
        case "max" | "avg":
            pooling = Pooling("max" if operation == "max" else "avg", stride=stride)
            if in_channels == out_channels:
                return (pooling,)
            return pooling, make_conv(in_channels, out_channels), BatchNorm(out_channels)
    # The identity needs a projection where the shape changes.
    if in_channels == out_channels and stride == 1:
        return ()
    return make_relu_conv_norm(in_channels, out_channels, stride=stride)


def _make_separable_conv(
    in_channels: int, out_channels: int, kernel: int, stride: int, dilation: int = 1
) -> Layers:
    depthwise = make_conv(in_channels, in_channels, kernel, stride, dilation, groups=in_channels)
    return ReLU(), depthwise, make_conv(in_channels, out_channels), BatchNorm(out_channels)


def get_network_layout(blocks: Sequence[Block], spec: NetworkSpec) -> NetworkLayout:
    """Return the layout of the network `spec` for the cell with `blocks`."""
    return _build_layout(_make_layout_key(blocks, spec))


def _make_layout_key(blocks: Sequence[Block], spec: NetworkSpec) -> _LayoutKey:
    sources = {source for block in blocks for source, _ in block}
    return _LayoutKey(len(blocks), (0 in sources, 1 in sources), spec)


@lru_cache(maxsize=256)
def _build_layout(key: _LayoutKey) -> NetworkLayout:
    spec = key.spec
    if spec.imagenet_stem_width:
        stem_conv = Conv(spec.in_channels, spec.imagenet_stem_width, kernel=(3, 3), stride=(2, 2))
        stem_size = downsample_size((spec.image_size[0] - 2, spec.image_size[1] - 2))
    else:
        stem_conv = make_conv(spec.in_channels, 3 * spec.width, 3)
        stem_size = spec.image_size
    cells = _build_cell_layouts(key, FeatureMap(stem_conv.out_channels, stem_size))
    live_cells = tuple(cells if key.is_input_used[1] else cells[::-2][::-1])
    last_stage_start = len(cells) - spec.depth // STAGE_COUNT
    return NetworkLayout(
        stem=(stem_conv, BatchNorm(stem_conv.out_channels)),
        cells=live_cells,
        head=(ReLU(), Classifier(cells[-1].output.channels, spec.num_classes, spec.dropout)),
        position_count=len(cells),
        auxiliary_cell=[cell for cell in live_cells if cell.position < last_stage_start][-1],
    )


def _iterate_widths_and_strides(spec: NetworkSpec) -> Iterator[tuple[int, int]]:
    """Yield the width and the stride of each cell. The second and third stages start with a reduction cell."""
    if spec.imagenet_stem_width:
        yield spec.width // 4, 2
        yield spec.width // 2, 2
    for index in range(spec.depth):
        stage, index_in_stage = divmod(index, spec.depth // STAGE_COUNT)
        is_reduction = stage > 0 and index_in_stage == 0
        yield spec.width * 2**stage, 2 if is_reduction else 1


def _build_cell_layouts(key: _LayoutKey, stem_output: FeatureMap) -> list[CellLayout]:
    older_input = stem_output
    newer_input = stem_output
    cells: list[CellLayout] = []
    for position, (width, stride) in enumerate(_iterate_widths_and_strides(key.spec)):
        if not cells:
            older_adapter: Layers = ()
        elif cells[-1].stride == 2:
            older_adapter = (ReLU(), FactorizedReduction(older_input.channels, width), BatchNorm(width))
        else:
            older_adapter = make_relu_conv_norm(older_input.channels, width)
        adapters = (
            older_adapter if key.is_input_used[0] else None,
            make_relu_conv_norm(newer_input.channels, width) if key.is_input_used[1] else None,
        )
        output = FeatureMap(key.block_count * width, downsample_size(newer_input.size, stride))
        cells.append(CellLayout(position, width, stride, (older_input, newer_input), adapters, output))
        older_input = newer_input
        newer_input = output
    return cells


def compute_network_cost(blocks: Sequence[Block], spec: NetworkSpec) -> Cost:
    """Return the cost of the network `spec` for the cell with `blocks`."""
    fixed_cost, branch_costs = _build_cost_table(_make_layout_key(blocks, spec))
    params = fixed_cost.params
    multiply_adds = fixed_cost.multiply_adds
    for block in blocks:
        for source, operation in block:
            branch_cost = branch_costs[min(source, INPUT_COUNT), operation]
            params += branch_cost.params
            multiply_adds += branch_cost.multiply_adds
    return Cost(params, multiply_adds)


@lru_cache(maxsize=256)
def _build_cost_table(key: _LayoutKey) -> _CostTable:
    layout = _build_layout(key)
    fixed_cost = compute_cost(layout.stem, key.spec.image_size) + compute_cost(layout.head, (1, 1))
    branch_costs = dict.fromkeys(_DISTINCT_BRANCHES, Cost())
    for cell in layout.cells:
        for adapter, input_map in zip(cell.adapters, cell.inputs, strict=True):
            fixed_cost += compute_cost(adapter or (), input_map.size)
        for source, operation in _DISTINCT_BRANCHES:
            layers = cell.make_branch_layers(source, operation)
            branch_costs[source, operation] += compute_cost(layers, cell.get_source_map(source).size)
    return _CostTable(fixed_cost, branch_costs)


def compute_network_activations(blocks: Sequence[Block], spec: NetworkSpec) -> ActivationSizes:
    """Return the activation sizes of the network `spec` for the cell with `blocks`."""
    table = _build_activation_table(_make_layout_key(blocks, spec))
    total_sizes = table.fixed_sizes
    shared_sizes = {}
    for block in blocks:
        for source, operation in block:
            branch = (min(source, INPUT_COUNT), operation)
            total_sizes += table.remaining_sizes[branch]
            # Branches on the same source share the ReLU or the pooling that they start with.
            first_layer_name = operation if operation in ("max", "avg", "id") else "relu"
            shared_sizes[source, first_layer_name] = table.first_layer_sizes[branch]
    return sum(shared_sizes.values(), total_sizes)


@lru_cache(maxsize=256)
def _build_activation_table(key: _LayoutKey) -> _ActivationTable:
    layout = _build_layout(key)
    fixed_sizes = measure_activations((*layout.stem, ReLU()), key.spec.in_channels, key.spec.image_size)
    first_layer_sizes = dict.fromkeys(_DISTINCT_BRANCHES, ActivationSizes())
    remaining_sizes = dict.fromkeys(_DISTINCT_BRANCHES, ActivationSizes())
    for cell in layout.cells:
        fixed_sizes += measure_activations((ReLU(),), *cell.output)
        for adapter, input_map in zip(cell.adapters, cell.inputs, strict=True):
            # An adapter's first layer is the ReLU that is counted with the output that it reads.
            fixed_sizes = sum(list_activation_sizes(adapter or (), *input_map)[1:], fixed_sizes)
        for branch in _DISTINCT_BRANCHES:
            source, operation = branch
            source_map = cell.get_source_map(source)
            layer_sizes = list_activation_sizes(cell.make_branch_layers(source, operation), *source_map)
            if layer_sizes:
                first_layer_sizes[branch] += layer_sizes[0]
            if operation in ("max", "avg"):  # A pooling also keeps its input for the backward pass.
                first_layer_sizes[branch] += measure_activations((ReLU(),), *source_map)
            remaining_sizes[branch] = sum(layer_sizes[1:], remaining_sizes[branch])
    return _ActivationTable(fixed_sizes, first_layer_sizes, remaining_sizes)
