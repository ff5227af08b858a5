"""Inspects the cluster's GPUs, and checks that a trial's share of a GPU holds its largest possible network."""

from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from divnas_tune.training.memory import GIB, compute_usable_memory, count_trials_per_gpu


class UnusableDeviceError(ValueError):
    """Ray gave a trial a GPU that torch cannot use."""


class GPUInfo(NamedTuple):
    """The total `memory` of a GPU in bytes, and its model `name`."""

    memory: float
    name: str


def find_smallest_gpu() -> GPUInfo | None:
    """Return the cluster's GPU with the least memory, or None while it has no GPU.

    Raises ValueError if torch cannot use the GPUs of some node.
    """
    node_ids = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    # The task requests no GPU, so that it need not wait. Its worker exits, so that no CUDA context remains.
    inspect_node = ray.remote(
        num_cpus=0, max_calls=1, runtime_env={"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}
    )(_find_smallest_local_gpu)
    strategies = [NodeAffinitySchedulingStrategy(node_id, soft=False) for node_id in node_ids]
    node_results: list[Any] = ray.get(
        [inspect_node.options(scheduling_strategy=strategy).remote() for strategy in strategies]
    )
    for node_result in node_results:
        if isinstance(node_result, str):
            raise ValueError(node_result)
    return min(node_results, default=None)


def describe_unusable_gpu(error: ValueError) -> str:
    """Return the message for a GPU that Ray reports, but for which `resolve_device` raised `error`."""
    return f"Ray counts a GPU, but torch {error}; repair that, or give the trials no GPU"


def check_gpu_share(gpu_share: float, gpu: GPUInfo, required_memory: float) -> None:
    """Raise ValueError if the fraction `gpu_share` of `gpu` gives torch fewer than `required_memory` bytes."""
    usable_memory = compute_usable_memory(gpu.memory, gpu_share)
    if required_memory <= usable_memory:
        return
    advice = "lower the batch size, the width or the limit on parameters"
    if trials_per_gpu := count_trials_per_gpu(required_memory, gpu.memory):
        advice = f"give each trial {1 / trials_per_gpu:.4g} of a GPU, or {advice}"
    raise ValueError(
        f"the largest network of this search needs about {required_memory / GIB:.1f} GiB, but {gpu_share:g} of a "
        f"{gpu.name} leaves {usable_memory / GIB:.1f} GiB; {advice}"
    )


def _find_smallest_local_gpu() -> GPUInfo | str:
    """Return this node's GPU with the least memory, or an error message if torch cannot use CUDA."""
    import torch

    from divnas_tune.training.devices import resolve_device

    try:
        resolve_device("cuda")
    except ValueError as error:
        return describe_unusable_gpu(error)
    devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return min(GPUInfo(properties.total_memory, properties.name) for properties in devices)
