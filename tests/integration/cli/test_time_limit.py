"""A search with `--time` and `--trade-off`, the commands that read its output, and the size and latency limits."""

import io
import json
import shutil
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from divnas_tune import Search
from divnas_tune.cli.formatting import format_search_summary
from divnas_tune.cli.main import main
from divnas_tune.pipeline.model_selection import select_final_model
from divnas_tune.pipeline.serialization import read_settings, write_settings
from divnas_tune.training import load_model
from divnas_tune.training.trial_spec import TrialDurations
from divnas_tune.utils.files import write_json
from tests.helpers import get_cli_error, read_trial_rows

CPU_OPTIONS = ["--cpus-per-trial", "2", "--gpus-per-trial", "0"]
MAX_PARAMS = 90_000


class FinishedSearch(NamedTuple):
    directory: Path
    output: str
    result: dict


def read_result(directory, file_name="result.json"):
    return json.loads((directory / file_name).read_text())


def save_with_balanced_accuracy(source_path, destination_path, balanced_accuracy):
    """Save the model at `source_path` with a falsified validation result, and return it."""
    model = load_model(source_path)
    model.record["balanced_accuracy"] = balanced_accuracy
    model.save(destination_path)
    return model


def repeat_model_selection(directory, dataset):
    return select_final_model(directory, read_settings(directory), dataset, Search.load(directory), "cpu")


@pytest.fixture(scope="module")
def timed_search(ray_instance, tmp_path_factory):
    """One finished search for all tests of this module. A test that changes its files must copy them."""
    directory = tmp_path_factory.mktemp("timed") / "out"
    options = (
        f"--time 25s --trade-off latency --max-latency-ms 50 --max-params {MAX_PARAMS} "
        "--metric Balanced-Accuracy --promotions 2"
    )
    with pytest.MonkeyPatch.context() as monkeypatch, redirect_stdout(io.StringIO()) as output:
        monkeypatch.setattr("divnas_tune.pipeline.resources.local_ray", lambda **options: nullcontext())
        assert main(["search", "--out", str(directory), *options.split(), *CPU_OPTIONS]) == 0
    return FinishedSearch(directory, output.getvalue(), read_result(directory))


@pytest.fixture
def copied_directory(timed_search, tmp_path):
    return shutil.copytree(timed_search.directory, tmp_path / "copy")


@pytest.fixture(scope="module")
def search_won_by_baseline(timed_search, digits, tmp_path_factory):
    directory = shutil.copytree(timed_search.directory, tmp_path_factory.mktemp("baseline") / "out")
    baseline_path = directory / "baseline.safetensors"
    save_with_balanced_accuracy(baseline_path, baseline_path, 1.5)
    result = repeat_model_selection(directory, digits)
    write_json(directory / "result.json", result)
    return FinishedSearch(directory, format_search_summary(directory, result), result)


def test_front_starts_with_the_best_model_and_trades_accuracy_for_latency(timed_search):
    front = timed_search.result["front"]
    assert timed_search.result["best"] == front[0]
    for key in ("balanced_accuracy", "latency_ms"):
        assert (np.diff([entry[key] for entry in front]) < 0).all()


def test_class_metrics_cover_the_test_split(timed_search, digits):
    result = timed_search.result
    assert sum(sum(row.values()) for row in result["confusion"].values()) == len(digits.test)
    assert result["best"]["test_balanced_accuracy"] == pytest.approx(np.mean(list(result["recall"].values())))


def test_entries_of_the_front_and_the_baseline_describe_their_files(timed_search, digits):
    result = timed_search.result
    assert result["baseline"]["cell"] == "plain"
    for entry in [*result["front"], result["baseline"]]:
        model = load_model(timed_search.directory / entry["model"])
        assert model.params == entry["params"] <= MAX_PARAMS
        assert model.compute_accuracy(digits.test) == entry["test_accuracy"]


def test_balanced_accuracy_sets_the_recipe_and_the_summary(timed_search):
    balanced_accuracy = timed_search.result["best"]["balanced_accuracy"]
    assert read_settings(timed_search.directory).full_recipe.balanced
    assert f"balanced: {balanced_accuracy:.4f} on validation" in timed_search.output


def test_report_describes_timed_trainings_without_step_counts(timed_search):
    page = (timed_search.directory / "report.html").read_text()
    assert "confusion matrix" in page
    assert "after a full training" in page
    assert "20 steps" not in page
    assert "It sets the width" in page


def test_export_selects_a_member_of_the_front(timed_search, tmp_path, capsys):
    front = timed_search.result["front"]
    options = f"--member {len(front)} --format pt2 --out {tmp_path}"
    assert main(["export", str(timed_search.directory), *options.split()]) == 0
    assert f"{front[-1]['params']:,} parameters" in capsys.readouterr().out


def test_export_rejects_a_member_outside_the_front(timed_search, capsys):
    assert "--member must be from 1 to" in get_cli_error(
        capsys, "export", timed_search.directory, "--member", 0
    )


def test_train_keeps_the_macro_architecture_of_the_best_model(timed_search, tmp_path):
    assert main(["train", str(timed_search.directory), "--steps", "1", "--out", str(tmp_path)]) == 0
    assert load_model(tmp_path).architecture == timed_search.result["best"]["network"]


def test_resume_adds_trials_and_archives_the_result(command_uses_shared_ray, timed_search, copied_directory):
    earlier_results = Search.load(copied_directory).results
    settings = read_settings(copied_directory)
    write_settings(copied_directory, replace(settings, trial_durations=TrialDurations(0.3, 1)))
    assert main(["resume", str(copied_directory), "--trials", "3", *CPU_OPTIONS]) == 0
    rows = read_trial_rows(copied_directory)
    assert Search.load(copied_directory).results[: len(earlier_results)] == earlier_results
    assert len(rows) == len(earlier_results) + 3
    assert max(int(row["params"] or 0) for row in rows) <= MAX_PARAMS
    assert read_result(copied_directory, "result-1.json") == timed_search.result
    assert read_result(copied_directory)["trials"] == len(rows)


def test_selection_keeps_a_better_model_from_an_interrupted_training(timed_search, copied_directory, digits):
    member_path = copied_directory / timed_search.result["front"][-1]["model"]
    interrupted_model = save_with_balanced_accuracy(member_path, copied_directory / "model.safetensors", 1.2)
    assert repeat_model_selection(copied_directory, digits)["best"]["balanced_accuracy"] == 1.2
    assert load_model(copied_directory).record == interrupted_model.record


def test_selection_returns_the_baseline_if_it_is_best(search_won_by_baseline):
    result = search_won_by_baseline.result
    assert load_model(search_won_by_baseline.directory).cell == result["best"]["cell"] == "plain"
    assert result["searched"]["cell"] != "plain"
    assert "The baseline CNN beat every searched network" in search_won_by_baseline.output


def test_distance_uses_the_best_searched_cell_if_the_baseline_is_best(search_won_by_baseline, capsys):
    directory = search_won_by_baseline.directory
    assert main(["distance", str(directory), search_won_by_baseline.result["searched"]["cell"]]) == 0
    assert capsys.readouterr().out.startswith("0.000\n")
    assert "in no search space" in get_cli_error(capsys, "distance", directory, "plain")


@pytest.mark.parametrize(("recipe", "expected_key"), [("fast", "best"), ("proxy", "searched")])
def test_train_uses_the_baseline_only_with_the_fast_recipe(
    search_won_by_baseline, tmp_path, recipe, expected_key
):
    options = f"--steps 1 --recipe {recipe} --out {tmp_path}"
    assert main(["train", str(search_won_by_baseline.directory), *options.split()]) == 0
    assert load_model(tmp_path).cell == search_won_by_baseline.result[expected_key]["cell"]


def test_unreachable_latency_limit_is_rejected(command_uses_shared_ray, tmp_path, capsys):
    message = get_cli_error(
        capsys, "search", "--out", tmp_path / "out", "--max-latency-ms", 1e-5, *CPU_OPTIONS
    )
    assert "even the baseline CNN exceeds --max-latency-ms" in message
    assert not (tmp_path / "out").exists()
