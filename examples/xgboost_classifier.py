"""Tune XGBoost through Tune's callback: python xgboost_classifier.py [NUM_SAMPLES [MAX_ROUNDS]]

A step is one boosting round.
"""

import sys
from pathlib import Path

import xgboost
from ray import tune
from ray.tune.integration.xgboost import TuneReportCheckpointCallback
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

from divnas_tune import DiverseMBestSearcher, DiversePromotionScheduler, local_ray, write_report

CHECKPOINT_INTERVAL = 4


def train_booster(config, max_rounds):
    """Boost with `config` up to `max_rounds`. After a pause, continue from the trial's checkpoint."""
    features, labels = load_breast_cancer(return_X_y=True)
    train_x, validation_x, train_y, validation_y = train_test_split(features, labels, random_state=0)
    checkpoint = tune.get_checkpoint()
    booster = TuneReportCheckpointCallback.get_model(checkpoint) if checkpoint else None
    xgboost.train(
        {"objective": "binary:logistic", "nthread": 1, **config},
        xgboost.DMatrix(train_x, train_y),
        num_boost_round=max_rounds - (booster.num_boosted_rounds() if booster else 0),
        xgb_model=booster,
        evals=[(xgboost.DMatrix(validation_x, validation_y), "validation")],
        verbose_eval=False,
        callbacks=[TuneReportCheckpointCallback(frequency=CHECKPOINT_INTERVAL)],
    )


def main(num_samples=40, max_rounds=32):
    tuner = tune.Tuner(
        tune.with_parameters(train_booster, max_rounds=max_rounds),
        param_space={
            "eta": tune.loguniform(0.01, 1),
            "max_depth": tune.randint(1, 9),
            "min_child_weight": tune.loguniform(0.1, 30),
            "subsample": tune.uniform(0.4, 1),
        },
        tune_config=tune.TuneConfig(
            search_alg=DiverseMBestSearcher(),
            scheduler=DiversePromotionScheduler(max_t=max_rounds, grace_period=CHECKPOINT_INTERVAL),
            metric="validation-logloss",
            mode="min",
            num_samples=num_samples,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(storage_path=Path("runs").absolute(), verbose=0),
    )
    results = tuner.fit()
    best_result = results.get_best_result()
    booster = TuneReportCheckpointCallback.get_model(best_result.checkpoint)
    print(
        "Best:",
        best_result.config,
        f"{booster.num_boosted_rounds()} rounds",
        best_result.metrics["validation-logloss"],
    )
    print("Report:", write_report(results, "runs/xgboost.html"))


if __name__ == "__main__":
    with local_ray():  # A Ray instance that only this machine can reach. Your usual `ray.init()` works too.
        main(*map(int, sys.argv[1:]))
