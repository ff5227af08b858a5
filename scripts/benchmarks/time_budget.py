"""Compares `time_budget_s` on Ray with the best simulated budget. Trials sleep for tabulated training times."""

import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np
from ray import tune

from benchmarks.common import format_mean_and_error, get_seeds, print_table
from benchmarks.deadline import BUDGET_FRACTIONS, Scenario, simulate_deadline
from benchmarks.ray_session import start_ray_session
from benchmarks.tasks import Task, load_task
from divnas_tune import DiverseMBestSearcher, DiversePromotionScheduler

SCENARIO = Scenario("cifar10", worker_count=2, deadline=6.0)
SECONDS_PER_FULL_TRAINING = 6


def _create_trainable(task: Task) -> Callable:
    """Return a trainable that sleeps for the cost of its trial and reports the regret as "loss"."""
    reports = {}  # `task` itself is too large to serialize with the function.
    for cell in task.space.members() or ():
        for steps in task.steps:
            value, cost = task.evaluate(cell, steps)
            reports[str(cell), steps] = {"loss": float(task.best_value - value), "training_cost": float(cost)}

    def simulate_training(config: dict[str, Any], reports: dict) -> dict[str, float]:
        report = reports[config["cell"], config["steps"]]
        time.sleep(report["training_cost"] * SECONDS_PER_FULL_TRAINING)
        return dict(report)

    return tune.with_parameters(simulate_training, reports=reports)


def main(arguments: Namespace) -> None:
    """Print both regrets over `arguments.seeds` seeds, and the number of trials that the deadline interrupts."""
    task = load_task(arguments.table_directory, SCENARIO.task_name)
    seeds = get_seeds(arguments)
    deadline_regrets = []
    interrupted_counts = []
    with start_ray_session() as run_tune:
        for seed in seeds:
            searcher = DiverseMBestSearcher(task.space, seed=seed)
            analysis = run_tune(
                _create_trainable(task),
                search_alg=searcher,
                scheduler=DiversePromotionScheduler(steps=task.steps),
                num_samples=-1,
                time_budget_s=SCENARIO.deadline * SECONDS_PER_FULL_TRAINING,
                max_concurrent_trials=SCENARIO.worker_count,
            )
            assert searcher.best is not None, "no training ended before the deadline"
            assert searcher.best.steps == task.steps[-1], "no full training ended before the deadline"
            deadline_regrets.append(searcher.best.value)
            interrupted_counts.append(sum(not trial.last_result.get("done") for trial in analysis.trials))

    regrets_by_budget = [
        [simulate_deadline(arguments.table_directory, SCENARIO, fraction, seed) for seed in seeds]
        for fraction in BUDGET_FRACTIONS
    ]
    budget_regrets = min(regrets_by_budget, key=sum)
    budget_value = task.best_value - np.mean(budget_regrets)
    relative_difference = (np.mean(budget_regrets) - np.mean(deadline_regrets)) / budget_value
    columns = {
        "Regret, deadline on Ray": format_mean_and_error(deadline_regrets),
        "Regret, best budget": format_mean_and_error(budget_regrets),
        "Difference in the result": f"{relative_difference:+.2%}",
        "Interrupted trials per run": f"{np.mean(interrupted_counts):.1f}",
    }
    print_table(list(columns), [list(columns.values())])
