"""Whole searches of synthetic objectives: what the search finds, and what it promotes."""

import math
import zlib

import numpy as np
import pytest
from scipy.stats import spearmanr

from divnas_tune import Search, distance_matrix
from divnas_tune.core.surrogates.predictors import create_predictor
from search_spaces import ConfigSpace, NB201Space, Number, PNASSpace
from tests.helpers import compute_score, run_search, sample_cells

pytestmark = pytest.mark.slow

PNAS_SPACE = PNASSpace()


def get_full_jobs(search):
    return [job for job in search.jobs if job.steps == search.options.steps[-1]]


def test_promotions_keep_a_numeric_delta_whenever_a_candidate_allows_it():
    search = Search(PNAS_SPACE, steps=(1, 10), delta=1.3, budget=12)
    run_search(search)
    full_jobs = get_full_jobs(search)
    assert sum(job.delta == 1.3 for job in full_jobs) >= 4
    for index, job in enumerate(full_jobs[1:], 1):
        promoted_cells = [earlier_job.cell for earlier_job in full_jobs[:index]]
        candidates = [other.cell for other in search.jobs[: job.id] if other.cell not in promoted_cells]
        nearest_distances = distance_matrix(candidates, promoted_cells).min(axis=1)
        if nearest_distances.max() > 1.3:
            assert nearest_distances[candidates.index(job.cell)] > 1.3


def test_misleading_short_results_lower_the_rung_correlation_and_shift_the_budget_to_full_trainings():
    correlated_search = Search(PNAS_SPACE, budget=20, steps=(1, 5))
    anticorrelated_search = Search(PNAS_SPACE, budget=20, steps=(1, 5))
    run_search(correlated_search, lambda cell, steps: compute_score(cell))
    run_search(
        anticorrelated_search, lambda cell, steps: compute_score(cell) if steps == 1 else -compute_score(cell)
    )
    correlated_jobs = get_full_jobs(correlated_search)
    anticorrelated_jobs = get_full_jobs(anticorrelated_search)
    assert correlated_jobs[-1].trust > 0.7
    assert anticorrelated_jobs[-1].trust < 0.3
    assert len(anticorrelated_jobs) > 1.4 * len(correlated_jobs)


def create_noise_objective(seed):
    return lambda cell, steps: zlib.crc32(f"{seed}{cell}{steps}".encode())


def test_on_pure_noise_the_search_stays_diverse_and_favors_no_extreme_size():
    space = NB201Space()
    sorted_sizes = np.sort([cell.params() for cell in space.members()])
    promoted_sizes = []
    mean_distances = []
    for seed in range(6):
        search = Search(space, steps=(1, 10), budget=15, seed=seed)
        run_search(search, create_noise_objective(seed))
        promoted_sizes += [job.cell.params() for job in get_full_jobs(search)]
        mean_distances.append(distance_matrix([job.cell for job in search.jobs[-40:]]).mean())
    size_quantiles = np.searchsorted(sorted_sizes, promoted_sizes) / len(sorted_sizes)
    assert size_quantiles.mean() < 0.75
    assert np.mean(mean_distances) > 0.9 * distance_matrix(sample_cells(space, 200)).mean()


@pytest.mark.parametrize("outlier_scale", [1e12, 1e300])
def test_huge_losses_do_not_flatten_the_surrogate(outlier_scale):
    def compute_loss(point, steps):
        rate, dropout = point.values.values()
        return outlier_scale * rate if rate > 0.003 else (math.log10(rate) + 4) ** 2 + (dropout - 0.3) ** 2

    space = ConfigSpace({"rate": Number(1e-5, 1, log=True), "dropout": Number(0, 1)})
    best_losses = []
    for seed in range(3):
        search = Search(space, steps=1, max_trials=40, mode="min", seed=seed)
        run_search(search, compute_loss)
        best_losses.append(search.best.value)
    assert np.median(best_losses) < 1e-3


@pytest.mark.parametrize("sign", [1, -1])
def test_the_effect_of_size_is_learned_with_either_sign(sign):
    search = Search(PNAS_SPACE, steps=1, max_trials=50)
    run_search(search, lambda cell, steps: sign * cell.params())
    assert search.best.value > max(sign * cell.params() for cell in sample_cells(PNAS_SPACE, 500))


@pytest.mark.parametrize("seed", range(2))
def test_an_objective_with_few_distinct_values_is_optimized(seed):
    search = Search(PNAS_SPACE, steps=1, max_trials=60, seed=seed)
    run_search(search, lambda cell, steps: str(cell).count("sep5"))
    assert search.best.value >= 9


def test_the_search_beats_random_sampling_without_the_size_feature():
    def evaluate_cell(cell, steps):
        return str(cell).count("max") - cell.params() / 1e6

    search = Search(PNAS_SPACE, steps=1, max_trials=80, use_size=False)
    run_search(search, evaluate_cell)
    assert search.best.value > max(evaluate_cell(cell, 1) for cell in sample_cells(PNAS_SPACE, 800))


def test_the_search_avoids_a_region_where_trials_fail():
    search = Search(PNAS_SPACE, steps=1, max_trials=120)
    run_search(search, lambda cell, steps: math.nan if cell.params() > 4e6 else math.log(cell.params()))
    assert np.mean([not result.ok for result in search.results[60:]]) < 0.3


@pytest.mark.parametrize("name", ["lstm", "mlp"])
@pytest.mark.parametrize("space", [PNASSpace(max_blocks=2), NB201Space()], ids=repr)
def test_neural_predictors_rank_held_out_cells(name, space):
    training_count = 60
    cells = sample_cells(space, training_count + 100)
    scores = np.array([compute_score(cell) + str(cell).count("skip") / 20 for cell in cells])
    predictor = create_predictor(name, 0)
    predictor.fit(cells[:training_count], scores[:training_count])
    predictions = predictor.predict(cells[training_count:])
    assert spearmanr(predictions, scores[training_count:]).statistic > 0.5


def test_the_papers_algorithm_improves_from_level_to_level():
    search = Search(PNASSpace(max_blocks=2), predictor="lstm", beam=8, delta=0.5, p=0.5, max_trials=60)
    short_jobs = [job for job in run_search(search) if job.rung == 0]
    first_level_scores = [compute_score(job.cell) for job in short_jobs if job.level == 1]
    second_level_scores = [compute_score(job.cell) for job in short_jobs if job.level == 2]
    assert np.mean(second_level_scores) > np.mean(first_level_scores) + 0.02
    assert search.best.steps == 600
