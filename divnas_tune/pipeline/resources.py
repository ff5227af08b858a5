"""Connects a search to Ray, and determines the resources of each trial."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import psutil
import ray

from divnas_tune.integration.ray.local_ray import local_ray
from divnas_tune.integration.ray.training.gpus import GPUInfo, check_gpu_share, find_smallest_gpu
from divnas_tune.pipeline.reporting import Reporter
from divnas_tune.pipeline.requests import ResourceRequest
from divnas_tune.pipeline.settings import SearchSettings
from divnas_tune.training import Dataset, Recipe
from divnas_tune.training.memory import count_trials_per_gpu
from divnas_tune.utils.environment import override_environment

MAX_TRIALS_PER_GPU = 4
MAX_CPUS_PER_GPU_TRIAL = 2
MAX_FINAL_CPUS = 16
"""One training gains little from more threads."""
MIN_BATCH_SIZE = 8
USABLE_MEMORY_FRACTION = 0.8
"""The fraction of the available main memory that concurrent CPU trials may use."""
QUIET_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
}
LOCAL_RAY_ENVIRONMENT = {
    "RAY_worker_niceness": "0",  # With Ray's default of 15, a timed search on a busy machine would hardly train.
    # Prestarted workers lack the runtime environment, so no task could use them.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


class TrialResources(NamedTuple):
    """The resources that each trial reserves, and the resulting concurrency."""

    per_trial: dict[str, float]
    """The amounts under the keys "cpu" and "gpu", as Tune's `resources_per_trial` takes them."""
    worker_count: int
    """How many trials run concurrently."""
    device_description: str
    final: dict[str, float]
    """What one training can use when no trial runs: a whole GPU, or the cores of one machine."""

    @property
    def final_speedup(self) -> float:
        """The speed of a training with the `final` resources, relative to that of a trial."""
        kind = "gpu" if self.per_trial["gpu"] else "cpu"
        return self.final[kind] / self.per_trial[kind]

    @property
    def driver_device(self) -> str | None:
        """The device on which the driver evaluates models: None, the default device, if the trials use GPUs."""
        return None if self.per_trial["gpu"] else "cpu"


@contextmanager
def open_ray_session(address: str | None, reporter: Reporter) -> Iterator[None]:
    """Connect to the cluster at `address`, or start a private Ray instance, and enter the guard of `reporter`."""
    if address and address.startswith("ray://"):
        raise ValueError(
            f"{address} is a Ray Client address, and a search must run on the cluster; "
            "use: ray job submit -- divnas search --address auto ..."
        )
    with override_environment(QUIET_TUNE_ENVIRONMENT | LOCAL_RAY_ENVIRONMENT):
        if address is None:
            connection = local_ray(log_to_driver=False, logging_level=logging.CRITICAL)
        else:
            connection = _connect_to_cluster(address)
        with connection, reporter.guard_ray_session():
            yield


@contextmanager
def _connect_to_cluster(address: str) -> Iterator[None]:
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.CRITICAL)
    except ConnectionError as error:
        raise ConnectionError(
            f"cannot connect to Ray at {address} ({error}); check the address, or omit --address"
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


def find_trial_gpu(request: ResourceRequest, reporter: Reporter) -> GPUInfo | None:
    """Return the smallest GPU that a trial may be scheduled on, or None if there is none to use.

    A GPU that torch cannot use is an error if `request` asks for GPUs, and otherwise a message to `reporter`.
    """
    if request.gpus_per_trial is not None:
        if not 0 <= request.gpus_per_trial <= 1:
            raise ValueError(f"--gpus-per-trial must be from 0 to 1, got {request.gpus_per_trial}")
        return find_smallest_gpu() if request.gpus_per_trial else None
    try:
        return find_smallest_gpu()
    except ValueError as error:
        reporter.show_message(f"Trials run on the CPU. {error}.")
        return None


def fit_batch_size_to_gpu(settings: SearchSettings, dataset: Dataset, gpu: GPUInfo) -> SearchSettings:
    """Return `settings` with the batch size halved until the largest network on `dataset` fits in `gpu`."""
    batch_size = settings.full_recipe.batch_size
    while (
        not count_trials_per_gpu(settings.estimate_peak_memory(dataset, gpu=True), gpu.memory)
        and batch_size >= 2 * MIN_BATCH_SIZE
    ):
        batch_size //= 2
        settings = replace(
            settings,
            short_recipe=_limit_batch_size(settings.short_recipe, batch_size),
            full_recipe=_limit_batch_size(settings.full_recipe, batch_size),
        )
    return settings


def _limit_batch_size(recipe: Recipe, max_batch_size: int) -> Recipe:
    """Return `recipe` with at most `max_batch_size`, and the learning rate scaled in proportion."""
    scale = min(1, max_batch_size / recipe.batch_size)
    return replace(
        recipe, batch_size=min(max_batch_size, recipe.batch_size), learning_rate=scale * recipe.learning_rate
    )


def compute_gpu_fraction(requested_fraction: float | None, gpu: GPUInfo, required_memory: float) -> float:
    """Return `requested_fraction`, or by default the smallest fraction of `gpu` with `required_memory` bytes.

    Raises `ValueError` if that fraction has too little memory.
    """
    fraction = requested_fraction
    if not fraction:
        trials_per_gpu = max(count_trials_per_gpu(required_memory, gpu.memory), 1)
        fraction = 1 / min(trials_per_gpu, MAX_TRIALS_PER_GPU)
    check_gpu_share(fraction, gpu, required_memory)
    return fraction


def allocate_trial_resources(
    request: ResourceRequest, dataset: Dataset, settings: SearchSettings, gpu: GPUInfo | None
) -> TrialResources:
    """Divide the connected cluster among trials of `settings` on `dataset`, which use `gpu` if it is not None."""
    cluster_resources = ray.cluster_resources()
    cpu_count = int(cluster_resources.get("CPU", 0))
    gpu_count = cluster_resources.get("GPU", 0)
    is_local = request.address is None

    gpu_fraction = request.gpus_per_trial or 0
    if gpu:
        gpu_fraction = compute_gpu_fraction(
            gpu_fraction, gpu, settings.estimate_peak_memory(dataset, gpu=True)
        )
    max_worker_count = int(gpu_count / gpu_fraction) if gpu_fraction else cpu_count

    cpus_per_trial = request.cpus_per_trial
    if cpus_per_trial is None:
        target_worker_count = max_worker_count
        if is_local and not gpu_fraction:
            usable_memory = USABLE_MEMORY_FRACTION * psutil.virtual_memory().available
            required_memory = settings.estimate_peak_memory(dataset, gpu=False)
            target_worker_count = min(target_worker_count, int(usable_memory / required_memory))
        max_cpus_per_trial = MAX_CPUS_PER_GPU_TRIAL if gpu_fraction else cpu_count
        cpus_per_trial = max(1, min(cpu_count // max(target_worker_count, 1), max_cpus_per_trial))
    if cpus_per_trial < 1:
        raise ValueError(f"--cpus-per-trial must be 1 or more, got {cpus_per_trial}")
    if is_local and (cpus_per_trial > cpu_count or gpu_fraction > gpu_count):  # A cluster may still scale up.
        raise ValueError(
            f"a trial requests {cpus_per_trial} CPUs and {gpu_fraction} GPUs, but there are {cpu_count} and "
            f"{gpu_count:g}; lower --cpus-per-trial or --gpus-per-trial"
        )

    device_description = "the CPU"
    if gpu_fraction:
        device_description = f"{gpu_fraction:.2g} of a {gpu.name if gpu else 'GPU'} each"
    final_resources = {"cpu": cpus_per_trial, "gpu": 1.0}
    if not gpu_fraction:
        node_cpu_count = max(node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"])
        final_resources = {"cpu": max(cpus_per_trial, min(node_cpu_count, MAX_FINAL_CPUS)), "gpu": 0}
    return TrialResources(
        final=final_resources,
        per_trial={"cpu": cpus_per_trial, "gpu": gpu_fraction},
        worker_count=max(1, min(cpu_count // cpus_per_trial, max_worker_count)),
        device_description=device_description,
    )
