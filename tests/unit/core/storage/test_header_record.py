"""The stored space and options, and the functions that a file cannot store."""

import json
from dataclasses import dataclass

import pytest

from divnas_tune import Search, StateError, write_report
from divnas_tune.core.storage.header_record import deserialize_dimension, serialize_dimension
from search_spaces import Choice, NB201Space, Normal, Number, PNASSpace, Pool
from tests.helpers import describe_jobs, run_search, sample_cells


@pytest.mark.parametrize(
    ("dimension", "expected_json"),
    [
        (Choice(("a", None)), '{"kind": "Choice", "when": null, "labels": ["a", null]}'),
        (
            Number(1, 9, log=True, integer=True, when=("kind", 0)),
            '{"kind": "Number", "when": ["kind", 0], "low": 1, "high": 9, "log": true, "step": 1, "integer": true}',
        ),
        (Normal(0, 2, step=0.5), '{"kind": "Normal", "when": null, "mean": 0, "sd": 2, "step": 0.5}'),
    ],
)
def test_a_dimension_round_trips_through_its_stored_keys(dimension, expected_json):
    assert json.dumps(serialize_dimension(dimension)) == expected_json
    assert deserialize_dimension(json.loads(expected_json)) == dimension


def test_a_dataclass_label_is_stored_by_field():
    @dataclass(frozen=True)
    class Layer:
        width: int

    assert serialize_dimension(Choice((Layer(4), Layer(8))))["labels"] == [{"width": 4}, {"width": 8}]


def test_a_pool_and_a_constraint_must_be_passed_to_load(tmp_path):
    cells = sample_cells(PNASSpace(), 9)
    path = tmp_path / "search"
    Search(Pool(cells), constraint=bool).save(path)
    with pytest.raises(StateError, match="pass that space"):
        Search.load(path)
    with pytest.raises(StateError, match="another space"):
        Search.load(path, Pool(cells[1:]))
    with pytest.raises(StateError, match="constraint="):
        Search.load(path, Pool(cells))
    assert Search.load(path, Pool(cells), constraint=bool).ask().cell in cells


def test_a_size_function_is_required_to_resume_but_not_to_write_a_report(tmp_path):
    space = NB201Space().sized_by(lambda cell: 10**13 // cell.params())
    search = Search(space, max_trials=12)
    run_search(search, max_jobs=6)
    search.save(tmp_path / "search.jsonl")
    with pytest.raises(StateError, match="made with sized_by"):
        Search.load(tmp_path)
    assert write_report(tmp_path, tmp_path / "report.html").exists()
    assert describe_jobs(run_search(Search.load(tmp_path, space))) == describe_jobs(run_search(search))
