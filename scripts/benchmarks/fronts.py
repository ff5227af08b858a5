"""Optimizes CIFAR-100 accuracy and device latency together, scored by the hypervolume of the full trainings."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optuna

from benchmarks.baselines import SHORT_BUDGET_FRACTIONS, suggest_candidate
from benchmarks.common import get_seeds, print_table, run_in_parallel
from benchmarks.protocol import Curve, Outcome, compute_speed_up, summarize_runs
from benchmarks.tables import read_frame
from benchmarks.tasks import load_task
from divnas_tune import Search
from divnas_tune.core.acquisition.pareto import find_pareto_front
from search_spaces import Cell

SHORT_STEPS = 12
FULL_STEPS = 200
SINGLE_RUNG_BUDGETS = (20, 40, 80)
TWO_RUNG_BUDGETS = (5, 10, 20)
BASELINE_BUDGETS = (10, 20, 40, 80, 160, 320)
TWO_STAGE_BASELINE_BUDGETS = (2.5, 5, 10, 20, 40, 80)

SINGLE_RUNG = "one rung"
KNOWN_LATENCY = "one rung, latency known"
TWO_RUNGS = "two rungs"
VARIANTS = (SINGLE_RUNG, KNOWN_LATENCY, TWO_RUNGS)


class Baseline(NamedTuple):
    """A multi-objective Optuna sampler, and the number of proposals after which it stops."""

    create_sampler: Callable[..., optuna.samplers.BaseSampler]
    max_proposals: int


BASELINES = {
    "NSGA-II": Baseline(partial(optuna.samplers.NSGAIISampler, population_size=20), max_proposals=600),
    "TPE": Baseline(optuna.samplers.TPESampler, max_proposals=400),
}


class Objectives(NamedTuple):
    """The two objective values of one training."""

    accuracy: float
    latency: float


class LatencyTable:
    """The CIFAR-100 task in `table_directory`, with each cell's latency on `device` from HW-NAS-Bench.

    The reference point of the hypervolume is the table's median accuracy and its largest latency.
    """

    def __init__(self, table_directory: Path, device: str) -> None:
        self.task = load_task(table_directory, "cifar100")
        frame = read_frame(table_directory, "nb201_cifar100_latency")
        self._latencies = dict(zip(frame["arch"], frame[f"{device}_latency"], strict=True))
        scores = self.compute_scores(self._latencies, FULL_STEPS)
        self._reference_point = np.array([np.median(scores[:, 0]), scores[:, 1].min()])
        self._max_hypervolume = self._compute_hypervolume(scores)

    def get_latency(self, cell: Cell | str) -> float:
        """Return the latency of `cell`."""
        return self._latencies[str(cell)]

    def evaluate(self, cell: Cell | str, steps: int) -> Objectives:
        """Return the accuracy of `cell` after `steps`, and its latency."""
        return Objectives(self.task.evaluate(cell, steps).value, self.get_latency(cell))

    def compute_scores(self, cells: Iterable[Cell | str], steps: int) -> np.ndarray:
        """Return the accuracy after `steps` and the negated latency of `cells`, with shape (cells, 2)."""
        return np.array([self.evaluate(cell, steps) for cell in cells]) * [1, -1]

    def compute_regret(self, cells: Iterable[Cell | str]) -> float:
        """Return the fraction of the table's hypervolume that the full results of `cells` do not dominate."""
        return 1 - self._compute_hypervolume(self.compute_scores(cells, FULL_STEPS)) / self._max_hypervolume

    def _compute_hypervolume(self, scores: np.ndarray) -> float:
        gains = (scores - self._reference_point).clip(0)
        accuracy_gains, latency_gains = gains[
            find_pareto_front(gains)
        ].T  # The front is sorted by decreasing accuracy.
        return accuracy_gains @ np.diff(latency_gains, prepend=0)


_load_latency_table = cache(LatencyTable)


def run_pareto_search(table: LatencyTable, budget: int, seed: int, **search_options: Any) -> Outcome:
    """Run a two-objective `Search` with `budget`, `seed` and `search_options` on `table`."""
    search = Search(table.task.space, mode=("max", "min"), budget=budget, seed=seed, **search_options)
    while (job := search.ask()) is not None:
        search.tell(job, table.evaluate(job.cell, job.steps))
    return Outcome(search.spent, table.compute_regret(result.cell for result in search.front))


def _run_variant(table: LatencyTable, variant: str, seed: int) -> list[Outcome]:
    if variant == TWO_RUNGS:
        steps = (SHORT_STEPS, FULL_STEPS)
        return [run_pareto_search(table, budget, seed, steps=steps) for budget in TWO_RUNG_BUDGETS]
    options: dict[str, Any] = {"steps": FULL_STEPS}
    if variant == KNOWN_LATENCY:
        options["known"] = (None, table.get_latency)
    return [run_pareto_search(table, budget, seed, **options) for budget in SINGLE_RUNG_BUDGETS]


def _propose_cells(table: LatencyTable, baseline: Baseline, steps: int, seed: int) -> list[str]:
    """Return the distinct cells that `baseline` proposes, in order. Duplicates cost it nothing."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        sampler=baseline.create_sampler(seed=seed), directions=["maximize", "minimize"]
    )
    cells = []
    for _ in range(baseline.max_proposals):
        trial = study.ask()
        cell = suggest_candidate(trial, table.task)
        study.tell(trial, table.evaluate(cell, steps))
        cells.append(cell)
    return list(dict.fromkeys(cells))


def _select_by_pareto_rank(scores: np.ndarray, count: int) -> Iterator[int]:
    """Yield `count` row indices of `scores` by non-dominated sorting, spaced evenly over the last front."""
    remaining_rows = np.arange(len(scores))
    while count > 0 and len(remaining_rows):
        front = remaining_rows[find_pareto_front(scores[remaining_rows])]
        yield from front[np.linspace(0, len(front) - 1, min(count, len(front))).astype(int)]
        remaining_rows = np.setdiff1d(remaining_rows, front)
        count -= len(front)


def _run_two_stages(
    table: LatencyTable, cells: Sequence[str], budget: float, short_fraction: float
) -> Outcome:
    """Spend `short_fraction` of `budget` on short trainings of `cells`, and promote the best with the rest."""
    short_cells = cells[: int(short_fraction * budget * FULL_STEPS / SHORT_STEPS)]
    short_cost = len(short_cells) * SHORT_STEPS / FULL_STEPS
    scores = table.compute_scores(short_cells, SHORT_STEPS)
    promoted_cells = [short_cells[row] for row in _select_by_pareto_rank(scores, round(budget - short_cost))]
    return Outcome(short_cost + len(promoted_cells), table.compute_regret(promoted_cells))


def run_method(table_directory: Path, device: str, method: str, seed: int) -> dict[str, list[Outcome]]:
    """Return the outcome of `method` at each budget, by label. A baseline also runs in two stages."""
    table = _load_latency_table(table_directory, device)
    if method in VARIANTS:
        return {method: _run_variant(table, method, seed)}
    full_cells = _propose_cells(table, BASELINES[method], FULL_STEPS, seed)
    prefixes = [full_cells[:budget] for budget in BASELINE_BUDGETS]
    outcomes = {method: [Outcome(len(cells), table.compute_regret(cells)) for cells in prefixes]}
    short_cells = _propose_cells(table, BASELINES[method], SHORT_STEPS, seed)
    for fraction in SHORT_BUDGET_FRACTIONS:
        outcomes[f"{method}, {fraction:.0%} short"] = [
            _run_two_stages(table, short_cells, budget, fraction) for budget in TWO_STAGE_BASELINE_BUDGETS
        ]
    return outcomes


def _compute_speed_ups(curves: dict[str, Curve]) -> list[float]:
    """Return the speed-up of each variant, then that of two rungs over the two-stage baselines."""
    single_stage_curves = [curves[name] for name in BASELINES]
    two_stage_curves = [curve for label, curve in curves.items() if label.endswith("short")]
    max_baseline_cost = BASELINE_BUDGETS[-1]
    return [
        compute_speed_up(curves[SINGLE_RUNG], SINGLE_RUNG_BUDGETS, single_stage_curves, max_baseline_cost),
        compute_speed_up(curves[KNOWN_LATENCY], SINGLE_RUNG_BUDGETS, single_stage_curves, max_baseline_cost),
        compute_speed_up(curves[TWO_RUNGS], TWO_RUNG_BUDGETS, single_stage_curves, max_baseline_cost),
        compute_speed_up(curves[TWO_RUNGS], TWO_RUNG_BUDGETS, two_stage_curves, max_baseline_cost),
    ]


def main(arguments: Namespace) -> None:
    """Print the speed-ups for each of `arguments.devices`."""
    rows = []
    for device in arguments.devices:
        runs = [
            (arguments.table_directory, device, method, seed)
            for method in (*VARIANTS, *BASELINES)
            for seed in get_seeds(arguments)
        ]
        curves = summarize_runs(run_in_parallel(run_method, runs))
        rows.append([device, *(f"{speed_up:.1f}x" for speed_up in _compute_speed_ups(curves))])
    print("Speed-up over the better of NSGA-II and TPE\n")
    print_table(["Device", *VARIANTS, "two rungs, over two-stage baselines"], rows)
