"""Starts a local Ray instance without log output, for the benchmarks that run Tune."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import optuna
from ray import tune

from divnas_tune import local_ray
from divnas_tune.utils.environment import override_environment

TuneRunner = Callable[..., tune.ExperimentAnalysis]


@contextmanager
def start_ray_session() -> Iterator[TuneRunner]:
    """Yield a silent `tune.run` that minimizes "loss", reuses actors and writes to a temporary directory."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with (
        override_environment({"RAY_AIR_NEW_OUTPUT": "0"}),
        local_ray(log_to_driver=False, logging_level=logging.CRITICAL),
        tempfile.TemporaryDirectory() as storage_path,
    ):
        yield partial(
            tune.run, storage_path=storage_path, verbose=0, reuse_actors=True, metric="loss", mode="min"
        )
