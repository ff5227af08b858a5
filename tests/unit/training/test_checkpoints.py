"""Saving and resuming a training, and the IDs that name its checkpoint files."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from divnas_tune.training import RECIPES, train
from divnas_tune.training.checkpoint_id import serialize_training_settings
from divnas_tune.training.checkpoints import CheckpointManager
from divnas_tune.training.data import legacy_v1
from divnas_tune.training.recipes import serialize_recipe

CELL = "sep5(0)+max(1)|dil3(2)+avg(1)"


def create_training(digits, seed=0):
    data = replace(digits, train=digits.train.take(np.arange(128)))
    return train(CELL, data, steps=3, recipe="cifar", width=4, device="cpu", seed=seed)


def test_a_resumed_training_equals_an_uninterrupted_training(digits, tmp_path):
    uninterrupted = create_training(digits)
    next(uninterrupted)
    CheckpointManager(uninterrupted, tmp_path).save()
    resumed = create_training(digits)
    assert CheckpointManager(resumed, tmp_path).resume()
    assert [metrics["loss"] for metrics in resumed] == [metrics["loss"] for metrics in uninterrupted]
    torch.testing.assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0)


def test_a_training_with_another_seed_ignores_the_checkpoint(digits, tmp_path):
    CheckpointManager(create_training(digits), tmp_path).save()
    assert not CheckpointManager(create_training(digits, seed=1), tmp_path).resume()


def test_a_checkpoint_with_a_version_1_name_is_resumed_and_removed(digits, tmp_path):
    training = create_training(digits)
    checkpoint_id = training.compute_checkpoint_id(legacy_v1.compute_fingerprint(training.data))
    (tmp_path / f"{checkpoint_id}.safetensors").write_bytes(training.serialize_state())
    manager = CheckpointManager(training, tmp_path)
    assert manager.resume()
    manager.remove()
    assert list(tmp_path.iterdir()) == []


def test_a_checkpoint_without_a_loss_scaler_keeps_the_default_scale(digits):
    resumed = create_training(digits)
    resumed._train_step.scaler = torch.amp.GradScaler("cpu")
    resumed.load_state(create_training(digits).serialize_state())
    assert resumed._train_step.scaler.get_scale() == 2**16


def test_a_checkpoint_restores_the_loss_scale(digits):
    interrupted = create_training(digits)
    interrupted._train_step.scaler = torch.amp.GradScaler("cpu", init_scale=512)
    resumed = create_training(digits)
    resumed._train_step.scaler = torch.amp.GradScaler("cpu")
    resumed.load_state(interrupted.serialize_state())
    assert resumed._train_step.scaler.get_scale() == 512


def serialize_settings(recipe, is_timed=False):
    return serialize_training_settings(
        cell="plain", fingerprint="abc", steps=3, recipe=recipe, seed=7, is_timed=is_timed
    )


def test_the_serialized_settings_omit_optional_fields_at_their_defaults():
    assert serialize_settings(RECIPES["proxy"]) == (
        "('plain', 'abc', 3, Recipe(preset='proxy', width=None, depth=None, batch_size=128, learning_rate=0.025, "
        "weight_decay=0.0005, clip_norm=5.0, auxiliary_weight=0.0, drop_path=0.0, label_smoothing=0.0, "
        "shift=0.125, crop=0.0, colour_jitter=0.0), 7)"
    )


def test_the_serialized_settings_append_the_optional_fields_that_are_set():
    recipe = replace(RECIPES["fast"], stride=2, balanced=True)
    assert serialize_settings(recipe, is_timed=True).endswith(
        "colour_jitter=0.0), 7, ('stride', 2), ('optimizer', 'muon'), ('erase', 0.4), ('ramp', 20.0), "
        "('balanced', True), 'timed')"
    )


@pytest.mark.parametrize("key", serialize_recipe(RECIPES["fast"]))
def test_the_serialized_settings_cover_every_recipe_field(key):
    assert key in serialize_settings(replace(RECIPES["fast"], stride=2, balanced=True))
