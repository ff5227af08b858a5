"""The evaluation protocol: curves of regret against cost, and the speed-up over the best baseline optimizer."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from benchmarks.tasks import Task
from divnas_tune import Search

MAX_BASELINE_COST_FACTOR = 16
"""The cost charged to a baseline is capped at this multiple of the task's smallest budget."""


class Outcome(NamedTuple):
    """The result of one search."""

    cost: float
    """The total training time, in mean full trainings."""
    regret: float
    """The task's best full result minus the best full result of the search."""


class CurvePoint(NamedTuple):
    """The mean outcome over seeds at one budget. regret.json stores the fields in this order."""

    cost: float
    regret: float
    standard_error: float = 0.0
    """The standard error of the mean regret."""


Curve = Sequence[CurvePoint]
"""The points of one method, by increasing budget."""


def run_search(
    task: Task, budget: float, seed: int, should_report_costs: bool = True, **search_options: Any
) -> Outcome:
    """Run a sequential `Search` with `budget`, `seed` and `search_options` on `task`.

    The outcome has the true cost of the trainings, even if `should_report_costs` hides it from the search.
    """
    search = Search(task.space, steps=task.steps, budget=budget, seed=seed, **search_options)
    total_cost = 0.0
    while (job := search.ask()) is not None:
        value, cost = task.evaluate(job.cell, job.steps)
        search.tell(job, value, cost=cost if should_report_costs else None)
        total_cost += cost
    return Outcome(total_cost, compute_regret(task, search))


def compute_regret(task: Task, search: Search) -> float:
    """Return the simple regret of the finished `search` on `task`."""
    best_result = search.best
    assert best_result is not None, "the search ended without a result"
    assert best_result.steps == task.steps[-1], "the search ended without a full training"
    return task.best_value - best_result.value


def summarize_outcomes(outcomes: Sequence[Outcome]) -> CurvePoint:
    """Return the mean of `outcomes`, which come from different seeds at one budget."""
    costs, regrets = np.array(outcomes).T
    standard_error = regrets.std(ddof=1) / math.sqrt(len(regrets)) if len(regrets) > 1 else 0.0
    return CurvePoint(float(costs.mean()), float(regrets.mean()), float(standard_error))


def summarize_runs(runs: Iterable[dict[str, list[Outcome]]]) -> dict[str, Curve]:
    """Return the mean curve of each label. Each of `runs` maps labels to one seed's outcome at every budget."""
    outcomes_by_label: dict[str, list[list[Outcome]]] = {}
    for run in runs:
        for label, outcomes in run.items():
            outcomes_by_label.setdefault(label, []).append(outcomes)
    return {
        label: [summarize_outcomes(at_budget) for at_budget in zip(*by_seed, strict=True)]
        for label, by_seed in outcomes_by_label.items()
    }


def interpolate_cost(curve: Curve, target_regret: float) -> float:
    """Return the lowest cost at which `curve` reaches `target_regret`, or infinity if it never does.

    The regret is interpolated linearly in the logarithm of the cost.
    """
    if curve[0].regret <= target_regret:
        return curve[0].cost
    for start, end in pairwise(curve):
        if end.regret <= target_regret:
            fraction = (start.regret - target_regret) / (start.regret - end.regret)
            return start.cost * (end.cost / start.cost) ** fraction
    return math.inf


def compute_speed_up(
    curve: Curve,
    budgets: Sequence[int],
    baseline_curves: Sequence[Curve],
    max_baseline_cost: float | None = None,
) -> float:
    """Return the geometric mean, over `budgets`, of the best baseline's cost divided by the cost in `curve`.

    The numerator is the lowest cost at which any of `baseline_curves` reaches the same regret, capped at
    `max_baseline_cost`. The denominator is at least the budget, even if the search spent less.
    """
    if max_baseline_cost is None:
        max_baseline_cost = MAX_BASELINE_COST_FACTOR * budgets[0]
    ratios = []
    for point, budget in zip(curve, budgets, strict=True):
        baseline_costs = [interpolate_cost(baseline, point.regret) for baseline in baseline_curves]
        ratios.append(min(max_baseline_cost, *baseline_costs) / max(point.cost, budget))
    return compute_geometric_mean(ratios)


def compute_geometric_mean(ratios: Sequence[float]) -> float:
    """Return the geometric mean of the positive `ratios`."""
    return float(np.exp(np.log(ratios).mean()))
