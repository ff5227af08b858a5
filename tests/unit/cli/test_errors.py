"""Invalid input ends a command with one line on standard error and exit status 2."""

import pytest

from tests.helpers import get_cli_error


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("search --delta -1", "delta must be"),
        ("search --delta nan", "delta must be"),
        ("search --delta wide", "expected auto or a distance"),
        ("search --steps 20,10", "steps must"),
        ("search --dataset mnist", "unknown data set 'mnist'"),
        ("search --trials 0", "of 1 or more"),
        ("search --budget 0.5", "at least 1"),
        ("search --depth 4", "multiple of 3"),
        ("search --width 2,16", "width must be at least 4"),
        ("search --width 4,8,16", "--width takes one value, or two"),
        ("search --max-blocks 9", "max_blocks must be"),
        ("search --max-params 10", "no cell meets max_params=10"),
        ("search --time 10", "a time with its unit"),
        ("search --time 500ms", "a time with its unit"),
        ("search --time=-5m", "a time with its unit"),
        ("search --time 3s", "from 20s to a year"),
        ("search --max-latency-ms nan", "finite number above 0"),
        ("search --stride 3", "stride must be one of"),
        ("search --recipe paper --stride 2", "only the compact preset"),
        ("train sep9(0)+id(1) --dataset digits", "cannot parse the cell"),
        ("train pnasnet5", "specify the data set to train on"),
        ("train pnasnet5 --dataset digits --steps 0", "--steps must be"),
        ("train pnasnet5 --dataset digits --drop-path 1", "drop_path must be"),
        ("train pnasnet5 --dataset digits --device cuda:99", "cannot train on cuda:99"),
        ("export nowhere", "there is no model at nowhere"),
    ],
)
def test_invalid_input_is_rejected_before_the_output_directory_is_created(
    tmp_path, capsys, arguments, expected_message
):
    assert expected_message in get_cli_error(capsys, *arguments.split(), "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (None, "has no settings.json"),
        ("{", "damaged"),
        ('{"format_version": 1}', "damaged"),
        ('{"format_version": 99}', "upgrade"),
    ],
)
def test_resume_rejects_unreadable_settings(tmp_path, capsys, content, expected_message):
    if content:
        (tmp_path / "settings.json").write_text(content)
    assert expected_message in get_cli_error(capsys, "resume", tmp_path)


def test_search_rejects_an_output_directory_inside_the_dataset(tmp_path, capsys):
    message = get_cli_error(capsys, "search", "--dataset", tmp_path, "--out", tmp_path / "out")
    assert "inside the data set" in message


def test_report_rejects_a_directory_without_a_journal(tmp_path, capsys):
    assert "has no search.jsonl" in get_cli_error(capsys, "report", tmp_path)


def test_error_message_preserves_the_spaces_of_a_quoted_path(tmp_path, capsys):
    output_directory = tmp_path / "run  1"
    output_directory.mkdir()
    (output_directory / "settings.json").write_text("{}")
    message = get_cli_error(capsys, "distance", output_directory, "pnasnet5")
    assert f"divnas resume '{output_directory}'" in message
