"""Tests of the Top M-Best replay and of the cell embedding."""

import pytest
from scipy.spatial.distance import pdist

from divnas_tune import Search
from divnas_tune.report.diversity import MAX_LANDMARKS, embed_cells, replay_top_m_best
from search_spaces import ConfigSpace, Number, PNASSpace
from tests.helpers import compute_score, run_search, sample_cells

SPACE = PNASSpace()


@pytest.mark.parametrize(
    ("mode", "worker_count", "steps"), [("max", 1, (1, 9)), ("min", 7, (1, 9)), ("max", 3, (1, 3, 9))]
)
def test_the_replay_equals_the_promotions_of_a_search_with_delta_zero(tmp_path, mode, worker_count, steps):
    search = Search(SPACE, delta=0, mode=mode, steps=steps, max_trials=30, promotions=4)
    run_search(search, worker_count=worker_count)
    search.save(tmp_path / "saved")
    promoted_cells = [job.cell for job in search.jobs if job.steps == 9]
    assert len(promoted_cells) > 3
    assert replay_top_m_best(search) == promoted_cells
    assert replay_top_m_best(Search.load(tmp_path / "saved", SPACE)) == promoted_cells


def test_the_embedding_preserves_euclidean_distances():
    search = Search(ConfigSpace({"x": Number(0, 1)}), steps=1)
    for point in sample_cells(search.space, 150):
        search.add_result(point, compute_score(point))
    coordinates = embed_cells(search, [])
    values = [[search.space.parse(point_string).values["x"]] for point_string in coordinates]
    assert len(coordinates) > MAX_LANDMARKS
    assert pdist(list(coordinates.values())) == pytest.approx(pdist(values), abs=1e-4)
