"""`settings.json`, `training.json` and `trials.csv`."""

import json
from dataclasses import replace

import pytest

from divnas_tune.pipeline.defaults import build_settings
from divnas_tune.pipeline.requests import SearchRequest
from divnas_tune.pipeline.serialization import (
    read_settings,
    read_training_spec,
    serialize_settings,
    write_settings,
    write_training_spec,
)
from divnas_tune.pipeline.time_allocation import allocate_time
from divnas_tune.pipeline.trial_table import encode_csv
from tests.helpers import FIXTURE_DIRECTORY


def test_new_settings_have_the_released_keys_and_survive_a_round_trip(digits, tmp_path):
    settings = build_settings(SearchRequest(steps=[1, 20], trade_off="params"), digits, has_gpu=False)
    settings = allocate_time(replace(settings, training_speed=1e10), digits, 100, 2, None).settings
    write_settings(tmp_path, settings)
    stored = json.loads((tmp_path / "settings.json").read_text())
    released = json.loads((FIXTURE_DIRECTORY / "output-v3" / "settings.json").read_text())
    assert stored["format_version"] == 5
    assert list(stored) == list(released)
    for key in ("options", "short", "full", "fit"):
        assert list(stored[key]) == list(released[key])
    assert read_settings(tmp_path) == settings


def test_settings_of_format_3_are_rewritten_byte_for_byte(tmp_path):
    write_settings(tmp_path, read_settings(FIXTURE_DIRECTORY / "output-v3"))
    released_path = FIXTURE_DIRECTORY / "output-v3" / "settings.json"
    assert (tmp_path / "settings.json").read_bytes() == released_path.read_bytes()


@pytest.mark.parametrize("format_version", [1, 2])
def test_settings_without_a_metric_migrate_to_accuracy_and_no_baseline(tmp_path, format_version):
    settings = read_settings(FIXTURE_DIRECTORY / f"output-v{format_version}")
    assert settings.format_version == format_version
    assert settings.metric == "accuracy"
    assert settings.objectives == {"accuracy": "max"}
    assert not settings.has_baseline
    write_settings(tmp_path, settings)
    assert read_settings(tmp_path) == settings


def test_settings_with_an_unknown_key_are_rejected(tmp_path):
    stored = serialize_settings(read_settings(FIXTURE_DIRECTORY / "output-v3"))
    (tmp_path / "settings.json").write_text(json.dumps({**stored, "epochs": 3}))
    with pytest.raises(ValueError, match=r"damaged.*unknown key epochs"):
        read_settings(tmp_path)


def test_training_spec_of_format_3_is_rewritten_byte_for_byte(tmp_path):
    write_training_spec(tmp_path, read_training_spec(FIXTURE_DIRECTORY / "training-v3"))
    released_path = FIXTURE_DIRECTORY / "training-v3" / "training.json"
    assert (tmp_path / "training.json").read_bytes() == released_path.read_bytes()


def test_training_spec_of_format_1_migrates_to_an_untimed_training():
    spec = read_training_spec(FIXTURE_DIRECTORY / "training-v1")
    assert spec.format_version == 1
    assert not spec.is_timed


def test_incomplete_training_spec_is_rejected(tmp_path):
    (tmp_path / "training.json").write_text('{"format_version": 4}')
    with pytest.raises(ValueError, match="damaged"):
        read_training_spec(tmp_path)


def test_csv_escapes_strings_that_a_spreadsheet_would_evaluate():
    assert encode_csv([["=1+1", " @x", -1.5, "a,b"]]) == b"'=1+1,' @x,-1.5,\"a,b\"\r\n"


def test_csv_escapes_surrogates():
    assert encode_csv([["no file \udcff"]]) == b"no file \\udcff\r\n"
