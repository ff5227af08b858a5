"""Training with `torch.compile`, which a CPU can check, and with CUDA graphs, which needs a GPU."""

import copy
import gc
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

from divnas_tune.training import RECIPES, Split, train
from divnas_tune.training.cuda_graph import CUDAGraphRunner
from divnas_tune.training.data.loader import Batch
from divnas_tune.training.memory import estimate_training_memory
from divnas_tune.training.train_step import TrainStep
from search_spaces import PNASNET5, build_network
from search_spaces.pnas.layout import OPERATIONS
from tests.markers import needs_gpu

pytestmark = pytest.mark.slow

NB201_CELL = "|nor_conv_3x3~0|+|avg_pool_3x3~0|nor_conv_1x1~1|+|skip_connect~0|nor_conv_3x3~1|avg_pool_3x3~2|"
NB201_CELL_WITH_NONE_EDGES = "|nor_conv_3x3~0|+|none~0|nor_conv_1x1~1|+|skip_connect~0|none~1|avg_pool_3x3~2|"
CELLS_WITH_EVERY_OPERATION = [
    *(f"{operation}(0)+{operation}(1)|{operation}(2)+id(1)" for operation in OPERATIONS),
    NB201_CELL,
]


def build_single_operation_cell(operation):
    return "|".join([f"{operation}(0)+{operation}(1)"] * 5)


def create_rgb_noise_dataset(digits, image_count):
    images = np.random.default_rng(0).integers(256, size=(image_count, 32, 32, 3), dtype=np.uint8)
    split = Split(images, np.arange(image_count) % 10)
    return replace(digits, train=split, validation=split, mean=(128.0,) * 3, std=(64.0,) * 3)


def get_batch(data, device="cpu"):
    images = torch.tensor(data.train.images[:16], device=device)
    labels = torch.tensor(data.train.labels[:16], device=device)
    return Batch(images, labels)


def run_compiled_update(digits, cell, **options):
    """Run one update of a new network through `torch.compile`, and return the loss."""
    training = train(cell, digits, device="cpu", **options)
    train_step = TrainStep(training.model, training.recipe, should_flip=False, should_compile=True)
    return train_step(*get_batch(digits))


def test_the_network_compiles_without_graph_breaks(digits):
    model = train("sep5(0)+max(1)|avg(2)+dil3(1)", digits, recipe="cifar", device="cpu").model
    compiled_model = torch.compile(copy.deepcopy(model), backend="eager", fullgraph=True)
    images = get_batch(digits).images
    torch.testing.assert_close(compiled_model(images), model(images), atol=1e-4, rtol=1e-4)


def test_a_failed_compilation_falls_back_to_eager_mode(digits, monkeypatch):
    def failing_backend(graph, inputs):
        raise OSError("no compiler")

    original_compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **_: original_compile(function, backend=failing_backend)
    )
    with pytest.warns(UserWarning, match="training without torch.compile"):
        loss = run_compiled_update(digits, "id(0)+max(1)")
    assert loss.isfinite()


def test_a_reused_worker_compiles_networks_beyond_the_recompile_limit(digits, monkeypatch):
    compiled_graphs = []
    original_compile = torch.compile

    def recording_backend(graph, inputs):
        compiled_graphs.append(graph)
        return graph

    def compile_with_recording_backend(function, dynamic, options):
        assert options == {"compile_threads": torch.get_num_threads()}
        return original_compile(function, dynamic=dynamic, backend=recording_backend)

    monkeypatch.setattr(torch, "compile", compile_with_recording_backend)
    with torch._dynamo.config.patch(recompile_limit=1):
        for width in (4, 5, 6):
            run_compiled_update(digits, "id(0)+id(0)", width=width)
    assert len(compiled_graphs) == 3


@needs_gpu
@pytest.mark.parametrize("cell", [PNASNET5, NB201_CELL_WITH_NONE_EDGES], ids=str)
def test_a_network_learns_the_digits(digits, cell):
    history = list(train(cell, digits, steps=3, device="cuda"))
    assert [metrics["step"] for metrics in history] == [1, 2, 3]
    assert 0.93 < history[-1]["accuracy"] <= 1
    assert history[-1]["loss"] < history[0]["loss"]


@needs_gpu
def test_a_cuda_graph_reaches_the_accuracy_of_eager_mode(digits):
    graph_training = train(PNASNET5, digits, steps=4, recipe="cifar", device="cuda")
    eager_training = train(PNASNET5, digits, steps=4, recipe="cifar", device="cuda")
    eager_training._run_update = eager_training._train_step
    graph_accuracy = list(graph_training)[-1]["accuracy"]
    eager_accuracy = list(eager_training)[-1]["accuracy"]
    assert graph_accuracy == pytest.approx(eager_accuracy, abs=0.04)
    assert graph_training._run_update.graph is not None


@needs_gpu
def test_a_failed_capture_falls_back_to_eager_mode(digits):
    call_count = torch.zeros((), device="cuda")

    def update_with_host_sync(images, labels):
        torch.rand((), device="cuda").item()
        return call_count.add_(1)

    runner = CUDAGraphRunner(update_with_host_sync, torch.device("cuda"))
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        for _ in range(6):
            runner(*get_batch(digits, "cuda"))
    assert call_count.item() == 6
    assert runner.graph is None


@needs_gpu
@pytest.mark.parametrize("cell", CELLS_WITH_EVERY_OPERATION)
def test_gpu_gradients_equal_cpu_gradients(cell):
    torch.manual_seed(0)
    network = build_network(cell, width=8, depth=3, image_size=(20, 22), auxiliary=True).double()
    images = torch.randn(6, 3, 20, 22, dtype=torch.double)

    def compute_gradients(device):
        network_copy = copy.deepcopy(network).to(device, memory_format=torch.channels_last)
        outputs = network_copy(images.to(device, memory_format=torch.channels_last))
        sum(output.square().sum() for output in outputs).backward()
        return [parameter.grad.cpu() for parameter in network_copy.parameters()]

    torch.testing.assert_close(compute_gradients("cpu"), compute_gradients("cuda"), rtol=1e-5, atol=1e-7)


@needs_gpu
@pytest.mark.parametrize(
    "cell", [build_single_operation_cell("sep7"), build_single_operation_cell("max"), NB201_CELL]
)
def test_a_training_fits_in_its_memory_estimate(digits, cell):
    data = create_rgb_noise_dataset(digits, 1100)
    gc.collect()
    torch.cuda.empty_cache()
    estimated_memory = estimate_training_memory(cell, data.shape, RECIPES["cifar"], on_gpu=True)
    memory_limit = torch.cuda.memory_reserved() + estimated_memory
    _, total_memory = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction(memory_limit / total_memory)
    try:
        training = train(cell, data, steps=2, recipe="cifar", device="cuda")
        assert len(list(training)) == 2
        assert training._run_update.graph is not None
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@needs_gpu
@pytest.mark.filterwarnings("error:training without")
def test_compiled_trainings_share_a_stream_and_respect_the_thread_limit(digits, monkeypatch):
    monkeypatch.setattr("divnas_tune.training.trainer.MIN_UPDATES_TO_COMPILE", 0)
    first_training = train("sep3(0)+avg(1)", digits, steps=3, device="cuda")
    second_training = train("sep3(0)+avg(1)", digits, steps=3, device="cuda")
    assert list(first_training)[-1]["accuracy"] > 0.85
    assert first_training._run_update.graph is not None
    assert first_training._run_update._stream == second_training._run_update._stream
    assert len(psutil.Process().children(recursive=True)) <= torch.get_num_threads() + 1
