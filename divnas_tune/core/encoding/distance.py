"""The distance between architectures, which is the Chamfer distance between the nodes of their graphs.

    d(A, B) = mean_(u in A) min_(v in B) |u - v| + mean_(v in B) min_(u in A) |u - v|

Here |u - v| = sqrt(2 - 2 s(u, v)) is the distance that the node similarity s of `node_similarity` induces.
"""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from divnas_tune.core.encoding.node_similarity import NodeTable
from search_spaces.graph import get_graph
from search_spaces.space import Cell

if TYPE_CHECKING:
    import networkx as nx

type Architecture = Cell | nx.DiGraph
DistanceMethod = Literal["exact", "nystrom"]

MAX_PAIR_COUNT = 10**9
MAX_BLOCK_ENTRIES = 1 << 20
"""The size of the temporary arrays in which similarities are computed."""
MAX_BLOCK_TYPES = 128


class _TypeHistograms(NamedTuple):
    """The distribution of node types in each of several graphs."""

    node_types: np.ndarray
    """The distinct types in all the graphs."""
    fractions: sparse.csr_array
    """The fraction of each graph's nodes that has each type, with shape (graph_count, len(node_types))."""


def distance(a: Architecture, b: Architecture, *, method: DistanceMethod = "exact") -> float:
    """Return the distance between `a` and `b`, which are cells or networkx graphs.

    It is symmetric and lies between 0 and 2√2. `method` is as in `distance_matrix`.
    """
    return float(distance_matrix([a], [b], method=method)[0, 0])


def distance_matrix(
    cells: Iterable[Architecture],
    others: Iterable[Architecture] | None = None,
    *,
    method: DistanceMethod = "exact",
) -> np.ndarray:
    """Return the distances from each of `cells` to each of `others`, or between all pairs of `cells`.

    With `method="exact"`, nodes are compared directly. With `method="nystrom"`, they are compared through a few
    landmark nodes, as in the paper, which is much slower and less sensitive to the operations.
    """
    if method not in ("exact", "nystrom"):
        raise ValueError(f"method must be 'exact' or 'nystrom', got {method!r}")
    all_cells = list(cells)
    rows = np.arange(len(all_cells))
    columns = rows
    if others is not None:
        all_cells += list(others)
        columns = np.arange(len(rows), len(all_cells))
    if len(rows) * len(columns) > MAX_PAIR_COUNT:
        raise ValueError(
            f"{len(rows):,} x {len(columns):,} distances exceed the limit of {MAX_PAIR_COUNT:,}; "
            "compute them in blocks"
        )
    if not len(rows) or not len(columns):
        return np.zeros((len(rows), len(columns)))
    table = NodeTable([get_graph(cell) for cell in all_cells], should_use_cosine=method == "nystrom")
    if method == "nystrom":
        return np.array(
            [
                [_compute_nystrom_distance(table, row, column) for column in columns.tolist()]
                for row in rows.tolist()
            ]
        )
    row_histograms = _compute_type_histograms(table, rows)
    if others is None:
        directed_distances = _compute_directed_distances(table, row_histograms, row_histograms)
        return directed_distances + directed_distances.T
    return _compute_chamfer_distances(table, row_histograms, _compute_type_histograms(table, columns))


def build_distance_row_function(cells: Iterable[Architecture]) -> Callable[[int], np.ndarray]:
    """Return a function from an index to that row of `distance_matrix(cells)`, for a matrix too large to store."""
    table = NodeTable([get_graph(cell) for cell in cells])
    all_histograms = _compute_type_histograms(table, np.arange(len(table.graph_offsets) - 1))

    def compute_distance_row(index: int) -> np.ndarray:
        histogram = _compute_type_histograms(table, np.array([index]))
        return _compute_chamfer_distances(table, histogram, all_histograms)[0]

    return compute_distance_row


def _compute_type_histograms(table: NodeTable, graph_indices: np.ndarray) -> _TypeHistograms:
    """Return the histograms of the graphs at `graph_indices`, which must be consecutive."""
    offsets = table.graph_offsets[graph_indices[0] : graph_indices[-1] + 2]
    node_types, columns = np.unique(table.node_types[offsets[0] : offsets[-1]], return_inverse=True)
    node_counts = np.diff(offsets)
    fractions = sparse.csr_array((np.repeat(1 / node_counts, node_counts), columns, offsets - offsets[0]))
    fractions.sum_duplicates()
    return _TypeHistograms(node_types, fractions)


def _compute_chamfer_distances(
    table: NodeTable, rows: _TypeHistograms, columns: _TypeHistograms
) -> np.ndarray:
    return (
        _compute_directed_distances(table, rows, columns)
        + _compute_directed_distances(table, columns, rows).T
    )


def _compute_directed_distances(
    table: NodeTable, sources: _TypeHistograms, targets: _TypeHistograms
) -> np.ndarray:
    """Return, for each source and target graph, the mean distance from a source node to its nearest target node."""
    type_counts = np.diff(targets.fractions.indptr)
    target_count = len(type_counts)
    # Column j lists the types of target graph j. Padding repeats the last type, which leaves the nearest unchanged.
    padded_offsets = np.minimum(np.arange(type_counts.max())[:, None], type_counts - 1)
    padded_types = targets.fractions.indices[targets.fractions.indptr[:-1] + padded_offsets]
    nearest_distances = np.empty((len(sources.node_types), target_count))
    block_size = max(1, min(MAX_BLOCK_TYPES, MAX_BLOCK_ENTRIES // max(target_count, len(targets.node_types))))
    for start in range(0, len(sources.node_types), block_size):
        block = slice(start, start + block_size)
        similarities = table.compute_similarities(targets.node_types, sources.node_types[block])
        max_similarities = similarities[padded_types[0]]
        for type_indices in padded_types[1:]:
            np.maximum(max_similarities, similarities[type_indices], out=max_similarities)
        nearest_distances[block] = np.sqrt(2 - 2 * max_similarities).T
    return sources.fractions @ nearest_distances


def _compute_nystrom_distance(table: NodeTable, first_index: int, second_index: int) -> float:
    """Return the Chamfer distance between two graphs of `table` in a Nyström embedding of their nodes.

    The landmarks are the log2(node_count) nodes of highest degree in each graph.
    """

    def get_sort_key(node_type: int) -> tuple:
        # Ties in degree are broken by content, so that the order of the nodes cannot matter.
        attributes = table.attributes[table.labels[node_type]]
        return -table.degrees[node_type], tuple(table.flow_vectors[node_type]), repr(attributes)

    graphs = [
        sorted(
            table.node_types[table.graph_offsets[index] : table.graph_offsets[index + 1]], key=get_sort_key
        )
        for index in (first_index, second_index)
    ]
    landmark_types = {
        node_type for nodes in graphs for node_type in nodes[: max(1, int(math.log2(len(nodes))))]
    }
    landmarks = np.array(sorted(landmark_types, key=get_sort_key))
    pseudo_inverse = np.linalg.pinv(table.compute_similarities(landmarks, landmarks), hermitian=True)
    singular_vectors, singular_values, _ = np.linalg.svd(pseudo_inverse)
    projection = singular_vectors * np.sqrt(singular_values)
    node_distances = cdist(
        *(table.compute_similarities(np.array(nodes), landmarks) @ projection for nodes in graphs)
    )
    return float(node_distances.min(axis=1).mean() + node_distances.min(axis=0).mean())
