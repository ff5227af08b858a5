"""Search efficiency: curves of regret against cost for variants of the search and for baseline optimizers."""

import json
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.baselines import BASELINES, MATCHING_BUDGETS, run_baseline, supports_task
from benchmarks.common import get_seeds, print_table, run_in_parallel
from benchmarks.protocol import (
    Curve,
    CurvePoint,
    Outcome,
    compute_geometric_mean,
    compute_speed_up,
    run_search,
    summarize_runs,
)
from benchmarks.regret_plot import plot_regret_curves
from benchmarks.tasks import NAS_BENCH_TASKS, OTHER_TASKS, Task, load_task
from divnas_tune import distance_percentiles

VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "no-costs": {"should_report_costs": False},
    "delta-0": {"delta": 0},
    "fixed-delta": {},  # Its δ depends on the task's space.
    "no-size": {"use_size": False},
    "no-progression": {"progressive": False},
    "lstm": {"predictor": "lstm"},
}
"""The keywords of `run_search` for each variant of the search."""
SLOW_METHODS = ("optuna-gp", "lstm")
FIXED_DELTA_PERCENTILE = 10

CurvesByLabel = dict[str, Curve]


class _RunSpec(NamedTuple):
    """The arguments of `_run_method`."""

    table_directory: Path
    task_name: str
    method: str
    seed: int


def _is_applicable(method: str, task: Task) -> bool:
    """Return whether `method` can run on `task` and, for a variant, can differ from the default."""
    if method in BASELINES:
        return supports_task(method, task)
    if method in ("delta-0", "fixed-delta"):
        return len(task.steps) > 1
    if method in ("no-size", "lstm"):
        return task.space.params(task.space.sample(np.random.default_rng(0))) is not None
    if method == "no-progression":
        return task.space.levels > 1
    return True


def _run_method(table_directory: Path, task_name: str, method: str, seed: int) -> dict[str, list[Outcome]]:
    task = load_task(table_directory, task_name)
    if method in BASELINES:
        return run_baseline(task, method, seed)
    options = VARIANTS[method]
    if method == "fixed-delta":
        percentiles = distance_percentiles(task.space, [FIXED_DELTA_PERCENTILE])
        options = {"delta": percentiles[FIXED_DELTA_PERCENTILE]}
    return {method: [run_search(task, budget, seed, **options) for budget in task.budgets]}


def _list_runs(arguments: Namespace) -> list[_RunSpec]:
    all_methods = [*VARIANTS, *BASELINES]
    methods = arguments.methods or all_methods
    for method in methods:
        if method not in all_methods:
            raise ValueError(f"unknown method {method!r}; the methods are {', '.join(all_methods)}")
    runs = []
    for task_name in arguments.tables:
        task = load_task(arguments.table_directory, task_name)
        for method in methods:
            if not _is_applicable(method, task):
                continue
            seeds = get_seeds(arguments)
            if method in SLOW_METHODS:
                seeds = seeds[: arguments.slow_seeds]
            runs += [_RunSpec(arguments.table_directory, task_name, method, seed) for seed in seeds]
    return runs


def measure_curves(arguments: Namespace) -> dict[str, CurvesByLabel]:
    """Run the methods that `arguments` selects, and return the mean curves for each task."""
    runs = _list_runs(arguments)
    outcomes_by_task = defaultdict(list)
    for run, outcomes in zip(runs, run_in_parallel(_run_method, runs), strict=True):
        outcomes_by_task[run.task_name].append(outcomes)
    return {task_name: summarize_runs(outcomes) for task_name, outcomes in outcomes_by_task.items()}


def _read_recorded_curves(paths: list[Path], task_name: str, task: Task) -> CurvesByLabel:
    """Return the curves for `task_name` in the JSON files at `paths`.

    A point is a cost, a value and a standard error. The value is the best result for `OTHER_TASKS`, and the
    regret for the remaining tasks.
    """
    curves: CurvesByLabel = {}
    for path in paths:
        for label, points in json.loads(path.read_bytes()).get(task_name, {}).items():
            curve = []
            for cost, value, standard_error in points:
                regret = task.best_value - value if task_name in OTHER_TASKS else value
                curve.append(CurvePoint(cost, regret, standard_error))
            curves[f"{label}, recorded"] = curve
    return curves


def _compute_speed_ups(task: Task, curves: CurvesByLabel) -> dict[str, float]:
    """Return the speed-up of each variant, and of the best strategy that trains the largest cells first."""
    variant_curves = {}
    largest_first_curves = []
    baseline_curves = []
    for label, curve in curves.items():
        if label in VARIANTS:
            variant_curves[label] = curve
        elif label.startswith("largest"):
            largest_first_curves.append(curve[MATCHING_BUDGETS])
        else:
            baseline_curves.append(curve)
    if not baseline_curves:
        raise ValueError("there is no baseline to compare with; name one in --methods, or pass --recorded")
    speed_ups = {
        label: compute_speed_up(curve, task.budgets, baseline_curves)
        for label, curve in variant_curves.items()
    }
    if largest_first_curves:
        speed_ups["largest-first"] = max(
            compute_speed_up(curve, task.budgets, baseline_curves) for curve in largest_first_curves
        )
    return speed_ups


def _print_speed_ups(speed_ups_by_task: dict[str, dict[str, float]]) -> None:
    """Print a row for each task, then the geometric mean of each group of tasks."""
    labels = list(dict.fromkeys(label for speed_ups in speed_ups_by_task.values() for label in speed_ups))
    groups = {
        "NAS-Bench": NAS_BENCH_TASKS,
        "Other tasks": tuple(OTHER_TASKS),
        "All": tuple(speed_ups_by_task),
    }
    speed_ups_by_row = dict(speed_ups_by_task)
    for title, task_names in groups.items():
        group_rows = [speed_ups_by_task.get(task_name, {}) for task_name in task_names]
        means = {}
        for label in labels:
            if ratios := [speed_ups[label] for speed_ups in group_rows if label in speed_ups]:
                means[label] = compute_geometric_mean(ratios)
        speed_ups_by_row[f"{title}, geometric mean"] = means
    rows = [
        [title, *(f"{speed_ups[label]:.2f}x" if label in speed_ups else "" for label in labels)]
        for title, speed_ups in speed_ups_by_row.items()
        if speed_ups
    ]
    print("Speed-up over the best baseline\n")
    print_table(["", *labels], rows)


def main(arguments: Namespace) -> None:
    """Print the speed-ups, and write regret.json and regret.png to `arguments.out`."""
    curves_by_task = measure_curves(arguments)
    tasks = {name: load_task(arguments.table_directory, name) for name in curves_by_task}
    for name, curves in curves_by_task.items():
        curves.update(_read_recorded_curves(arguments.recorded, name, tasks[name]))
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "regret.json").write_text(json.dumps(curves_by_task))
    _print_speed_ups(
        {name: _compute_speed_ups(tasks[name], curves) for name, curves in curves_by_task.items()}
    )
    plot_regret_curves(curves_by_task, arguments.out / "regret.png")
    print(f"Wrote regret.json and regret.png to {arguments.out}")
