"""The torch network of the compact macro-architecture. Submodule names and their order are the keys of model files."""

from functools import reduce
from operator import add

import torch
from torch import Tensor, nn

from search_spaces.networks import compact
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
from search_spaces.space import Wiring


class _Cell(nn.Module):
    """One instance of the cell with `wiring` and `width` channels."""

    def __init__(self, wiring: Wiring, width: int) -> None:
        super().__init__()
        self.wiring = wiring
        self.output_indices = compact.list_output_indices(wiring)
        self.branches = nn.ModuleList(
            Operation(compact.make_operation_layers(operation, width))
            for terms in wiring
            for _, operation in terms
        )

    def forward(
        self, older_input: CachedActivation, newer_input: CachedActivation, drop_rate: DropRate
    ) -> CachedActivation:
        """Return the sum of the values that no branch reads, computed from `older_input` and `newer_input`.

        Each branch but the identities is dropped with probability `drop_rate`.
        """
        values = [older_input, newer_input]
        branches = iter(self.branches)
        for terms in self.wiring:
            branch_outputs = [
                apply_drop_path(next(branches)(values[source]), None if operation == "id" else drop_rate)
                for source, operation in terms
            ]
            values.append(CachedActivation(reduce(add, branch_outputs)))
        return CachedActivation(reduce(add, [values[index].tensor for index in self.output_indices]))


class CompactNetwork(CellNetwork):
    """The compact network `spec` for the cell with `wiring`. `auxiliary` adds an auxiliary head."""

    def __init__(self, wiring: Wiring, spec: NetworkSpec, auxiliary: bool) -> None:
        super().__init__()
        stages = list(compact.iterate_stages(spec))
        self.cells_per_stage = spec.depth // max(len(stages), 1)
        self.entries = nn.ModuleList(build_sequential(stage.entry_layers) for stage in stages)
        self.cells = nn.ModuleList(
            _Cell(wiring, stage.width) for stage in stages for _ in range(self.cells_per_stage)
        )
        self.head = build_sequential(compact.make_head_layers(spec))
        convolutions = [module for module in self.modules() if isinstance(module, nn.Conv2d)]
        for convolution in convolutions[1:]:
            _initialize_as_identity(convolution)
        self.auxiliary = None
        if auxiliary:
            if len(stages) < 2:
                raise ValueError("a network on a backbone has no auxiliary head; set auxiliary_weight to 0")
            self.auxiliary = build_auxiliary_head(stages[-2].width, stages[-2].size, spec.num_classes)

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """Return the logits of `images`. The auxiliary head reads the second stage's output."""
        newer_input = CachedActivation(images)
        older_input = newer_input
        auxiliary_features = newer_input
        for index, cell in enumerate(self.cells):
            if index % self.cells_per_stage == 0:
                auxiliary_features = newer_input
                newer_input = CachedActivation(
                    self.entries[index // self.cells_per_stage](newer_input.tensor)
                )
                older_input = newer_input  # A stage's first cell has the entry's output as both inputs.
            output = cell(older_input, newer_input, self.compute_drop_rate(index, len(self.cells)))
            older_input = newer_input
            newer_input = output
        return self.compute_logits(newer_input.tensor, auxiliary_features.tensor)


@torch.no_grad()
def _initialize_as_identity(convolution: nn.Conv2d) -> None:
    """Apply Dirac initialization to the first filters, so that a deep network starts out like a shallow one."""
    if convolution.groups == 1:
        filter_count = min(convolution.in_channels, convolution.out_channels)
        height, width = convolution.kernel_size
        convolution.weight[:filter_count] = 0
        convolution.weight[:filter_count, :filter_count, height // 2, width // 2] = torch.eye(filter_count)
