"""The sampler, which selects the next cells to train at the first rung and the next cell to promote."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from divnas_tune.core.acquisition.factory import MAX_PENDING_TRIALS, build_log_ehvi
from divnas_tune.core.acquisition.functions import AcquisitionFunction, FixedScoreAcquisition
from divnas_tune.core.constraints import Constraints
from divnas_tune.core.encoding.encoders import Candidate, get_encoder
from divnas_tune.core.history import History
from divnas_tune.core.jobs import Batch
from divnas_tune.core.options import Options
from divnas_tune.core.rung import Rung
from divnas_tune.core.sampling.candidates import CandidateGenerator
from divnas_tune.core.sampling.screening import get_deduplication_key
from divnas_tune.core.sampling.selection import Selection, select_candidates
from divnas_tune.core.sampling.strategies import (
    MAX_SCORED_CELLS,
    FixedRankingStrategy,
    ModelBasedStrategy,
    SamplingStrategy,
    StartupStrategy,
)
from divnas_tune.core.scheduling.schedules import LevelQuota
from divnas_tune.core.surrogates.model_set import ModelSet
from divnas_tune.core.surrogates.multi_fidelity import PRIOR_RESULT_COUNT
from divnas_tune.core.surrogates.outcome_transforms import subsample_by_rank
from divnas_tune.core.surrogates.predictors import create_predictor
from search_spaces import Space

BATCH_FRACTION = 1 / 12
"""The batch size as a fraction of the first rung's trials. So few more results would hardly change the choice."""
MAX_BATCH_SIZE = 32
RUNNER_UP_COUNT = 24
"""The number of unselected candidates that seed the next batch."""
MAX_PROMOTION_CANDIDATES = 256
"""The number of cells that a promotion scores under `delta="auto"`, which bounds the sampling time."""
AUTO_DELTA_PERCENTILE = 1
"""The percentile of the distances between random cells that `delta="auto"` means in a fixed ranking."""
LEADER_FRACTION = 0.1
"""The fraction of the short results that counts as the best end of the first objective."""
UCB_STD_MULTIPLIER = 2.0
"""Promotions are ranked by mean + this many standard deviations. Only the best one counts, so risk is cheap."""


class Promotion(NamedTuple):
    """A cell that was selected for a higher rung."""

    cell: Candidate
    delta: float
    """The distance that the cell keeps from the other cells of that rung."""
    trust: float
    """The estimated correlation between consecutive rungs."""


class Sampler:
    """Selects cells of `space` by Diverse M-Best over an acquisition function, given the results in `history`."""

    def __init__(self, space: Space, options: Options, history: History) -> None:
        self._options = options
        self._history = history
        self._encoder = get_encoder(space)
        self.constraints = Constraints(space, options)
        self.candidate_generator = CandidateGenerator(space, history, self.constraints, options.seed)
        self._model_set = ModelSet(self._encoder, history, options)
        predictor = create_predictor(options.predictor, options.seed)
        self._main_strategy: SamplingStrategy
        if options.beam or predictor is not None:
            self._main_strategy = FixedRankingStrategy(
                self._model_set, history, predictor, bool(options.beam)
            )
        else:
            self._main_strategy = ModelBasedStrategy(self._model_set, history)

    def sample_batch(self, level_quotas: Sequence[LevelQuota], rng: np.random.Generator) -> Batch:
        """Return untried cells for the first rung, from the first of `level_quotas` that has any.

        Every random draw comes from `rng`.
        """
        rung_correlation = self._model_set.fit().rung_correlation
        strategy = StartupStrategy() if self._is_startup_phase() else self._main_strategy
        exploitation_rate = strategy.compute_exploitation_rate()
        quota, cells = self.candidate_generator.generate_pool(
            level_quotas, rng, exploitation_rate, should_expand_all=bool(self._options.beam)
        )
        batch_size = self._compute_batch_size(quota)
        is_full_fidelity = strategy.should_target_full_fidelity(rng)
        cells = self._screen_candidates(cells, batch_size, is_full_fidelity)

        acquisition = strategy.build_acquisition(cells, is_full_fidelity)
        ranking = np.argsort(-acquisition.evaluate_acquisition(), kind="stable")
        delta = self._resolve_batch_delta()
        pending_cells = [job.cell for job in self._history.rungs[0].running_jobs.values()][
            -MAX_PENDING_TRIALS:
        ]
        selection = self._select_diverse_cells(acquisition, cells, pending_cells, batch_size, delta, rng)
        selected_cells = [cells[index] for index in selection.indices]
        runner_up_cells = [
            cells[index]
            for index in ranking[: RUNNER_UP_COUNT + batch_size]
            if index not in selection.indices
        ]

        # A random cell would respect neither the level nor the distance to the pending cells.
        if strategy.should_add_random_cells and quota.level is None and not (delta and pending_cells):
            selected_cells = self._add_random_cells(selected_cells, exploitation_rate, rng)
        return Batch(quota.level, selected_cells, runner_up_cells[:RUNNER_UP_COUNT], rung_correlation)

    def select_promotion(self, rung_index: int, eligible: np.ndarray | slice, is_last: bool) -> Promotion:
        """Select the cell to promote to the rung `rung_index`.

        `eligible` indexes the promotable cells of the source rung. The rung's first promotion goes to the
        best of them, and the next ones to the cells that were requested with `promote=True`. With several objectives,
        the promotion that `is_last` goes to the best cell by the first objective, unless one like it was promoted.
        """
        options = self._options
        rung_correlation = self._model_set.fit().rung_correlation
        promoted_cells = [job.cell for job in self._history.rungs[rung_index].started_jobs.values()]
        source_rung = self._history.get_source_rung(rung_index)
        indices = np.array(list(source_rung.promotable_indices.values()))[eligible]
        reserved_indices = [
            source_rung.promotable_indices.get(cell, -1) for cell in self._history.reserved_cell_strings
        ]
        is_reserved = np.isin(indices, reserved_indices)
        if promoted_cells and is_reserved.any():
            indices = indices[is_reserved]
        elif is_last and len(options.modes) > 1 and not self._has_promoted_leader(source_rung):
            indices = indices[[source_rung.objective_scores[indices, 0].argmax()]]
        scores = source_rung.scores
        max_count = MAX_PROMOTION_CANDIDATES if options.delta == "auto" else MAX_SCORED_CELLS
        indices = indices[subsample_by_rank(scores[indices], max_count)]
        cells = [source_rung.cells[index] for index in indices]

        acquisition = self._build_promotion_acquisition(cells, scores[indices], rung_index)
        requested_delta = 0.0 if options.delta == "auto" else options.delta
        [selected_index], delta = self._select_diverse_cells(
            acquisition, cells, promoted_cells, 1, requested_delta
        )
        cell = cells[selected_index]
        if options.delta == "auto" and promoted_cells:
            delta = float(self._encoder.compute_distances([cell], promoted_cells[-MAX_PENDING_TRIALS:]).min())
        return Promotion(cell, delta, rung_correlation)

    def _has_promoted_leader(self, source_rung: Rung) -> bool:
        """Return whether a running or finished full training has one of the best first objectives of `source_rung`."""
        last_rung = self._history.rungs[-1]
        cells = [job.cell for job in last_rung.running_jobs.values()]
        cells += [result.cell for result in last_rung.successful_results if not result.is_stopped]
        scores = source_rung.objective_scores[:, 0]
        threshold = np.quantile(
            scores[np.array(source_rung.violations) == 0], 1 - LEADER_FRACTION, method="higher"
        )
        indices = (source_rung.cell_indices.get(str(cell)) for cell in cells)
        return any(index is not None and scores[index] >= threshold for index in indices)

    def _is_startup_phase(self) -> bool:
        return self._encoder.is_hyperparameter_only and len(self._history.rungs[0].cells) < PRIOR_RESULT_COUNT

    def _compute_batch_size(self, quota: LevelQuota) -> int:
        if self._options.beam:
            return quota.capacity
        first_rung = self._history.rungs[0]
        batch_size = max(
            1, int(len(first_rung.started_jobs) * BATCH_FRACTION), len(first_rung.running_jobs) // 4
        )
        return min(batch_size, MAX_BATCH_SIZE, quota.capacity)

    def _screen_candidates(
        self, cells: list[Candidate], batch_size: int, is_full_fidelity: bool
    ) -> list[Candidate]:
        """Screen `cells` by `LogEHVI` under every strategy, because a predictor cannot score untraced models."""

        def compute_scores(untraced_candidates: list[Candidate]) -> np.ndarray:
            acquisition = build_log_ehvi(
                self._model_set, self._history, untraced_candidates, 0, is_full_fidelity=is_full_fidelity
            )
            return acquisition.evaluate_acquisition()

        needs_alternatives = isinstance(self._main_strategy, FixedRankingStrategy) or bool(
            self._resolve_batch_delta()
        )
        return self.candidate_generator.screen_candidates(
            cells, batch_size, compute_scores, needs_alternatives
        )

    def _resolve_batch_delta(self) -> float:
        if self._options.delta != "auto":
            return self._options.delta
        if isinstance(self._main_strategy, FixedRankingStrategy):
            return self._encoder.compute_distance_percentile(AUTO_DELTA_PERCENTILE)
        return 0.0  # The fantasies of `LogEHVI` already diversify the batch.

    def _add_random_cells(
        self, selected_cells: list[Candidate], exploitation_rate: float, rng: np.random.Generator
    ) -> list[Candidate]:
        """Return a batch of the same size, in which random cells displace the last of `selected_cells`."""
        random_count = rng.binomial(len(selected_cells), 1 - exploitation_rate)
        random_cells = self.candidate_generator.sample_random_cells(random_count, rng)
        if random_cells:
            encoded = self._model_set.encode(random_cells)
            is_probable_failure = self._model_set.fit().feasibility_model.predict_failure(encoded)
            is_probable_violation = self._model_set.constraint_model.predict_violation(encoded)
            random_cells = list(compress(random_cells, ~(is_probable_failure | is_probable_violation)))
        distinct_cells = {get_deduplication_key(cell): cell for cell in random_cells + selected_cells}
        return list(distinct_cells.values())[: len(selected_cells)]

    def _build_promotion_acquisition(
        self, cells: list[Candidate], observed_scores: np.ndarray, rung_index: int
    ) -> AcquisitionFunction:
        options = self._options
        if options.delta != "auto" and (options.beam or not options.delta) and len(options.modes) == 1:
            return FixedScoreAcquisition(observed_scores)  # The paper promotes by the observed score.
        return build_log_ehvi(
            self._model_set, self._history, cells, rung_index, ucb_std_multiplier=UCB_STD_MULTIPLIER
        )

    def _select_diverse_cells(
        self,
        acquisition: AcquisitionFunction,
        cells: Sequence[Candidate],
        avoided_cells: Sequence[Candidate],
        count: int,
        delta: float,
        rng: np.random.Generator | None = None,
    ) -> Selection:
        """Select `count` of `cells` that lie more than `delta` from each other and from `avoided_cells`.

        With `rng`, each exclusion applies with the probability of the option `p`. Without it, all apply.
        """
        if not delta or (count == 1 and not avoided_cells):
            return Selection(select_candidates(acquisition, count).indices, delta)
        return select_candidates(
            acquisition,
            count,
            delta=delta,
            compute_distance_row=self._encoder.build_distance_row_function(cells) if count > 1 else None,
            avoided_distances=self._encoder.compute_distances(avoided_cells, cells),
            exclusion_probability=self._options.p,
            rng=rng,
        )
