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
    name, choices, place = str(device), available_devices(), launch()
    if name not in choices:
        problem = "is not available here" if re.fullmatch(r"cuda(:\d+)?|mps", name) else "is unknown"
        raise ValueError(f"The device {name!r} {problem}. Choose one of: {', '.join(choices)}.")
    if name == "auto":  # ranks cannot work together on mps
        name = "cuda" if "cuda" in choices else "mps" if "mps" in choices and place.world_size == 1 else "cpu"
    if name != "cuda":
        return torch.device(name)
    gpus = torch.cuda.device_count()
    if place.world_size == 1 or (gpus == 1 and place.local_size > 1 and _bound_by_slurm()):
        return torch.device("cuda", torch.cuda.current_device())
    if place.local_rank >= gpus:
        raise ValueError(f"Local rank {place.local_rank} has no GPU of its own: there are {gpus}. Launch fewer ranks.")
    return torch.device("cuda", place.local_rank)


def _bound_by_slurm() -> bool:
    """With --gpus-per-task, each task sees only its own GPU."""
    return "SLURM_PROCID" in os.environ and "LOCAL_WORLD_SIZE" not in os.environ


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8  # older cards only emulate it
    return device.type == "mps" and bool(torch.backends.mps.is_macos_or_newer(14, 0))
