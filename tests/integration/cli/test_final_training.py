"""Searches that end with a final training: from scratch, and on a pretrained backbone."""

import json
import shutil
import signal

import numpy as np
import pytest

from divnas_tune import DiverseMBestSearcher, DiversePromotionScheduler, Search, cells, trainable
from divnas_tune.cli.main import main
from divnas_tune.pipeline.serialization import read_settings
from divnas_tune.training import load_dataset, load_model
from tests.helpers import get_cli_error, read_trial_rows, save_timm_weights

CPU_OPTIONS = ["--cpus-per-trial", "2", "--gpus-per-trial", "0"]


@pytest.fixture(autouse=True)
def allow_short_final_training(command_uses_shared_ray, monkeypatch):
    monkeypatch.setattr("divnas_tune.pipeline.time_allocation.MIN_FINAL_SECONDS", 0)
    monkeypatch.setattr("divnas_tune.pipeline.time_allocation.MIN_SELECTION_SECONDS", 12)
    # On a busy machine, the measurement could take the whole time limit. test_time_limit.py runs it.
    monkeypatch.setattr("divnas_tune.pipeline.planning.measure_trial_speed", lambda *arguments: 1e10)
    monkeypatch.setattr("divnas_tune.pipeline.resources.MAX_FINAL_CPUS", 2)


def read_result(directory):
    return json.loads((directory / "result.json").read_text())


def test_an_interrupted_search_from_scratch_resumes_with_its_final_training(
    tmp_path, digits, monkeypatch, capsys
):
    images = digits.train.images.repeat(6, axis=1).repeat(6, axis=2).repeat(3, axis=3) * 15
    np.savez(tmp_path / "large.npz", images=images.astype(np.uint8), labels=digits.train.labels)
    directory = tmp_path / "out"

    def interrupt(*arguments):
        raise RuntimeError("interrupted")

    with monkeypatch.context() as context:
        context.setattr("divnas_tune.pipeline.runner.run_final_training", interrupt)
        options = f"--dataset {tmp_path / 'large.npz'} --no-flip --time 20s"
        assert main(["search", *options.split(), "--out", str(directory), *CPU_OPTIONS]) == 1
    assert f"divnas search {options} {' '.join(CPU_OPTIONS)} --backbone timm/" in capsys.readouterr().out
    earlier_rows = read_trial_rows(directory)
    full_rows = [row for row in earlier_rows if row["steps"] == "20"]
    assert read_settings(directory).list_resolutions() == [32, 48]

    assert main(["resume", str(directory), *CPU_OPTIONS]) == 0
    assert "step 20/20, accuracy" in capsys.readouterr().out
    assert read_trial_rows(directory) == earlier_rows
    best_entry = read_result(directory)["best"]
    assert best_entry["accuracy"] >= max(float(row["accuracy"]) for row in full_rows)
    dataset = load_dataset(tmp_path / "large.npz", flip=False)
    assert load_model(directory).compute_accuracy(dataset.test) == best_entry["test_accuracy"]
    assert not (directory / ".divnas-cache").exists()


def test_a_search_on_a_backbone_fine_tunes_and_has_a_linear_baseline(tmp_path, backbone_path, digits, capsys):
    interrupt_handler = signal.getsignal(signal.SIGINT)
    weights_path = shutil.copy(backbone_path, tmp_path)
    directory = tmp_path / "out"
    assert (
        main(["search", "--backbone", weights_path, "--time", "25s", "--out", str(directory), *CPU_OPTIONS])
        == 0
    )
    assert signal.getsignal(signal.SIGINT) is interrupt_handler
    output = capsys.readouterr().out
    assert "Fine-tuning the best model" in output
    assert "step 20/20, accuracy" in output
    result = read_result(directory)
    assert result["baseline"]["network"]["preset"] == "linear"
    assert result["best"]["accuracy"] >= result["baseline"]["accuracy"]
    assert "linear head, resolution" in (directory / "report.html").read_text()
    assert str(tmp_path) not in json.dumps(result)
    search = Search.load(directory)
    short_cells = {str(result.cell) for result in search.results if result.ok and not result.job.rung}
    assert search.options.continuation
    assert all(job.resume_step == (str(job.cell) in short_cells) for job in search.jobs if job.rung)
    model = load_model(directory)
    assert model.params == result["best"]["params"] > model.backbone.feature_shape.cost.params
    assert model.compute_accuracy(digits.test) == result["best"]["test_accuracy"]

    assert main(["train", str(directory), "--steps", "1", "--out", str(tmp_path / "trained")]) == 0
    assert load_model(tmp_path / "trained").describe() == model.describe()
    save_timm_weights(weights_path, seed=1)
    assert "have changed since the run began" in get_cli_error(capsys, "resume", directory, "--time", "1m")


def test_an_invalid_backbone_is_rejected_before_any_output(tmp_path, capsys):
    message = get_cli_error(
        capsys, "search", "--backbone", tmp_path / "a.safetensors", "--out", tmp_path / "out"
    )
    assert "a.safetensors" in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["search", "train plain --dataset digits"])
def test_a_resolution_of_0_is_rejected(tmp_path, capsys, command):
    assert "--resolution must be" in get_cli_error(
        capsys, *command.split(), "--resolution", 0, "--out", tmp_path / "out"
    )


def test_trainable_searches_cuts_and_resolutions_on_shared_features(run_tune, tmp_path, backbone_path):
    from ray import tune

    dataset = load_dataset("digits", root=tmp_path / "root")
    searcher = DiverseMBestSearcher()
    run_tune(
        trainable(dataset, backbone=backbone_path, resolutions=(40, 32), width=16),
        config={"cell": cells(), "cut": tune.choice([2, 3]), "resolution": tune.choice([40, 32])},
        search_alg=searcher,
        scheduler=DiversePromotionScheduler(steps=(1, 3)),
        metric="accuracy",
        mode="max",
        num_samples=5,
    )
    best = searcher.best
    model = load_model(best.checkpoint)
    assert model.architecture.items() >= {name: best.config[name] for name in ("cut", "resolution")}.items()
    assert model.compute_accuracy(dataset.validation) == pytest.approx(best.value, abs=0.04)
    assert len(list((tmp_path / "root").rglob("*.raw"))) in (2, 4)
