"""Compares the Optuna sampler with TPE and random search on constrained minimization problems."""

import math
import time
from argparse import Namespace
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import optuna
from optuna import Trial

from benchmarks.common import get_seeds, print_table, run_in_parallel
from divnas_tune import DiverseMBestSampler

TRIAL_COUNT = 60
SAMPLERS: dict[str, Callable[..., optuna.samplers.BaseSampler]] = {
    "divnas-tune": DiverseMBestSampler,
    "TPE": optuna.samplers.TPESampler,
    "random": optuna.samplers.RandomSampler,
}
LAYER_SPEEDS = {"dense": 1.0, "grouped": 2.0, "separable": 3.0}


class StudyResult(NamedTuple):
    """The result of one study, or the median of several."""

    best_feasible_value: float
    feasible_count: float
    milliseconds_per_trial: float


def evaluate_ball(trial: Trial) -> float:
    """Evaluate a linear objective inside a ball that fills 0.25% of a four-dimensional cube."""
    point = [trial.suggest_float(f"x{index}", 0, 1) for index in range(4)]
    trial.set_constraint("radius", math.dist(point, [0.7] * 4) - 0.15)
    return sum(point) - 2.5


def evaluate_gardner(trial: Trial) -> float:
    """Evaluate a problem with two small, separate feasible regions, from Gardner et al. (2014)."""
    x = trial.suggest_float("x", 0, 6)
    y = trial.suggest_float("y", 0, 6)
    trial.set_constraint("product", math.sin(x) * math.sin(y) + 0.95)
    return math.sin(x) + y - 0.2532


def evaluate_gramacy(trial: Trial) -> float:
    """Evaluate a linear objective under a sinusoidal and a quadratic constraint, from Gramacy et al. (2016)."""
    x = trial.suggest_float("x", 0, 1)
    y = trial.suggest_float("y", 0, 1)
    trial.set_constraint("wave", 1.5 - x - 2 * y - math.sin(2 * math.pi * (x**2 - 2 * y)) / 2)
    trial.set_constraint("circle", x**2 + y**2 - 1.5)
    return x + y - 0.5997


def evaluate_latency(trial: Trial) -> float:
    """Evaluate a loss that decreases with model size, under a latency limit, in a mixed space."""
    width = trial.suggest_int("width", 16, 1024, log=True)
    depth = trial.suggest_int("depth", 1, 12)
    speed = LAYER_SPEEDS[trial.suggest_categorical("layer", list(LAYER_SPEEDS))]
    learning_rate = trial.suggest_float("learning_rate", 1e-5, 1, log=True)
    trial.set_constraint("latency", width**2 * depth / speed / 1e4 - 1)
    return 8 / math.sqrt(width) + 1 / depth + speed / 20 + math.log10(learning_rate / 0.01) ** 2 / 10 - 1.257


def evaluate_flag(trial: Trial) -> float:
    """Evaluate a quadratic objective whose constraint reports only whether it is violated."""
    point = np.array([trial.suggest_float(f"x{index}", -2, 2) for index in range(3)])
    trial.set_constraint("failed", float(point.sum() < 1.5))
    return float(point @ point) - 0.75


PROBLEMS = {
    "ball": evaluate_ball,
    "gardner": evaluate_gardner,
    "gramacy": evaluate_gramacy,
    "latency": evaluate_latency,
    "flag": evaluate_flag,
}
"""Each problem has a constrained minimum of about 0."""


def run_study(problem_name: str, sampler_name: str, seed: int) -> StudyResult:
    """Minimize the problem `problem_name` with the sampler `sampler_name` and `seed`, and measure the CPU time."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=SAMPLERS[sampler_name](seed=seed))
    start_time = time.process_time()
    study.optimize(PROBLEMS[problem_name], n_trials=TRIAL_COUNT)
    milliseconds = 1000 * (time.process_time() - start_time) / TRIAL_COUNT
    feasible_values = [trial.values[0] for trial in study.trials if max(trial.constraints.values()) <= 0]
    return StudyResult(min(feasible_values, default=math.inf), len(feasible_values), milliseconds)


def main(arguments: Namespace) -> None:
    """Print the medians over `arguments.seeds` seeds for each problem and sampler."""
    seeds = get_seeds(arguments)
    runs = [(problem, sampler, seed) for problem in PROBLEMS for sampler in SAMPLERS for seed in seeds]
    results = iter(run_in_parallel(run_study, runs))
    rows = []
    for problem_name in PROBLEMS:
        medians = {
            sampler_name: StudyResult(*np.median([next(results) for _ in seeds], axis=0))
            for sampler_name in SAMPLERS
        }
        columns = [
            f"{median.best_feasible_value:.2g} ({median.feasible_count:.0f})" for median in medians.values()
        ]
        rows.append([problem_name, *columns, f"{medians['divnas-tune'].milliseconds_per_trial:.1f}"])
    print(
        f"The median best feasible value after {TRIAL_COUNT} trials, and the median count of feasible trials.\n"
    )
    print_table(["Problem", *SAMPLERS, "Our ms per trial"], rows)
