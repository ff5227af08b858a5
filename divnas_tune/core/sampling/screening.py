"""Selection of the candidates to trace in a `ModelSpace`.

Only a trace reveals a model's graph and size, whether it runs, and whether it duplicates another. Candidates are
many and tracing is slow, so the graph features and the size are first predicted from the model's choices, by a
Gaussian process that is fitted to the models traced earlier.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from divnas_tune.core.constraints import Constraints
from divnas_tune.core.encoding.encoders import Candidate, ModelEncoder, UntracedCandidate
from divnas_tune.core.history import History
from divnas_tune.core.surrogates.gp import GaussianProcess
from divnas_tune.core.surrogates.kernels import GPInputs, Kernel
from search_spaces import ModelCell, Point
from search_spaces.config import get_cell
from search_spaces.graph import get_graph

TRACE_KERNEL = Kernel(ard_weights=0.25, matern_variance=1.0, local_variance=0.0, noise_variance=0.01)
"""A long length scale and almost no noise, because the choices determine the graph."""
LINEAR_COEFFICIENT_STD = 3
"""The linear term has a wide prior, because a model's size is roughly a product of its choices."""
JOB_WINDOW = 96
"""The number of recent jobs that the process is fitted to, which bounds the sampling time."""
EXTRA_TRACE_COUNT = 2
"""The number of valid candidates that are traced beyond the batch size, and ranked again by their true graphs."""
MAX_SMALL_GRAPH_NODES = 32
"""Models with more nodes on average get no extra traces, which would take most of the sampling time."""
MAX_REJECTED_TRACES = 1000
"""After this many traced candidates are rejected, the remaining ones count as invalid too."""
MAX_SIZE_Z_SCORE = 8
"""A candidate whose predicted size exceeds the limit by this many standard errors is not traced."""
TRACE_STRIDE_GROWTH = 2
"""The factor by which the stride grows after a traced candidate is rejected."""
CONSTRAINT_STRIDE_GROWTH = 1.15
"""The factor after the `constraint` function rejects one. It is smaller, because that often needs no trace."""

ScoreFunction = Callable[[list[Candidate]], np.ndarray]
"""A function from untraced candidates to their acquisition values."""


class _TracePredictions(NamedTuple):
    """What tracing some candidates is predicted to reveal."""

    untraced_candidates: list[Candidate]
    """The candidates, each with an `UntracedCandidate` in place of its model."""
    size_z_scores: np.ndarray
    """The number of standard errors by which each predicted size exceeds the limit."""


def get_deduplication_key(candidate: Candidate) -> Hashable:
    """Return a key that is equal for `candidate` and every other candidate that would be the same trial."""
    cell = get_cell(candidate)
    if not isinstance(cell, ModelCell):
        return str(candidate)
    if cell is candidate:
        return cell
    return (cell, *candidate.values.values())


class CandidateFilter:
    """Finds valid candidates with few traces. A valid one runs, meets the constraints and is an untried network.

    The results depend on `history` alone, never on which traces happen to be cached.
    """

    def __init__(self, encoder: ModelEncoder, history: History, constraints: Constraints) -> None:
        self._encoder = encoder
        self._history = history
        self._constraints = constraints

    def count_extra_traces(self, needs_alternatives: bool) -> int:
        """Return the number of candidates to trace beyond a batch. With `needs_alternatives`, it is never 0."""
        node_count = np.mean([len(get_graph(cell).nodes) for cell in self._encoder.reference_cells])
        return EXTRA_TRACE_COUNT if needs_alternatives or node_count <= MAX_SMALL_GRAPH_NODES else 0

    def select_best(
        self, candidates: Sequence[Candidate], count: int, compute_scores: ScoreFunction | None = None
    ) -> list[Candidate]:
        """Return up to `count` valid `candidates`, preferring those to which `compute_scores` gives high values.

        Candidates that probably exceed the size limit are tried last, in ascending order of their excess.
        """
        if not candidates:
            return []
        untraced_candidates, size_z_scores = self._predict_traces(candidates)
        scores = compute_scores(untraced_candidates) if compute_scores else np.zeros(len(candidates))
        order = np.lexsort([-scores, np.maximum(size_z_scores, 1)])
        ranked = [candidates[index] for index in order.tolist() if size_z_scores[index] < MAX_SIZE_Z_SCORE]
        return self.select_valid(ranked, count)

    def select_valid(self, candidates: Sequence[Candidate], count: int) -> list[Candidate]:
        """Return up to `count` valid `candidates`, preferring the earlier ones.

        Neighbors in a ranking tend to be invalid for the same reason, so each rejection lengthens the stride
        through it. The skipped candidates are tried only while no valid one has been found.
        """
        seen_keys = {get_deduplication_key(job.cell) for job in self._history.jobs}
        valid_candidates: list[Candidate] = []
        stride = 1.0
        rejected_count = 0

        def iterate_with_stride() -> Iterator[Candidate]:
            index = 0
            skipped_candidates: list[Candidate] = []
            while index < len(candidates):
                yield candidates[index]
                skipped_candidates += candidates[index + 1 : index + int(stride)]
                index += int(stride)
            for skipped_candidate in skipped_candidates:
                if valid_candidates:
                    return
                yield skipped_candidate

        for candidate in iterate_with_stride():
            if len(valid_candidates) >= count or rejected_count >= MAX_REJECTED_TRACES:
                break
            if not self._constraints.meets_constraint(candidate):
                stride *= CONSTRAINT_STRIDE_GROWTH
            elif (
                not self._constraints.meets_size_limits(candidate)
                or get_deduplication_key(candidate) in seen_keys
            ):
                stride *= TRACE_STRIDE_GROWTH
                rejected_count += 1
            else:
                valid_candidates.append(candidate)
                seen_keys.add(get_deduplication_key(candidate))
        return valid_candidates

    def _predict_traces(self, candidates: Sequence[Candidate]) -> _TracePredictions:
        encoder = self._encoder
        recent_cells = [get_cell(job.cell) for job in self._history.jobs[-JOB_WINDOW:]]
        traced_cells = [*encoder.reference_cells, *recent_cells]
        log_size_ratios = np.log(
            [max(self._constraints.compute_size_ratio(cell), 1e-3) for cell in traced_cells]
        )
        traced_inputs = _build_inputs(encoder.compute_choice_features(traced_cells))
        process = GaussianProcess(TRACE_KERNEL, traced_inputs, log_size_ratios)

        inputs = _build_inputs(encoder.compute_choice_features(list(map(get_cell, candidates))))
        posterior = process.compute_posterior(inputs)
        # The kernel is fixed, so the leave-one-out errors calibrate the variance.
        variance_scale = np.mean(process.leave_one_out_z_scores**2) + 1e-9
        size_z_scores = posterior.mean / np.sqrt(posterior.variance * variance_scale)
        graph_features = process.predict_other_outputs(inputs, encoder.compute_graph_features(traced_cells))
        features = np.column_stack([graph_features, inputs.features])
        untraced_candidates = list(map(_build_untraced_candidate, candidates, features, strict=True))
        # Rounding keeps the last bits of a linear algebra library from deciding ties.
        return _TracePredictions(untraced_candidates, size_z_scores.round(3))


def _build_untraced_candidate(candidate: Candidate, features: np.ndarray) -> Candidate:
    """Return `candidate` with its model replaced by a placeholder that has the predicted `features`."""
    placeholder = UntracedCandidate(str(get_cell(candidate)), features)
    return Point(candidate.values, placeholder) if isinstance(candidate, Point) else placeholder


def _build_inputs(features: np.ndarray) -> GPInputs:
    linear_features = LINEAR_COEFFICIENT_STD * np.column_stack([np.ones(len(features)), features])
    return GPInputs(features, linear_features, np.zeros(len(features)))
