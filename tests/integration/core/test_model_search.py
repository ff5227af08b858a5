"""Searches over a `ModelSpace`, which traces the user's model. Tracing makes these tests slow."""

import pickle
import warnings
from itertools import combinations

import pytest
import torch
from benchmarks import models
from benchmarks.families import FAMILIES
from ray import tune
from torch import nn

from divnas_tune import DiverseMBestSearcher, Search, StateError, cells, distance, write_report
from search_spaces import Choice, ConfigSpace, ModelSpace
from tests.helpers import describe_jobs, run_search, run_searcher_without_ray

pytestmark = pytest.mark.slow

EXAMPLE_INPUT = torch.zeros(1, 6)
CHOICES = {"depth": [0, 1, 2], "first": [4, 8, 16], "second": [4, 8, 16]}
DISTINCT_NETWORK_COUNT = 1 + 3 + 9


def build_model(depth, first, second, outputs=2):
    widths = [6, *[first, second][:depth], outputs]
    return nn.Sequential(*map(nn.Linear, widths[:-1], widths[1:], strict=True))


def get_hidden_widths(cell):
    choices = cell.choices
    return (choices["first"], choices["second"])[: choices["depth"]]


def compute_width_score(cell, steps=1):
    widths = get_hidden_widths(cell)
    return -abs(sum(widths) - 20) + len(widths)


def compute_family_score(cell, steps=1):
    activation_bonus = 1 if cell.choices["act"] == "gelu" else 0
    return activation_bonus - abs(cell.choices["depth"] - 2) + cell.trace.params**0.1


@pytest.fixture(scope="module")
def space():
    return ModelSpace(build_model, CHOICES, example=EXAMPLE_INPUT)


@pytest.mark.parametrize(
    ("options", "worker_count"),
    [({}, 1), ({}, 8), ({"delta": 0.2}, 3), ({"beam": 4}, 2), ({"predictor": "mlp", "beam": 8}, 1)],
)
def test_each_distinct_network_is_trained_once_and_then_the_search_ends(space, options, worker_count):
    search = Search(space, steps=1, max_trials=40, **options)
    jobs = run_search(search, compute_width_score, worker_count)
    assert len(jobs) == DISTINCT_NETWORK_COUNT
    assert len({get_hidden_widths(job.cell) for job in jobs}) == DISTINCT_NETWORK_COUNT
    assert search.best.value == 2


def test_each_network_is_trained_once_for_each_value_of_a_hyperparameter(space):
    search = Search(ConfigSpace({"lr": Choice((0.1, 0.01))}, cells=space), steps=1, max_params=100, budget=99)
    jobs = run_search(search, lambda point, steps: compute_width_score(point.cell), worker_count=2)
    tried_pairs = [(get_hidden_widths(job.cell.cell), job.cell.values["lr"]) for job in jobs]
    feasible_widths = [(), (4,), (4, 4), (4, 8), (8,)]
    assert sorted(tried_pairs) == [(widths, lr_index) for widths in feasible_widths for lr_index in (0, 1)]


def test_promoted_cells_are_more_than_delta_apart(space):
    search = Search(space, steps=(1, 10), budget=4, delta=0.3)
    promoted_cells = [job.cell for job in run_search(search, compute_width_score) if job.rung]
    assert len(promoted_cells) > 1
    assert all(distance(first, second) > 0.3 for first, second in combinations(promoted_cells, 2))


def test_invalid_choices_get_no_trial_and_a_single_warning():
    def build_model_or_fail(depth, first, second):
        assert first != 8, "no such width"
        normalized_width = 3 if depth == 2 and second == 4 else 2
        return nn.Sequential(build_model(depth, first, second), nn.LayerNorm(normalized_width))

    space = ModelSpace(build_model_or_fail, CHOICES, example=EXAMPLE_INPUT)
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        search = Search(space, steps=1, budget=40, constraint=lambda cell: space.params(cell) < 400)
        jobs = run_search(search, compute_width_score)
    assert sorted(get_hidden_widths(job.cell) for job in jobs) == [(), (4,), (4, 8), (4, 16), (16,), (16, 8)]
    assert len(caught_warnings) == 1
    assert "left out" in str(caught_warnings[0].message)


def test_an_untraceable_model_is_searched_by_its_choices():
    class UntraceableModel(nn.Linear):
        def __init__(self, width, gain):
            super().__init__(6, width)

        def forward(self, x):
            return super().forward(torch.from_numpy(x.numpy() + 1))

    def compute_loss(cell, steps):
        return abs(cell.choices["width"] - 12) / 20 + cell.choices["gain"]

    space = ModelSpace(
        UntraceableModel, {"width": range(1, 40), "gain": tune.uniform(0, 1)}, example=EXAMPLE_INPUT
    )
    with pytest.warns(UserWarning, match="cannot be traced") as caught_warnings:
        search = Search(space, steps=1, budget=25, mode="min", max_params=7 * 30)
        jobs = run_search(search, compute_loss)
    assert len(caught_warnings) == 1
    assert max(job.cell.choices["width"] for job in jobs) <= 30
    assert search.best.value < 0.15


@pytest.mark.parametrize(
    ("family_name", "size_name", "limit"),
    [
        ("perceptron", "params", 1500),
        ("convolutional", "multiply_adds", 9000),
        ("transformer", "params", 9000),
    ],
)
def test_size_limits_hold_with_few_traces_per_job(family_name, size_name, limit):
    family = FAMILIES[family_name]
    built_choices = []

    def build_and_record(**choices):
        built_choices.append(choices)
        return family.build(**choices)

    space = ModelSpace(build_and_record, family.choices, example=torch.zeros(1, 8, 8))
    search = Search(space, steps=1, budget=20, **{f"max_{size_name}": limit})
    built_choices.clear()
    sizes = [getattr(space, size_name)(job.cell) for job in run_search(search, compute_family_score)]
    assert len(sizes) == 20
    assert 0.8 * limit < max(sizes) <= limit
    assert len(built_choices) < 12 * 20  # Each job has about 600 candidates.


@pytest.mark.parametrize(("options", "traces_per_job"), [({}, (1, 1.5)), ({"delta": 0.01}, (2, 4))])
def test_a_large_model_is_traced_about_once_per_job_unless_delta_needs_alternatives(options, traces_per_job):
    built_choices = []

    def build_deep_model(widths):
        built_choices.append(widths)
        sizes = [6, *widths * 10]
        return nn.Sequential(*map(nn.Linear, sizes[:-1], sizes[1:], strict=True))

    space = ModelSpace(build_deep_model, {"widths": [tune.randint(1, 64)] * 4}, example=EXAMPLE_INPUT)
    search = Search(space, steps=1, max_trials=12, **options)
    built_choices.clear()
    run_search(search, lambda cell, steps: space.params(cell))
    assert traces_per_job[0] <= len(built_choices) / 12 <= traces_per_job[1]


@pytest.mark.parametrize("is_size_known", [False, True])
def test_the_pareto_front_trades_size_against_score(space, is_size_known):
    known = (None, space.params) if is_size_known else None
    search = Search(space, steps=(1, 4), budget=20, mode=("max", "min"), known=known)
    run_search(search, lambda cell, steps: (compute_width_score(cell), space.params(cell)))
    assert [get_hidden_widths(result.cell) for result in search.front] == [(4, 16), (4, 8), (4, 4), (4,), ()]


def test_the_parameter_count_is_a_known_objective_beside_hyperparameters(space):
    searcher = DiverseMBestSearcher(metric=["score", "size"], mode=["max", "min"], known=(None, space.params))
    searcher.set_search_properties(None, None, {"model": cells(space), "lr": tune.uniform(0, 1)})
    configs = run_searcher_without_ray(searcher, lambda config: {"score": config["lr"]}, max_trials=4)
    sizes = [result.values[1] for result in searcher.search.results]
    assert sizes == [space.parse(config["model"]).trace.params for config in configs]


def test_a_limit_that_no_model_meets_is_rejected(space):
    with pytest.raises(ValueError, match="the smallest found has 14 params"):
        Search(space, max_params=13)


def test_a_search_resumes_identically_in_a_new_space_or_from_a_pickle(tmp_path):
    family = FAMILIES["convolutional"]
    options = {"steps": (1, 5), "budget": 8, "max_params": 3000}
    expected_jobs = describe_jobs(run_search(Search(family.create_space(), **options), compute_family_score))
    search = Search(family.create_space(), **options)
    search.keep_journal(tmp_path / "search.jsonl")
    first_jobs = run_search(search, compute_family_score, max_jobs=12)
    for resumed_search in (Search.load(tmp_path, family.create_space()), pickle.loads(pickle.dumps(search))):
        resumed_search.keep_journal(tmp_path / "resumed.jsonl")
        assert describe_jobs(first_jobs + run_search(resumed_search, compute_family_score)) == expected_jobs


def test_a_saved_search_rejects_another_model(space, tmp_path):
    Search(space).save(tmp_path / "search.jsonl")
    for other_space in (None, ModelSpace(build_model, {**CHOICES, "outputs": 3}, example=EXAMPLE_INPUT)):
        with pytest.raises(StateError, match=r"ModelSpace\(depth, first, second"):
            Search.load(tmp_path, other_space)
    wider_space = ModelSpace(
        lambda **choices: build_model(**choices, outputs=3), CHOICES, example=EXAMPLE_INPUT
    )
    with pytest.raises(StateError, match="another space"):
        Search.load(tmp_path, wider_space)


def test_the_report_shows_the_choices_and_the_size_of_the_best_model(space, tmp_path):
    search = Search(space, steps=(1, 4), budget=4)
    run_search(search, compute_width_score)
    write_report(search, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "ModelSpace(depth" in page
    assert f">{space.params(search.best.cell)}<" in page


@pytest.mark.parametrize("method", models.METHODS)
def test_the_benchmark_gives_every_method_the_same_budget(monkeypatch, method):
    monkeypatch.setattr(models, "BUDGET", 3)
    space = FAMILIES["perceptron"].create_space()
    trials = models.METHODS[method](
        "perceptron", space, lambda *trial: models.compute_losses(space, *trial), 0
    )
    assert sum(trial.epochs for trial in trials) / models.FULL_EPOCHS == pytest.approx(3, abs=0.2)
