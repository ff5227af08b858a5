"""The effect of diversity: the promoted cells compared with those that Top M-Best would have promoted."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from divnas_tune.core.encoding.encoders import Candidate, get_encoder
from divnas_tune.core.jobs import Result
from divnas_tune.core.search import Search
from divnas_tune.report.trials import (
    Promotion,
    find_reference,
    get_rung_index,
    is_full_result,
    list_promotions,
    subsample_evenly,
)

MAX_EMBEDDED_CELLS = 1500
MAX_LANDMARKS = 96
MAX_COMPARED_CELLS = 256


class _HeapEntry(NamedTuple):
    """A promotable cell. The fields before `cell` are the sort key, and the smallest entry is promoted first."""

    negated_score: float
    is_unpromoted: bool
    event_index: int
    cell: Candidate


@dataclass(frozen=True)
class DiversityComparison:
    """The promotions of a search to its last rung, compared with those of Top M-Best."""

    promoted_cells: list[Candidate]
    top_m_best_cells: list[Candidate]
    shared_count: int
    """The number of cells in both lists."""
    best_shared_result: Result | None
    """The best full result of a cell in both lists."""
    best_exclusive_result: Result | None
    """The best full result of a cell that Top M-Best would not have promoted."""
    promoted_mean_distance: float | None
    """The mean pairwise distance between `promoted_cells`, or None if there are fewer than two."""
    top_m_best_mean_distance: float | None


def replay_top_m_best(search: Search) -> list[Candidate]:
    """Return the cell that Top M-Best would have selected at each promotion to the last rung of `search`.

    That is the best unselected cell with a result at that time at the rung from which the search promoted. In a
    tie, a cell that the search promoted is preferred, so that a tie never appears as an effect of diversity.
    """
    last_rung_index = len(search.options.steps) - 1
    sign = search.options.primary_sign
    promotions = {promotion.job.id: promotion for promotion in _list_final_promotions(search)}
    promoted_strings = {str(promotion.job.cell) for promotion in promotions.values()}
    heaps: list[list[_HeapEntry]] = [[] for _ in search.options.steps]
    selected_cells = []
    # These cells are selected, or reached the last rung without a promotion, as external results do.
    excluded_strings = set()
    for event_index, event in enumerate(search.events):
        if isinstance(event, Result):
            if (rung_index := get_rung_index(search, event)) is not None and not event.violation:
                is_unpromoted = str(event.cell) not in promoted_strings
                entry = _HeapEntry(-sign * event.value, is_unpromoted, event_index, event.cell)
                heapq.heappush(heaps[rung_index], entry)
        elif event.id in promotions:
            heap = heaps[promotions[event.id].source.job.rung]
            while heap and str(heap[0].cell) in excluded_strings:
                heapq.heappop(heap)
            if heap:
                selected_cells.append(heapq.heappop(heap).cell)
                excluded_strings.add(str(selected_cells[-1]))
        elif event.rung == last_rung_index and str(event.cell) not in promoted_strings:
            excluded_strings.add(str(event.cell))
    return selected_cells


def _list_final_promotions(search: Search) -> list[Promotion]:
    """Return the first promotion of each cell to the last rung of `search`."""
    promotions: dict[str, Promotion] = {}
    for promotion in list_promotions(search):
        if promotion.job.rung == len(search.options.steps) - 1:
            promotions.setdefault(str(promotion.job.cell), promotion)
    return list(promotions.values())


def compare_with_top_m_best(search: Search) -> DiversityComparison:
    """Compare the promotions of `search` to its last rung with those that Top M-Best would have made."""
    promoted_cells = [promotion.job.cell for promotion in _list_final_promotions(search)]
    promoted_strings = set(map(str, promoted_cells))
    top_m_best_cells = replay_top_m_best(search)
    top_m_best_strings = set(map(str, top_m_best_cells))
    full_results = [
        result
        for result in search.results
        if is_full_result(search, result) and str(result.cell) in promoted_strings
    ]
    shared_results = [result for result in full_results if str(result.cell) in top_m_best_strings]
    exclusive_results = [result for result in full_results if str(result.cell) not in top_m_best_strings]

    def get_score(result: Result) -> float:
        return search.options.primary_sign * result.value

    return DiversityComparison(
        promoted_cells=promoted_cells,
        top_m_best_cells=top_m_best_cells,
        shared_count=len(top_m_best_strings & promoted_strings),
        best_shared_result=max(shared_results, key=get_score, default=None),
        best_exclusive_result=max(exclusive_results, key=get_score, default=None),
        promoted_mean_distance=_compute_mean_distance(search, promoted_cells),
        top_m_best_mean_distance=_compute_mean_distance(search, top_m_best_cells),
    )


def embed_cells(search: Search, highlighted_cells: Sequence[Candidate]) -> dict[str, np.ndarray]:
    """Return 2D coordinates, by cell string, for `highlighted_cells` and a sample of the other cells of `search`.

    This is landmark multidimensional scaling: classical MDS embeds the landmarks, and every cell is then
    triangulated from its distances to them.
    """
    evaluated_cells = [observation.cell for observation in find_reference(search).observations.values()]
    sampled_cells = [
        *subsample_evenly(evaluated_cells, MAX_EMBEDDED_CELLS),
        *subsample_evenly(highlighted_cells, MAX_EMBEDDED_CELLS),
    ]
    cells = list({str(cell): cell for cell in sampled_cells}.values())
    landmark_indices = subsample_evenly(range(len(cells)), MAX_LANDMARKS)
    landmarks = [cells[index] for index in landmark_indices]
    squared_distances = get_encoder(search.space).compute_distances(cells, landmarks) ** 2
    column_means = squared_distances[landmark_indices].mean(axis=0)
    double_centered = (
        squared_distances[landmark_indices] - column_means - column_means[:, None] + column_means.mean()
    )
    eigenvalues, eigenvectors = np.linalg.eigh(-0.5 * double_centered)
    coordinates = np.zeros((len(cells), 2))
    for axis, eigenvalue in enumerate(eigenvalues[::-1][:2]):
        if eigenvalue > 1e-9:
            eigenvector = eigenvectors[:, -1 - axis]
            coordinates[:, axis] = (
                -0.5 * (squared_distances - column_means) @ eigenvector / np.sqrt(eigenvalue)
            )
    return dict(zip(map(str, cells), coordinates, strict=True))


def _compute_mean_distance(search: Search, cells: Sequence[Candidate]) -> float | None:
    cells = subsample_evenly(cells, MAX_COMPARED_CELLS)
    if len(cells) < 2:
        return None
    distances = get_encoder(search.space).compute_distances(cells, cells)
    return float(distances[np.triu_indices(len(cells), 1)].mean())
