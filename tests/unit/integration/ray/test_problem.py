"""A journal is resumed only with the constants that its results were measured with."""

import dataclasses
import random
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from ray import tune

from divnas_tune import DiverseMBestSearcher, StateError
from tests.helpers import FIXTURE_DIRECTORY, run_searcher_without_ray

OBJECTIVE = {"metric": "accuracy", "mode": "max"}


@dataclasses.dataclass
class Schedule:
    warmup_steps: int


@pytest.fixture
def run_next_trial(tmp_path):
    """A function that resumes the test's journal with its keywords as constants, and returns all results."""

    def run_next_trial(**constants):
        space = {"x": tune.uniform(0, 1), **constants}
        searcher = DiverseMBestSearcher(space, journal=tmp_path / "journal", **OBJECTIVE)
        run_searcher_without_ray(searcher, lambda config: {"accuracy": config["x"]}, max_trials=1)
        return searcher.results

    return run_next_trial


@pytest.mark.parametrize(
    ("constant", "changed_constant"),
    [
        ("google/bert-base", "facebook/bart-base"),
        (Path("data/first"), Path("data/second")),
        ("/missing/cifar", "/missing/svhn"),
        ("s3://first/train", "s3://second/train"),
        (torch.float32, torch.bfloat16),
        (torch.nn.CrossEntropyLoss(label_smoothing=0.1), torch.nn.CrossEntropyLoss()),
        (lambda x: x * 2, lambda x: x * 3),
        (None, 0.5),
        (random.random, random.gauss),
        (partial(round, ndigits=1), partial(round, ndigits=2)),
        (np.arange(3), np.arange(1, 4)),
        (Schedule(10), Schedule(20)),
        ({"cat", "dog"}, {"cat"}),
    ],
)
def test_a_changed_constant_is_rejected(run_next_trial, constant, changed_constant):
    run_next_trial(setting=constant)
    assert len(run_next_trial(setting=constant)) == 2
    with pytest.raises(StateError, match="another value of 'setting'"):
        run_next_trial(setting=changed_constant)


def test_a_changed_nested_constant_is_rejected_but_a_moved_path_is_accepted(run_next_trial):
    run_next_trial(model={"scale": 100}, data="/old/images")
    assert len(run_next_trial(model={"scale": 100.0}, data="/new/images")) == 2
    with pytest.raises(StateError, match="another value of 'model/scale'"):
        run_next_trial(model={"scale": 1})


@pytest.mark.parametrize("suffix", ["", "/train.csv"])
def test_a_path_may_move_with_its_content(run_next_trial, tmp_path, suffix):
    (tmp_path / "first").mkdir()
    (tmp_path / "first" / "train.csv").write_text("1,2")
    run_next_trial(setting=f"{tmp_path}/first{suffix}")
    (tmp_path / "first").rename(tmp_path / "moved")
    assert len(run_next_trial(setting=f"{tmp_path}/moved{suffix}")) == 2
    (tmp_path / "moved" / "train.csv").write_text("1,3")
    with pytest.raises(StateError, match="another value of 'setting'"):
        run_next_trial(setting=f"{tmp_path}/moved{suffix}")


def test_a_modified_input_file_is_rejected(run_next_trial, tmp_path):
    path = tmp_path / "train.csv"
    path.write_text("1,2")
    run_next_trial(setting=str(path))
    path.write_text("1,3")
    with pytest.raises(StateError, match="another value of 'setting'"):
        run_next_trial(setting=str(path))


def test_a_journal_of_format_3_keeps_its_constants_and_draws(tmp_path):
    journal = shutil.copy(FIXTURE_DIRECTORY / "search-v3.jsonl", tmp_path)
    space = {
        "x": tune.uniform(0, 1),
        "sizes": tune.sample_from(lambda config: [0]),
        "model": "org/name",
        "rate": 0.1,
    }
    with pytest.raises(StateError, match="another value of 'rate'"):
        DiverseMBestSearcher({**space, "rate": 0.2}, journal=journal, **OBJECTIVE).suggest("trial")
    searcher = DiverseMBestSearcher(space, journal=journal, **OBJECTIVE)
    run_searcher_without_ray(searcher, lambda config: {"accuracy": -1}, max_trials=1)
    assert [result.config["sizes"] for result in searcher.results] == [[8, 16]] * 3 + [[0]]
