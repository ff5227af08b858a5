"""Count-based features that describe a graph from any search space to a surrogate.

A junction is an addition or a concatenation. A link is a path between two other nodes whose interior nodes are all
junctions. A source is a node without predecessors, and a sink is any other node without successors.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations

import numpy as np
from scipy import sparse

from divnas_tune.core.encoding.graph_batch import GraphBatch, iterate_graph_batches
from search_spaces.graph import Graph, Node

MAX_LABEL_COUNT = 16
"""Every pair of operations is a feature, so the operations beyond the most frequent ones share a label."""
MAX_EXHAUSTIVE_OPERATION_COUNT = 4
"""Up to this many operations, all their triples and subsets are few enough to be features."""
MAX_JUNCTIONS_PER_LINK = 8
"""Without this limit, a residual network would link every layer to every later one."""
JUNCTION_OPERATIONS = ("add", "concat")


class GraphFeatures:
    """A function from graphs to standardized feature vectors.

    The feature groups are the counts of operations, of linked pairs of operations, of operations next to a source
    or a sink, and of short source-to-sink paths; the shortest and the longest path through each subset of the
    operations; and, if there are too many variants of the operations to label, sums of their numeric attributes.

    Attributes:
        groups: The index of each feature's group, with shape (feature_count,).
    """

    def __init__(self, reference_graphs: Sequence[Graph]) -> None:
        """Derive the vocabulary of operations and the scale of each feature from `reference_graphs`."""
        operations, terminals = _rank_nodes_by_frequency(reference_graphs)
        self._numeric_attribute_names = sorted(
            {name for node in operations + terminals for name, value in node if not isinstance(value, str)}
        )
        # Variants of an operation, such as its widths, get separate labels only if all of them fit.
        self._should_merge_variants = len(operations) > MAX_LABEL_COUNT
        if self._should_merge_variants:
            operations = list(dict.fromkeys(map(_strip_numeric_attributes, operations)))
            terminals = list(dict.fromkeys(map(_strip_numeric_attributes, terminals)))
        self._operation_count = min(len(operations), MAX_LABEL_COUNT)
        self._vocabulary = operations[:MAX_LABEL_COUNT] + terminals[:MAX_LABEL_COUNT]
        self._unknown_label = len(self._vocabulary)
        self._junction_label = len(self._vocabulary) + 1
        self._subset_masks = _build_subset_masks(self._operation_count, self._junction_label + 1)

        blocks = self._compute_feature_groups(reference_graphs)
        self._is_varying_column = np.concatenate([np.ptp(block, axis=0) > 1e-6 for block in blocks])
        column_groups = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
        self.groups = column_groups[self._is_varying_column]
        self._means = np.concatenate([block.mean(axis=0) for block in blocks])[self._is_varying_column]
        # Every group has the same total variance, however many columns it has.
        group_stds = np.sqrt([block.var(axis=0).sum() for block in blocks])
        self._scales = group_stds[self.groups] * np.sqrt(len(set(self.groups)))

    def __call__(self, graphs: Sequence[Graph]) -> np.ndarray:
        """Return a row for each of `graphs`. Over the reference graphs, the mean squared norm of a row is 1."""
        features = np.concatenate(self._compute_feature_groups(graphs), axis=1)[:, self._is_varying_column]
        return (features - self._means) / self._scales

    def _get_label(self, node: Node) -> int:
        """Return the index of `node` or else of a variant of it in the vocabulary, or one of the special labels."""
        if _is_junction(node):
            return self._junction_label
        if node in self._vocabulary:
            return self._vocabulary.index(node)
        operation = _strip_numeric_attributes(node)
        for label, entry in enumerate(self._vocabulary):
            if _strip_numeric_attributes(entry) == operation:
                return label
        return self._unknown_label

    def _compute_feature_groups(self, graphs: Sequence[Graph]) -> list[np.ndarray]:
        """Return the unscaled features of `graphs`, as one (graph_count, width) array for each group."""
        distinct_nodes: dict[Node, int] = {}
        batches = list(
            iterate_graph_batches(graphs, lambda node: distinct_nodes.setdefault(node, len(distinct_nodes)))
        )
        labels = np.array([self._get_label(node) for node in distinct_nodes])
        numeric_values = self._encode_numeric_attributes(list(distinct_nodes))
        groups_by_batch = [
            self._compute_batch_groups(
                batch._replace(labels=labels[batch.labels]), numeric_values[batch.labels]
            )
            for batch in batches
        ]
        return [np.concatenate(blocks) for blocks in zip(*groups_by_batch, strict=True)]

    def _encode_numeric_attributes(self, nodes: Sequence[Node]) -> np.ndarray:
        """Return the arcsinh of each numeric attribute of `nodes`, or no columns if the labels cover them."""
        if not self._should_merge_variants:
            return np.zeros((len(nodes), 0))
        rows = [[dict(node).get(name, 0) for name in self._numeric_attribute_names] for node in nodes]
        return np.arcsinh([[0 if isinstance(value, str) else value for value in row] for row in rows])

    def _compute_batch_groups(self, batch: GraphBatch, numeric_values: np.ndarray) -> list[np.ndarray]:
        counter = _MotifCounter(batch, self._operation_count, self._junction_label)
        return [
            counter.count_labels(),
            counter.count_operation_pairs(),
            counter.count_terminal_operations(),
            counter.count_short_paths(),
            *counter.compute_path_lengths(self._subset_masks),
            counter.sum_numeric_attributes(numeric_values),
        ]


class _MotifCounter:
    """Computes the feature groups of one `batch`. Every result has a row for each graph.

    Labels below `operation_count` are operations, and `junction_label` is the highest label.
    """

    def __init__(self, batch: GraphBatch, operation_count: int, junction_label: int) -> None:
        self._batch = batch
        self._operation_count = operation_count
        self._junction_label = junction_label
        self._nodes = np.arange(batch.node_count)
        in_degrees, out_degrees = batch.compute_degrees()
        self._is_source = in_degrees == 0
        self._is_sink = (out_degrees == 0) & (in_degrees > 0)
        self._is_junction = (batch.labels == junction_label) & ~self._is_sink
        self._is_operation = (batch.labels < operation_count) & ~self._is_source & ~self._is_sink
        self._links = _count_links(batch.build_adjacency_matrix(), self._is_junction)
        self._links_from_sources = self._links.T @ self._is_source
        self._links_to_sinks = self._links @ self._is_sink
        # The remaining arrays have an entry for each linked pair of nodes, from its tail to its head.
        pairs = self._links.tocoo()
        self._tails = pairs.row
        self._heads = pairs.col
        self._link_counts = pairs.data
        self._pair_columns = batch.labels[self._tails] * operation_count + batch.labels[self._heads]
        is_operation_pair = self._is_operation[self._tails] & self._is_operation[self._heads]
        self._operation_link_counts = self._link_counts * is_operation_pair

    def count_labels(self) -> np.ndarray:
        """Count the nodes of each label except the junction label."""
        is_counted = self._batch.labels < self._junction_label
        return self._sum_by_label(is_counted.astype(float), self._junction_label)

    def count_operation_pairs(self) -> np.ndarray:
        """Count the links between each ordered pair of operations."""
        return self._sum_by_pair(self._operation_link_counts, self._operation_count**2)

    def count_terminal_operations(self) -> np.ndarray:
        """Count the links from each label of source to each operation, and from each operation to a sink."""
        is_labeled_source = self._is_source & (self._batch.labels < self._junction_label)
        source_link_counts = self._link_counts * (
            is_labeled_source[self._tails] & self._is_operation[self._heads]
        )
        blocks = [
            self._sum_by_pair(source_link_counts, self._junction_label * self._operation_count),
            self._sum_by_label(self._is_operation * self._links_to_sinks, self._operation_count),
        ]
        return np.concatenate(blocks, axis=1)

    def count_short_paths(self) -> np.ndarray:
        """Count the source-to-sink paths of each sequence of up to two operations, or three if there are few."""
        operation_count = self._operation_count
        single_path_counts = self._is_operation * self._links_from_sources * self._links_to_sinks
        prefix_counts = self._operation_link_counts * self._links_from_sources[self._tails]
        blocks = [
            self._sum_by_graph(self._links_from_sources * self._is_sink),
            self._sum_by_label(single_path_counts, operation_count),
            self._sum_by_pair(prefix_counts * self._links_to_sinks[self._heads], operation_count**2),
        ]
        if operation_count <= MAX_EXHAUSTIVE_OPERATION_COUNT:
            one_hot_labels = self._batch.labels[:, None] == np.arange(operation_count)
            # Entry [node, operation] counts the paths from the node through that operation to a sink.
            suffix_counts = self._links @ (
                one_hot_labels * (self._is_operation * self._links_to_sinks)[:, None]
            )
            blocks += [
                self._sum_by_pair(prefix_counts * column[self._heads], operation_count**2)
                for column in suffix_counts.T
            ]
        return np.concatenate(blocks, axis=1)

    def compute_path_lengths(self, subset_masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the inverse length of the shortest source-to-sink path, and the length of the longest.

        Both have a column for each subset of operations in `subset_masks`, whose paths may use no other operation.
        An entry is 0 if there is no such path.
        """
        batch = self._batch
        # The longest path is the shortest one under negated weights, so one relaxation computes both halves.
        signs = np.repeat(np.array([1, -1], np.float32), subset_masks.shape[1])
        exclusion_weights = np.tile(np.where(subset_masks, np.float32(0), np.float32(np.inf)), 2)
        node_weights = (exclusion_weights + signs)[batch.labels]
        node_weights[self._is_junction] = 0
        node_weights[self._is_sink] = signs
        initial_lengths = np.where(self._is_source, np.float32(0), np.float32(np.inf))
        lengths = initial_lengths[:, None].repeat(len(signs), axis=1)
        # Relax the edges in topological order.
        sources = batch.sources
        targets = batch.targets
        while True:
            has_unrelaxed_edge = np.zeros(batch.node_count, bool)
            has_unrelaxed_edge[targets] = True
            is_ready = ~has_unrelaxed_edge[sources]
            if not is_ready.any():  # No edges remain, or only those in and after cycles.
                break
            ready_targets = targets[is_ready]
            _scatter_minimum(lengths, ready_targets, lengths[sources[is_ready]] + node_weights[ready_targets])
            sources = sources[~is_ready]
            targets = targets[~is_ready]
        graph_lengths = np.full((batch.graph_count, len(signs)), np.inf, np.float32)
        _scatter_minimum(graph_lengths, batch.graph_indices[self._is_sink], lengths[self._is_sink])
        shortest, negated_longest = np.split(graph_lengths.astype(float), 2, axis=1)
        return 1 / shortest, np.maximum(-negated_longest, 0)

    def sum_numeric_attributes(self, numeric_values: np.ndarray) -> np.ndarray:
        """Sum each column of the per-node `numeric_values` by label, next to the sources and next to the sinks."""
        blocks = [np.zeros((self._batch.graph_count, 0))]
        blocks += [self._sum_by_label(values, self._junction_label + 1) for values in numeric_values.T]
        for values in numeric_values.T:
            blocks.append(self._sum_by_graph(values * self._links_from_sources))
            blocks.append(self._sum_by_graph(values * self._links_to_sinks))
        return np.concatenate(blocks, axis=1)

    def _sum_by_graph(self, node_weights: np.ndarray) -> np.ndarray:
        return self._scatter_add(self._nodes, np.zeros_like(self._nodes), node_weights, width=1)

    def _sum_by_label(self, node_weights: np.ndarray, width: int) -> np.ndarray:
        return self._scatter_add(self._nodes, self._batch.labels, node_weights, width)

    def _sum_by_pair(self, pair_weights: np.ndarray, width: int) -> np.ndarray:
        return self._scatter_add(self._tails, self._pair_columns, pair_weights, width)

    def _scatter_add(
        self, nodes: np.ndarray, columns: np.ndarray, weights: np.ndarray, width: int
    ) -> np.ndarray:
        """Return the (graph_count, width) sums of `weights`, by the graphs of `nodes` and by `columns`.

        An entry with zero weight may have a column beyond `width`.
        """
        graph_count = self._batch.graph_count
        is_nonzero = weights != 0
        flat_indices = self._batch.graph_indices[nodes[is_nonzero]] * width + columns[is_nonzero]
        sums = np.bincount(flat_indices, weights[is_nonzero], graph_count * width)
        return sums.reshape(graph_count, width).astype(float)


def _rank_nodes_by_frequency(graphs: Sequence[Graph]) -> tuple[list[Node], list[Node]]:
    """Return the distinct interior nodes and the remaining terminal nodes, most frequent first, without junctions."""
    interior_counts: Counter[Node] = Counter()
    terminal_counts: Counter[Node] = Counter()
    for graph in graphs:
        interior_indices = {target for _, target in graph.edges} & {source for source, _ in graph.edges}
        for index, node in enumerate(graph.nodes):
            counts = interior_counts if index in interior_indices else terminal_counts
            counts[node] += 1
    operations = [node for node, _ in interior_counts.most_common() if not _is_junction(node)]
    terminals = [
        node for node, _ in terminal_counts.most_common() if not _is_junction(node) and node not in operations
    ]
    return operations, terminals


def _strip_numeric_attributes(node: Node) -> Node:
    return tuple((name, value) for name, value in node if isinstance(value, str))


def _is_junction(node: Node) -> bool:
    return dict(node).get("op") in JUNCTION_OPERATIONS


def _scatter_minimum(array: np.ndarray, row_indices: np.ndarray, values: np.ndarray) -> None:
    """Do `np.minimum.at(array, row_indices, values)` through flat indices, for which it is much faster."""
    flat_indices = row_indices[:, None] * array.shape[1] + np.arange(array.shape[1])
    np.minimum.at(array.ravel(), flat_indices.ravel(), values.ravel())


def _count_links(adjacency: sparse.csr_array, is_junction: np.ndarray) -> sparse.csr_array:
    """Return the matrix of the number of links from each node to each other node."""

    def mask_entries(matrix: sparse.csr_array, is_kept: np.ndarray) -> sparse.csr_array:
        return sparse.csr_array((matrix.data * is_kept, matrix.indices, matrix.indptr), matrix.shape)

    is_from_junction = np.repeat(is_junction, np.diff(adjacency.indptr))
    junction_edges = mask_entries(adjacency, is_from_junction)
    frontier = mask_entries(adjacency, ~is_from_junction)
    path_counts = frontier
    for _ in range(MAX_JUNCTIONS_PER_LINK):
        frontier = frontier @ junction_edges
        if not frontier.nnz:
            break
        path_counts = path_counts + frontier
    return mask_entries(path_counts, ~is_junction[path_counts.indices])


def _build_subset_masks(operation_count: int, label_count: int) -> np.ndarray:
    """Return whether each subset of the operations allows each label, with shape (label_count, subset_count)."""
    subset_sizes: Sequence[int] = range(1, operation_count + 1)
    if operation_count > MAX_EXHAUSTIVE_OPERATION_COUNT:
        subset_sizes = (1, operation_count - 1, operation_count)
    subsets = [subset for size in subset_sizes for subset in combinations(range(operation_count), size)] or [
        ()
    ]
    return np.array(
        [[label in subset or label >= operation_count for subset in subsets] for label in range(label_count)]
    )
