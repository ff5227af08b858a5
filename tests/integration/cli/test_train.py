"""`divnas train` and `divnas export`."""

import json
import shutil

import numpy as np
import pytest
import torch

from divnas_tune.cli.main import main
from divnas_tune.pipeline.training_defaults import resolve_training
from divnas_tune.training import load_model
from tests.helpers import FIXTURE_DIRECTORY, get_cli_error, start_command, wait_until

CELL = "sep5(0)+avg(1)|dil3(0)+max(2)"
TRAIN_ARGUMENTS = f"train {CELL} --dataset digits --steps 4 --width 8 --depth 3".split()


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    assert main([*TRAIN_ARGUMENTS, "--out", str(directory)]) == 0
    return directory


@pytest.mark.slow
def test_killed_training_resumes_to_identical_weights(trained_directory, tmp_path, capsys):
    arguments = [*TRAIN_ARGUMENTS, "--out", str(tmp_path)]
    with start_command(*arguments, DIVNAS_CHECKPOINT_SECONDS="0"):  # Leaving the block sends SIGKILL.
        wait_until(lambda: list(tmp_path.glob("unfinished/*.safetensors")))
    assert "other settings" in get_cli_error(capsys, *arguments, "--seed", 1)
    assert main(arguments) == 0
    assert "Resuming from step" in capsys.readouterr().out
    torch.testing.assert_close(
        load_model(tmp_path).state_dict(), load_model(trained_directory).state_dict(), rtol=0, atol=0
    )
    assert "already contains" in get_cli_error(capsys, *arguments)


@pytest.mark.parametrize(("is_finished", "expected_message"), [(False, "on other images"), (True, "another")])
def test_training_that_appears_while_the_dataset_loads_is_not_overwritten(
    tmp_path, capsys, monkeypatch, is_finished, expected_message
):
    directory = tmp_path / "out"
    other_training = FIXTURE_DIRECTORY / "training-v1"

    def resolve_after_concurrent_training(*arguments, **options):
        shutil.copytree(other_training, directory)
        if is_finished:
            shutil.rmtree(directory / "unfinished")
            (directory / "result.json").touch()
        return resolve_training(*arguments, **options)

    monkeypatch.setattr("divnas_tune.pipeline.train.resolve_training", resolve_after_concurrent_training)
    assert expected_message in get_cli_error(capsys, "train", CELL, "--dataset", "digits", "--out", directory)
    assert (directory / "training.json").read_bytes() == (other_training / "training.json").read_bytes()


@pytest.mark.slow
def test_cell_transfers_to_another_dataset_with_the_mobile_recipe_on_two_workers(trained_directory, tmp_path):
    labels = np.arange(200) % 2
    images = np.random.default_rng(0).integers(0, 150, (200, 65, 50, 3)) + 100 * labels[:, None, None, None]
    np.savez(tmp_path / "data.npz", images=images, labels=np.array(["dark", "light"])[labels])
    options = "--recipe mobile --colour-jitter=0 --width 16 --depth 3 --batch-size 16 --steps 4 --workers 2"
    path_arguments = [trained_directory, "--dataset", tmp_path / "data.npz", "--out", tmp_path / "out"]
    assert main(["train", *map(str, path_arguments), *options.split(), "--device", "cpu"]) == 0
    best_entry = json.loads((tmp_path / "out" / "result.json").read_text())["best"]
    assert best_entry["cell"] == load_model(trained_directory).cell
    assert best_entry["test_accuracy"] == best_entry["accuracy"] == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_exports_match_the_model_at_any_batch_size(trained_directory, digits, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert main(["export", str(trained_directory), "--out", str(tmp_path)]) == 0
    for file_name in ("model.onnx", "model.pt2"):  # Neither is compressed, so a source path would be visible.
        assert b".py" not in (tmp_path / file_name).read_bytes()
    model = load_model(trained_directory)
    program = torch.export.load(tmp_path / "model.pt2").module()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list(model.classes)
    for batch_size in (1, 2, 37):
        images = digits.test.images[:batch_size].astype(np.float32)
        expected_logits = model.logits(images)
        np.testing.assert_allclose(program(torch.from_numpy(images)).detach(), expected_logits, atol=1e-4)
        np.testing.assert_allclose(session.run(["logits"], {"images": images})[0], expected_logits, atol=1e-4)
