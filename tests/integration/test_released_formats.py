"""What 0.5.0 stored still opens, and seeded searches give their recorded jobs."""

import json
import pickle
import shutil

import optuna
import pytest
import torch
from ray import tune

from divnas_tune import Search, cells
from divnas_tune.cli.main import main
from divnas_tune.training import load_model
from search_spaces import ModelSpace, NB201Space
from search_spaces.template import ConfigTemplate
from tests import pinned
from tests.helpers import FIXTURE_DIRECTORY

PINNED = json.loads((FIXTURE_DIRECTORY / "pinned.json").read_text())


@pytest.mark.parametrize("name", pinned.SEARCHES)
def test_a_seeded_search_gives_its_recorded_jobs(name):
    assert pinned.record_search(name) == PINNED["searches"][name]


@pytest.mark.parametrize(("cell", "preset"), pinned.NETWORKS)
def test_a_network_keeps_the_weight_names_that_model_files_store(cell, preset):
    assert pinned.record_network(cell, preset) == PINNED["networks"][f"{preset} {cell}"]


@pytest.fixture
def pickled_objects():
    return pickle.loads((FIXTURE_DIRECTORY / "objects-0.5.0.pkl").read_bytes())


@pytest.mark.parametrize("name", ["pnas", "nb201", "nb101", "pool", "config", "listed", "model"])
def test_a_pickled_space_can_be_searched(pickled_objects, name):
    space = pickled_objects["spaces"][name]
    job = Search(space, max_trials=2).ask()
    assert repr(space) == pickled_objects["names"][name]
    assert space.parse(str(job.cell)) == job.cell


def test_a_pickled_searcher_keeps_its_results_and_continues(pickled_objects):
    searcher = pickled_objects["searcher"]
    assert searcher.best == pickled_objects["best"]
    assert searcher.search.options.delta == 0.5
    assert pickled_objects["domain"].is_valid(searcher.suggest("trial")["cell"])
    assert pickled_objects["scheduler"].steps == (1, 3)


def test_a_pickled_sampler_continues(pickled_objects):
    study = optuna.create_study(sampler=pickled_objects["sampler"])
    study.optimize(lambda trial: trial.suggest_float("x", 0, 1), n_trials=2)
    assert str(NB201Space().parse(study.trials[1].user_attrs["cell"])) == study.trials[1].user_attrs["cell"]


def test_an_interrupted_training_of_format_3_ends_as_the_uninterrupted_one(tmp_path, capsys):
    output_directory = shutil.copytree(FIXTURE_DIRECTORY / "training-v3", tmp_path / "out")
    options = f"--dataset digits --steps 4 --width 4 --device cpu --out {output_directory}"
    assert main(["train", "conv3(1)+id(1)", *options.split()]) == 0
    assert "from step 1" in capsys.readouterr().out
    expected_accuracy = load_model(output_directory / "unbroken.safetensors").record["accuracy"]
    assert load_model(output_directory).record["accuracy"] == pytest.approx(expected_accuracy, abs=0.05)


def train_model(config):
    return {"accuracy": config["rate"]}


def test_an_interrupted_tuner_experiment_is_restored(ray_instance, tmp_path):
    directory = shutil.copytree(FIXTURE_DIRECTORY / "experiment-0.5.0", tmp_path / "experiment")
    choices = {"in_features": 4, "out_features": tune.randint(1, 99), "bias": [True, False]}
    space = ModelSpace(torch.nn.Linear, choices, example=torch.zeros(1, 4))
    param_space = {"cell": cells(space), "rate": tune.uniform(0, 1), "momentum": 0.9}
    searched_space = ConfigTemplate(param_space, None).space
    earlier_results = Search.load(directory, searched_space).results
    tune.Tuner.restore(str(directory), train_model, param_space=param_space).fit()
    search = Search.load(directory, searched_space)
    assert search.results[:3] == earlier_results
    assert [result.ok for result in search.results] == [True] * 6
    assert search.best.steps == 2
