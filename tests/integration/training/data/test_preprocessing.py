"""Consistency of image preprocessing from the data set through training to the exported model."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from divnas_tune.cli.main import main
from divnas_tune.training import load_dataset, load_model, train
from tests.helpers import run_python

GRADIENT = np.linspace(0, 1, 6 * 8 * 3).reshape(6, 8, 3)

pytestmark = pytest.mark.slow


def write_shuffled_copies(root, pixels, extension):
    """Write 40 permutations of `pixels` in two classes, the second at half the brightness. Return the paths."""
    rng = np.random.default_rng(0)
    for index in range(40):
        label = index % 2
        directory = root / "ab"[label]
        directory.mkdir(parents=True, exist_ok=True)
        image = (rng.permuted(pixels) / (1 + label)).astype(pixels.dtype)
        Image.fromarray(image).save(directory / f"{index}.{extension}")
    return sorted(root.glob("*/*"))


def test_images_with_odd_sides_are_trained_on_and_predicted_from_paths(tmp_path):
    for label, name in enumerate(["cats", "dogs"]):
        (tmp_path / name).mkdir()
        for index in range(12):
            Image.new("RGB", (11, 7), (200 * label, index, 0)).save(tmp_path / name / f"{index}.png")
    training = train("sep5(0)+dil3(1)", load_dataset(tmp_path), steps=20, device="cpu")
    assert list(training)[-1]["accuracy"] == 1
    paths = [tmp_path / "dogs" / "3.png", str(tmp_path / "cats" / "3.png")]
    assert training.model.predict(paths) == ["dogs", "cats"]


def test_shifted_images_are_padded_with_the_black_level(tmp_path):
    write_shuffled_copies(tmp_path, (60_000 + 100 * GRADIENT[..., 0]).astype("u2"), "tif")
    training = train("id(0)+max(1)", load_dataset(tmp_path), steps=1, shift=0.3, device="cpu")
    batch_minima = []
    training.model.register_forward_pre_hook(lambda _, inputs: batch_minima.append(inputs[0].min()))
    list(training)
    assert min(batch_minima) == 30_000


@pytest.mark.parametrize(
    ("pixels", "example_name", "is_trained_on_unit_floats"),
    [
        ((255 * GRADIENT).astype("u1"), "photo.jpg", False),
        ((4095 * GRADIENT[..., 0]).astype("u2"), "scan.tif", False),
        ((255 * GRADIENT).astype("u1"), "photo.jpg", True),
    ],
    ids=["jpeg", "12-bit", "unit floats"],
)
def test_the_model_and_its_example_code_read_files_as_training_did(
    tmp_path, capsys, pixels, example_name, is_trained_on_unit_floats
):
    onnxruntime = pytest.importorskip("onnxruntime")
    source = tmp_path / "images"
    paths = write_shuffled_copies(source, pixels, extension=example_name.rpartition(".")[2])
    images = np.array([np.atleast_3d(Image.open(path)) for path in paths], np.float32)
    if is_trained_on_unit_floats:
        images /= 255
        source = tmp_path / "data.npz"
        np.savez(source, images=images, labels=[path.parent.name for path in paths])
    training = train("sep3(0)+id(1)", load_dataset(source), steps=20, batch_size=14, device="cpu")
    list(training)
    output_directory = tmp_path / "it's here"  # The example code has to quote this path.
    output_directory.mkdir()
    training.model.save(output_directory / "model.safetensors")

    model = load_model(output_directory)
    assert model.scale == training.data.scale
    assert model.predict(paths) == ["a"] * 20 + ["b"] * 20
    torch.testing.assert_close(model.logits(paths), model.logits(images), atol=1e-4, rtol=1e-4)

    assert main(["export", str(output_directory), "--format", "onnx"]) == 0
    metadata = (
        onnxruntime.InferenceSession(output_directory / "model.onnx").get_modelmeta().custom_metadata_map
    )
    assert json.loads(metadata["input_range"]) == list(model.scale.range)
    assert metadata["input_size"] == "[6, 8]"

    example_code = capsys.readouterr().out.partition("ONNX Runtime:")[2]
    for path in (paths[0], paths[-1]):
        (tmp_path / example_name).write_bytes(path.read_bytes())
        assert run_python(example_code, cwd=tmp_path).strip() == path.parent.name
