"""PNAS cells: up to five blocks, each the sum of two operations on the cell's inputs or on earlier blocks."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import combinations_with_replacement, groupby, permutations, product
from typing import Any

import numpy as np

from search_spaces.graph import ADD_NODE, Edge, Graph, make_node, make_operation_node
from search_spaces.migrations import migrate_state
from search_spaces.networks.layers import Cost, NetworkSpec
from search_spaces.pnas import layout
from search_spaces.pnas.layout import INPUT_COUNT, OPERATIONS, PAPER_OPERATIONS, Block
from search_spaces.space import (
    BuiltinCell,
    Space,
    Wiring,
    describe_unknown_operation,
    make_parse_error,
    normalize_cell_string,
)

MAX_BLOCKS = 5

OPERATION_NODES = {
    "sep3": make_operation_node("sep", 3),
    "sep5": make_operation_node("sep", 5),
    "sep7": make_operation_node("sep", 7),
    "1x7-7x1": make_operation_node("conv", 7),
    "dil3": make_operation_node("dil", 3, padding=2),
    "max": make_operation_node("max", 3),
    "avg": make_operation_node("avg", 3),
    "id": make_operation_node("id"),
    "conv3": make_operation_node("conv", 3),
}
_INPUT_NODES = (make_node(op="input0"), make_node(op="input1"))
_CONCAT_NODES = [make_node(op="concat", channels=block_count) for block_count in range(MAX_BLOCKS + 1)]
_SPACE_PATTERN = re.compile(r"PNASSpace\(max_blocks=(\d)(?:, operations=\['(.+)'\])?\)")
_BLOCK_PATTERN = re.compile(r"([\w-]+)\(([0-9]{1,3})\)\+([\w-]+)\(([0-9]{1,3})\)")


class PNASCell(BuiltinCell):
    """A cell whose `blocks` are in canonical order. Each block is two (source index, operation) branches."""

    __slots__ = ("blocks",)

    def __init__(self, blocks: Iterable[Block]) -> None:
        blocks = tuple(blocks)
        if not 1 <= len(blocks) <= MAX_BLOCKS:
            raise ValueError(f"it has {len(blocks)} blocks, not 1 to {MAX_BLOCKS}")
        for index, block in enumerate(blocks):
            for source, operation in block:
                if operation not in OPERATION_NODES:
                    raise ValueError(describe_unknown_operation(operation, OPERATIONS))
                if not 0 <= source < index + INPUT_COUNT:
                    raise ValueError(
                        f"block {index + 1} reads input {source}, but only 0 to {index + 1} exist"
                    )
        self.blocks = _canonicalize_blocks(blocks)
        self._string = "|".join(
            [
                f"{left_operation}({left_source})+{right_operation}({right_source})"
                for (left_source, left_operation), (right_source, right_operation) in self.blocks
            ]
        )

    def build_tuple_graph(self) -> Graph:
        """Return the graph of the used inputs, two operations and a sum for each block, and the concatenation."""
        used_inputs = sorted({source for block in self.blocks for source, _ in block if source < INPUT_COUNT})
        nodes = [_INPUT_NODES[source] for source in used_inputs]
        node_indices = {source: index for index, source in enumerate(used_inputs)}
        concat_index = len(nodes) + 3 * len(self.blocks)
        edges: list[Edge] = []
        for value, block in enumerate(self.blocks, start=INPUT_COUNT):
            (left_source, left_operation), (right_source, right_operation) = block
            left_index = len(nodes)
            right_index = left_index + 1
            add_index = left_index + 2
            node_indices[value] = add_index
            nodes += (OPERATION_NODES[left_operation], OPERATION_NODES[right_operation], ADD_NODE)
            edges += (
                (node_indices[left_source], left_index),
                (node_indices[right_source], right_index),
                (left_index, add_index),
                (right_index, add_index),
                (add_index, concat_index),
            )
        return Graph((*nodes, _CONCAT_NODES[len(self.blocks)]), tuple(edges))

    def get_wiring(self) -> Wiring:
        """Return the blocks, which already have the form of a `Wiring`."""
        return self.blocks

    def compute_cost(self, spec: NetworkSpec) -> Cost:
        """Return the cost of the PNAS network for this cell and `spec`."""
        return layout.compute_network_cost(self.blocks, spec)

    def params(self) -> int:
        """Return the parameter count of the network with the "cifar" preset."""
        return self.compute_cost(layout.PRESETS["cifar"]).params


def _canonicalize_blocks(blocks: Sequence[Block]) -> tuple[Block, ...]:
    """Sort `blocks` by depth and expression. Among blocks that share both, choose the smallest permutation."""
    # A value's sort key is its depth, followed by its expression in terms of the keys of its sources.
    keys: list[tuple] = [(0, 0), (0, 1)]
    for (left_source, left_operation), (right_source, right_operation) in blocks:
        left = (keys[left_source], left_operation)
        right = (keys[right_source], right_operation)
        depth = max(keys[left_source][0], keys[right_source][0]) + 1
        keys.append((depth, left, right) if left <= right else (depth, right, left))
    order = sorted(range(INPUT_COUNT, len(keys)), key=keys.__getitem__)
    if len(set(keys)) == len(keys):
        return _reorder_blocks(blocks, order)
    # Blocks with equal keys have separate weights, so it still matters which of them a later block reads.
    group_orders = [permutations(group) for _, group in groupby(order, key=keys.__getitem__)]
    return min(
        _reorder_blocks(blocks, [value for group in groups for value in group])
        for groups in product(*group_orders)
    )


def _reorder_blocks(blocks: Sequence[Block], order: Sequence[int]) -> tuple[Block, ...]:
    """Return `blocks` in the `order` of their value indices, with renumbered sources and sorted branches."""
    new_indices = {0: 0, 1: 1}
    reordered_blocks = []
    for value in order:
        (left_source, left_operation), (right_source, right_operation) = blocks[value - INPUT_COUNT]
        left = (new_indices[left_source], left_operation)
        right = (new_indices[right_source], right_operation)
        reordered_blocks.append((left, right) if left <= right else (right, left))
        new_indices[value] = len(new_indices)
    return tuple(reordered_blocks)


@cache
def _list_possible_blocks(block_index: int, operations: tuple[str, ...]) -> tuple[Block, ...]:
    branches = product(range(block_index + INPUT_COUNT), operations)
    return tuple(combinations_with_replacement(branches, 2))


class PNASSpace(Space):
    """The cells of 1 to `max_blocks` blocks. A cell's level is its number of blocks.

    `operations` defaults to the paper's eight. It may hold any of those, and the dense convolution "conv3".
    """

    def __init__(self, *, max_blocks: int = MAX_BLOCKS, operations: Iterable[str] = PAPER_OPERATIONS) -> None:
        if max_blocks not in range(1, MAX_BLOCKS + 1):
            raise ValueError(f"max_blocks must be an integer from 1 to {MAX_BLOCKS}, got {max_blocks!r}")
        self.levels = int(max_blocks)
        self.max_blocks = int(max_blocks)
        requested_operations = []
        if isinstance(operations, Iterable) and not isinstance(operations, str):
            requested_operations = list(operations)
        if not requested_operations:
            raise ValueError(f"operations must be a list such as ['conv3', 'max', 'id'], got {operations!r}")
        for operation in requested_operations:
            if operation not in OPERATIONS:
                raise ValueError(describe_unknown_operation(operation, OPERATIONS))
        self.operations = tuple(operation for operation in OPERATIONS if operation in requested_operations)

    @classmethod
    def from_repr(cls, space_repr: str) -> "PNASSpace | None":
        """Return the space whose `repr` is `space_repr`, or None if that is not the `repr` of a `PNASSpace`."""
        match = _SPACE_PATTERN.fullmatch(space_repr)
        if not match:
            return None
        operations = match[2].split("', '") if match[2] else PAPER_OPERATIONS
        return cls(max_blocks=int(match[1]), operations=operations)

    def sample(self, rng: np.random.Generator) -> PNASCell:
        """Return a cell of `max_blocks` blocks, each sampled uniformly with `rng`."""
        return PNASCell([self._sample_block(index, rng) for index in range(self.max_blocks)])

    def parse(self, text: str) -> PNASCell:
        """Return the cell of `text`, such as "max(0)+sep5(0)|sep3(1)+id(2)"."""
        block_strings = normalize_cell_string(text).split("|")
        try:
            blocks = [self._parse_block(block_string) for block_string in block_strings]
            if len(blocks) > self.max_blocks:
                raise ValueError(f"it has {len(blocks)} blocks and the limit is {self.max_blocks}")
            return PNASCell(blocks)
        except ValueError as error:
            raise make_parse_error(text, str(error), self._get_example_cell()) from None

    def mutate(self, cell: PNASCell, rng: np.random.Generator) -> PNASCell:
        """Change the operation or the source of one branch of `cell`, using `rng`."""
        while True:
            branch_draw, replacement_draw = rng.random(2).tolist()
            index, side = divmod(int(branch_draw * 2 * len(cell.blocks)), 2)
            source, operation = cell.blocks[index][side]
            replacements = [(source, new_operation) for new_operation in self.operations]
            replacements += [(new_source, operation) for new_source in range(index + INPUT_COUNT)]
            block = (replacements[int(replacement_draw * len(replacements))], cell.blocks[index][1 - side])
            child = PNASCell((*cell.blocks[:index], block, *cell.blocks[index + 1 :]))
            if child != cell:
                return child

    def level(self, cell: PNASCell) -> int:
        """Return the number of blocks of `cell`."""
        return len(cell.blocks)

    def roots(self) -> Sequence[PNASCell]:
        """Return every cell of one block."""
        return [PNASCell([block]) for block in _list_possible_blocks(0, self.operations)]

    def expand(self, cell: PNASCell) -> Sequence[PNASCell]:
        """Return the distinct cells that add one block to `cell`."""
        if len(cell.blocks) >= self.max_blocks:
            return []
        blocks = _list_possible_blocks(len(cell.blocks), self.operations)
        return list(dict.fromkeys(PNASCell((*cell.blocks, block)) for block in blocks))

    def grow(self, cell: PNASCell, rng: np.random.Generator) -> PNASCell:
        """Add a block that is sampled with `rng` to `cell`, unless it has `max_blocks` already."""
        if len(cell.blocks) >= self.max_blocks:
            return cell
        return PNASCell((*cell.blocks, self._sample_block(len(cell.blocks), rng)))

    def _sample_block(self, block_index: int, rng: np.random.Generator) -> Block:
        blocks = _list_possible_blocks(block_index, self.operations)
        return blocks[int(rng.random() * len(blocks))]

    def _parse_block(self, block_string: str) -> Block:
        match = _BLOCK_PATTERN.fullmatch(block_string)
        if not match:
            raise ValueError(f"{block_string[:40]!r} is not a block of the form op(input)+op(input)")
        left_operation, left_source, right_operation, right_source = match.groups()
        for operation in (left_operation, right_operation):
            if operation not in self.operations:
                raise ValueError(describe_unknown_operation(operation, self.operations))
        return (int(left_source), left_operation), (int(right_source), right_operation)

    def _get_example_cell(self) -> PNASCell:
        """Return a cell for error messages that uses only this space's operations."""
        if all(operation in self.operations for block in PNASNET5.blocks for _, operation in block):
            return PNASNET5
        return self.sample(np.random.default_rng(0))

    def __repr__(self) -> str:
        if self.operations == PAPER_OPERATIONS:
            return f"PNASSpace(max_blocks={self.max_blocks})"
        return f"PNASSpace(max_blocks={self.max_blocks}, operations={list(self.operations)})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrate_state("PNASSpace", state))


PNASNET5 = PNASCell(
    [
        ((0, "sep5"), (0, "max")),
        ((1, "sep7"), (1, "max")),
        ((1, "sep5"), (1, "sep3")),
        ((4, "sep3"), (1, "max")),
        ((0, "sep3"), (1, "id")),
    ]
)
"""The cell of PNASNet-5, the best that Liu et al. report."""
