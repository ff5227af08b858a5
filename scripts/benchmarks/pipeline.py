"""Tunes one scikit-learn pipeline on Ray, with `DiverseMBestSearcher` and with `OptunaSearch`."""

from argparse import Namespace
from typing import Any

import numpy as np
from ray import tune
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import SVC

from benchmarks.common import get_seeds, print_table
from benchmarks.functions import SEARCHERS, format_comparison, format_comparison_header
from benchmarks.ray_session import start_ray_session

TRIAL_COUNT = 80
MILESTONES = (20, 40, 80)
PARAM_SPACE = {
    "scaler": tune.choice(["standard", "minmax"]),
    "components": tune.randint(2, 60),
    "whiten": tune.choice([False, True]),
    "kernel": tune.choice(["rbf", "poly", "sigmoid"]),
    "C": tune.loguniform(1e-2, 1e3),
    "gamma": tune.loguniform(1e-5, 1),
}


def evaluate_pipeline(config: dict[str, Any]) -> dict[str, float]:
    """Return the cross-validated error rate on the digits of the pipeline that `config` defines, as "loss"."""
    images, labels = load_digits(return_X_y=True)
    model = make_pipeline(
        StandardScaler() if config["scaler"] == "standard" else MinMaxScaler(),
        PCA(config["components"], whiten=config["whiten"], random_state=0),
        SVC(kernel=config["kernel"], C=config["C"], gamma=config["gamma"], max_iter=20_000),
    )
    return {"loss": 1 - cross_val_score(model, images, labels, cv=3).mean()}


def main(arguments: Namespace) -> None:
    """Print the trials needed to match TPE, over `arguments.seeds` seeds."""
    losses: dict[str, list[list[float]]] = {name: [] for name in SEARCHERS}
    with start_ray_session() as run_tune:
        for seed in get_seeds(arguments):
            for name, create_searcher in SEARCHERS.items():
                analysis = run_tune(
                    evaluate_pipeline,
                    config=PARAM_SPACE,
                    search_alg=create_searcher(seed=seed),
                    num_samples=TRIAL_COUNT,
                    max_concurrent_trials=2,
                )
                losses[name].append([trial.last_result["loss"] for trial in analysis.trials])
    columns = format_comparison(np.array(losses["divnas-tune"]), np.array(losses["TPE"]), MILESTONES)
    print_table(format_comparison_header(MILESTONES), [["Scaler, PCA and SVM on the digits", *columns]])
