"""The ask/tell interface of `Search`: sampling, promotion, warm start and failure handling."""

import math

import numpy as np
import pytest

from divnas_tune import Search, SearchFailed, distance_matrix
from search_spaces import PNASNET5, Choice, ConfigSpace, Number, PNASSpace
from tests.helpers import compute_score, describe_jobs, run_search, sample_cells

PNAS_SPACE = PNASSpace()


def get_full_jobs(search):
    return [job for job in search.jobs if job.steps == search.options.steps[-1]]


class OraclePredictor:
    """Predicts the true score, and checks the data that it is fitted on."""

    def fit(self, cells, scores):
        assert len(cells) == len(scores)
        assert np.isfinite(scores).all()

    def predict(self, cells):
        return np.array([compute_score(cell) for cell in cells])


def test_running_jobs_keep_new_cells_at_least_delta_away():
    search = Search(PNAS_SPACE, delta=1.0, steps=1, max_trials=100, progressive=False)
    distances = distance_matrix([search.ask().cell for _ in range(12)])
    nearest_neighbor_distances = np.sort(distances)[:, 1]
    assert nearest_neighbor_distances.min() > 1.0


def test_a_numeric_delta_ranks_promotions_by_the_surrogate():
    def compute_inverted_score(cell, steps):
        return compute_score(cell) if steps == 20 else -compute_score(cell)

    search = Search(PNAS_SPACE, delta=0.1, budget=2, max_trials=8)
    cells = sample_cells(PNAS_SPACE, 60)
    for index, cell in enumerate(cells):
        search.add_result(cell, compute_inverted_score(cell, 20))
        if index < 30:
            search.add_result(cell, compute_inverted_score(cell, 600), steps=600)
    run_search(search, compute_inverted_score)
    assert compute_score(get_full_jobs(search)[-1].cell) < np.mean([compute_score(cell) for cell in cells])


def test_a_distant_runner_up_is_promoted_before_a_near_duplicate():
    search = Search(ConfigSpace({"x": Number(0, 1)}), steps=(1, 2), max_trials=4, promotions=2)
    values_by_x = {0.1: 1, 0.101: 0.99, 0.102: 0.98, 0.9: 0.97, 0.3: 0.5, 0.4: 0.5, 0.5: 0.5, 0.6: 0.5}
    for x, value in values_by_x.items():
        search.add_result(f'{{"x": {x}}}', value)
    run_search(search, lambda point, steps: 0.5, worker_count=4)
    assert sorted(round(job.cell.values["x"], 1) for job in get_full_jobs(search)) == [0.1, 0.9]


def test_a_custom_predictor_guides_the_search_and_receives_no_failures():
    search = Search(PNAS_SPACE, predictor=OraclePredictor(), steps=1, max_trials=30, delta=0)
    run_search(search, lambda cell, steps: math.inf if len(search.results) % 7 == 1 else compute_score(cell))
    assert str(search.best.cell).count("sep5") >= 8


def test_a_beam_keeps_delta_even_if_that_selects_low_ranked_cells():
    search = Search(PNASSpace(max_blocks=2), steps=1, beam=4, delta=1.6, predictor=OraclePredictor())
    beam_cells = [job.cell for job in run_search(search) if job.level == 2]
    assert len(beam_cells) == 4
    assert distance_matrix(beam_cells)[np.triu_indices(4, 1)].min() > 1.6


@pytest.mark.parametrize(
    "values", [[1.0], [0.0, 1.0], [-5.0, -1e300, 1.7e308, -1.7e308], [math.inf, 2.0, -math.inf, 1e-320]]
)
@pytest.mark.filterwarnings("error")
def test_extreme_values_do_not_break_the_surrogate(values):
    search = Search(PNAS_SPACE, budget=6, steps=(1, 5))
    run_search(search, lambda cell, steps: values[len(search.results) % len(values)])
    assert math.isfinite(search.best.value)
    assert all(0 <= job.trust <= 1 for job in get_full_jobs(search))


def test_minimizing_negated_values_gives_the_same_jobs():
    minimizing_search = Search(PNAS_SPACE, steps=(1, 6), budget=5, mode="min")
    minimizing_jobs = run_search(minimizing_search, lambda cell, steps: -compute_score(cell, steps))
    maximizing_jobs = run_search(Search(PNAS_SPACE, steps=(1, 6), budget=5))
    assert describe_jobs(minimizing_jobs) == describe_jobs(maximizing_jobs)


def test_different_seeds_give_different_jobs():
    first_jobs = run_search(Search(PNAS_SPACE, max_trials=8, seed=1))
    second_jobs = run_search(Search(PNAS_SPACE, max_trials=8, seed=2))
    assert describe_jobs(first_jobs) != describe_jobs(second_jobs)


def test_ask_raises_with_the_first_error_when_the_initial_trials_all_fail():
    search = Search(PNAS_SPACE)
    with pytest.raises(SearchFailed, match=r"first 8 trials all failed.*no such file"):
        while job := search.ask():
            search.tell(job, None, error="no such file")


@pytest.mark.parametrize(
    ("space", "member_count"),
    [
        (PNASSpace(max_blocks=1), 136),
        (ConfigSpace({"a": Choice((1, 2, 3)), "b": Number(1, 9, log=True, integer=True)}), 27),
    ],
)
def test_a_finite_space_is_exhausted_without_duplicates(space, member_count):
    jobs = run_search(Search(space, steps=1, max_trials=1000), worker_count=4)
    assert len(set(describe_jobs(jobs))) == member_count


def test_external_results_are_free_and_requested_cells_run_first():
    search = Search(PNAS_SPACE, max_trials=10)
    external_cells = sample_cells(PNAS_SPACE, 20)
    assert all(search.add_result(cell, 9.0 + index) for index, cell in enumerate(external_cells))
    assert not search.add_result(external_cells[0], 1.0)
    search.request(PNASNET5)
    jobs = run_search(search)
    assert len(jobs) == 10
    assert jobs[0].cell == PNASNET5
    assert {job.cell for job in jobs if job.cell in external_cells} == {job.cell for job in jobs if job.rung}


@pytest.mark.parametrize("invalid_cell", ["junk", PNASNET5], ids=["malformed", "another space"])
def test_warm_start_rejects_a_cell_that_the_space_cannot_parse(invalid_cell):
    search = Search(PNASSpace(max_blocks=1))
    with pytest.raises(ValueError, match="cannot parse"):
        search.request(invalid_cell)
    with pytest.raises(ValueError, match="cannot parse"):
        search.add_result(invalid_cell, 1.0)
    search.request("max(1) + sep3(0)")
    assert str(search.ask().cell) == "sep3(0)+max(1)"


def test_an_invalid_tell_changes_nothing():
    search = Search(PNAS_SPACE)
    job = search.ask()
    with pytest.raises(TypeError, match="must be a number"):
        search.tell(job, "0.9")
    with pytest.raises(ValueError, match="cost counts"):
        search.tell(job, 0.9, cost=-1)
    search.tell(job, np.float32(0.5))
    with pytest.raises(ValueError, match="already has a result"):
        search.tell(job, 0.9)
    assert search.best.value == 0.5


def test_sized_by_changes_the_size_prior_but_not_the_parameter_count():
    def get_median_initial_size(space):
        search = Search(space, steps=1, max_trials=6, progressive=False)
        return np.median([search.ask().cell.params() for _ in range(6)])

    inverted_space = PNAS_SPACE.sized_by(lambda cell: 1e13 / cell.params())
    root_cell = PNAS_SPACE.roots()[0]
    assert get_median_initial_size(inverted_space) < 0.7 * get_median_initial_size(PNAS_SPACE)
    assert inverted_space.params(root_cell) == PNAS_SPACE.params(root_cell)
    with pytest.raises(TypeError, match="needs a function"):
        PNAS_SPACE.sized_by(5)


@pytest.mark.parametrize("size", [math.nan, math.inf, -1, "big", [1, 2]], ids=str)
def test_an_invalid_result_of_sized_by_is_rejected(size):
    with pytest.raises(ValueError, match="a finite number of 0 or more"):
        Search(PNAS_SPACE.sized_by(lambda cell: size))
    with pytest.raises(ValueError, match="a finite number of 0 or more"):
        Search(ConfigSpace({"x": Number(0, 1)}, cells=PNAS_SPACE).sized_by(lambda cell: size))
