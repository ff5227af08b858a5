"""One seed and one order of results give one search, across processes, saves, journals and pickles."""

import math
import pickle

import pytest

from divnas_tune import Search
from search_spaces import Choice, ConfigSpace, NB201Space, Number, PNASSpace
from tests.helpers import ROOT_DIRECTORY, compute_score, describe_jobs, run_python, run_search

pytestmark = pytest.mark.slow

JOINT_SPACE = ConfigSpace(
    {"rate": Number(0.01, 1.0, log=True), "kind": Choice(("a", None))}, cells=PNASSpace(max_blocks=2)
)
PRINT_JOBS_SCRIPT = """
from divnas_tune import Search
from search_spaces import NB201Space, PNASSpace
from tests.helpers import describe_jobs, run_search

for space in (PNASSpace(), NB201Space()):
    print(describe_jobs(run_search(Search(space, steps=(1, 10), budget=3, seed=4), worker_count=3)))
"""


def compute_score_or_fail(cell, steps):
    """Return NaN for about a tenth of the cells, deterministically."""
    return math.nan if compute_score(cell) % 0.001 < 0.0001 else compute_score(cell, steps)


def test_the_jobs_do_not_depend_on_the_hash_seed_of_the_process():
    outputs = {
        run_python(PRINT_JOBS_SCRIPT, env={"PYTHONHASHSEED": hash_seed, "PYTHONPATH": str(ROOT_DIRECTORY)})
        for hash_seed in ("1", "2")
    }
    assert len(outputs) == 1


@pytest.mark.parametrize(
    ("space", "options", "saved_job_count", "worker_count"),
    [
        (PNASSpace(), {}, 2, 1),
        (PNASSpace(), {"beam": 3}, 9, 4),
        (PNASSpace(), {"steps": (1, 4, 16), "mode": "min"}, 28, 4),
        (NB201Space(), {"delta": 0.9, "p": 0.5}, 30, 4),
        (NB201Space(), {}, 33, 1),
        (JOINT_SPACE, {}, 26, 4),
        (JOINT_SPACE, {"beam": 3}, 0, 1),
    ],
    ids=["growth", "beam", "three rungs", "delta", "sequential", "joint", "empty"],
)
def test_a_restored_search_continues_like_the_original(
    tmp_path, space, options, saved_job_count, worker_count
):
    search = Search(space, max_trials=saved_job_count + 8, **options)
    search.keep_journal(tmp_path / "journal")
    run_search(search, compute_score_or_fail, worker_count, max_jobs=saved_job_count)
    search.save(tmp_path / "snapshot")
    restored_searches = [
        Search.load(tmp_path / "journal"),
        Search.load(tmp_path / "snapshot"),
        pickle.loads(pickle.dumps(search)),
    ]
    for restored_search in restored_searches:
        assert restored_search.to_records() == search.to_records()
    expected_jobs = describe_jobs(run_search(search, compute_score_or_fail, worker_count))
    for restored_search in restored_searches:
        assert (
            describe_jobs(run_search(restored_search, compute_score_or_fail, worker_count)) == expected_jobs
        )
        assert restored_search.to_records() == search.to_records()


def test_a_loaded_search_refits_its_neural_predictor_identically(tmp_path):
    search = Search(PNASSpace(max_blocks=2), predictor="mlp", max_trials=18)
    run_search(search, max_jobs=13)
    search.save(tmp_path / "search")
    assert describe_jobs(run_search(Search.load(tmp_path / "search"))) == describe_jobs(run_search(search))
