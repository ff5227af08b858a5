"""Counts the trials needed to match TPE on standard test functions. Both use Tune's `Searcher` interface.

Each function is shifted so that its minimum is approximately 0.
"""

from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import optuna
from ray import tune
from ray.tune.search import Searcher
from ray.tune.search.optuna import OptunaSearch

from benchmarks.common import get_seeds, print_table, run_in_parallel
from divnas_tune import DiverseMBestSearcher

TRIAL_COUNT = 200
MILESTONES = (50, 100, 200)
"""The trial counts after which TPE's best loss is taken as a target."""
LOSS_TOLERANCE = 1e-12
SEARCHERS: dict[str, Callable[..., Searcher]] = {"divnas-tune": DiverseMBestSearcher, "TPE": OptunaSearch}

_HARTMANN_ALPHA = np.array([1, 1.2, 3, 3.2])
_HARTMANN_A = np.array(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
)
_HARTMANN_P = 1e-4 * np.array(
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
)


def evaluate_branin(x: np.ndarray) -> float:
    """Return the two-dimensional Branin function at `x`."""
    residual = x[1] - 5.1 / (4 * np.pi**2) * x[0] ** 2 + 5 / np.pi * x[0] - 6
    return residual**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(x[0]) + 10 - 0.397887


def evaluate_hartmann(x: np.ndarray) -> float:
    """Return the six-dimensional Hartmann function at `x`."""
    exponents = (_HARTMANN_A * (x - _HARTMANN_P) ** 2).sum(axis=1)
    return 3.32237 - float(np.dot(_HARTMANN_ALPHA, np.exp(-exponents)))


def evaluate_rosenbrock(x: np.ndarray) -> float:
    """Return the Rosenbrock function at `x`."""
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def evaluate_ackley(x: np.ndarray) -> float:
    """Return the Ackley function at `x`."""
    return 20 + np.e - 20 * np.exp(-0.2 * np.sqrt((x**2).mean())) - np.exp(np.cos(2 * np.pi * x).mean())


def evaluate_rastrigin(x: np.ndarray) -> float:
    """Return the Rastrigin function at `x`."""
    return (10 + x**2 - 10 * np.cos(2 * np.pi * x)).sum()


def evaluate_styblinski_tang(x: np.ndarray) -> float:
    """Return the Styblinski-Tang function at `x`."""
    return ((x**4 - 16 * x**2 + 5 * x) / 2 + 39.16617).sum()


def evaluate_levy(x: np.ndarray) -> float:
    """Return the Levy function at `x`."""
    w = 1 + (x - 1) / 4
    first_term = np.sin(np.pi * w[0]) ** 2
    middle_terms = ((w[:-1] - 1) ** 2 * (1 + 10 * np.sin(np.pi * w[:-1] + 1) ** 2)).sum()
    last_term = (w[-1] - 1) ** 2 * (1 + np.sin(2 * np.pi * w[-1]) ** 2)
    return first_term + middle_terms + last_term


def evaluate_griewank(x: np.ndarray) -> float:
    """Return the Griewank function at `x`."""
    return 1 + (x**2).sum() / 4000 - np.cos(x / np.sqrt(np.arange(1, len(x) + 1))).prod()


def evaluate_rotated_rastrigin(x: np.ndarray) -> float:
    """Return the Rastrigin function at a fixed random rotation of `x`, which makes it non-separable."""
    rotation, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(len(x), len(x))))
    return evaluate_rastrigin(rotation @ x)


class Problem(NamedTuple):
    """A function to minimize, with the lower and the upper bound of each dimension."""

    evaluate: Callable[[np.ndarray], float]
    bounds: list[tuple[float, float]]


# No optimum is at the center of its bounds, so no searcher gains from starting there.
PROBLEMS = {
    "Branin, 2-D": Problem(evaluate_branin, [(-5, 10), (0, 15)]),
    "Hartmann, 6-D": Problem(evaluate_hartmann, [(0, 1)] * 6),
    "Rosenbrock, 4-D": Problem(evaluate_rosenbrock, [(-5, 10)] * 4),
    "Ackley, 10-D": Problem(evaluate_ackley, [(-15, 30)] * 10),
    "Rastrigin, 5-D": Problem(evaluate_rastrigin, [(-3, 6)] * 5),
    "Styblinski-Tang, 5-D": Problem(evaluate_styblinski_tang, [(-5, 5)] * 5),
    # The defaults were tuned on the problems above. Those below are held out.
    "Levy, 8-D": Problem(evaluate_levy, [(-10, 5)] * 8),
    "Griewank, 6-D, best near a corner": Problem(evaluate_griewank, [(-50, 550)] * 6),
    "Rotated Rastrigin, 5-D": Problem(evaluate_rotated_rastrigin, [(-3, 6)] * 5),
}


def _run_searcher(problem_name: str, searcher_name: str, seed: int) -> list[float]:
    """Return the loss of each trial, in order."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    problem = PROBLEMS[problem_name]
    param_space = {
        f"x{index}": tune.uniform(lower, upper) for index, (lower, upper) in enumerate(problem.bounds)
    }
    searcher = SEARCHERS[searcher_name](seed=seed)
    searcher.set_search_properties("loss", "min", param_space, num_samples=TRIAL_COUNT)
    losses = []
    for trial_id in map(str, range(TRIAL_COUNT)):
        config = searcher.suggest(trial_id) or {}
        loss = problem.evaluate(np.array([config[name] for name in param_space]))
        searcher.on_trial_complete(trial_id, {"loss": loss})
        losses.append(loss)
    return losses


def format_comparison(
    divnas_losses: np.ndarray, tpe_losses: np.ndarray, milestones: Sequence[int]
) -> list[str]:
    """Return both final losses, then the trials that divnas-tune needs to match TPE at each of `milestones`.

    `divnas_losses` and `tpe_losses` have shape (seeds, trials). The comparison uses the median over seeds of the
    cumulative minimum.
    """
    divnas_curve = np.median(np.minimum.accumulate(divnas_losses, axis=1), axis=0)
    tpe_curve = np.median(np.minimum.accumulate(tpe_losses, axis=1), axis=0)
    columns = [f"{divnas_curve[-1]:.3g}", f"{tpe_curve[-1]:.3g}"]
    for milestone in milestones:
        matching_indices = np.flatnonzero(divnas_curve <= tpe_curve[milestone - 1] + LOSS_TOLERANCE)
        if len(matching_indices):
            columns.append(str(matching_indices[0] + 1))
        else:
            columns.append(f"over {len(divnas_curve)}")
    return columns


def format_comparison_header(milestones: Sequence[int]) -> list[str]:
    """Return the header for rows that hold a name and the columns of `format_comparison` at `milestones`."""
    return [
        "",
        "Our best",
        "TPE's best",
        *(f"Our trials to match its {milestone}" for milestone in milestones),
    ]


def main(arguments: Namespace) -> None:
    """Print the comparison for each problem, over `arguments.seeds` seeds."""
    seeds = get_seeds(arguments)
    runs = [(problem, searcher, seed) for problem in PROBLEMS for searcher in SEARCHERS for seed in seeds]
    shape = (len(PROBLEMS), len(SEARCHERS), len(seeds), TRIAL_COUNT)
    losses = np.reshape(run_in_parallel(_run_searcher, runs), shape)
    rows = [
        [problem_name, *format_comparison(divnas_losses, tpe_losses, MILESTONES)]
        for problem_name, (divnas_losses, tpe_losses) in zip(PROBLEMS, losses, strict=True)
    ]
    print_table(format_comparison_header(MILESTONES), rows)
