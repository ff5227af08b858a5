"""Resuming the searches and trainings that earlier releases stored."""

import json
import shutil

import pytest
import torch

from divnas_tune import Search
from divnas_tune.cli.main import main
from divnas_tune.pipeline.serialization import read_settings
from divnas_tune.training import load_model
from tests.helpers import FIXTURE_DIRECTORY, get_cli_error, get_split_sizes, write_version_1_directory

CPU_OPTIONS = ["--cpus-per-trial", "2", "--gpus-per-trial", "0"]


def read_result(directory):
    return json.loads((directory / "result.json").read_text())


def test_finished_search_of_format_1_is_readable(tmp_path, digits):
    directory = shutil.copytree(FIXTURE_DIRECTORY / "output-v1", tmp_path / "out")
    best_entry = read_result(directory)["best"]
    assert main(["resume", str(directory)]) == 0
    assert read_settings(directory).load_dataset().fingerprint == digits.fingerprint
    test_accuracy = load_model(directory).compute_accuracy(digits.test)
    assert test_accuracy == pytest.approx(best_entry["test_accuracy"], abs=0.003)
    assert str(Search.load(directory).best.cell) == best_entry["cell"]
    assert best_entry["cell"] in (directory / "report.html").read_text()


def test_training_of_format_1_resumes_with_its_original_splits(tmp_path, capsys):
    directory = shutil.copytree(FIXTURE_DIRECTORY / "training-v1", tmp_path / "out")
    image_directory = write_version_1_directory(tmp_path / "images")
    options = f"--dataset {image_directory} --recipe proxy --width 4 --steps 3 --device cpu --out {directory}"
    assert main(["train", "id(0)+max(1)", *options.split()]) == 0
    output = capsys.readouterr().out
    assert "38 training, 4 validation and 40 test" in output
    assert "Resuming from step 1" in output
    model = load_model(directory)
    expected_model = load_model(directory / "unbroken.safetensors")
    torch.testing.assert_close(model.state_dict(), expected_model.state_dict(), atol=1e-3, rtol=1e-3)
    paths = sorted(image_directory.glob("val/*/*"))
    torch.testing.assert_close(model.logits(paths), expected_model.logits(paths), atol=1e-2, rtol=1e-2)


def test_search_of_format_1_keeps_its_splits_and_a_new_training_uses_the_current_ones(
    command_uses_shared_ray, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    image_directory = write_version_1_directory(tmp_path / "images")
    search_directory = tmp_path / "search"
    search_directory.mkdir()
    shutil.copy(FIXTURE_DIRECTORY / "settings-v1.json", search_directory / "settings.json")
    assert get_split_sizes(read_settings(search_directory).load_dataset()) == (38, 4, 40)
    assert main(["resume", "search", "--cpus-per-trial", "4", "--gpus-per-trial", "0"]) == 0
    assert "2 of its validation and test images are also" in capsys.readouterr().out
    assert read_settings(search_directory).format_version == 1

    assert main(["train", "search", "--out", "first"]) == 0
    assert "43 training, 40 validation and 40 test" in capsys.readouterr().out
    (image_directory / "train" / "dog" / "3.png").unlink()
    assert "has changed since the search began" in get_cli_error(capsys, "train", "search", "--out", "second")
    shutil.rmtree(image_directory)
    assert "images at images are missing" in get_cli_error(capsys, "train", "search", "--out", "second")


def test_search_of_format_2_is_extended_without_rewriting_its_settings(
    command_uses_shared_ray, tmp_path, digits, capsys
):
    directory = shutil.copytree(FIXTURE_DIRECTORY / "output-v2", tmp_path / "out")
    earlier_result = read_result(directory)
    earlier_settings = (directory / "settings.json").read_bytes()
    assert main(["resume", str(directory)]) == 0
    assert load_model(directory).compute_accuracy(digits.test) == earlier_result["best"]["test_accuracy"]

    shutil.rmtree(directory / "trials")  # Users may remove it to save space.
    assert main(["resume", str(directory), "--trials", "2", *CPU_OPTIONS]) == 0
    result = read_result(directory)
    assert result["trials"] == earlier_result["trials"] + 2
    assert result["best"]["accuracy"] >= earlier_result["best"]["accuracy"]
    assert result["baseline"] is None
    assert (directory / "settings.json").read_bytes() == earlier_settings
    has_improved = result["best"]["accuracy"] > earlier_result["best"]["accuracy"]
    assert ("No new model beat" in capsys.readouterr().out) != has_improved


def test_search_of_format_3_revalidates_and_keeps_its_best_model(command_uses_shared_ray, tmp_path, digits):
    """The fixture is a search that was killed during its full trainings."""
    directory = shutil.copytree(FIXTURE_DIRECTORY / "output-v3", tmp_path / "out")
    saved_model = load_model(directory)
    saved_accuracy = saved_model.compute_accuracy(digits.validation)
    saved_model.record["accuracy"] = 1.5  # As if it came from a part of the validation split.
    saved_model.save(directory / "model.safetensors")
    search = Search.load(directory)
    search.add_note(search.jobs[0], seconds_left=1.0)
    search.save(directory / "search.jsonl")

    assert main(["resume", str(directory), *CPU_OPTIONS]) == 0
    best_entry = read_result(directory)["best"]
    final_model = load_model(directory)
    final_accuracy = final_model.compute_accuracy(digits.validation)
    assert final_accuracy >= saved_accuracy
    assert best_entry["accuracy"] == pytest.approx(final_accuracy, abs=0.01)
    assert best_entry["test_accuracy"] == final_model.compute_accuracy(digits.test)
    for file_name in ("report.html", "result.json", "trials.csv"):
        assert str(tmp_path) not in (directory / file_name).read_text()
