"""Models that scale their images to a resolution."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from divnas_tune.training import load_dataset, load_model, train
from divnas_tune.training.data.cache import ImageCache
from divnas_tune.training.data.resolution import compute_input_size, scale_image_size
from divnas_tune.training.export.inference_model import InferenceModel
from divnas_tune.training.export.input_spec import build_input_metadata
from divnas_tune.training.inputs import prepare_inputs
from divnas_tune.training.recipes import resolve_recipe


@pytest.fixture(scope="module")
def wide_images(tmp_path_factory):
    path = tmp_path_factory.mktemp("wide") / "images.npz"
    blocks = np.random.default_rng(0).integers(40, 216, (40, 8, 12, 3), np.uint8)
    np.savez(path, images=blocks.repeat(8, axis=1).repeat(8, axis=2), labels=np.arange(40) % 2)
    return load_dataset(path, flip=False)


@given(st.integers(1, 500), st.integers(1, 500), st.integers(1, 300))
def test_scaling_sets_the_shorter_side_and_keeps_the_aspect_ratio(height, width, resolution):
    scaled_size = scale_image_size((height, width), resolution)
    assert min(scaled_size) == resolution
    assert max(scaled_size) == pytest.approx(resolution * max(height, width) / min(height, width), abs=0.501)
    assert min(compute_input_size((height, width), resolution)) == min(height, width, resolution)


@pytest.mark.parametrize("max_memory", [None, 0])
def test_reduced_images_match_those_of_pillow(wide_images, tmp_path, max_memory):
    dataset = replace(wide_images, cache=ImageCache(tmp_path, max_memory))
    train_split, _ = prepare_inputs(
        dataset, resolve_recipe(dataset, "fast", resolution=16), torch.device("cpu")
    )
    expected_images = [Image.fromarray(image).resize((24, 16)) for image in dataset.train.images]
    np.testing.assert_allclose(train_split.images[:].astype(int), np.stack(expected_images), atol=1)
    assert any(tmp_path.iterdir()) == (max_memory == 0)


def test_a_reducing_model_takes_both_sizes_and_exports_the_smaller(wide_images, tmp_path):
    training = train("conv3(1)+id(1)", wide_images, steps=2, resolution=32, width=4, device="cpu")
    list(training)
    training.model.save(tmp_path / "model.safetensors")
    model = load_model(tmp_path)
    assert model.architecture == {"preset": "compact", "width": 4, "depth": 3, "stride": 2, "resolution": 32}
    assert json.loads(build_input_metadata(model)["input_size"]) == [32, 48]

    images = wide_images.test.images
    reduced_images = np.stack([Image.fromarray(image).resize((48, 32)) for image in images])
    expected_logits = model.logits(reduced_images)
    torch.testing.assert_close(model.logits(images), expected_logits, atol=0.02, rtol=0)
    torch.testing.assert_close(InferenceModel(model)(torch.tensor(reduced_images).float()), expected_logits)
    with pytest.raises(ValueError, match=r"shape \(count, 64, 96, 3\)"):
        model.logits(images[:, :40])
