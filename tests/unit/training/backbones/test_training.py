"""Training on a backbone, and the models that it gives."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch

from divnas_tune.training import attach_backbone, export_onnx, load_model, train
from divnas_tune.training.data.cache import ImageCache
from divnas_tune.training.inputs import prepare_inputs
from divnas_tune.training.recipes import resolve_recipe
from divnas_tune.training.train_step import TrainStep

CELL = "conv3(1)+id(1)"
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def dataset(digits, backbone_path):
    return attach_backbone(replace(digits, train=digits.train.take(np.arange(256))), backbone_path, [40, 32])


@pytest.fixture(scope="module")
def trained_model(dataset):
    training = train(CELL, dataset, steps=8, cut=2, width=32, shift=0.0, erase=0.0, device=CPU)
    list(training)
    return training.model


@pytest.mark.parametrize("max_memory", [None, 0])
@pytest.mark.parametrize("cut", [2, 4])
def test_stored_features_are_timm_s_on_images_from_0_to_1(dataset, backbone_path, tmp_path, max_memory, cut):
    dataset = replace(dataset, cache=ImageCache(tmp_path, max_memory))
    _, validation_split = prepare_inputs(dataset, resolve_recipe(dataset, "fast", cut=cut), CPU)
    reference = timm.create_model(
        "test_resnet", True, pretrained_cfg_overlay={"file": backbone_path}, features_only=True, in_chans=1
    ).eval()
    images = torch.tensor(dataset.validation.images).permute(0, 3, 1, 2) / dataset.scale.range[1]
    images = (images - dataset.backbone.mean[0]) / dataset.backbone.std[0]
    with torch.no_grad():
        expected = reference(torch.nn.functional.interpolate(images, 40, mode="bilinear"))[cut].permute(
            0, 2, 3, 1
        )
    assert torch.dist(torch.tensor(validation_split.images[:]).float(), expected) < 0.03 * expected.norm()


def test_one_pass_serves_every_cut_and_every_training(dataset, tmp_path):
    dataset = replace(dataset, cache=ImageCache(tmp_path, 0))

    def list_cache_files(**changes):
        train(CELL, dataset, device=CPU, **changes)
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.raw")}

    assert list_cache_files(cut=2) == list_cache_files(cut=4, width=8)
    assert len(list_cache_files(resolution=32)) == 4  # Two splits at two resolutions.


def test_a_frozen_training_learns_without_changing_the_backbone(dataset, trained_model):
    assert trained_model.compute_accuracy(dataset.validation) > 0.6
    assert trained_model.compute_accuracy(dataset.validation) == pytest.approx(
        trained_model.record["accuracy"], abs=0.04
    )
    for name, tensor in trained_model.backbone.graph_module.state_dict().items():
        np.testing.assert_array_equal(tensor, dataset.backbone.tensors[40][name])


def test_fine_tuning_changes_each_later_tensor_by_the_relative_rate(dataset):
    training = train(CELL, dataset, backbone_learning_rate=0.01, device=CPU)
    parameters = list(training.model.backbone.parameters())
    initial_values = [parameter.detach().clone() for parameter in parameters]
    train_step = TrainStep(training.model, training.recipe, should_flip=False, should_compile=False)
    train_step.update_schedules(progress=0.03)
    train_step(torch.tensor(dataset.train.images[:32]), torch.tensor(dataset.train.labels[:32]))
    changes = [
        ((new - old).norm() / old.norm()).item() for new, old in zip(parameters, initial_values, strict=True)
    ]
    frozen_count = changes.count(0)
    assert 0 < frozen_count < len(changes) / 2
    assert changes[frozen_count:] == pytest.approx([0.01] * (len(changes) - frozen_count), rel=0.01)


@pytest.mark.parametrize("recipe_name", ["fast", "linear"])
def test_the_cost_counts_the_whole_model(dataset, recipe_name):
    training = train(CELL, dataset, recipe=recipe_name, device=CPU)
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        training.model.logits(dataset.test.images[:1])
    cost = training.recipe.compute_model_cost(CELL, dataset)
    assert cost == training.model.compute_cost()
    assert (cost.params, cost.multiply_adds) == (training.model.params, counter.get_total_flops() // 2)


def test_a_linear_head_on_pooled_features_validates_as_the_whole_model(dataset):
    training = train("plain", dataset, steps=5, recipe="linear", cut=2, device=CPU)
    expected_loss = list(training)[-1]["loss"]
    training.model.validate(dataset.validation, is_balanced=False)
    assert training.model.record["loss"] == pytest.approx(expected_loss, rel=0.03)


def test_the_saved_model_and_its_export_need_no_timm(dataset, trained_model, tmp_path, monkeypatch):
    import onnxruntime

    trained_model.save(tmp_path / "model.safetensors")
    monkeypatch.setitem(sys.modules, "timm", None)
    model = load_model(tmp_path)
    images = dataset.test.images[:5]
    torch.testing.assert_close(model.logits(images), trained_model.logits(images))
    export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    [logits] = session.run(None, {"images": images.astype(np.float32)})
    np.testing.assert_allclose(logits, model.logits(images), atol=1e-3)
    assert model.describe() == f"{CELL}, width 32, depth 1, resolution 40, cut 2, on test_resnet"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"resolution": 64}, r"captured at the resolutions \[32, 40\], not at 64"),
        ({"cut": 0}, r"cut must be one of \[2, 3, 4\]"),
        ({"stride": 2}, "only the compact preset takes a stride"),
        ({"recipe": "proxy"}, "only the fast recipe takes a backbone"),
        ({"optimizer": "sgd", "backbone_learning_rate": 0.1}, "needs the optimizer 'muon'"),
    ],
)
def test_invalid_options_are_rejected(dataset, changes, message):
    with pytest.raises(ValueError, match=message):
        train(CELL, dataset, device=CPU, **changes)


def test_backbone_options_need_a_backbone(digits):
    with pytest.raises(ValueError, match="only to a network on a pretrained backbone"):
        train(CELL, digits, cut=3)
    with pytest.raises(ValueError, match="needs a pretrained backbone"):
        train(CELL, digits, recipe="head")
