"""Loading searches that earlier format versions stored."""

import json

from divnas_tune import Search
from tests.helpers import FIXTURE_DIRECTORY, run_search

VERSION_1_JOURNAL = FIXTURE_DIRECTORY / "output-v1" / "search.jsonl"


def test_a_version_1_search_loads_and_resumes():
    search = Search.load(FIXTURE_DIRECTORY / "search-v1.jsonl")
    assert len(search.jobs) == 14
    assert len(search.results) == 12
    assert len(search.running) == 2
    assert search.notes[0] == {"trial": "abc"}
    assert search.results[1].error == "out of memory"
    run_search(search)
    assert search.trial_count == 20
    assert search.best.steps == 600


def test_a_version_2_search_loads_and_resumes():
    search = Search.load(FIXTURE_DIRECTORY / "search-v2.jsonl")
    assert len(search.jobs) == 8
    assert len(search.running) == 1
    assert search.options.max_trials == 12
    assert search.results[-1].error == "boom"
    assert search.results[-1].seconds == 1.5
    assert search.notes[6] == {"trial": "a1"}
    new_jobs = run_search(search)
    assert str(new_jobs[0].cell).count("|") == 4
    assert search.trial_count == 12


def test_the_trial_limit_of_a_timed_search_is_the_users_and_not_the_stored_plan():
    search = Search.load(FIXTURE_DIRECTORY / "output-v3")
    assert search.options.max_trials is None
    assert search.notes[0]["seconds_left"] == 5.6
    assert "most_trials" not in search.notes[0]


def test_version_1_notes_become_fields_of_the_result():
    best_result = Search.load(VERSION_1_JOURNAL).best
    assert best_result.reports == 3
    assert best_result.checkpoint.endswith("checkpoint_000000")
    assert best_result.seconds > 1


def test_version_1_events_are_reordered_and_untried_requests_are_kept(tmp_path):
    search = Search.load(VERSION_1_JOURNAL)
    header, *events = map(json.loads, VERSION_1_JOURNAL.read_text().splitlines())
    jobs_first_events = sorted(events, key=lambda event: event["event"] != "job")
    requested_cells = ["id(0)+id(0)", str(search.best.cell)]
    memory_record = {"event": "memory", "queue": [], "promising": [], "requested": requested_cells}
    records = [header, *jobs_first_events, memory_record]
    (tmp_path / "old").write_text("".join(json.dumps(record) + "\n" for record in records))

    migrated_search = Search.load(tmp_path / "old")
    assert migrated_search.jobs == search.jobs
    assert migrated_search.results == search.results
    assert migrated_search.notes == search.notes
    migrated_events = migrated_search.events
    assert migrated_events.index(search.results[0]) < migrated_events.index(search.jobs[-1])

    migrated_search.save(tmp_path / "new")
    saved_records = Search.load(tmp_path / "new").to_records()
    assert [record["cell"] for record in saved_records if record.get("event") == "request"] == ["id(0)+id(0)"]
