"""The searcher outside a Tune run: Tune's domains, warm starts and pickling."""

import math
import pickle

import pytest
import torch
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from ray import tune

from divnas_tune import DiverseMBestSearcher, cells
from search_spaces import PNASNET5, ModelSpace, PNASSpace
from tests.helpers import run_searcher_without_ray

OBJECTIVE = {"metric": "loss", "mode": "min"}
QUADRATIC_SPACE = {"x": tune.uniform(-10, 20), "y": tune.loguniform(0.01, 100)}


def compute_quadratic_loss(config):
    return {"loss": config["x"] ** 2 + math.log(config["y"]) ** 2}


@pytest.mark.oldest_ray
@pytest.mark.parametrize(
    "domain",
    [
        tune.randint(-2, 3),
        tune.lograndint(1, 9),
        tune.qrandint(1, 12, 3),
        tune.qrandint(2, 6, 1),
        tune.qlograndint(2, 16, 2),
        tune.quniform(0.2, 1.0, 0.2),
        tune.qloguniform(0.1, 0.5, 0.1),
        tune.choice([1, "a", None, 2.5, 1]),
    ],
    ids=lambda domain: domain.domain_str,
)
def test_each_value_of_a_finite_domain_is_suggested_once(domain):
    searcher = DiverseMBestSearcher({"x": domain}, **OBJECTIVE)
    configs = run_searcher_without_ray(searcher, lambda config: {"loss": 1}, max_trials=99)
    sampled_values = [domain.sample(random_state=seed) for seed in range(500)]
    expected_values = {round(value, 9) if isinstance(value, float) else value for value in sampled_values}
    assert len(configs) == len(expected_values)
    assert {config["x"] for config in configs} == expected_values


@pytest.mark.parametrize("seed", range(2))
def test_the_search_converges_on_a_quadratic(seed):
    searcher = DiverseMBestSearcher(QUADRATIC_SPACE, seed=seed, **OBJECTIVE)
    run_searcher_without_ray(searcher, compute_quadratic_loss, max_trials=60)
    assert searcher.best.value < 0.02


@pytest.mark.parametrize("method", ["file", "pickle"])
def test_a_trial_suggested_before_a_save_completes_after_the_restore(tmp_path, method):
    """Unknown and repeated trial ids are ignored, as Ray issue 14814 requires."""
    searcher = DiverseMBestSearcher(QUADRATIC_SPACE, **OBJECTIVE)
    config = searcher.suggest("early")
    searcher.save(tmp_path / "state")
    if method == "file":
        restored_searcher = DiverseMBestSearcher(QUADRATIC_SPACE, **OBJECTIVE)
        restored_searcher.restore(tmp_path / "state")
    else:
        restored_searcher = pickle.loads(pickle.dumps(searcher))
    for trial_id, loss in [("unknown", 0.0), ("early", 2.0), ("early", 1.0)]:
        restored_searcher.on_trial_complete(trial_id, {"loss": loss})
    assert [(result.config, result.value) for result in restored_searcher.results] == [(config, 2.0)]


def test_the_incumbent_is_tried_first_and_promoted_despite_the_worst_short_result():
    incumbent = {"x": 20.0, "y": 100.0}
    searcher = DiverseMBestSearcher(
        QUADRATIC_SPACE,
        incumbent=incumbent,
        points_to_evaluate=[{"x": 1.0}],
        steps=(1, 5),
        max_trials=12,
        promotions=2,
        **OBJECTIVE,
    )
    configs = run_searcher_without_ray(searcher, compute_quadratic_loss)
    assert [config["x"] for config in configs[:2]] == pytest.approx([20, 1])
    assert [config["x"] == pytest.approx(20) for config in configs if config["full"]] == [False, True]


def test_a_pickle_stores_fixed_keys_and_no_internal_record_class():
    searcher = DiverseMBestSearcher(QUADRATIC_SPACE, **OBJECTIVE)
    searcher.add_evaluated_point({"x": 0.0, "y": 1.0}, 0.0)
    assert type(searcher.__getstate__()["_evaluated"][0]) is tuple
    searcher.suggest("trial")
    state = searcher.__getstate__()
    assert type(state["_saved"]) is tuple
    assert state.keys() == {
        *("_metric", "_mode", "_space", "_options", "_journal", "_requested", "_evaluated", "_config"),
        *("_max_concurrent", "_saved", "_num_samples", "_seconds", "_incumbent"),
    }


def test_a_state_with_missing_and_obsolete_keys_is_restored():
    searcher = DiverseMBestSearcher(QUADRATIC_SPACE, **OBJECTIVE)
    searcher.add_evaluated_point({"x": 0.0, "y": 1.0}, 0.0)
    state = searcher.__getstate__() | {"_ledger": None, "_watcher": None, "_began_at": None}
    del state["_num_samples"], state["_seconds"]
    restored_searcher = DiverseMBestSearcher.__new__(DiverseMBestSearcher)
    restored_searcher.__setstate__(state)
    assert vars(restored_searcher).keys() == vars(searcher).keys()
    assert restored_searcher.suggest("trial") == searcher.suggest("trial")
    assert restored_searcher.results == searcher.results


def test_a_pickle_keeps_additional_attributes():
    searcher = DiverseMBestSearcher(**OBJECTIVE)
    searcher.label = "set by a subclass"
    assert pickle.loads(pickle.dumps(searcher)).label == "set by a subclass"


def test_points_to_evaluate_are_suggested_first_and_evaluated_points_become_results():
    points = [{"x": 3, "y": 1.0}, {"x": 4.5}]
    searcher = DiverseMBestSearcher(QUADRATIC_SPACE, points_to_evaluate=points, **OBJECTIVE)
    searcher.add_evaluated_point({"x": 0.0, "y": 1.0}, 0.0)
    searcher.add_evaluated_point({"x": 1.0, "y": 1.0}, -9.0, error=True)
    configs = run_searcher_without_ray(searcher, compute_quadratic_loss, max_trials=3)
    assert configs[0] == {"x": 3, "y": 1}
    assert configs[1]["x"] == 4.5
    assert len(searcher.results) == 5
    assert searcher.best.config == {"x": 0, "y": 1}
    with pytest.raises(ValueError, match="99 is outside the domain of x"):
        searcher.add_evaluated_point({"x": 99, "y": 1.0}, 0.0)


def test_points_to_evaluate_accepts_a_cell_for_any_config_key():
    for space, expected_config in [
        (None, {"cell": str(PNASNET5)}),
        ({"model": {"body": cells()}}, {"model": {"body": str(PNASNET5)}}),
    ]:
        searcher = DiverseMBestSearcher(space, points_to_evaluate=[PNASNET5], **OBJECTIVE)
        assert searcher.suggest("trial") == expected_config


def test_a_model_space_adds_its_choices_to_each_config():
    space = ModelSpace(torch.nn.Linear, {"in_features": 4, "out_features": [2, 3]}, example=torch.zeros(1, 4))
    config = DiverseMBestSearcher(space, **OBJECTIVE).suggest("trial")
    assert config.keys() == {"cell", "cell_choices/out_features"}
    assert space.build(config["cell"]).out_features == config["cell_choices/out_features"]


def test_a_nested_key_in_a_point_needs_its_whole_path():
    space = {"optimizer": {"lr": tune.uniform(0, 1)}}
    with pytest.raises(ValueError, match="sets 'lr', which is not in the config"):
        DiverseMBestSearcher(space, points_to_evaluate=[{"lr": 0.5}], **OBJECTIVE).suggest("trial")
    searcher = DiverseMBestSearcher(space, points_to_evaluate=[{"optimizer/lr": 0.5}], **OBJECTIVE)
    assert searcher.suggest("trial") == {"optimizer": {"lr": 0.5}}


def test_constraints_apply_to_configs_and_to_their_cells():
    space = {"cell": cells(), "x": tune.uniform(0, 1)}
    searcher = DiverseMBestSearcher(
        space, max_params=1e6, constraint=lambda config: config["x"] < 0.3, max_trials=30, **OBJECTIVE
    )
    configs = run_searcher_without_ray(searcher, lambda config: {"loss": -config["x"]})
    assert len(configs) == 30
    assert max(config["x"] for config in configs) < 0.3
    assert max(PNASSpace().parse(config["cell"]).params() for config in configs) <= 1e6


def test_optuna_distributions_are_accepted_as_in_optuna_search():
    space = {
        "model/width": IntDistribution(3, 9, step=3),
        "model/kind": CategoricalDistribution(["a", None]),
        "rate": FloatDistribution(0.1, 0.6, step=0.25),
        "constant": 7,
    }
    searcher = DiverseMBestSearcher(space, **OBJECTIVE)
    configs = run_searcher_without_ray(searcher, lambda config: {"loss": config["rate"]})
    expected_configs = [
        {"model": {"width": width, "kind": kind}, "rate": rate, "constant": 7}
        for width in (3, 6, 9)
        for kind in ("a", None)
        for rate in (0.1, 0.35, 0.6)
    ]
    assert len(configs) == 18
    assert all(config in configs for config in expected_configs)


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (QUADRATIC_SPACE, {"max_steps": 9}, "runs only inside Tune"),
        ({"x": [1, 2], "y": (0, 1)}, {}, "holds no Tune domain"),
        ({**QUADRATIC_SPACE, "steps": 1000}, {"steps": (1, 2)}, r"config\['steps'\] is set by the rungs"),
        (
            {**QUADRATIC_SPACE, "full": tune.sample_from(lambda: 1)},
            {"steps": (1, 2)},
            r"config\['full'\] is set",
        ),
        ({"cell": "lstm", "x": tune.sample_from(lambda: 1)}, {}, "give your own key another name"),
        (
            {**QUADRATIC_SPACE, "epochs": 9},
            {"points_to_evaluate": [{"epochs": 3}]},
            "'epochs' to 3, but the config fixes",
        ),
        (
            {**QUADRATIC_SPACE, "z": tune.sample_from(lambda: 1)},
            {"points_to_evaluate": [{"x": 1, "y": 1, "z": z} for z in (1, 2)]},
            "differ only in 'z'",
        ),
    ],
)
def test_a_value_that_would_be_ignored_or_overwritten_is_rejected(space, options, message):
    with pytest.raises(ValueError, match=message):
        DiverseMBestSearcher(space, **options, **OBJECTIVE).suggest("trial")
