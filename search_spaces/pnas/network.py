"""The torch network of a PNAS cell. Submodule names and their order are the keys of model files."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from search_spaces.networks.layers import NetworkSpec
from search_spaces.networks.modules import (
    CachedActivation,
    CellNetwork,
    DropRate,
    Operation,
    apply_drop_path,
    build_auxiliary_head,
    build_sequential,
)
from search_spaces.pnas.layout import INPUT_COUNT, Block, CellLayout, get_network_layout


class _Cell(nn.Module):
    """The instance `layout` of the cell with `blocks`."""

    def __init__(self, blocks: Sequence[Block], layout: CellLayout) -> None:
        super().__init__()
        self.wiring = [branch for block in blocks for branch in block]
        self.adapters = nn.ModuleDict(
            {str(source): Operation(adapter) for source, adapter in enumerate(layout.adapters) if adapter}
        )
        self.branches = nn.ModuleList(
            Operation(layout.make_branch_layers(source, operation)) for source, operation in self.wiring
        )

    def forward(
        self, older_input: CachedActivation, newer_input: CachedActivation, drop_rate: DropRate
    ) -> CachedActivation:
        """Return the concatenation of the blocks on `older_input` (source 0) and `newer_input` (source 1).

        Each branch but the identities is dropped with probability `drop_rate`.
        """
        values = [older_input, newer_input]
        for key, adapter in self.adapters.items():
            values[int(key)] = CachedActivation(adapter(values[int(key)]))
        terms = []
        for (source, operation), branch in zip(self.wiring, self.branches, strict=True):
            terms.append(apply_drop_path(branch(values[source]), None if operation == "id" else drop_rate))
            if len(terms) == 2:
                values.append(CachedActivation(terms.pop() + terms.pop()))
        return CachedActivation(torch.cat([value.tensor for value in values[INPUT_COUNT:]], dim=1))


class PNASNetwork(CellNetwork):
    """The PNAS network `spec` for the cell with `blocks`. `auxiliary` adds an auxiliary head."""

    def __init__(self, blocks: Sequence[Block], spec: NetworkSpec, auxiliary: bool) -> None:
        super().__init__()
        layout = get_network_layout(blocks, spec)
        self.position_count = layout.position_count
        self.auxiliary_position = layout.auxiliary_cell.position
        self.cell_positions = [cell.position for cell in layout.cells]
        self.stem = build_sequential(layout.stem)
        self.cells = nn.ModuleList(_Cell(blocks, cell) for cell in layout.cells)
        self.head = build_sequential(layout.head)
        self.auxiliary = (
            build_auxiliary_head(*layout.auxiliary_cell.output, spec.num_classes) if auxiliary else None
        )

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """Return the logits of `images`."""
        newer_input = CachedActivation(self.stem(images))
        older_input = newer_input
        auxiliary_features = newer_input
        cells = dict(zip(self.cell_positions, self.cells, strict=True))
        for position in range(self.position_count):
            if position in cells:
                drop_rate = self.compute_drop_rate(position, self.position_count)
                output = cells[position](older_input, newer_input, drop_rate)
            else:
                output = newer_input  # The output of a cell that was not built is never read.
            older_input = newer_input
            newer_input = output
            if position == self.auxiliary_position:
                auxiliary_features = output
        return self.compute_logits(newer_input.tensor, auxiliary_features.tensor)
