"""The torch network of a NAS-Bench-201 cell. Submodule names and their order are the keys of model files."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from search_spaces.nb201 import layout
from search_spaces.nb201.layout import OUTPUT_INDEX
from search_spaces.networks.cpu_kernels import pad_to_even_size
from search_spaces.networks.layers import STAGE_COUNT, NetworkSpec, downsample_size
from search_spaces.networks.modules import (
    CellNetwork,
    DropRate,
    apply_drop_path,
    build_auxiliary_head,
    build_sequential,
)


class _Cell(nn.Module):
    """One instance of the cell with `operations` on its edges and `width` channels."""

    def __init__(self, operations: Sequence[str], width: int) -> None:
        super().__init__()
        self.wiring = [
            (source, target, operation)
            for (source, target), operation in zip(layout.EDGES, operations, strict=True)
            if operation != "none"
        ]
        self.edges = nn.ModuleList(
            build_sequential(layout.make_operation_layers(operation, width))
            for _, _, operation in self.wiring
        )

    def forward(self, x: Tensor, drop_rate: DropRate) -> Tensor:
        """Apply the cell to `x`, dropping each edge but the skip connections with probability `drop_rate`."""
        nodes = {0: x}
        for (source, target, operation), edge in zip(self.wiring, self.edges, strict=True):
            term = edge(nodes[source] if source in nodes else torch.zeros_like(x))
            term = apply_drop_path(term, None if operation == "skip_connect" else drop_rate)
            nodes[target] = nodes[target] + term if target in nodes else term
        return nodes[OUTPUT_INDEX] if OUTPUT_INDEX in nodes else x * 0


class _Reduction(nn.Module):
    """The residual block between two stages, which doubles `width` and halves the resolution."""

    def __init__(self, width: int) -> None:
        super().__init__()
        layers = layout.make_reduction_layers(width)
        self.main = build_sequential(layers.main)
        self.shortcut = build_sequential(layers.shortcut)

    def forward(self, x: Tensor) -> Tensor:
        """Return the sum of both paths on `x`."""
        x = pad_to_even_size(x)  # The shortcut's pooling would drop an odd row or column.
        return self.main(x) + self.shortcut(x)


class NB201Network(CellNetwork):
    """The benchmark's network `spec` for a cell with `operations`. `auxiliary` adds an auxiliary head."""

    def __init__(self, operations: Sequence[str], spec: NetworkSpec, auxiliary: bool) -> None:
        super().__init__()
        self.cells_per_stage = spec.depth // STAGE_COUNT
        self.stem = build_sequential(layout.make_stem_layers(spec))
        self.cells = nn.ModuleList(
            _Cell(operations, spec.width * 2 ** (index // self.cells_per_stage))
            for index in range(spec.depth)
        )
        self.reductions = nn.ModuleList([_Reduction(spec.width), _Reduction(2 * spec.width)])
        self.head = build_sequential(layout.make_head_layers(spec))
        self.auxiliary = (
            build_auxiliary_head(2 * spec.width, downsample_size(spec.image_size), spec.num_classes)
            if auxiliary
            else None
        )

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """Return the logits of `images`. The auxiliary head reads the second stage's output."""
        x = self.stem(images)
        auxiliary_features = x
        for index, cell in enumerate(self.cells):
            if index > 0 and index % self.cells_per_stage == 0:
                auxiliary_features = x
                x = self.reductions[index // self.cells_per_stage - 1](x)
            x = cell(x, self.compute_drop_rate(index, len(self.cells)))
        return self.compute_logits(x, auxiliary_features)
