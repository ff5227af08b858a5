"""The training loop: learning, seeding, recipes, schedules and timed trainings."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from divnas_tune.training import train
from divnas_tune.training.recipes import resolve_recipe
from tests.markers import needs_gpu

CELL = "sep5(0)+max(1)|dil3(2)+avg(1)"
SMALL_CELL = "conv3(1)+id(1)"


@pytest.fixture(scope="module")
def small_dataset(digits):
    """The digits with two batches of the "cifar" recipe for training, and one for validation."""
    return replace(
        digits, train=digits.train.take(np.arange(128)), validation=digits.validation.take(np.arange(64))
    )


def train_to_weights(data, **options):
    """Train with the "cifar" recipe, and return all weights as one vector."""
    training = train(CELL, data, steps=2, recipe="cifar", width=4, device="cpu", **options)
    assert len(list(training)) == training.steps
    return torch.cat([tensor.flatten().float() for tensor in training.model.state_dict().values()])


@pytest.fixture(scope="module")
def default_weights(small_dataset):
    return train_to_weights(small_dataset)


def test_the_same_seed_gives_the_same_weights(small_dataset, default_weights):
    assert torch.equal(train_to_weights(small_dataset, seed=0), default_weights)


def test_a_different_seed_gives_different_weights(small_dataset, default_weights):
    assert not torch.equal(train_to_weights(small_dataset, seed=1), default_weights)


def test_training_preserves_the_global_rng_state(small_dataset):
    initial_state = torch.get_rng_state()
    train_to_weights(small_dataset)
    assert torch.equal(torch.get_rng_state(), initial_state)


@pytest.mark.parametrize(
    "change",
    [
        {"auxiliary_weight": 0.1},
        {"drop_path": 0.0},
        {"clip_norm": 0.01},
        {"weight_decay": 0.0},
        {"label_smoothing": 0.1},
        {"shift": 0.0},
        {"crop": 0.5},
        {"colour_jitter": 0.4},
        {"batch_size": 32},
    ],
    ids=str,
)
def test_each_recipe_field_changes_the_weights(small_dataset, default_weights, change):
    assert not torch.allclose(default_weights, train_to_weights(small_dataset, **change))


def test_the_learning_rate_follows_a_cosine_while_drop_path_rises_linearly(small_dataset):
    training = train(
        SMALL_CELL,
        small_dataset,
        steps=6,
        recipe="cifar",
        width=4,
        drop_path=0.4,
        learning_rate=0.1,
        device="cpu",
    )
    learning_rates = []
    drop_path_rates = []

    def record_rates(optimizer, args, kwargs):
        learning_rates.append(float(optimizer.param_groups[0]["lr"]))
        drop_path_rates.append(float(training.model.network.drop_path))

    training._train_step.optimizer.register_step_pre_hook(record_rates)
    list(training)
    progress = np.arange(12) / 12
    np.testing.assert_allclose(learning_rates, 0.05 * (1 + np.cos(np.pi * progress)), atol=1e-7)
    np.testing.assert_allclose(drop_path_rates, 0.4 * progress, atol=1e-7)


def test_a_diverged_training_reports_nan_and_stops(small_dataset):
    history = list(train(CELL, small_dataset, steps=9, learning_rate=1e30, clip_norm=0, device="cpu"))
    assert len(history) < 9
    assert math.isnan(history[-1]["accuracy"])


def test_balanced_sampling_improves_the_recall_of_a_rare_class(digits):
    is_rare = digits.train.labels == 8
    imbalanced_split = digits.train.take(np.flatnonzero(~is_rare | (is_rare.cumsum() <= 4)))
    imbalanced_data = replace(digits, train=imbalanced_split)
    rare_test_split = digits.test.take(np.flatnonzero(digits.test.labels == 8))

    def measure_recall(is_balanced):
        training = train(SMALL_CELL, imbalanced_data, steps=1, width=8, balanced=is_balanced, device="cpu")
        list(training)
        return training.model.compute_accuracy(rare_test_split)

    assert measure_recall(is_balanced=True) > measure_recall(is_balanced=False) + 0.2


def test_validation_batches_are_no_larger_than_training_batches(digits):
    training = train("id(0)+max(1)", digits, steps=1, width=4, batch_size=50, device="cpu")
    batch_sizes = []
    training.model.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    list(training)
    assert max(batch_sizes) == 50
    assert batch_sizes[-1] == len(digits.validation) % 50


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_timed_training_follows_the_clock_after_resuming(digits, monkeypatch, device):
    ticks = itertools.count()
    monkeypatch.setattr("time.perf_counter", lambda: next(ticks) / 10)
    interrupted = train(SMALL_CELL, digits, steps=4, seconds=10, width=8, device=device)
    resumed = train(SMALL_CELL, digits, steps=4, seconds=10, width=8, device=device)
    next(interrupted)
    resumed.load_state(interrupted.serialize_state())
    assert resumed.epochs == interrupted.epochs
    assert resumed.epochs > 1

    resumed.set_remaining_seconds(6)
    start_tick = next(ticks)
    history = list(resumed)
    assert (next(ticks) - start_tick) / 10 == pytest.approx(6, abs=0.6)
    assert len(history) == 3
    assert resumed._train_step._learning_rate < 0.002
    assert history[-1]["accuracy"] == resumed.model.record["accuracy"]
    assert history[-1]["accuracy"] > 0.9


def test_a_timed_training_reports_only_metrics_of_the_whole_validation_split(digits, tmp_path, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr("time.perf_counter", lambda: next(ticks) / 10)
    large_validation_split = digits.validation.take(np.arange(2000) % len(digits.validation))
    data = replace(digits, validation=large_validation_split)
    training = train("plain", data, steps=4, seconds=2, width=4, device="cpu")
    model_path = tmp_path / "model.safetensors"
    records = []
    for metrics in training:
        records.append(dict(training.model.record))
        if "accuracy" in training.model.record:
            expected_accuracy = training.model.compute_accuracy(digits.validation)
            assert metrics["accuracy"] == pytest.approx(expected_accuracy, abs=0.03)
        else:
            training.model.save_if_best(str(model_path), "accuracy")
            assert metrics["accuracy"] == records[0]["accuracy"]
    assert ["accuracy" in record for record in records] == [True, False, False, True]
    assert not model_path.exists()


def test_the_default_recipe_for_the_digits_is_fast(digits):
    assert train(SMALL_CELL, digits).recipe == resolve_recipe(digits, "fast")


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"steps": 0}, ValueError, "steps must be"),
        ({"seconds": 0}, ValueError, "seconds must be a finite number above 0"),
        ({"recipe": "quick"}, ValueError, "unknown recipe"),
        ({"batch_size": 1}, ValueError, "batch_size"),
        ({"rate": 1}, TypeError, "unknown training option 'rate'"),
        ({"device": "gpu"}, ValueError, "unknown device 'gpu'"),
        ({"device": "cuda:99"}, ValueError, "cannot train on cuda:99: ."),
        ({"device": "mps"}, ValueError, "only cpu and cuda devices"),
    ],
)
def test_invalid_options_raise_before_the_first_step(digits, options, error_type, message):
    with pytest.raises(error_type, match=message):
        train(CELL, digits, **options)
