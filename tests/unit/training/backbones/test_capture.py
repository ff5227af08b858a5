import json
import sys
from fractions import Fraction

import pytest
import safetensors.torch
import timm
import torch
from torch.utils.flop_counter import FlopCounterMode

from divnas_tune.training.backbones.capture import BackboneSource, ResolutionError, select_cuts
from divnas_tune.training.backbones.graph_module import GraphModule, prune_graph
from tests.helpers import save_timm_weights


@pytest.fixture(scope="module")
def source(backbone_path):
    return BackboneSource(backbone_path, 3)


@pytest.mark.parametrize(
    ("architecture", "channel_count", "cuts", "arguments"),
    [
        ("test_resnet", 1, (2, 3, 4), {}),
        ("test_efficientnet", 4, (2, 3, 4), {}),
        ("test_vit", 3, (2, 4, 5), {"img_size": (32, 64)}),
        ("test_mambaout", 3, (1, 2, 3), {}),
    ],
)
def test_graph_matches_timm(tmp_path, capfd, architecture, channel_count, cuts, arguments):
    path = save_timm_weights(tmp_path / f"{architecture}.safetensors", architecture)
    backbone = BackboneSource(path, channel_count).capture({32: (32, 64)})
    assert capfd.readouterr() == ("", "")
    reference = timm.create_model(
        architecture,
        pretrained=True,
        pretrained_cfg_overlay={"file": str(path)},
        features_only=True,
        out_indices=cuts,
        in_chans=channel_count,
        **arguments,
    )
    images = torch.randn(3, channel_count, 32, 64)
    expected = reference.eval()(images)
    if architecture == "test_mambaout":
        expected = [output.permute(0, 3, 1, 2) for output in expected]

    torch.testing.assert_close(GraphModule(backbone.graphs[32], backbone.tensors[32])(images), expected)
    assert {cut: (shape.channels, *shape.size) for cut, shape in backbone.feature_shapes[32].items()} == {
        cut: output.shape[1:] for cut, output in zip(cuts, expected, strict=True)
    }
    assert len(backbone.mean) == len(backbone.std) == channel_count
    assert "/" not in json.dumps(backbone.graphs[32])


def test_cost_is_that_of_the_pruned_graph(source):
    backbone = source.capture({32: (32, 32)})
    for cut, shape in backbone.feature_shapes[32].items():
        module = GraphModule(prune_graph(backbone.graphs[32], [cut]))
        with FlopCounterMode(display=False) as counter:
            module(torch.zeros(1, 3, 32, 32))
        assert shape.cost.multiply_adds == counter.get_total_flops() // 2
        assert shape.cost.params == sum(parameter.numel() for parameter in module.parameters())


def test_resolutions_share_traces_and_tensors(source):
    first = source.capture({32: (32, 32)})
    second = source.capture({32: (32, 32), 48: (48, 48)})
    assert second.graphs[32] is first.graphs[32]
    assert all(array is second.tensors[48][name] for name, array in second.tensors[32].items())
    assert (second.name, second.checksum, source.native_resolution) == ("test_resnet", first.checksum, 160)


def test_checksum_depends_on_the_weights_and_not_on_the_format(tmp_path, source, backbone_path):
    weights = safetensors.torch.load_file(backbone_path)
    torch.save({"state_dict": weights}, tmp_path / "test_resnet.pth")
    assert BackboneSource(str(tmp_path / "test_resnet.pth"), 3).checksum == source.checksum
    weights["bn1.bias"] += 1
    torch.save(weights, tmp_path / "test_resnet.pth")
    assert BackboneSource(tmp_path / "test_resnet.pth", 3).checksum != source.checksum


def test_config_gives_the_architecture_and_normalization(tmp_path):
    directory = tmp_path / "flowers"
    directory.mkdir()
    path = save_timm_weights(directory / "model.safetensors", num_classes=5)
    config = {"input_size": [3, 96, 96], "mean": [0.1, 0.2, 0.3], "classifier": "fc"}
    (directory / "config.json").write_text(
        json.dumps({"architecture": "test_resnet", "num_classes": 5, "pretrained_cfg": config})
    )
    for location in (directory, path):
        source = BackboneSource(location, 3)
        assert (source.name, source.native_resolution) == ("flowers", 96)
        assert source.capture({}).mean == (0.1, 0.2, 0.3)


def test_size_below_the_patch_size_is_a_resolution_error(tmp_path):
    source = BackboneSource(save_timm_weights(tmp_path / "test_vit.safetensors", "test_vit"), 3)
    with pytest.raises(ResolutionError, match="test_vit cannot take images of 8x12 pixels"):
        source.capture({8: (8, 12)})


@pytest.mark.parametrize(
    ("corrupt_weights", "message"),
    [
        (lambda weights: weights.pop("bn1.bias"), "1 missing, such as bn1.bias"),
        (
            lambda weights: weights.update({"layer1.9.weight": torch.ones(1)}),
            "1 unexpected, such as layer1.9",
        ),
        (lambda weights: weights.update({"bn1.bias": torch.ones(1)}), "size mismatch for bn1.bias"),
        (lambda weights: weights.update(extra=Fraction(1)), "objects other than tensors"),
        (lambda weights: weights.clear(), "no tensors"),
    ],
)
def test_invalid_weights_are_rejected(tmp_path, backbone_path, corrupt_weights, message):
    weights = safetensors.torch.load_file(backbone_path)
    corrupt_weights(weights)
    torch.save(weights, tmp_path / "test_resnet.pt")
    with pytest.raises(ValueError, match=message) as error:
        BackboneSource(tmp_path / "test_resnet.pt", 3)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet17", "timm has no model named 'resnet17'"),
        ("resnet18.unknown", "Invalid pretrained tag"),
        ("weights/resnet18.safetensors", "no such file"),
        ("weights.pt", "architecture is unknown"),
        ("weights.txt", "suffix of a weights file"),
        ("vit_small_resnet26d_224.pt", "without a download"),
        (".", "must contain config.json"),
    ],
)
def test_invalid_source_is_rejected(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    for file_name in ("weights.pt", "weights.txt", "vit_small_resnet26d_224.pt"):
        (tmp_path / file_name).touch()
    with pytest.raises(ValueError, match=message):
        BackboneSource(name, 3)


def test_missing_timm_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ValueError, match=r"pip install 'divnas-tune\[pretrained\]'"):
        BackboneSource("resnet18", 3)


@pytest.mark.parametrize(
    ("strides", "expected"),
    [([2, 4, 8, 16, 32], (2, 3, 4)), ([8, 16], (0, 1)), ([16] * 4, (1, 2, 3)), ([16] * 12, (5, 8, 11))],
)
def test_cut_selection(strides, expected):
    assert select_cuts(strides) == expected
