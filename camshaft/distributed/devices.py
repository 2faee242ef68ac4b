"""From the name of a device to the one that this rank uses."""

import os
import re

import torch

from camshaft.distributed.launch import launch


def available_devices() -> list[str]:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    return [
        "auto",
        "cpu",
        *(["cuda", *gpus] if gpus else []),
        *(["mps"] if torch.backends.mps.is_available() else []),
    ]


def resolve_device(device: str | torch.device) -> torch.device:
    """Turn the name of a device into the device that this rank should use.

    Args:
        device: "auto", "cpu", "cuda", "cuda:N" or "mps". "auto" is CUDA if there is a GPU, else MPS if that is
            available and there is only one rank, else the CPU. "cuda" is the GPU of this process's local rank. In
            one process, or where SLURM shows each task only its own GPU, it is the current GPU.

    Returns:
        The device. A CUDA device has its index.

    Raises:
        ValueError: The device is unknown or not available, or this rank has no GPU of its own.

    Examples:
        >>> from camshaft.kit import resolve_device
        >>> resolve_device("cpu")
        device(type='cpu')
    """
    name, choices, place = str(device), available_devices(), launch()
    if name not in choices:
        problem = "is not available here" if re.fullmatch(r"cuda(:\d+)?|mps", name) else "is unknown"
        raise ValueError(f"The device {name!r} {problem}. Choose one of: {', '.join(choices)}.")
    if name == "auto":  # ranks cannot work together on mps
        name = "cuda" if "cuda" in choices else "mps" if "mps" in choices and place.world_size == 1 else "cpu"
    if name != "cuda":
        return torch.device(name)
    gpus = torch.cuda.device_count()
    if place.world_size == 1 or (gpus == 1 and _bound_by_slurm()):
        return torch.device("cuda", torch.cuda.current_device())
    if place.local_rank >= gpus:
        raise ValueError(f"Local rank {place.local_rank} has no GPU of its own: there are {gpus}. Launch fewer ranks.")
    return torch.device("cuda", place.local_rank)


def _bound_by_slurm() -> bool:
    """With --gpus-per-task, each task sees only its own GPU."""
    return "SLURM_PROCID" in os.environ and "LOCAL_WORLD_SIZE" not in os.environ


def has_bf16(device: torch.device) -> bool:
    """Return whether a device is an accelerator with native bfloat16.

    Args:
        device: The device.

    Returns:
        True for a CUDA device of compute capability 8 or more, and for MPS from macOS 14 on. False for a CPU,
        although torch can compute in bfloat16 there.

    Examples:
        >>> import torch
        >>> from camshaft.kit import has_bf16
        >>> has_bf16(torch.device("cpu"))
        False
    """
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8  # older cards only emulate it
    return device.type == "mps" and bool(torch.backends.mps.is_macos_or_newer(14, 0))
