"""Compares the Optuna sampler with TPE and the GP sampler, on objectives with conditional parameters or pruning."""

import math
import time
from argparse import Namespace
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import optuna
from optuna import Trial

from benchmarks.common import get_seeds, print_table
from divnas_tune import DiverseMBestSampler

TRIAL_COUNT = 100
STEP_COUNT = 27
GP_SEED_COUNT = 2
"""The GP sampler is slow, so it runs on the first seeds only."""
SAMPLERS: dict[str, Callable[..., optuna.samplers.BaseSampler]] = {
    "divnas-tune": DiverseMBestSampler,
    "TPE": optuna.samplers.TPESampler,
    "GPSampler": optuna.samplers.GPSampler,
}
BRANCH_OFFSETS = {"a": 0.5, "b": 0.0, "c": 0.25}


class Problem(NamedTuple):
    """An objective to minimize, and whether its study has a Hyperband pruner."""

    objective: Callable[[Trial], float]
    has_pruner: bool = False


class StudyResult(NamedTuple):
    """The result of one study, or the median of several."""

    best_value: float
    cpu_seconds_per_trial: float


def evaluate_quadratic(trial: Trial) -> float:
    """Return a weighted quadratic function of four floats that `trial` suggests."""
    terms = [
        index * (trial.suggest_float(f"x{index}", -5, 5) - (index + 1) / 2) ** 2 for index in range(1, 5)
    ]
    return sum(terms) / 20


def evaluate_conditional(trial: Trial) -> float:
    """Return a loss in which a categorical parameter of `trial` selects three conditional parameters."""
    branch = trial.suggest_categorical("kind", list(BRANCH_OFFSETS))
    branch_loss = sum(
        4 * (trial.suggest_float(f"{branch}{index}", 0, 1) - index / 4) ** 2 for index in range(1, 4)
    )
    rate = trial.suggest_float("rate", 1e-5, 1, log=True)
    return BRANCH_OFFSETS[branch] + branch_loss + math.log10(rate / 0.01) ** 2 / 4


def evaluate_consistent_curve(trial: Trial) -> float:
    """Report a learning curve for `trial` in which every step ranks the trials as the last step does."""
    steps = np.arange(1, STEP_COUNT + 1)
    return _report_curve(trial, evaluate_quadratic(trial) * (1 + 9 / steps))


def evaluate_misleading_curve(trial: Trial) -> float:
    """Report a learning curve for `trial` whose early steps favor a higher speed than the optimal one."""
    speed = trial.suggest_float("speed", 0.1, 1, log=True)
    steps = np.arange(1, STEP_COUNT + 1)
    transient_losses = 3 * np.exp(-speed * steps) + 1 / steps - 1 / STEP_COUNT
    return _report_curve(
        trial, evaluate_quadratic(trial) + math.log(speed / 0.3) ** 2 / 10 + transient_losses
    )


def _report_curve(trial: Trial, losses: np.ndarray) -> float:
    for step, loss in enumerate(losses):
        trial.report(loss, step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return losses[-1]


PROBLEMS = {
    "quadratic": Problem(evaluate_quadratic),
    "conditional": Problem(evaluate_conditional),
    "pruned": Problem(evaluate_consistent_curve, has_pruner=True),
    "pruned, misleading early reports": Problem(evaluate_misleading_curve, has_pruner=True),
}


def _run_study(problem: Problem, sampler_name: str, seed: int) -> StudyResult:
    start_time = time.process_time()
    study = optuna.create_study(
        study_name=str(seed),  # Hyperband assigns brackets by a hash of the study's name.
        sampler=SAMPLERS[sampler_name](seed=seed),
        pruner=optuna.pruners.HyperbandPruner(1, STEP_COUNT) if problem.has_pruner else None,
    )
    study.optimize(problem.objective, n_trials=TRIAL_COUNT)
    return StudyResult(study.best_value, (time.process_time() - start_time) / TRIAL_COUNT)


def _compute_median_result(problem: Problem, sampler_name: str, seeds: range) -> StudyResult:
    if sampler_name == "GPSampler":
        seeds = seeds[:GP_SEED_COUNT]
    return StudyResult(*np.median([_run_study(problem, sampler_name, seed) for seed in seeds], axis=0))


def main(arguments: Namespace) -> None:
    """Print the medians over `arguments.seeds` seeds for each problem and sampler."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    _run_study(PROBLEMS["conditional"], "GPSampler", seed=0)  # A warm-up run, which imports torch.
    rows = []
    for problem_name, problem in PROBLEMS.items():
        medians = {name: _compute_median_result(problem, name, get_seeds(arguments)) for name in SAMPLERS}
        divnas_seconds = medians["divnas-tune"].cpu_seconds_per_trial
        time_ratio = divnas_seconds / medians["GPSampler"].cpu_seconds_per_trial
        best_values = [f"{median.best_value:.2g}" for median in medians.values()]
        rows.append([problem_name, *best_values, f"{1e3 * divnas_seconds:.1f}", f"{time_ratio:.2f}"])
    print(f"The median best value after {TRIAL_COUNT} trials. The minimum is about 0.\n")
    print_table(["Objective", *SAMPLERS, "Our ms per trial", "Relative to GPSampler"], rows)
