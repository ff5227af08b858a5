"""Tune the hyperparameters of an SVM, without any architecture search.

To use divnas-tune in an existing Tune script, only `search_alg` has to change.
"""

from ray import tune
from sklearn.datasets import load_digits
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVC

from divnas_tune import DiverseMBestSearcher, local_ray


def evaluate_svm(config):
    """Return the cross-validated accuracy of an SVM with the hyperparameters in `config`."""
    images, labels = load_digits(return_X_y=True)
    return {"accuracy": cross_val_score(SVC(**config), images, labels, cv=2).mean()}


# `local_ray` starts a Ray instance that only this machine can reach. Your usual `ray.init()` works too.
with local_ray():
    tuner = tune.Tuner(
        evaluate_svm,
        param_space={
            "C": tune.loguniform(0.01, 100),
            "gamma": tune.loguniform(1e-5, 0.1),
            "kernel": tune.choice(["rbf", "poly"]),
        },
        tune_config=tune.TuneConfig(
            search_alg=DiverseMBestSearcher(),
            metric="accuracy",
            mode="max",
            num_samples=20,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(verbose=0),
    )
    best_result = tuner.fit().get_best_result()
print("Best:", best_result.config, best_result.metrics["accuracy"])
