"""A PNAS space with other operations than the paper's, from its search to an exported model."""

import numpy as np
import pytest

from divnas_tune import Search
from divnas_tune.cli.main import main
from divnas_tune.training import load_model
from search_spaces import PNASSpace
from tests.helpers import describe_jobs, run_search

pytestmark = pytest.mark.slow


def compute_objective(cell, steps):
    return str(cell).count("conv3") - 0.5 * str(cell).count("max")


@pytest.mark.parametrize("predictor", ["gp", "mlp"])
def test_a_search_finds_the_dense_convolution_and_resumes_without_its_space(tmp_path, predictor):
    space = PNASSpace(max_blocks=2, operations=["conv3", "max", "id"])
    search = Search(space, steps=1, budget=16, predictor=predictor)
    run_search(search, compute_objective, max_jobs=14)
    search.save(tmp_path / "search.jsonl")
    loaded_search = Search.load(tmp_path)
    assert loaded_search.space.operations == space.operations
    expected_jobs = describe_jobs(run_search(search, compute_objective))
    assert describe_jobs(run_search(loaded_search, compute_objective)) == expected_jobs
    assert search.best.value >= 3


def test_a_cell_with_the_dense_convolution_trains_and_exports_to_onnx(digits, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    cell_string = "conv3(0)+1x7-7x1(1)"
    options = ["--dataset", "digits", "--steps", "1", "--width", "4", "--depth", "3"]
    assert main(["train", cell_string, *options, "--out", str(tmp_path)]) == 0
    assert main(["export", str(tmp_path)]) == 0
    images = digits.test.images[:3].astype(np.float32)
    model = load_model(tmp_path)
    [logits] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], {"images": images})
    assert model.cell == cell_string
    np.testing.assert_allclose(logits, model.logits(images), atol=1e-4)
