"""DARTS cells, and YAHPO Gym's surrogate of NAS-Bench-301 (Pfisterer et al., 2022), which predicts their results.

A genotype starts with an operation index for each of the 16 branches of the normal and the reduction cell. Then,
for each node except the first of a cell, it gives the index of the pair of earlier values that the node reads.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import networkx as nx
import numpy as np
from scipy.special import expit

KERNEL_SIZES = {
    "avg_pool_3x3": 3,
    "dil_conv_3x3": 3,
    "dil_conv_5x5": 5,
    "max_pool_3x3": 3,
    "sep_conv_3x3": 3,
    "sep_conv_5x5": 5,
    "skip_connect": 0,
}
OPERATIONS = list(KERNEL_SIZES)
"""The operations, in the order that the surrogate expects."""
INPUT_COUNT = 2
NODE_COUNT = 4
BRANCHES_PER_CELL = 2 * NODE_COUNT
BRANCH_COUNT = 2 * BRANCHES_PER_CELL
SOURCE_PAIRS = [list(combinations(range(INPUT_COUNT + node), 2)) for node in range(NODE_COUNT)]
"""For each node, the pairs of earlier values that it can read."""
OPTION_COUNTS = [len(OPERATIONS)] * BRANCH_COUNT + [len(pairs) for pairs in SOURCE_PAIRS[1:]] * 2

FULL_EPOCHS = 98
INITIAL_WIDTH = 32
NETWORK_DEPTH = 8
REDUCTION_CELL_INDICES = (2, 5)
CLASS_COUNT = 10
SURROGATE_LAYER_COUNT = 5


class Branch(NamedTuple):
    """An operation that reads the value `source` and adds its output to `node`."""

    is_reduction: bool
    """Whether the branch belongs to the reduction cell."""
    node: int
    source: int
    operation: str


class Prediction(NamedTuple):
    """The surrogate's prediction for one cell and epoch."""

    accuracy: float
    """The validation accuracy, in percent."""
    seconds: float
    """The training time up to that epoch."""


def decode_branches(genotype: Sequence[int]) -> Iterator[Branch]:
    """Yield the branches of `genotype`, starting with those of the normal cell."""
    for branch_index, operation_index in enumerate(genotype[:BRANCH_COUNT]):
        cell_index, index_in_cell = divmod(branch_index, BRANCHES_PER_CELL)
        node, index_in_pair = divmod(index_in_cell, 2)
        pair_index = 0  # The first node can read only the two inputs.
        if node > 0:
            pair_index = genotype[BRANCH_COUNT + cell_index * (NODE_COUNT - 1) + node - 1]
        source = SOURCE_PAIRS[node][pair_index][index_in_pair]
        yield Branch(cell_index == 1, node, source, OPERATIONS[operation_index])


def build_graph(genotype: Sequence[int]) -> nx.DiGraph:
    """Return the graph of `genotype`, with one component for each of the two cells."""
    return _build_branch_graph(decode_branches(genotype))


def parse_graph(cell_string: str) -> nx.DiGraph:
    """Return the graph of `cell_string`.

    The format is "op:input op:input|..." for the normal cell, a semicolon, and the same for the reduction cell.
    """
    branches = []
    for cell_index, node_strings in enumerate(cell_string.split(";")):
        for node, node_string in enumerate(node_strings.split("|")):
            for branch_string in node_string.split():
                operation, source = branch_string.split(":")
                if operation != "none":
                    branches.append(Branch(cell_index == 1, node, int(source), operation))
    return _build_branch_graph(branches)


def _build_branch_graph(branches: Iterable[Branch]) -> nx.DiGraph:
    fixed_operations = ["input0", "input1", *["add"] * NODE_COUNT, "concat"]
    graph = nx.DiGraph()
    for is_reduction in (False, True):
        graph.add_nodes_from(
            ((is_reduction, index), {"op": operation}) for index, operation in enumerate(fixed_operations)
        )
        output_node = (is_reduction, INPUT_COUNT + NODE_COUNT)
        graph.add_edges_from(((is_reduction, INPUT_COUNT + node), output_node) for node in range(NODE_COUNT))
    for branch in branches:
        label = f"{branch.operation}, reducing" if branch.is_reduction else branch.operation
        graph.add_node(branch, op=label, kernel=KERNEL_SIZES[branch.operation])
        source_node = (branch.is_reduction, branch.source)
        target_node = (branch.is_reduction, INPUT_COUNT + branch.node)
        nx.add_path(graph, [source_node, branch, target_node])
    return graph


def _count_convolutions(branch: Branch) -> int:
    """Return the number of convolution layers in `branch`. A skip connection with stride 2 needs one."""
    if branch.operation.startswith("sep"):
        return 2
    if branch.operation.startswith("dil"):
        return 1
    if branch.operation == "skip_connect" and branch.is_reduction and branch.source < INPUT_COUNT:
        return 1
    return 0


def count_parameters(genotype: Sequence[int]) -> int:
    """Return the parameter count of the standard CIFAR-10 network of `genotype`, without its auxiliary head."""
    branches = list(decode_branches(genotype))
    normal_branches = branches[:BRANCHES_PER_CELL]
    reduction_branches = branches[BRANCHES_PER_CELL:]
    width = INITIAL_WIDTH
    channel_counts = [3 * width] * INPUT_COUNT
    # Each "+ 2" below is the scale and the shift of a batch normalization.
    parameter_count = (27 + 2) * channel_counts[0]
    for cell_index in range(NETWORK_DEPTH):
        cell_branches = normal_branches
        if cell_index in REDUCTION_CELL_INDICES:
            cell_branches = reduction_branches
            width *= 2
        parameter_count += sum((channels + 2) * width for channels in channel_counts[-INPUT_COUNT:])
        for branch in cell_branches:
            kernel_area = KERNEL_SIZES[branch.operation] ** 2
            parameter_count += _count_convolutions(branch) * (kernel_area + width + 2) * width
        channel_counts.append(NODE_COUNT * width)
    return parameter_count + CLASS_COUNT * (channel_counts[-1] + 1)


class Surrogate:
    """A residual network with gated linear units (ReGLU), whose weights are read from `directory`."""

    def __init__(self, directory: Path) -> None:
        self._weights = dict(np.load(directory / "nb301_surrogate.npz"))

    def predict(self, genotype: Sequence[int], epoch: int) -> Prediction:
        """Return the prediction for `genotype` after `epoch`. The constants invert the scaling of the outputs."""
        hidden = self._apply_linear("first_layer", self._encode_inputs(genotype, epoch))
        for index in range(SURROGATE_LAYER_COUNT):
            layer = f"layers.{index}"
            normalized = self._apply_batch_norm(f"{layer}.norm", hidden)
            values, gates = self._apply_linear(f"{layer}.linear0", normalized).reshape(2, -1)
            hidden = hidden + self._apply_linear(f"{layer}.linear1", values * gates.clip(0))
        features = self._apply_batch_norm("last_normalization", hidden).clip(0)
        logits = self._apply_linear("head", features).astype(float)
        scaled_accuracy, _, scaled_seconds = ((expit(logits) - 0.01) / 0.98)[:3]
        return Prediction(
            accuracy=100 * (0.85116285 + 0.10130908 * (8.480978 * scaled_accuracy - 7.500442)),
            seconds=np.exp(7.6901007 + 0.96334994 * (6.2702928 * scaled_seconds - 4.4329419)),
        )

    def _encode_inputs(self, genotype: Sequence[int], epoch: int) -> np.ndarray:
        """Concatenate an embedding for every possible edge and for every source pair, and the scaled `epoch`."""
        edge_categories = {
            (branch.is_reduction, branch.node, branch.source): 1 + OPERATIONS.index(branch.operation)
            for branch in decode_branches(genotype)
        }
        categories = [
            edge_categories.get((is_reduction, node, source), 0)  # Category 0 is an absent edge.
            for is_reduction in (False, True)
            for node in range(NODE_COUNT)
            for source in range(INPUT_COUNT + node)
        ]
        categories += [1 + pair_index for pair_index in genotype[BRANCH_COUNT:]]
        embeddings = [
            self._weights[f"embds_fct.{index}.weight"][category] for index, category in enumerate(categories)
        ]
        progress = 0.01 + 0.98 * (epoch - 1) / (FULL_EPOCHS - 1)
        return np.concatenate([*embeddings, np.array([2 * progress - 1], np.float32)])

    def _apply_linear(self, layer: str, inputs: np.ndarray) -> np.ndarray:
        return self._weights[f"{layer}.weight"] @ inputs + self._weights[f"{layer}.bias"]

    def _apply_batch_norm(self, layer: str, inputs: np.ndarray) -> np.ndarray:
        mean = self._weights[f"{layer}.running_mean"]
        variance = self._weights[f"{layer}.running_var"]
        scale = self._weights[f"{layer}.weight"]
        shift = self._weights[f"{layer}.bias"]
        return scale * (inputs - mean) / np.sqrt(variance + 1e-5) + shift
