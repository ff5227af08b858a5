"""Tune's domains and warm starts in Tune runs."""

import math
import random

import numpy as np
import pytest
from optuna.distributions import IntDistribution
from ray import tune

from divnas_tune import DiverseMBestSearcher, DiversePromotionScheduler, cells, load_results
from search_spaces import NB201Space, PNASSpace
from tests.helpers import compute_score, run_searcher_without_ray

OBJECTIVE = {"metric": "loss", "mode": "min"}
SINGLE_WORKER = {"resources_per_trial": {"cpu": 4}}
"""Starting an actor takes seconds, so a test that does not depend on concurrency gives each trial all CPUs."""


@pytest.mark.oldest_ray
def test_every_kind_of_domain_is_resolved_for_the_trainable(run_tune):
    """This includes a grid in the config, as in Ray issue 12622."""
    search_space = {
        "normal": tune.randn(5, 0.1),
        "rounded": tune.qrandn(0, 3, 0.5),
        "nested": {"rate": tune.loguniform(1e-4, 1e-2), "constant": 7, "object": range(3)},
        "list": [tune.randint(1, 3), "fixed", {"deep": tune.uniform(0, 1)}],
        "grid": tune.grid_search([{"a": 1}, {"b": 2}]),
        "mixed": tune.choice([abs, 3.5, (1, 2), np.arange(3)]),
        "optimizer": tune.choice([{"name": "sgd", "momentum": tune.uniform(0.5, 1)}, {"name": "adam"}]),
        "optuna": IntDistribution(1, 7, step=3),
        "second": tune.sample_from(lambda config: config["first"] + 1),
        "first": tune.sample_from(lambda config: config["list"][0] * 10),
    }
    searcher = DiverseMBestSearcher()
    analysis = run_tune(
        lambda config: {"loss": config["normal"]},
        config=search_space,
        search_alg=searcher,
        num_samples=16,
        **SINGLE_WORKER,
        **OBJECTIVE,
    )
    for trial in analysis.trials:
        config = trial.config
        assert config.keys() == search_space.keys()
        assert 4 < config["normal"] < 6
        assert config["rounded"] % 0.5 == 0
        assert 1e-4 <= config["nested"].pop("rate") <= 1e-2
        assert config["nested"] == {"constant": 7, "object": range(3)}
        assert config["list"][:2] in ([1, "fixed"], [2, "fixed"])
        assert 0 <= config["list"][2]["deep"] <= 1
        assert config["grid"] in ({"a": 1}, {"b": 2})
        assert config["optuna"] in (1, 4, 7)
        assert config["optimizer"] == {"name": "adam"} or 0.5 <= config["optimizer"]["momentum"] <= 1
        assert config["first"] == config["list"][0] * 10
        assert config["second"] == config["first"] + 1
    assert len({type(trial.config["mixed"]) for trial in analysis.trials}) >= 3
    assert searcher.best.cell is None
    assert searcher.best.config["normal"] == analysis.best_config["normal"]


def test_a_promoted_trial_keeps_its_hyperparameters_and_draws(run_tune):
    search_space = {
        "cell": cells(PNASSpace(max_blocks=3)),
        "lr": tune.loguniform(1e-3, 1e-1),
        "draw": tune.sample_from(lambda config: (config["cell"], random.random())),
    }

    def select_searched_values(config):
        return {key: config[key] for key in search_space}

    searcher = DiverseMBestSearcher()
    analysis = run_tune(
        lambda config: {"loss": -compute_score(config["cell"])},
        config=search_space,
        search_alg=searcher,
        scheduler=DiversePromotionScheduler(steps=(1, 2)),
        num_samples=16,
        **SINGLE_WORKER,
        **OBJECTIVE,
    )
    configs = [trial.config for trial in analysis.trials]
    short_configs = [select_searched_values(config) for config in configs if config["steps"] == 1]
    full_configs = [select_searched_values(config) for config in configs if config["steps"] == 2]
    assert full_configs
    assert all(config in short_configs for config in full_configs)
    assert all(config["draw"][0] == config["cell"] for config in short_configs)
    assert {config["cell"].count("|") for config in short_configs} == {0, 1, 2}
    assert select_searched_values(searcher.best.config) in full_configs
    assert str(searcher.best.cell) == searcher.best.config["cell"]


def test_five_trials_a_restore_and_five_more_equal_ten_trials(run_tune, tmp_path):
    def collect_configs(searcher, trial_count, name):
        analysis = run_tune(
            lambda config: {"loss": config["x"] ** 2 + math.log(config["y"]) ** 2},
            config={"x": tune.uniform(-10, 20), "y": tune.loguniform(0.01, 100)},
            search_alg=searcher,
            num_samples=trial_count,
            max_concurrent_trials=1,
            name=name,
            **OBJECTIVE,
        )
        return [trial.config for trial in analysis.trials]

    first_searcher = DiverseMBestSearcher()
    configs = collect_configs(first_searcher, 5, "first")
    first_searcher.save_to_dir(str(tmp_path))
    restored_searcher = DiverseMBestSearcher()
    restored_searcher.restore_from_dir(str(tmp_path))
    configs += collect_configs(restored_searcher, 5, "restored")
    assert configs == collect_configs(DiverseMBestSearcher(), 10, "uninterrupted")


def test_the_cells_domain_works_with_random_search(run_tune):
    analysis = run_tune(
        lambda config: {"loss": 1}, config={"cell": cells(NB201Space())}, num_samples=4, **SINGLE_WORKER
    )
    assert len({NB201Space().parse(trial.config["cell"]) for trial in analysis.trials}) > 1
    with pytest.raises(ValueError, match="DiverseMBestSearcher did not run the experiment"):
        load_results(analysis)


def test_the_trials_of_an_earlier_run_become_results_and_are_not_repeated(run_tune):
    def omit_metric_from_last_report(config):
        tune.report({"loss": config["n"]})
        tune.report({"saved": True})

    search_space = {"n": tune.randint(0, 10), "kind": tune.choice([abs, (1, 2)])}
    analysis = run_tune(omit_metric_from_last_report, config=search_space, num_samples=8, **SINGLE_WORKER)
    earlier_configs = {str(trial.config) for trial in analysis.trials}
    for source in (analysis, tune.ResultGrid(analysis)):
        searcher = DiverseMBestSearcher(search_space, **OBJECTIVE)
        searcher.add_evaluated_trials(source, "loss")
        new_configs = run_searcher_without_ray(searcher, lambda config: {"loss": config["n"]})
        assert len(new_configs) == 20 - len(earlier_configs)
        assert earlier_configs.isdisjoint(map(str, new_configs))
        assert all(result.value == result.config["n"] for result in searcher.results)
