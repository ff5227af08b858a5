"""Compares a search that knows only its deadline with the best budget for that time, chosen in hindsight.

Times are simulated, in units of the task's mean full training.
"""

import heapq
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common import get_seeds, print_table, run_in_parallel
from benchmarks.simulation import RunningJob
from benchmarks.tasks import load_task
from divnas_tune import Search

TASK_NAMES = ("cifar10", "cifar100-small", "nb101-e12", "nlp")
BUDGET_FRACTIONS = (0.6, 0.7, 0.8, 0.9, 1.0)
"""The budgets to compare with, as fractions of the total time of all workers."""
JOB_OVERHEAD = 0.02


class Scenario(NamedTuple):
    """A task, and the workers and the time that are available for it."""

    task_name: str
    worker_count: int
    deadline: float


SCENARIOS = [
    Scenario(task_name, worker_count, deadline)
    for task_name in TASK_NAMES
    for worker_count, deadline in [(1, 8.0), (4, 3.5)]
]


def simulate_deadline(
    table_directory: Path, scenario: Scenario, budget_fraction: float | None, seed: int
) -> float:
    """Return the regret of the full trainings that end by the deadline, or of a random cell if none does.

    If `budget_fraction` is None, the search plans for the deadline of `scenario`. Otherwise it gets only a budget,
    which is that fraction of the total worker time.
    """
    task = load_task(table_directory, scenario.task_name)
    budget = None
    if budget_fraction is not None:
        budget = budget_fraction * scenario.worker_count * scenario.deadline
    search = Search(task.space, steps=task.steps, budget=budget, seed=seed)
    running_jobs: list[RunningJob] = []
    full_values = []
    current_time = 0.0
    while True:
        remaining_time = scenario.deadline - current_time if budget is None else None
        search.plan_time(remaining_time, scenario.worker_count)
        if len(running_jobs) < scenario.worker_count and (job := search.ask()):
            evaluation = task.evaluate(job.cell, job.steps)
            end_time = current_time + evaluation.cost + JOB_OVERHEAD
            heapq.heappush(running_jobs, RunningJob(end_time, job.id, job, evaluation))
        elif running_jobs and running_jobs[0].end_time <= scenario.deadline:
            completed = heapq.heappop(running_jobs)
            current_time = completed.end_time
            value, cost = completed.evaluation
            search.tell(completed.job, value, cost=cost, seconds=cost + JOB_OVERHEAD)
            if completed.job.steps == task.steps[-1]:
                full_values.append(value)
        else:
            break
    if full_values:
        return task.best_value - max(full_values)
    random_cell = task.space.sample(np.random.default_rng(seed))
    return task.best_value - task.evaluate(random_cell, task.steps[-1]).value


def main(arguments: Namespace) -> None:
    """Print the mean regret over `arguments.seeds` seeds with a deadline and with the best budget."""
    runs = [
        (arguments.table_directory, scenario, budget_fraction, seed)
        for scenario in SCENARIOS
        for budget_fraction in (None, *BUDGET_FRACTIONS)
        for seed in get_seeds(arguments)
    ]
    regrets = np.reshape(run_in_parallel(simulate_deadline, runs), (len(SCENARIOS), -1, arguments.seeds))
    rows = []
    for scenario, (deadline_regret, *budget_regrets) in zip(SCENARIOS, regrets.mean(axis=2), strict=True):
        budget_regret = min(budget_regrets)
        budget_value = load_task(arguments.table_directory, scenario.task_name).best_value - budget_regret
        relative_difference = (budget_regret - deadline_regret) / abs(budget_value)
        rows.append(
            [
                scenario.task_name,
                scenario.worker_count,
                f"{deadline_regret:.3f}",
                f"{budget_regret:.3f}",
                f"{relative_difference:+.2%}",
            ]
        )
    print_table(["", "Workers", "Regret, deadline", "Regret, best budget", "Difference in the result"], rows)
