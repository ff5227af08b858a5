"""Tests of searches with several objectives."""

import math

import numpy as np
import pytest

from divnas_tune import Search, distance_matrix
from divnas_tune.core.storage.serialization import StateError
from search_spaces import ConfigSpace, NB201Space, Number
from tests.helpers import compute_score, describe_jobs, run_search, sample_cells

SPACE = NB201Space()
MODES = ("max", "min")


def compute_latency(cell):
    return cell.params() / 1e5 + str(cell).count("pool")


def compute_accuracy_and_latency(cell, steps):
    return compute_score(cell, steps) + math.log(cell.params() * steps) / 10, compute_latency(cell)


@pytest.mark.parametrize("objective_count", [2, 4])
def test_the_search_converges_to_a_spherical_front_and_covers_it(objective_count):
    def compute_objectives(point, steps):
        *angles, offset = point.values.values()
        radius = 1 + 9 * (offset - 0.4) ** 2
        return radius * np.cumprod([1, *np.sin(angles)]) * [*np.cos(angles), 1]

    angle_dimensions = {f"x{index}": Number(0, math.pi / 2) for index in range(objective_count - 1)}
    space = ConfigSpace(angle_dimensions | {"offset": Number(0, 1)})
    search = Search(space, mode=["min"] * objective_count, steps=1, max_trials=40)
    run_search(search, compute_objectives)
    front = np.array([result.values for result in search.front])
    assert np.median(np.linalg.norm(front, axis=1)) < 1.1
    assert np.ptp(front, axis=0).min() > 0.7


@pytest.mark.parametrize(
    "options", [{}, {"delta": 0}, {"delta": 0.5}, {"beam": 4}, {"known": (None, compute_latency)}]
)
def test_promotions_are_distributed_along_the_front(options):
    search = Search(SPACE, mode=MODES, steps=(1, 5), budget=14, promotions=6, **options)
    run_search(search, compute_accuracy_and_latency, worker_count=2)
    front = search.front
    accuracies = [result.value for result in front]
    nearest_distances = np.sort(distance_matrix([result.cell for result in front]))[:, 1]
    assert search.best is front[0]
    assert {result.steps for result in front} == {5}
    assert len(front) >= 4
    assert accuracies == sorted(accuracies, reverse=True)
    assert front[0].values[1] > 3 * front[-1].values[1]
    assert nearest_distances.min() > options.get("delta", 0)


def test_a_fidelity_invariant_objective_has_no_posterior_variance_at_evaluated_cells():
    search = Search(SPACE, mode=MODES, steps=(1, 5), budget=5)
    run_search(search, compute_accuracy_and_latency)
    cells = [result.cell for result in search.results[:5]]
    model_set = search._policy.sampler._model_set
    prediction = model_set.predict(cells, model_set.encode(cells), is_full_fidelity=True)
    accuracy_posterior, latency_posterior = prediction.posteriors
    assert accuracy_posterior.variance.min() > 0
    assert not latency_posterior.variance.any()


def test_ties_in_a_known_objective_do_not_concentrate_promotions_at_one_extreme():
    def count_convolutions(cell):
        return str(cell).count("conv_3x3")

    front_sizes = []
    for seed in range(3):
        search = Search(
            SPACE,
            mode=MODES,
            known=(None, count_convolutions),
            steps=(1, 5),
            budget=12,
            promotions=5,
            seed=seed,
        )
        run_search(search, lambda cell, steps: (count_convolutions(cell) + compute_score(cell) + steps, None))
        front_sizes.append(len(search.front))
    assert sum(front_sizes) / 3 >= 4


@pytest.mark.parametrize("seed", range(4))
def test_correlated_cost_objectives_do_not_concentrate_promotions_at_the_cheap_extreme(seed):
    def compute_objectives(point, steps):
        width = point.values["width"]
        return steps - 1 / width - point.values["noise"], width, 11 * width

    space = ConfigSpace({"width": Number(4, 32, log=True), "noise": Number(0, 0.01)})
    search = Search(space, mode=("max", "min", "min"), steps=(2, 4), max_trials=14, promotions=3, seed=seed)
    run_search(search, compute_objectives)
    assert search.front[0].values[1] > 3 * search.front[-1].values[1]


def test_a_known_objective_is_computed_by_its_function_which_loading_requires(tmp_path):
    search = Search(SPACE, mode=MODES, known=(None, compute_latency), steps=1, max_trials=8)
    run_search(search, lambda cell, steps: (compute_score(cell), None))
    assert all(result.values[1] == compute_latency(result.cell) for result in search.results)
    search.save(tmp_path / "search")
    with pytest.raises(StateError, match="pass it again as known="):
        Search.load(tmp_path / "search")
    assert Search.load(tmp_path / "search", known=(None, compute_latency)).front == search.front


def test_a_search_with_external_results_and_failures_resumes_from_its_journal(tmp_path):
    def compute_flaky_objectives(cell, steps):
        if len(str(cell)) % 7 == 0:
            return compute_score(cell), math.nan
        return compute_accuracy_and_latency(cell, steps)

    search = Search(SPACE, mode=MODES, steps=(1, 5), max_trials=30)
    search.keep_journal(tmp_path / "journal")
    for cell in sample_cells(SPACE, 3):
        assert search.add_result(cell, compute_accuracy_and_latency(cell, 1))
    run_search(search, compute_flaky_objectives, worker_count=3, max_jobs=20)
    loaded_search = Search.load(tmp_path / "journal")
    resumed_jobs = run_search(loaded_search, compute_flaky_objectives, worker_count=3)
    expected_jobs = run_search(search, compute_flaky_objectives, worker_count=3)
    assert describe_jobs(resumed_jobs) == describe_jobs(expected_jobs)
    assert loaded_search.front == search.front
    assert {result.error for result in search.results} == {None, "the result was nan for objective 2 of 2"}


@pytest.mark.parametrize("mode", [(), ["max"] * 5, ("max", "low")])
def test_an_invalid_mode_is_rejected(mode):
    with pytest.raises(ValueError, match="up to 4"):
        Search(SPACE, mode=mode)


def test_known_requires_an_entry_for_each_objective():
    with pytest.raises(ValueError, match="known needs a function"):
        Search(SPACE, mode=MODES, known=compute_latency)


def test_a_result_requires_a_value_for_each_objective():
    search = Search(SPACE, mode=MODES)
    job = search.ask()
    for value in (0.5, (1, 2, 3)):
        with pytest.raises(ValueError, match="mode has 2 objective"):
            search.tell(job, value)
    search.tell(job, (0.5, None))
    assert search.results[0].error == "no result for objective 2 of 2"
    assert search.front == []


def test_a_scalar_nan_fails_a_multi_objective_trial():
    search = Search(SPACE, mode=MODES)
    search.tell(search.ask(), math.nan)
    assert not search.results[0].ok
