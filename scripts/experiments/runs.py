"""The runs that experiments share: random cells trained at every rung, and the paper's progressive search."""

from argparse import Namespace
from collections.abc import Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
from benchmarks.common import run_in_parallel

from divnas_tune import Search, distance_percentiles
from divnas_tune.core.storage.serialization import FORMAT_VERSION
from experiments.evaluators import Evaluator
from experiments.store import load_or_compute
from search_spaces import Cell, Space

EXCLUSION_PROBABILITY = 0.5
"""The option `p`: the probability that a cell within δ of a selected cell is excluded from a batch."""
DELTA_PERCENTILE = 10
OVERSAMPLING_FACTOR = 4
METHOD_NAMES = ("PNAS", "Divs-PNAS")
"""The search with δ = 0, and the search with δ > 0."""


class RandomCells(NamedTuple):
    """The random cells of one repeat, and their results."""

    cells: list[Cell]
    accuracies: np.ndarray
    """The validation accuracies, of shape (cells, rungs)."""


class SearchTrial(NamedTuple):
    """A short training in a search. The cache stores the fields in this order."""

    cell_string: str
    level: int
    accuracy: float


SearchHistory = list[SearchTrial]


def resolve_delta(evaluator: Evaluator, arguments: Namespace) -> float:
    """Return `arguments.delta`, or by default a low percentile of the distances in the space of `evaluator`.

    The paper does not state its δ. In the PNAS space the default is 1.2.
    """
    if arguments.delta is not None:
        return arguments.delta
    return round(distance_percentiles(evaluator.space, [DELTA_PERCENTILE])[DELTA_PERCENTILE], 1)


def evaluate_random_cells(evaluator: Evaluator, arguments: Namespace) -> list[RandomCells]:
    """Return, for each repeat that `arguments` requests, random cells and their accuracies from `evaluator`."""
    repeat_count = arguments.repeats or evaluator.scale.pool_repeat_count
    cells_by_repeat = [
        _sample_distinct_cells(evaluator.space, evaluator.scale.cell_count, seed)
        for seed in range(repeat_count)
    ]
    runs = [(evaluator, str(cell), seed) for seed, cells in enumerate(cells_by_repeat) for cell in cells]
    results = run_in_parallel(_evaluate_all_rungs, runs, arguments.workers)
    accuracies = np.reshape(results, (repeat_count, -1, len(evaluator.rung_steps)))
    return list(map(RandomCells, cells_by_repeat, accuracies, strict=True))


def _sample_distinct_cells(space: Space, cell_count: int, seed: int) -> list[Cell]:
    rng = np.random.default_rng(seed)
    if (members := space.members()) is not None:
        cells = [members[index] for index in rng.permutation(len(members))[:cell_count].tolist()]
    else:
        cells = list(dict.fromkeys(space.sample(rng) for _ in range(OVERSAMPLING_FACTOR * cell_count)))
    if len(cells) < cell_count:
        raise ValueError(
            f"found only {len(cells)} distinct cells in {space}, not {cell_count}; lower --cells"
        )
    return cells[:cell_count]


def _evaluate_all_rungs(evaluator: Evaluator, cell_string: str, seed: int) -> list[float]:
    return [evaluator.evaluate(cell_string, steps, seed).validation for steps in evaluator.rung_steps]


def run_searches(
    evaluator: Evaluator, arguments: Namespace, deltas: Sequence[float], beam_width: int, repeat_count: int
) -> list[Sequence[SearchHistory]]:
    """Return `repeat_count` histories of a search with `beam_width` for each of `deltas`.

    The seed is the index of the repeat, so the searches of different δ are paired.
    """
    if evaluator.space.levels == 1:
        raise ValueError(
            "this table is a sample of its space, so its cells cannot be expanded; use a NAS-Bench-201 table"
        )
    shared_options = {
        "steps": [evaluator.short_steps],
        "predictor": arguments.predictor,
        "beam": beam_width,
        "p": EXCLUSION_PROBABILITY,
    }
    runs = [
        (evaluator, {**shared_options, "delta": float(delta), "seed": seed})
        for delta in deltas
        for seed in range(repeat_count)
    ]
    histories = run_in_parallel(_run_cached_search, runs, arguments.workers)
    return list(batched(histories, repeat_count, strict=True))


def _run_cached_search(evaluator: Evaluator, search_options: dict[str, Any]) -> SearchHistory:
    def run_search() -> SearchHistory:
        search = Search(evaluator.space, **search_options)
        while (job := search.ask()) is not None:
            search.tell(job, evaluator.evaluate(job.cell, job.steps, search_options["seed"]).validation)
        return [SearchTrial(str(result.cell), result.job.level, result.value) for result in search.results]

    key = {
        **evaluator.compute_source_key(),
        "space": repr(evaluator.space),
        "search": FORMAT_VERSION,
        **search_options,
    }
    stored_trials = load_or_compute(evaluator.output_directory / "searches", key, run_search)
    return [SearchTrial(*fields) for fields in stored_trials]


def get_level_accuracies(history: SearchHistory, level: int) -> np.ndarray:
    """Return the accuracies of the trials of `history` at `level`."""
    return np.array([trial.accuracy for trial in history if trial.level == level])


def find_best_cell(history: SearchHistory, level: int) -> str:
    """Return the string of the most accurate cell of `history` at `level`."""
    level_trials = [trial for trial in history if trial.level == level]
    return max(level_trials, key=lambda trial: trial.accuracy).cell_string
