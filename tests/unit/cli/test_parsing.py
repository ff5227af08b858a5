"""Parsing command lines into requests."""

from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from divnas_tune.cli.main import build_parser
from divnas_tune.cli.requests import build_resume_request, build_search_request, build_train_request
from divnas_tune.pipeline.requests import (
    DatasetRequest,
    ResourceRequest,
    ResumeRequest,
    SearchRequest,
    TrainRequest,
)

PARSER = build_parser()


def parse_command_line(command_line):
    args = PARSER.parse_args(command_line.split())
    args.started_at = 0.0
    return args


@settings(max_examples=30)
@given(
    st.integers(0, 30), st.integers(1, 59), st.sampled_from(["{}h{}m", "{} Hours {} min", "{}hr {}MINUTES"])
)
def test_time_accepts_hours_and_minutes_in_several_spellings(hours, minutes, template):
    args = PARSER.parse_args(["search", "--time", template.format(hours, minutes)])
    assert args.time == 3600 * hours + 60 * minutes


@pytest.mark.parametrize("steps", ["20,600", "20 600"])
def test_steps_accept_commas_and_spaces(steps):
    assert parse_command_line(f"search --steps {steps}").steps == [20, 600]


def test_request_defaults_equal_the_command_line_defaults():
    assert build_search_request(parse_command_line("search")) == SearchRequest(started_at=0.0)
    assert build_train_request(parse_command_line("train plain")) == TrainRequest(
        cell="plain", started_at=0.0
    )


def test_search_options_reach_the_request():
    options = "--out run --val held-out --time 1m --metric Balanced-Accuracy --trials 9 --batch-size 8,16"
    assert build_search_request(parse_command_line(f"search {options}")) == SearchRequest(
        output_directory=Path("run"),
        dataset=replace(SearchRequest().dataset, validation="held-out"),
        time_limit=60,
        started_at=0.0,
        metric="balanced_accuracy",
        max_trials=9,
        recipe_overrides={"batch_size": [8, 16]},
    )


def test_resume_options_reach_the_request():
    request = build_resume_request(parse_command_line("resume run --trials 3 --gpus-per-trial 0"))
    assert request == ResumeRequest(
        output_directory=Path("run"),
        resources=ResourceRequest(gpus_per_trial=0),
        started_at=0.0,
        additional_trials=3,
    )


def test_train_keeps_recipe_overrides_that_are_zero_or_false():
    request = build_train_request(parse_command_line("train plain --dataset digits --shift 0 --no-balanced"))
    assert request.dataset == DatasetRequest("digits")
    assert request.recipe_overrides == {"shift": 0, "balanced": False}
