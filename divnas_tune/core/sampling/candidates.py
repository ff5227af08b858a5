"""Generation of the untried cells to score: children and mutations of good cells, and random cells."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from divnas_tune.core.constraints import Constraints
from divnas_tune.core.encoding.encoders import REFERENCE_MODEL_COUNT, Candidate, get_encoder
from divnas_tune.core.history import History
from divnas_tune.core.sampling.screening import CandidateFilter, ScoreFunction
from divnas_tune.core.scheduling.schedules import LevelQuota
from search_spaces import Space

# These pool sizes determine the sampling time.
PARENT_COUNT = 12
OFFSPRING_COUNT = 192
RANDOM_CELL_COUNT = 64
ENUMERATED_CELL_COUNT = 512
"""The sample size in an enumerable space. It is larger, because the features of those cells stay cached."""
MAX_SAMPLING_ROUNDS = 40
"""A space that is not enumerable counts as exhausted after this many rounds without an untried cell."""
MAX_SCREENED_MODELS = 4096
"""In a `ModelSpace`, the number of candidates that are screened before the space counts as exhausted."""


class CandidatePool(NamedTuple):
    """The untried `cells` that were generated for the level of `quota`."""

    quota: LevelQuota
    cells: list[Candidate]


class CandidateGenerator:
    """Generates untried cells of `space` that meet `constraints`, guided by the results in `history`."""

    def __init__(self, space: Space, history: History, constraints: Constraints, seed: int) -> None:
        """Create the generator, or raise ValueError if no cell meets `constraints`.

        `seed` seeds `find_untried_cell`.
        """
        self._space = space
        self._history = history
        self._constraints = constraints
        self._seed = seed
        self._cached_tried_count = -1
        self._cached_untried_cell: Candidate | None = None
        self._tried_network_keys: set[Hashable] = set()
        self._keyed_job_count = 0
        self.roots = space.roots()
        self._known_feasible_cells = (
            [constraints.find_feasible_cell(self.roots)] if constraints.is_active else []
        )
        encoder = get_encoder(space)
        self._reference_cells = encoder.reference_cells[:REFERENCE_MODEL_COUNT]
        model_encoder = encoder.model_encoder
        self._filter = CandidateFilter(model_encoder, history, constraints) if model_encoder else None

    def generate_pool(
        self,
        level_quotas: Sequence[LevelQuota],
        rng: np.random.Generator,
        exploitation_rate: float,
        should_expand_all: bool,
    ) -> CandidatePool:
        """Return the candidates of the first of `level_quotas` that has any, in a random order that breaks ties.

        A higher `exploitation_rate` concentrates the candidates of a quota without a level near the best cells.
        With `should_expand_all`, as in beam search, a level's candidates are all children of the level below.
        """
        for quota in level_quotas:
            if quota.level is None:
                cells = self._generate_at_any_level(rng, local_fraction=exploitation_rate**2)
            else:
                cells = self._generate_at_level(quota.level, rng, should_expand_all)
            if cells:
                break
        return CandidatePool(quota, [cells[index] for index in rng.permutation(len(cells))])

    def screen_candidates(
        self, cells: list[Candidate], batch_size: int, compute_scores: ScoreFunction, needs_alternatives: bool
    ) -> list[Candidate]:
        """Return those of `cells` from which a batch of `batch_size` is selected.

        In a `ModelSpace`, only the few that `compute_scores` ranks highest are traced and kept. In any other
        space, all are kept. `needs_alternatives` means that the batch is selected by more than these scores.
        """
        if self._filter is None:
            return cells
        trace_count = batch_size + self._filter.count_extra_traces(needs_alternatives)
        best_cells = self._filter.select_best(cells, trace_count, compute_scores)
        return best_cells or self._list_fallback_cells()

    def sample_random_cells(self, count: int, rng: np.random.Generator) -> list[Candidate]:
        """Sample `count` cells with `rng`, and return those that are untried and feasible."""
        cells = self._filter_untried(self._space.sample(rng) for _ in range(count))
        return self._filter.select_valid(cells, count) if self._filter else cells

    def find_untried_cell(self) -> Candidate | None:
        """Return an untried feasible cell, or None if the space is exhausted. The history determines the result."""
        tried_count = len(self._history.tried_cell_strings)
        if self._cached_tried_count != tried_count:
            cells = self._search_for_untried_cell(np.random.default_rng([self._seed, tried_count, 1]))
            self._cached_untried_cell = cells[0] if cells else None
            self._cached_tried_count = tried_count
        return self._cached_untried_cell

    def _list_fallback_cells(self) -> list[Candidate]:
        cell = self.find_untried_cell()
        return [] if cell is None else [cell]

    def _generate_at_level(
        self, level: int, rng: np.random.Generator, should_expand_all: bool
    ) -> list[Candidate]:
        """Return untried cells of `level`, grown from the best cells of the level below, or from all of them."""
        if level == 1:
            return self._filter_untried(self.roots)
        parents = self._rank_evaluated_cells(level - 1) or self._find_unevaluated_parents(level - 1, rng)
        children: Iterable[Candidate]
        if should_expand_all:
            children = (child for parent in parents for child in self._space.expand(parent))
        else:
            sampled_parents = _sample_by_rank(parents[:PARENT_COUNT], OFFSPRING_COUNT, rng)
            children = (self._space.grow(parent, rng) for parent in sampled_parents)
        return [cell for cell in self._filter_untried(children) if self._space.level(cell) == level]

    def _generate_at_any_level(self, rng: np.random.Generator, local_fraction: float) -> list[Candidate]:
        """Return untried cells of any level. `local_fraction`, from 0 to 1, scales the number near the best ones."""
        space = self._space
        history = self._history
        best_cells = [
            cell
            for rung in history.rungs[::-1]
            for cell in _select_top_cells(rung.cells, rung.scores, PARENT_COUNT)
        ]
        runner_up_cells = history.runner_up_cells[: round(local_fraction * len(history.runner_up_cells))]
        parent_count = round(local_fraction * OFFSPRING_COUNT / 2)
        parents = _sample_by_rank(best_cells, parent_count, rng) + _sample_by_rank(
            runner_up_cells, parent_count, rng
        )
        local_cells = [*runner_up_cells, *self._generate_offspring(parents, rng)]
        members = space.members()
        if members is None:
            random_count = max(RANDOM_CELL_COUNT, OFFSPRING_COUNT - len(local_cells))
            random_cells = [space.sample(rng) for _ in range(random_count)]
        else:
            indices = rng.choice(len(members), min(ENUMERATED_CELL_COUNT, len(members)), replace=False)
            random_cells = [members[index] for index in indices.tolist()]
        return self._filter_untried(local_cells + random_cells) or self._list_fallback_cells()

    def _search_for_untried_cell(self, rng: np.random.Generator) -> list[Candidate]:
        """Return a list of one valid cell, or an empty list."""
        if self._filter is None:
            return self._filter_untried(self._iterate_space(rng), max_count=1)
        # The sources are in ascending order of cost, starting with models that are already traced.
        last_batch = self._history.last_batch
        runner_up_cells = last_batch.runner_up_cells if last_batch else []
        traced_cells = self._filter_untried(
            [*runner_up_cells, *self._known_feasible_cells, *self._reference_cells]
        )
        if cells := self._filter.select_valid(traced_cells, 1):
            return cells
        parents = _sample_by_rank([job.cell for job in self._history.jobs[::-1]], RANDOM_CELL_COUNT, rng)
        if cells := self._filter.select_best(self._filter_untried(self._generate_offspring(parents, rng)), 1):
            return cells
        for max_count in (RANDOM_CELL_COUNT, MAX_SCREENED_MODELS):
            if cells := self._filter.select_best(
                self._filter_untried(self._iterate_space(rng), max_count), 1
            ):
                return cells
        return []

    def _iterate_space(self, rng: np.random.Generator) -> Iterator[Candidate]:
        """Yield every cell of an enumerable space from a random offset, or else a bounded number of samples."""
        space = self._space
        members = space.members()
        if members is not None:
            offset = int(rng.integers(len(members)))
            yield from (members[index - offset] for index in range(len(members)))
            return
        for _ in range(MAX_SAMPLING_ROUNDS):
            yield from (space.sample(rng) for _ in range(OFFSPRING_COUNT))
            # Under tight constraints or in a small space, the remaining cells lie near those already tried.
            started_cells = [job.cell for job in self._history.rungs[0].started_jobs.values()]
            parents = _sample_by_rank(
                (started_cells + self._known_feasible_cells)[::-1], OFFSPRING_COUNT, rng
            )
            yield from (*self._known_feasible_cells, *self.roots, *self._generate_offspring(parents, rng))

    def _generate_offspring(self, parents: Sequence[Candidate], rng: np.random.Generator) -> list[Candidate]:
        """Return a child or a mutation of each of `parents`, or nothing if the space defines neither."""
        space = self._space
        if type(space).mutate is Space.mutate and space.levels == 1:
            return []
        return [
            space.grow(parent, rng)
            if space.level(parent) < space.levels and rng.random() < 0.5
            else space.mutate(parent, rng)
            for parent in parents
        ]

    def _rank_evaluated_cells(self, level: int) -> list[Candidate]:
        """Return the cells of `level` that have a first-rung result, best first."""
        rung = self._history.rungs[0]
        ranked_cells = _select_top_cells(rung.cells, rung.scores, len(rung.cells))
        return [cell for cell in ranked_cells if self._space.level(cell) == level]

    def _find_unevaluated_parents(self, level: int, rng: np.random.Generator) -> list[Candidate]:
        """Return parents from a `level` that has no result yet: its pending cells, or else untried ones."""
        pending_cells = [
            job.cell for job in self._history.rungs[0].running_jobs.values() if job.level == level
        ]
        if pending_cells:
            return pending_cells
        return _sample_by_rank(
            self._generate_at_level(level, rng, should_expand_all=False), PARENT_COUNT, rng
        )

    def _filter_untried(self, cells: Iterable[Candidate], max_count: int | None = None) -> list[Candidate]:
        """Return the first `max_count` distinct, untried and feasible `cells`.

        Where checking feasibility takes a trace, that check is left to the `CandidateFilter`.
        """
        tried_strings = self._history.tried_cell_strings
        should_check_constraints = self._constraints.is_active and self._filter is None
        seen_strings: set[str] = set()
        seen_network_keys: set[Hashable] = set()

        def is_acceptable(cell: Candidate) -> bool:
            cell_string = str(cell)
            if cell_string in tried_strings or cell_string in seen_strings:
                return False
            seen_strings.add(cell_string)
            if should_check_constraints and not self._constraints.is_feasible(cell):
                return False
            return self._claim_network(cell, seen_network_keys)

        return list(islice(filter(is_acceptable, cells), max_count))

    def _claim_network(self, cell: Candidate, seen_keys: set[Hashable]) -> bool:
        """Add the network key of `cell` to `seen_keys`. Return False if it was there, or a job has that key."""
        compute_key = self._space.network_key
        if compute_key is None:
            return True
        jobs = self._history.jobs
        self._tried_network_keys.update(compute_key(job.cell) for job in jobs[self._keyed_job_count :])
        self._keyed_job_count = len(jobs)
        key = compute_key(cell)
        if key in self._tried_network_keys or key in seen_keys:
            return False
        seen_keys.add(key)
        return True


def _select_top_cells(cells: Sequence[Candidate], scores: np.ndarray, count: int) -> list[Candidate]:
    return [cells[index] for index in np.argsort(-scores, kind="stable")[:count].tolist()]


def _sample_by_rank(cells: Sequence[Candidate], count: int, rng: np.random.Generator) -> list[Candidate]:
    """Sample `count` of `cells` with replacement at the indices floor(u² * len(cells)), which favors early ones."""
    if not cells:
        return []
    indices = (rng.random(count) ** 2 * len(cells)).astype(int)
    return [cells[index] for index in indices.tolist()]
