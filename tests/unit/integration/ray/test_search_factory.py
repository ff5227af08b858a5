"""Which options may change when a searcher resumes its journal."""

import pytest

from divnas_tune import DiverseMBestSearcher, Search, StateError
from tests.helpers import compute_score, run_searcher_without_ray

OBJECTIVE = {"metric": "accuracy", "mode": "max"}


def run_with_journal(journal, **options):
    searcher = DiverseMBestSearcher(journal=journal, **{"steps": (1, 4), "budget": 2, **OBJECTIVE, **options})
    run_searcher_without_ray(searcher, lambda config: {"accuracy": compute_score(config["cell"]), "loss": 1})
    return searcher.search


def test_a_resume_accepts_a_new_budget_delta_and_seed(tmp_path):
    first_search = run_with_journal(tmp_path / "journal")
    resumed_search = run_with_journal(tmp_path / "journal", budget=4, delta=0.5, seed=3)
    assert resumed_search.results[: len(first_search.results)] == first_search.results
    assert first_search.spent < 3 < resumed_search.spent
    assert resumed_search.jobs[-1].delta == 0.5
    assert Search.load(tmp_path / "journal").options.seed == 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metric": "loss"}, "metric"),
        ({"mode": "min"}, "mode"),
        ({"steps": (2, 4)}, "rungs"),
        ({"max_params": 1e6}, "max_params"),
        ({"beam": 3}, "beam"),
    ],
)
def test_a_resume_rejects_a_changed_immutable_option(tmp_path, changes, message):
    journal = tmp_path / "journal"
    run_with_journal(journal, budget=1)
    original_content = journal.read_bytes()
    with pytest.raises(StateError, match=message):
        run_with_journal(journal, **changes)
    assert journal.read_bytes() == original_content


def test_reading_a_restored_searcher_writes_no_journal(tmp_path):
    run_with_journal(tmp_path / "saved", budget=1)
    searcher = DiverseMBestSearcher(journal=tmp_path / "journal", **OBJECTIVE)
    searcher.restore(tmp_path / "saved")
    assert searcher.best.steps == 4
    assert not (tmp_path / "journal").exists()
