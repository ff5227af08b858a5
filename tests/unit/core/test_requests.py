"""Requested cells, and the revision of results."""

import pytest

from divnas_tune import Search
from search_spaces import PNASSpace

REQUESTED_CELL = "sep3(0)+max(1)"


def count_identities(cell):
    return str(cell).count("id")


def list_promoted_cells(search):
    while job := search.ask():
        search.tell(job, count_identities(job.cell))
    return [str(job.cell) for job in search.jobs if job.steps == 20]


@pytest.mark.parametrize("promote", [True, False])
def test_promote_reserves_the_second_full_training_for_the_worst_cell(tmp_path, promote):
    search = Search(PNASSpace(), steps=(1, 20), max_trials=20, promotions=2, delta=0)
    search.request(REQUESTED_CELL, promote=promote)
    search.tell(search.ask(), -1)
    search.save(tmp_path / "search.jsonl")
    first_cell, second_cell = list_promoted_cells(Search.load(tmp_path))
    assert first_cell != REQUESTED_CELL
    assert (second_cell == REQUESTED_CELL) == promote


def test_the_incumbent_note_of_format_4_becomes_a_reserved_promotion():
    search = Search(PNASSpace(), steps=(1, 20), max_trials=20, promotions=2)
    search.request(REQUESTED_CELL)
    search.tell(search.ask(), -1)
    search.add_note(search.jobs[0], incumbent=True)
    header, *events = search.to_records()
    search = Search.from_records([{**header, "format_version": 4}, *events], None)
    assert list_promoted_cells(search)[1] == REQUESTED_CELL


def test_revised_results_survive_in_the_journal(tmp_path):
    search = Search(PNASSpace(), steps=(1, 20), max_trials=20)
    search.keep_journal(tmp_path / "search.jsonl")
    jobs = [search.ask() for _ in range(3)]
    for job in jobs:
        search.tell(job, job.id)
    search.mark_failed(jobs[2], "it ended early")
    search.requeue(jobs[1])
    for revised_search in (search, Search.load(tmp_path)):
        assert revised_search.best.job == jobs[0]
        assert revised_search.running == (jobs[1],)
        assert [result.error for result in revised_search.results] == [None, "it ended early"]
    with pytest.raises(ValueError, match="job 1 has no result"):
        search.requeue(jobs[1])
