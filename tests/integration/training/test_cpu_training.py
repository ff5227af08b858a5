"""Complete trainings on the CPU, and the ONNX graph whose latency is measured."""

import numpy as np
import onnx
import pytest

from divnas_tune.training import Model, export_onnx, train
from divnas_tune.training.export import latency
from divnas_tune.training.recipes import resolve_recipe
from search_spaces import PNASNET5
from tests.helpers import run_python

pytestmark = pytest.mark.slow

NB201_CELL = "|nor_conv_3x3~0|+|none~0|nor_conv_1x1~1|+|skip_connect~0|none~1|avg_pool_3x3~2|"


@pytest.mark.parametrize("cell", [PNASNET5, NB201_CELL], ids=str)
def test_a_network_learns_the_digits(digits, cell):
    history = list(train(cell, digits, steps=3, device="cpu"))
    assert [metrics["step"] for metrics in history] == [1, 2, 3]
    assert 0.93 < history[-1]["accuracy"] <= 1
    assert history[-1]["loss"] < history[0]["loss"]


def test_training_and_latency_measurement_do_not_import_the_compiler():
    code = """
import sys
from divnas_tune.training import latency_ms, load_dataset, train

training = train("conv3(1)+id(1)", load_dataset("digits"), steps=1, device="cpu")
print(next(training)["accuracy"], latency_ms(training.model), "torch._dynamo" in sys.modules)
"""
    accuracy, latency_ms, is_compiler_imported = run_python(code).split()
    assert float(accuracy) > 0.2
    assert float(latency_ms) > 0
    assert is_compiler_imported == "False"


def list_expensive_operators(onnx_model):
    operators = (node.op_type for node in onnx_model.graph.node)
    return sorted(operator for operator in operators if operator.endswith(("Conv", "Pool", "Relu", "Norm")))


def test_latency_is_measured_on_the_exported_operators(digits, tmp_path):
    recipe = resolve_recipe(digits, "fast", width=4)
    model = Model.create_untrained("sep3(0)+max(1)|conv3(2)+avg(1)", digits, recipe)
    export_onnx(model, tmp_path / "model.onnx")
    exported_model = onnx.load(tmp_path / "model.onnx")
    measured_model = onnx.load_from_string(latency._trace_to_onnx(model, np.ones((1, 8, 8, 1), np.float32)))
    assert list_expensive_operators(measured_model) == list_expensive_operators(exported_model)
    assert "Div" not in [node.op_type for node in exported_model.graph.node]
    assert latency.latency_ms(model) > 0
