"""Networks and traces against the models of timm and torchvision."""

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

from divnas_tune import distance_matrix
from search_spaces import PNASNET5, PNASCell, model_graph
from search_spaces.pnas.layout import PRESETS
from search_spaces.pnas.network import PNASNetwork

pytestmark = pytest.mark.slow

# timm concatenates the blocks in the paper's order, which is not the canonical order.
TIMM_BLOCKS = [
    ((0, "sep5"), (0, "max")),
    ((1, "sep7"), (1, "max")),
    ((1, "sep5"), (1, "sep3")),
    ((4, "sep3"), (1, "max")),
    ((0, "sep3"), (1, "id")),
]
TIMM_SUBMODULE_NAMES = [
    "conv_prev_1x1",
    "conv_1x1",
    *(f"comb_iter_{index}_{side}" for index in range(5) for side in ("left", "right")),
]
MODEL_FAMILIES = {
    "resnet18": "resnet",
    "resnet34": "resnet",
    "resnet50": "resnet",
    "resnet101": "resnet",
    "mobilenet_v2": "mobilenet",
    "mobilenet_v3_small": "mobilenet",
    "mobilenet_v3_large": "mobilenet",
    "vit_b_16": "vit",
    "vit_b_32": "vit",
    "vit_l_16": "vit",
}


def list_weight_layers(*modules):
    return [
        layer
        for module in modules
        for layer in module.modules()
        if isinstance(layer, nn.Conv2d | nn.BatchNorm2d | nn.Linear)
    ]


def copy_timm_weights(timm_network, network):
    """Randomize the batch normalization biases of `timm_network`, and copy all of its weights to `network`."""
    sources = list_weight_layers(timm_network.conv_0, timm_network.last_linear)
    targets = list_weight_layers(network.stem, network.head)
    timm_cells = [module for name, module in timm_network.named_children() if name.startswith("cell")]
    for timm_cell, cell in zip(timm_cells, network.cells, strict=True):
        submodules = dict(timm_cell.named_children())
        sources += list_weight_layers(
            *(submodules[name] for name in TIMM_SUBMODULE_NAMES if name in submodules)
        )
        targets += list_weight_layers(cell)
    for source, target in zip(sources, targets, strict=True):
        if isinstance(source, nn.BatchNorm2d):
            source.bias.data.normal_(0, 0.1)
            target.eps = source.eps
        target.load_state_dict(source.state_dict(), assign=True)


def test_the_large_preset_computes_the_logits_of_timms_pnasnet():
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    assert PNASCell(TIMM_BLOCKS) == PNASNET5
    timm_network = timm.create_model("pnasnet5large", num_classes=1000).eval()
    with torch.device("meta"):
        network = PNASNetwork(TIMM_BLOCKS, PRESETS["large"], auxiliary=False).eval()
    copy_timm_weights(timm_network, network)
    images = torch.randn(1, 3, 99, 99)  # The size is odd at every resolution, so both networks pad equally.
    with torch.no_grad():
        torch.testing.assert_close(network(images), timm_network(images), rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def torchvision_graphs():
    example = torch.zeros(1, 3, 224, 224)
    with torch.device("meta"):
        return {name: model_graph(torchvision.models.get_model(name), example) for name in MODEL_FAMILIES}


@pytest.mark.parametrize("name", MODEL_FAMILIES)
def test_a_traced_torchvision_model_has_its_published_size(torchvision_graphs, name):
    sizes = torchvision_graphs[name].graph
    metadata = torchvision.models.get_model_weights(name).DEFAULT.meta
    assert sizes["params"] == metadata["num_params"]
    assert sizes["multiply_adds"] / 1e9 == pytest.approx(metadata["_ops"], abs=1e-3)


def test_distances_are_smaller_within_model_families_than_between_them(torchvision_graphs):
    distances = distance_matrix(list(torchvision_graphs.values()))
    families = np.array(list(MODEL_FAMILIES.values()))
    is_same_family = families[:, None] == families
    assert distances[is_same_family].max() < distances[~is_same_family].min()
    names = list(MODEL_FAMILIES)
    assert distances[names.index("resnet50"), names.index("resnet101")] > 0.1  # They differ only in depth.
