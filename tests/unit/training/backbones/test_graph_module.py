import copy
import io
import json
import pickle
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from divnas_tune.training.backbones.graph_module import GraphModule, prune_graph
from divnas_tune.training.backbones.operators import ATEN_OPERATORS
from divnas_tune.training.backbones.tracing import trace_module

INPUT_SHAPE = (3, 6, 8)


class HybridNetwork(nn.Module):
    """Has batch normalization, dropout, in-place operators, views, attention, and device and infinite arguments."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout())
        self.stem[1].running_mean.normal_()
        self.projection = nn.Linear(24, 72)

    def forward(self, images):
        features = self.stem(images)
        tokens = self.projection(features.view(-1).view(images.shape[0], 1, 4, -1))
        attended = nn.functional.scaled_dot_product_attention(*tokens.chunk(3, dim=-1))
        attended = attended.clamp(max=float("inf")) + torch.arange(24, device=images.device)
        return [features, attended.reshape(images.shape[0] * 4, 24).view(-1, 4, 4, 6)]


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return HybridNetwork().eval()


@pytest.fixture(scope="module")
def trace(network):
    return trace_module(network, INPUT_SHAPE, [1, 2])


@pytest.fixture
def module(trace):
    return GraphModule(trace.graph, trace.tensors)


@pytest.mark.parametrize("batch_size", [1, 5])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_training_mode_computes_the_evaluation_function(network, module, batch_size, memory_format):
    images = torch.randn(batch_size, *INPUT_SHAPE)
    torch.testing.assert_close(module.train()(images.to(memory_format=memory_format)), network(images))


def test_empty_batch_gives_empty_feature_maps(module):
    assert [output.shape for output in module(torch.zeros(0, *INPUT_SHAPE))] == [(0, 4, 4, 6)] * 2


def test_json_and_state_dict_restore_the_module(module):
    restored = GraphModule(json.loads(json.dumps(module.graph, allow_nan=False)))
    restored.load_state_dict(module.state_dict())
    images = torch.randn(2, *INPUT_SHAPE)
    assert restored.graph == module.graph
    for duplicate in (restored, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        torch.testing.assert_close(duplicate(images), module(images))


def test_gradients_equal_those_of_the_original(network, module):
    images = torch.randn(2, *INPUT_SHAPE)
    actual, expected = (
        torch.autograd.grad(model(images)[1].sum(), list(model.parameters())) for model in (module, network)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_training_under_autocast_updates_copies_of_the_weights_and_no_buffers(trace, module):
    with torch.autocast("cpu", torch.bfloat16):
        outputs = module(torch.randn(2, *INPUT_SHAPE))
    outputs[1].square().sum().backward()
    torch.optim.SGD(module.parameters(), lr=1).step()
    assert outputs[0].dtype == torch.bfloat16
    for name, tensor in module.state_dict().items():
        assert np.array_equal(tensor, trace.tensors[name]) != trace.graph["tensors"][name]["trainable"]


def test_device_arguments_follow_the_input(module):
    outputs = module.to("meta")(torch.zeros(2, *INPUT_SHAPE, device="meta"))
    assert outputs[1].device.type == "meta"


def test_pruning_keeps_only_what_the_cut_needs(trace, module):
    pruned = GraphModule(prune_graph(trace.graph, [1]), trace.tensors)
    images = torch.randn(1, *INPUT_SHAPE)
    torch.testing.assert_close(pruned(images), module(images)[:1])
    cost = trace.feature_shapes[1].cost
    assert len(pruned.graph["nodes"]) == 3
    assert cost.params == sum(parameter.numel() for parameter in pruned.parameters()) == 120
    assert cost.multiply_adds == 4 * 4 * 6 * 27
    assert trace.feature_shapes[2].cost.multiply_adds == cost.multiply_adds + 4 * 24 * 72 + 2 * 4 * 4 * 24
    with pytest.raises(ValueError, match=r"one or more of \[1, 2\], got \[3\]"):
        prune_graph(trace.graph, [3])


def test_mutation_through_a_view_is_captured():
    class SliceUpdate(nn.BatchNorm2d):
        def forward(self, images):
            features = super().forward(images)
            features[:, :1] += 1
            return [features]

    images = torch.randn(3, *INPUT_SHAPE)
    network = SliceUpdate(3).eval()
    graph, tensors, _ = trace_module(network, INPUT_SHAPE, [0])
    torch.testing.assert_close(GraphModule(graph, tensors)(images), network(images))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export_matches(module, dynamo):
    images = torch.randn(2, *INPUT_SHAPE)
    options = {"input_names": ["images"], "opset_version": 18, "dynamo": dynamo}
    if dynamo:
        program = torch.export.export(
            module.eval(), (images,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
        )
        content = torch.onnx.export(program, **options).model_proto.SerializeToString()
        images = torch.randn(3, *INPUT_SHAPE)
    else:
        buffer = io.BytesIO()
        torch.onnx.export(module, (images,), buffer, **options)
        content = buffer.getvalue()
    outputs = onnxruntime.InferenceSession(content).run(None, {"images": images.numpy()})
    torch.testing.assert_close([torch.from_numpy(output) for output in outputs], module(images))


@pytest.mark.parametrize(
    "operator",
    [
        "aten.from_file.default",
        "aten._print.default",
        "aten.add.out",
        "aten.add.__class__",
        "python.eval",
        "add",
    ],
)
def test_disallowed_operator_is_rejected(trace, operator):
    graph = copy.deepcopy(trace.graph)
    graph["nodes"][0]["operator"] = operator
    with pytest.raises(ValueError, match="unknown or not allowed"):
        GraphModule(graph)


@pytest.mark.parametrize(
    ("corrupt_graph", "message"),
    [
        (lambda graph: graph.update(version=2), "version is 2"),
        (lambda graph: graph.pop("nodes"), "malformed.*nodes"),
        (lambda graph: graph["nodes"].reverse(), "undefined value"),
        (lambda graph: graph["nodes"].pop(), "output .* is undefined"),
        (lambda graph: graph["outputs"].reverse(), "ascending order"),
        (lambda graph: graph["nodes"][0].update(name="images"), "not a unique identifier"),
        (lambda graph: graph["nodes"][0].update(args=[]), "arguments of the node .* do not match"),
        (lambda graph: graph["nodes"][0].update(args=[{"constant": "load"}, 1]), "'load' is unknown"),
        (
            lambda graph: graph["tensors"].update(forward={"shape": [], "dtype": "bool", "trainable": 0}),
            "forward",
        ),
    ],
)
def test_malformed_graph_is_rejected(trace, corrupt_graph, message):
    graph = copy.deepcopy(trace.graph)
    corrupt_graph(graph)
    with pytest.raises(ValueError, match=message):
        GraphModule(graph)


def test_missing_tensor_is_rejected(trace):
    with pytest.raises(ValueError, match="tensors has no array"):
        GraphModule(trace.graph, {})


def test_each_allowed_operator_exists():
    assert [name for name in ATEN_OPERATORS if not hasattr(torch.ops.aten, name)] == []


def test_running_a_graph_imports_neither_timm_nor_the_compiler(trace):
    script = f"""
import sys, torch
from divnas_tune.training.backbones.graph_module import GraphModule
GraphModule({trace.graph!r})(torch.zeros(1, *{INPUT_SHAPE}))[1].sum().backward()
assert not {{"timm", "torch._dynamo"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
