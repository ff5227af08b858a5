"""Measures no-op trials per second on Ray, compared with Ray's random search and `OptunaSearch`."""

import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from ray import tune
from ray.tune.search import Searcher
from ray.tune.search.optuna import OptunaSearch

from benchmarks.common import print_table
from benchmarks.ray_session import TuneRunner, start_ray_session
from divnas_tune import DiverseMBestSearcher, cells

TRIAL_COUNT = 400
WARMUP_TRIAL_COUNT = 20
REPEAT_COUNT = 3
HYPERPARAMETER_SPACE = {
    "x": tune.uniform(-5, 5),
    "rate": tune.loguniform(1e-4, 1),
    "kind": tune.choice(["a", "b", "c"]),
}
REFERENCE_NAME = "Ray's random search"


class Scenario(NamedTuple):
    """A parameter space and its searcher. Without a searcher, Tune samples at random."""

    param_space: dict[str, Any]
    create_searcher: Callable[[], Searcher | None]


SCENARIOS = {
    REFERENCE_NAME: Scenario(HYPERPARAMETER_SPACE, lambda: None),
    "OptunaSearch": Scenario(HYPERPARAMETER_SPACE, OptunaSearch),
    "divnas-tune": Scenario(HYPERPARAMETER_SPACE, DiverseMBestSearcher),
    "divnas-tune, PNAS cells": Scenario({"cell": cells()}, DiverseMBestSearcher),
}


def evaluate_config(config: dict[str, Any]) -> dict[str, float]:
    """Return a synthetic loss for `config`, and the time at which the trial ended."""
    loss = config.get("x", 0) ** 2 + config.get("cell", "").count("avg")
    return {"loss": loss, "end_time": time.time()}


def _measure_throughput(run_tune: TuneRunner, scenario: Scenario) -> float:
    analysis = run_tune(
        evaluate_config,
        config=scenario.param_space,
        search_alg=scenario.create_searcher(),
        num_samples=TRIAL_COUNT,
        max_concurrent_trials=2,
    )
    end_times = sorted(trial.last_result["end_time"] for trial in analysis.trials)[WARMUP_TRIAL_COUNT:]
    return (len(end_times) - 1) / (end_times[-1] - end_times[0])


def main(arguments: Namespace) -> None:
    """Print the median throughput of each scenario over `REPEAT_COUNT` interleaved runs."""
    throughputs: dict[str, list[float]] = {name: [] for name in SCENARIOS}
    with start_ray_session() as run_tune:
        for _ in range(REPEAT_COUNT):
            for name, scenario in SCENARIOS.items():
                throughputs[name].append(_measure_throughput(run_tune, scenario))
    medians = {name: np.median(values) for name, values in throughputs.items()}
    rows = [
        [name, f"{median:.1f}", f"{median / medians[REFERENCE_NAME]:.2f}"] for name, median in medians.items()
    ]
    print_table(["", "Trials per second", "Relative to random search"], rows)
