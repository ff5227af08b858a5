"""A model's predictions and its file."""

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors
import torch

from divnas_tune.training import Model, load_model, train
from divnas_tune.training.recipes import resolve_recipe
from search_spaces import network_cost
from tests.helpers import FIXTURE_DIRECTORY

CELL = "sep5(0)+max(1)|dil3(2)+avg(1)"


@pytest.fixture(scope="module")
def training(digits):
    """A finished training whose model has an auxiliary head."""
    data = replace(digits, train=digits.train.take(np.arange(192)))
    training = train(CELL, data, steps=2, recipe="cifar", width=4, device="cpu")
    list(training)
    return training


@pytest.fixture(scope="module")
def loaded_model(training, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("model")
    training.model.save(output_directory / "model.safetensors")
    return load_model(output_directory)


def test_a_loaded_model_gives_the_logits_of_the_trained_model(digits, training, loaded_model):
    assert torch.equal(loaded_model.logits(digits.test.images), training.model.logits(digits.test.images))


def test_predict_accepts_grayscale_images_without_a_channel_axis(digits, loaded_model):
    predicted_labels = np.array(loaded_model.predict(digits.test.images[..., 0]), int)
    assert np.mean(predicted_labels == digits.test.labels) == loaded_model.compute_accuracy(digits.test)


def test_the_parameter_count_excludes_the_auxiliary_head(digits, training, loaded_model):
    expected_params = network_cost(CELL, **training.recipe.get_network_options(digits)).params
    assert training.model.params == expected_params
    assert loaded_model.params == expected_params


def test_images_of_the_wrong_shape_are_rejected(loaded_model):
    with pytest.raises(ValueError, match=r"shape \(count, 8, 8, 1\)"):
        loaded_model.predict(np.zeros((2, 9, 9)))


def test_a_truncated_model_file_is_rejected(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(ValueError, match="damaged"):
        load_model(tmp_path)


def test_save_if_best_keeps_the_model_with_the_lowest_loss(digits, tmp_path):
    model = Model.create_untrained("conv3(1)+id(1)", digits, resolve_recipe(digits, "fast"))
    path = str(tmp_path / "model.safetensors")
    for loss in (0.5, 0.2, 0.3):
        model.record = {"loss": loss}
        model.save_if_best(path, "loss")
    assert load_model(path).record == {"loss": 0.2}


def test_the_description_of_a_released_model_file_round_trips_unchanged():
    path = FIXTURE_DIRECTORY / "output-v3" / "model.safetensors"
    with safetensors.safe_open(path, "pt") as file:
        stored_description = file.metadata()["model"]
    assert json.dumps(load_model(path).serialize_description()) == stored_description


def test_a_version_1_model_file_loads_without_a_pixel_range_or_a_record():
    model = load_model(FIXTURE_DIRECTORY / "output-v1")
    assert model.scale.range is None
    assert model.record == {}
