"""Simulates many workers, with tabulated training times and the measured time of `ask` and `tell`."""

import heapq
import time
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common import get_seeds, print_table, run_in_parallel
from benchmarks.protocol import Curve, Outcome, compute_regret, interpolate_cost, summarize_outcomes
from benchmarks.simulation import RunningJob
from benchmarks.tasks import load_task
from divnas_tune import Search

SECONDS_PER_FULL_TRAINING = 1800
"""Approximately the mean duration of a full training in the CIFAR-10 tables."""
TASK_NAMES = ("cifar10", "cifar100-small", "nb101-e12")
UTILIZATION_WORKER_COUNT = 256
UTILIZATION_BUDGETS = (100, 400, 1000)
PARALLEL_WORKER_COUNT = 16
PARALLEL_BUDGETS = (10, 20, 40)
SERIAL_BUDGETS = (2.5, 5, *PARALLEL_BUDGETS)


class SimulationResult(NamedTuple):
    """The result of one simulated search."""

    outcome: Outcome
    utilization: float
    """The fraction of worker time that is in use until the last job starts."""


def simulate_workers(
    table_directory: Path, task_name: str, worker_count: int, budget: float, seed: int
) -> SimulationResult:
    """Simulate a search of the task `task_name` with `budget` and `seed` on `worker_count` workers."""
    task = load_task(table_directory, task_name)
    search = Search(task.space, steps=task.steps, budget=budget, seed=seed)
    running_jobs: list[RunningJob] = []
    start_times = []
    end_times = []
    current_time = 0.0
    while True:
        timer_start = time.perf_counter()
        job = search.ask() if len(running_jobs) < worker_count else None
        if job is None:
            if not running_jobs:
                break
            completed = heapq.heappop(running_jobs)
            search.tell(completed.job, completed.evaluation.value, cost=completed.evaluation.cost)
            current_time = max(current_time, completed.end_time)
        current_time += time.perf_counter() - timer_start
        if job is not None:
            evaluation = task.evaluate(job.cell, job.steps)
            end_time = current_time + evaluation.cost * SECONDS_PER_FULL_TRAINING
            start_times.append(current_time)
            end_times.append(end_time)
            heapq.heappush(running_jobs, RunningJob(end_time, job.id, job, evaluation))
    last_start_time = start_times[-1]
    busy_seconds = (np.minimum(end_times, last_start_time) - start_times).sum()
    utilization = float(busy_seconds / (worker_count * last_start_time))
    return SimulationResult(Outcome(search.spent, compute_regret(task, search)), utilization)


def _print_utilization(table_directory: Path, seed: int) -> None:
    runs = [
        (table_directory, task_name, UTILIZATION_WORKER_COUNT, budget, seed)
        for task_name in TASK_NAMES
        for budget in UTILIZATION_BUDGETS
    ]
    results = iter(run_in_parallel(simulate_workers, runs))
    rows = [
        [task_name, *(f"{next(results).utilization:.1%}" for _ in UTILIZATION_BUDGETS)]
        for task_name in TASK_NAMES
    ]
    print(f"Utilization of {UTILIZATION_WORKER_COUNT} workers until the last job starts\n")
    print_table(["Budget", *map(str, UTILIZATION_BUDGETS)], rows)


def _measure_curves(
    table_directory: Path, worker_count: int, budgets: tuple[float, ...], seeds: range
) -> dict[str, Curve]:
    """Return the mean regret curve of each task on `worker_count` workers."""
    runs = [
        (table_directory, task_name, worker_count, budget, seed)
        for task_name in TASK_NAMES
        for budget in budgets
        for seed in seeds
    ]
    results = iter(run_in_parallel(simulate_workers, runs))
    return {
        task_name: [summarize_outcomes([next(results).outcome for _ in seeds]) for _ in budgets]
        for task_name in TASK_NAMES
    }


def _format_regrets(curve: Curve) -> str:
    return " / ".join(f"{point.regret:.2f}" for point in curve[-len(PARALLEL_BUDGETS) :])


def _print_parallel_cost(table_directory: Path, seeds: range) -> None:
    serial_curves = _measure_curves(table_directory, 1, SERIAL_BUDGETS, seeds)
    parallel_curves = _measure_curves(table_directory, PARALLEL_WORKER_COUNT, PARALLEL_BUDGETS, seeds)
    rows = []
    for task_name in TASK_NAMES:
        serial_curve = serial_curves[task_name]
        parallel_curve = parallel_curves[task_name]
        cost_ratios = []
        for point in parallel_curve:
            serial_cost = min(interpolate_cost(serial_curve, point.regret), serial_curve[-1].cost)
            cost_ratios.append(f"{point.cost / serial_cost:.1f}x")
        rows.append(
            [
                task_name,
                _format_regrets(serial_curve),
                _format_regrets(parallel_curve),
                " / ".join(cost_ratios),
            ]
        )
    print(f"At budgets {' / '.join(map(str, PARALLEL_BUDGETS))}\n")
    header = [
        "",
        "Regret, 1 worker",
        f"Regret, {PARALLEL_WORKER_COUNT} workers",
        "Compute ratio at equal regret",
    ]
    print_table(header, rows)


def main(arguments: Namespace) -> None:
    """Print the utilization of many workers, and the extra compute that a parallel search needs."""
    _print_utilization(arguments.table_directory, arguments.first_seed)
    _print_parallel_cost(arguments.table_directory, get_seeds(arguments))
