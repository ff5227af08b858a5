"""Data-parallel training, which is active when the process belongs to a `torch.distributed` process group."""

import os
import socket
from collections.abc import Callable, Iterable
from typing import Any

import psutil
import torch
from torch import Tensor, distributed, multiprocessing

from divnas_tune.utils.temporary_directory import create_scratch_directory


def get_rank() -> int:
    """Return this process's rank in the process group, or 0 outside a group."""
    return distributed.get_rank() if _has_process_group() else 0


def get_world_size() -> int:
    """Return the number of workers in the process group, or 1 outside a group."""
    return distributed.get_world_size() if _has_process_group() else 1


def all_reduce_mean(tensors: Iterable[Tensor | None]) -> None:
    """Overwrite each floating-point tensor in `tensors` with its mean over the workers, in a single all-reduce."""
    world_size = get_world_size()
    if world_size == 1:
        return
    float_tensors = [tensor for tensor in tensors if tensor is not None and tensor.is_floating_point()]
    flat_buffer = torch.cat([tensor.reshape(-1) for tensor in float_tensors]) / world_size
    distributed.all_reduce(flat_buffer)
    flat_means = flat_buffer.split([tensor.numel() for tensor in float_tensors])
    for tensor, flat_mean in zip(float_tensors, flat_means, strict=True):
        tensor.copy_(flat_mean.view(tensor.shape))


def run_data_parallel(
    function: Callable[..., None], world_size: int, device: torch.device, *arguments: Any
) -> None:
    """Call `function(device, *arguments)` in each of `world_size` local processes that form a process group.

    If `device` is a GPU, each worker gets the GPU whose index is its rank. A single worker runs in this process.
    """
    if world_size == 1:
        function(device, *arguments)
        return
    existing_children = set(psutil.Process().children())
    with create_scratch_directory() as scratch_directory:
        worker_arguments = (world_size, str(scratch_directory / "rendezvous"), function, device, arguments)
        try:
            multiprocessing.spawn(_run_worker, worker_arguments, world_size)
        except (multiprocessing.ProcessRaisedException, multiprocessing.ProcessExitedException) as error:
            raise RuntimeError(f"a worker failed: {str(error).strip().splitlines()[-1]}") from error
        except KeyboardInterrupt:
            # The signal may have reached only this process, and the workers must not continue training.
            for process in set(psutil.Process().children()) - existing_children:
                process.kill()
            raise


def _has_process_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _run_worker(
    rank: int,
    world_size: int,
    rendezvous_path: str,
    function: Callable[..., None],
    device: torch.device,
    arguments: tuple[Any, ...],
) -> None:
    """Join the process group and call `function`.

    The rendezvous uses a file and all traffic uses the loopback interface, so nothing listens on the network.
    """
    loopback_interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback_interface, NCCL_SOCKET_IFNAME=loopback_interface)
    torch.set_num_threads(max(1, torch.get_num_threads() // world_size))
    if device.type == "cuda":
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, f"file://{rendezvous_path}", rank=rank, world_size=world_size)
    function(device, *arguments)
    distributed.destroy_process_group()
