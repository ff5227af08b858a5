"""Search efficiency on learning curves, with simulated workers, compared with recorded baseline optimizers."""

import json
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.common import get_seeds, print_table, run_in_parallel
from benchmarks.curve_tasks import CurveTask, load_curve_task
from benchmarks.protocol import CurvePoint, Outcome, compute_geometric_mean, compute_speed_up, summarize_runs
from divnas_tune import Job, Search

BUDGETS = (5, 10, 20)
WORKER_COUNT = 4
ASHA_REDUCTION_FACTOR = 4
FIXED_RUNG_FRACTION = 0.06
TPE_LABEL = "tpe-asha"
METHODS = ("max-steps", "no-reports", "fixed-rungs", "asha")


@dataclass
class _Training:
    """A `job` with the values `curve`, which has reached `step`."""

    job: Job
    curve: Sequence[float]
    step: int


class _AshaRule:
    """The stopping rule of Ray's `ASHAScheduler` with its default arguments, for trainings of `max_steps` steps."""

    def __init__(self, max_steps: int) -> None:
        rung_steps = (ASHA_REDUCTION_FACTOR**power for power in range(max_steps.bit_length()))
        self._values_by_step: dict[int, list[float]] = {step: [] for step in rung_steps if step < max_steps}

    def should_continue(self, step: int, value: float) -> bool:
        """Record `value` at `step`, and return whether its training goes on."""
        if (values := self._values_by_step.get(step)) is None:
            return True
        is_leading = not values or value >= np.quantile(values, 1 - 1 / ASHA_REDUCTION_FACTOR)
        values.append(value)
        return bool(is_leading)


def simulate_search(task: CurveTask, method: str, budget: float, seed: int) -> Outcome:
    """Search `task` by `method`, one of `METHODS`, with `budget` and `seed`. Every step takes the same time.

    Jobs count in starting order until their steps exceed `budget`. If none of those is a full training, the best
    of the longest ones is completed and charged. The regret is the negated best final value.
    """
    max_steps = task.max_steps
    asha_rule = None
    if method == "asha":
        search = Search(task.space, steps=(1,), max_trials=int(budget * max_steps), seed=seed)
        asha_rule = _AshaRule(max_steps)
    elif method == "fixed-rungs":
        search = Search(
            task.space, steps=(round(FIXED_RUNG_FRACTION * max_steps), max_steps), budget=budget, seed=seed
        )
    else:
        search = Search(task.space, max_steps=max_steps, continuation=True, budget=budget, seed=seed)
    trainings: list[_Training] = []
    running: list[_Training] = []
    step_count = 0
    while True:
        while len(running) < WORKER_COUNT and step_count < budget * max_steps and (job := search.ask()):
            trainings.append(_Training(job, task.get_curve(job.cell), job.resume_step))
            running.append(trainings[-1])
        if not running:
            return _summarize_trainings(trainings, budget, max_steps)
        step_count += len(running)
        for training in list(running):
            training.step += 1
            job, step, value = training.job, training.step, training.curve[training.step - 1]
            should_continue = method == "no-reports" or search.report(job, step, value)
            if asha_rule:
                should_continue = asha_rule.should_continue(step, value)
            if not should_continue or step == (max_steps if asha_rule else job.steps):
                search.tell(job, value, step=step, cost=(step - job.resume_step) / max_steps)
                running.remove(training)


def _summarize_trainings(trainings: list[_Training], budget: float, max_steps: int) -> Outcome:
    step_counts = np.cumsum([training.step - training.job.resume_step for training in trainings])
    count = min(int(np.searchsorted(step_counts, budget * max_steps)) + 1, len(trainings))
    best = max(trainings[:count], key=lambda training: (training.step, training.curve[training.step - 1]))
    return Outcome((step_counts[count - 1] + max_steps - best.step) / max_steps, -best.curve[-1])


def _run_method(path: Path, method: str, seed: int) -> dict[str, list[Outcome]]:
    return {method: [simulate_search(load_curve_task(path), method, budget, seed) for budget in BUDGETS]}


def main(arguments: Namespace) -> None:
    """Print each method's speed-up on each task, over the best recorded baseline and over TPE with ASHA."""
    recorded = json.loads(arguments.recorded.read_bytes())
    paths = [path for path in sorted(arguments.table_directory.glob("*.npz")) if path.stem in recorded]
    if not paths:
        raise ValueError(f"{arguments.table_directory} has no .npz file that {arguments.recorded} names")
    runs = [
        (path, method, seed)
        for path in paths
        for method in arguments.methods
        for seed in get_seeds(arguments)
    ]
    outcomes_by_task = defaultdict(list)
    for (path, _, _), outcomes in zip(runs, run_in_parallel(_run_method, runs), strict=True):
        outcomes_by_task[path.stem].append(outcomes)
    speed_ups = {}
    for name, task_outcomes in outcomes_by_task.items():
        baselines = {
            label: [CurvePoint(cost, -value) for cost, value, *_ in points]
            for label, points in recorded[name].items()
        }
        speed_ups[name] = [
            compute_speed_up(curve, BUDGETS, baseline_curves)
            for curve in summarize_runs(task_outcomes).values()
            for baseline_curves in (list(baselines.values()), [baselines[TPE_LABEL]])
        ]
    speed_ups["Geometric mean"] = list(map(compute_geometric_mean, zip(*speed_ups.values(), strict=True)))
    header = [
        f"{method}, over {baseline}" for method in arguments.methods for baseline in ("the best", TPE_LABEL)
    ]
    print_table(
        ["", *header], [[name, *(f"{ratio:.2f}x" for ratio in row)] for name, row in speed_ups.items()]
    )
