"""Settings and fixtures for all tests."""

import os
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Trials and other tests share the cores, and OpenMP is very slow when its threads have to wait for one.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # For trials that ask for several CPUs.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # For the tests that import onnxruntime themselves.
os.environ.setdefault(
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.1"
)  # Ray Train passes on one report per interval.
# An S3 client that lacks these queries the EC2 metadata address. Ray's workers inherit them.
os.environ.update(
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="test",
    AWS_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=50,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.helpers")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Run the tests that share one Ray instance together and last, since Ray takes seconds to start and stop."""
    items.sort(key=lambda item: "shared_ray" in item.fixturenames)


@pytest.fixture(scope="session")
def benchmark_data_directory():
    """The directory of the tabular benchmarks and the CIFAR-10 images. Without it, the test is skipped."""
    directory = Path(os.environ.get("DIVNAS_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not (directory / "nb201_cifar10.csv.gz").exists():
        pytest.skip("the benchmark data is absent; set DIVNAS_TEST_DATA to its directory")
    return directory


@pytest.fixture(scope="session")
def digits():
    """The data set of scikit-learn's digits."""
    from divnas_tune.training import load_dataset

    return load_dataset("digits")


@pytest.fixture(scope="session")
def backbone_path(tmp_path_factory):
    """The weights file of a small timm ResNet."""
    from tests.helpers import save_timm_weights

    return save_timm_weights(tmp_path_factory.mktemp("backbone") / "test_resnet.safetensors")


@pytest.fixture(scope="session")
def shared_ray():
    """One Ray instance with four logical CPUs and one logical GPU, whatever the machine has."""
    from divnas_tune import local_ray

    with local_ray(num_cpus=4, num_gpus=1, object_store_memory=200 * 2**20):
        yield


@pytest.fixture(scope="module")
def ray_instance(request, shared_ray):
    """The shared Ray instance, with the test module pickled by value, because workers cannot import it."""
    from ray import cloudpickle

    from tests import helpers

    for module in (request.module, helpers):
        cloudpickle.register_pickle_by_value(module)


@pytest.fixture
def command_uses_shared_ray(ray_instance, monkeypatch):
    """Make a `divnas` command in this process use the shared Ray instance instead of starting its own."""
    monkeypatch.setattr("divnas_tune.pipeline.resources.local_ray", lambda **options: nullcontext())


@pytest.fixture
def run_tune(ray_instance, tmp_path):
    """`tune.run` with temporary storage, no output and reused actors."""
    from ray import tune

    def run_tune(trainable, **options):
        defaults = {
            "storage_path": str(tmp_path),
            "name": "run",
            "verbose": 0,
            "reuse_actors": True,
            "resources_per_trial": {"cpu": 2},
        }
        return tune.run(trainable, **(defaults | options))

    return run_tune
