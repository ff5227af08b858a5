"""Selects the device that a training runs on, and queries its capabilities."""

import torch


def get_default_device() -> torch.device:
    """Return the CUDA device if one is available, and the CPU otherwise."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def resolve_device(name: str | torch.device | None) -> torch.device:
    """Return the device called `name`, or the default device if `name` is None.

    Raise `ValueError` with the cause if torch cannot compute on the device.
    """
    try:
        device = torch.device(name or get_default_device())
    except RuntimeError:
        raise ValueError(f"unknown device {name!r}; use cpu, cuda, or a GPU index as in cuda:1") from None
    if device.type not in ("cpu", "cuda"):  # Training needs float64 and seeded generators, which MPS lacks.
        raise ValueError(f"cannot train on {device}: only cpu and cuda devices are supported")
    if device.type == "cuda" and not torch.backends.cuda.is_built():
        raise ValueError(
            f"cannot train on {device}: torch {torch.__version__} is a build without CUDA, as on every Mac"
        )
    try:
        (torch.zeros((), device=device) + 1).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        first_sentence = str(error).strip().splitlines()[0].split(". ")[0]
        raise ValueError(f"cannot train on {device}: {first_sentence}") from error
    return device


def describe_device(device: torch.device) -> str:
    """Return the name of `device`, followed by the product name if it is a GPU."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return str(device)


def has_bfloat16(device: torch.device) -> bool:
    """Return whether `device` supports bfloat16 in hardware. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        with torch.cuda.device(device):  # The query applies to the current GPU.
            return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def get_available_memory(device: torch.device) -> float:
    """Return the bytes that this process can allocate on the GPU `device`.

    This is the smaller of the process's memory limit and the memory that other processes do not hold.
    """
    index = torch.cuda.current_device() if device.index is None else device.index
    free_memory, total_memory = torch.cuda.mem_get_info(index)
    process_limit = torch.cuda.get_per_process_memory_fraction(index) * total_memory
    return min(process_limit, free_memory + torch.cuda.memory_reserved(index))
