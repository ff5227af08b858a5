"""`divnas search` in a separate process, where it starts a private Ray instance."""

import json
import signal
from pathlib import Path
from typing import NamedTuple

import pytest

from divnas_tune import Search
from divnas_tune.cli.main import main
from divnas_tune.training import load_model
from search_spaces import network_cost, parse_cell
from tests.helpers import get_cli_error, read_trial_rows, run_command, start_command, wait_until

MAX_PARAMS = 60_000


class FinishedSearch(NamedTuple):
    directory: Path
    home_directory: Path
    output: str
    result: dict
    rows: list


@pytest.fixture(scope="module")
def finished_search(tmp_path_factory):
    directory = tmp_path_factory.mktemp("search") / "out"
    home_directory = tmp_path_factory.mktemp("home")
    options = f"--trials 10 --steps 1,4 --max-params {MAX_PARAMS}"
    with pytest.MonkeyPatch.context() as monkeypatch:
        # The command itself must keep ONNX Runtime's telemetry from writing an identifier to the home directory.
        monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
        output = run_command("search", "--out", directory, *options.split(), HOME=str(home_directory))
    result = json.loads((directory / "result.json").read_text())
    return FinishedSearch(directory, home_directory, output, result, read_trial_rows(directory))


def test_result_describes_the_saved_model(finished_search, digits):
    best_entry = finished_search.result["best"]
    model = load_model(finished_search.directory)
    assert finished_search.result["format_version"] == 1
    assert best_entry["cell"] == model.cell
    assert best_entry["test_accuracy"] == model.compute_accuracy(digits.test) > 0.9
    assert best_entry["params"] == model.params <= MAX_PARAMS


def test_best_model_has_the_highest_validation_accuracy(finished_search):
    result = finished_search.result
    full_accuracies = [float(row["accuracy"]) for row in finished_search.rows if row["steps"] == "4"]
    assert result["best"]["accuracy"] == max(*full_accuracies, result["baseline"]["accuracy"])
    assert result["front"] == [result["best"]]


def test_trial_table_has_a_row_for_each_trial(finished_search):
    assert [row["status"] for row in finished_search.rows] == ["ok"] * 10
    assert max(len(parse_cell(row["cell"]).blocks) for row in finished_search.rows) == 5


def test_output_has_a_line_for_each_trial_and_names_the_best_cell(finished_search):
    trial_lines = [line for line in finished_search.output.splitlines() if " | level" in line]
    for row, line in zip(finished_search.rows, trial_lines, strict=True):
        assert f"level {row['level']}/5" in line
        assert "left" in line
    assert finished_search.result["best"]["cell"] in finished_search.output


def test_search_writes_nothing_to_the_home_directory(finished_search):
    assert list(finished_search.home_directory.iterdir()) == []


def test_report_shows_the_result_and_every_trial(finished_search):
    page = (finished_search.directory / "report.html").read_text()
    assert "Finished: 10 trials" in page
    assert f"{finished_search.result['best']['test_accuracy']:#.4g}" in page
    for row in finished_search.rows:
        assert f"<td>{row['params']}</td>" in page


def test_finished_search_is_not_overwritten(finished_search, capsys):
    result_path = finished_search.directory / "result.json"
    original_content = result_path.read_bytes()
    assert "already contains" in get_cli_error(capsys, "search", "--out", finished_search.directory)
    assert main(["resume", str(finished_search.directory)]) == 0
    assert result_path.read_bytes() == original_content


def test_search_resumes_after_sigint_and_sigkill_without_repeating_a_trial(
    command_uses_shared_ray, tmp_path, capsys
):
    directory = tmp_path / "out"
    options = "--space nb201 --trials 8 --steps 1 14 --promotions 1 --recipe paper"
    environment = {"DIVNAS_CHECKPOINT_SECONDS": "0"}

    with start_command("search", "--out", directory, *options.split(), **environment) as process:
        wait_until(lambda: len(read_trial_rows(directory)) >= 2)
        assert "in use by a running divnas" in get_cli_error(capsys, "resume", directory)
        assert "in use by a running divnas" in get_cli_error(capsys, "search", "--out", directory)
        assert main(["report", str(directory)]) == 0
        assert "Running or stopped early" in (directory / "report.html").read_text()
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 130
        assert "divnas resume" in process.stderr.read()
    best_accuracy = max(float(row["accuracy"]) for row in read_trial_rows(directory))
    assert load_model(directory).record["accuracy"] >= best_accuracy
    assert not (directory / "result.json").exists()

    with start_command("resume", directory, **environment):  # Leaving the block sends SIGKILL.
        wait_until(lambda: list(directory.glob("trials/unfinished/*.safetensors")))
    killed_search = Search.load(directory)
    assert "no best model yet" in get_cli_error(capsys, "distance", directory, "pnasnet5")
    assert main(["report", str(directory)]) == 0
    page = (directory / "report.html").read_text()
    best_cost = network_cost(killed_search.best.cell, **killed_search.options.network)
    assert "divnas resume" in page
    assert f"{best_cost.params:,} parameters" in page

    assert main(["resume", str(directory), "--cpus-per-trial", "2", "--gpus-per-trial", "0"]) == 0
    search = Search.load(directory)
    assert search.results[: len(killed_search.results)] == killed_search.results
    for result in killed_search.results:
        assert search.notes[result.job.id] == killed_search.notes[result.job.id]
    rows = read_trial_rows(directory)
    assert len({(row["cell"], row["steps"]) for row in rows}) == len(rows) == 8
    assert search.best.reports < search.best.steps == 14  # The full training resumed from its checkpoint.
    result = json.loads((directory / "result.json").read_text())
    assert result.get("searched", result["best"])["cell"] == str(search.best.cell)
