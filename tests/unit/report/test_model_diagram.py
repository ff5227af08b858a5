"""Tests of the diagram of a user's model, and of the drawing of a diagram."""

from itertools import combinations

import networkx as nx
import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from torch import nn
from torchvision.models import resnet34

from divnas_tune.report.cell_drawing import build_diagram, draw_diagram
from search_spaces import PNASNET5, ModelSpace


class ResidualBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return x + self.layer(self.layer(x).relu())


def build_diagram_of(build, example):
    [cell] = ModelSpace(lambda unused: build(), {"unused": [0]}, example=example).members()
    return build_diagram(cell)


def list_titles(diagram):
    return [lines[0] for _, lines in diagram.nodes(data="lines")]


def test_a_small_model_shows_each_call_and_its_skip_connection():
    diagram = build_diagram_of(ResidualBlock, torch.zeros(1, 4))
    assert list_titles(diagram) == ["input", "Linear (layer)", "relu", "Linear (layer)", "add", "output"]
    assert (0, 4) in nx.convert_node_labels_to_integers(diagram).edges


def test_a_large_model_is_grouped_by_module_with_repeated_blocks_merged():
    diagram = build_diagram_of(resnet34, torch.zeros(1, 3, 64, 64))
    assert nx.is_path(diagram, list(diagram))
    assert len(diagram) == 15
    assert ["5 × BasicBlock (layer3.1–5)", "256×4×4 · 5,903,360 parameters"] in dict(
        diagram.nodes(data="lines")
    ).values()


def test_a_model_of_one_layer_is_one_box():
    assert list_titles(build_diagram_of(lambda: nn.Linear(4, 2), torch.zeros(1, 4))) == [
        "input",
        "Linear",
        "output",
    ]


@pytest.mark.filterwarnings("ignore:a model cannot be traced")
def test_a_model_without_a_graph_has_no_diagram():
    class NumpyModel(nn.Module):
        def forward(self, x):
            return torch.from_numpy(x.numpy() + 1)

    assert build_diagram_of(NumpyModel, torch.zeros(1, 4)) is None


def test_boxes_do_not_overlap_and_every_edge_has_an_arrow_that_ends_outside_them():
    diagram = build_diagram(PNASNET5)
    axes = Figure().subplots()
    draw_diagram(axes, diagram)
    boxes = [patch.get_bbox() for patch in axes.get_children() if isinstance(patch, FancyBboxPatch)]
    arrows = [patch for patch in axes.get_children() if isinstance(patch, FancyArrowPatch)]
    assert (len(boxes), len(arrows)) == (len(diagram), len(diagram.edges))
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
    vertices = [vertex for arrow in arrows for vertex in arrow.get_path().vertices]
    assert not any(box.padded(-1).contains(*vertex) for box in boxes for vertex in vertices)
