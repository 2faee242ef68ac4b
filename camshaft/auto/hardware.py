"""Detecting the devices, the processes and the memory that a run has."""

import os
import platform
from dataclasses import dataclass
from enum import StrEnum
from importlib.metadata import PackageNotFoundError, version

import torch
import torch.distributed as dist

from camshaft.common.options import check_flags, check_integer, check_positive
from camshaft.common.versions import versions
from camshaft.distributed.devices import available_devices, has_bf16, resolve_device
from camshaft.distributed.launch import launch

GIB = 2**30


class TrainerStrategy(StrEnum):
    """How `AutoTrainer` spreads the model over the processes.

    The three `MULTI_GPU` strategies run on CPU ranks too. `force_strategy` takes a member or its name.

    Attributes:
        SINGLE_CPU: One process on the CPU.
        SINGLE_GPU: One process on one GPU.
        MULTI_GPU_DDP: A whole copy of the model on each rank, with `GradientSync`.
        MULTI_GPU_FSDP_HYBRID: Sharded within each node, and replicated across nodes, with `Shard(hybrid=True)`.
        MULTI_GPU_FSDP_FULL: Sharded over all ranks, with `Shard`.

    Examples:
        >>> import torch
        >>> from camshaft import AutoTrainer, TrainerStrategy
        >>> model = torch.nn.Embedding(10, 10)
        >>> data = [(torch.randint(10, (2, 4)), torch.randint(10, (2, 4)))]
        >>> trainer = AutoTrainer(model, torch.optim.AdamW, data, device="cpu", verbose=False)
        >>> trainer.plan.strategy == TrainerStrategy.SINGLE_CPU
        True
    """

    SINGLE_CPU = "single_cpu"
    SINGLE_GPU = "single_gpu"
    MULTI_GPU_DDP = "multi_gpu_ddp"
    MULTI_GPU_FSDP_HYBRID = "multi_gpu_fsdp_hybrid"
    MULTI_GPU_FSDP_FULL = "multi_gpu_fsdp_full"


@dataclass(frozen=True, kw_only=True)
class DeviceConfig:
    """The hardware that you expect, for the `device` argument of `AutoTrainer`.

    What you leave as None is detected. `AutoTrainer` checks the rest against the machine, and raises if it differs.

    Args:
        num_gpus: The number of GPUs, which must equal the number of processes that were launched. 0 trains on the CPU.
        strategy: The strategy to use, as with `force_strategy`.
        cuda_available: True demands CUDA, and False trains on the CPU.
        gpu_memory_gb: The GiB that each process may use. The plan counts on this in place of the device's memory.

    Raises:
        ValueError: `num_gpus` or `gpu_memory_gb` is out of range.
        TypeError: `cuda_available` is not True, False or None.

    Examples:
        >>> import torch
        >>> from camshaft import AutoTrainer, DeviceConfig
        >>> model = torch.nn.Embedding(10, 10)
        >>> data = [(torch.randint(10, (2, 4)), torch.randint(10, (2, 4)))]
        >>> device = DeviceConfig(cuda_available=False, gpu_memory_gb=2)
        >>> AutoTrainer(model, torch.optim.AdamW, data, device=device, verbose=False).plan.fits
        True
    """

    num_gpus: int | None = None
    strategy: TrainerStrategy | None = None
    cuda_available: bool | None = None
    gpu_memory_gb: float | None = None

    def __post_init__(self) -> None:
        check_integer("num_gpus", self.num_gpus, minimum=0, optional=True)
        check_flags(cuda_available=self.cuda_available)
        if self.gpu_memory_gb is not None:
            check_positive("gpu_memory_gb", self.gpu_memory_gb, infinite=True)


@dataclass(frozen=True)
class Hardware:
    #: "cpu", "cuda" or "mps".
    kind: str
    #: Bytes for each process.
    memory: float
    #: The processes that were launched, in all and on this node.
    processes: int = 1
    local_processes: int = 1
    visible_gpus: int = 0
    bf16: bool = False


def detect(device: str | torch.device | DeviceConfig) -> tuple[torch.device, Hardware]:
    config = device if isinstance(device, DeviceConfig) else DeviceConfig()
    chosen, place = resolve_device(_device_name(device)), launch()
    gpus = torch.cuda.device_count() if chosen.type == "cuda" else 0
    if config.num_gpus and config.num_gpus != place.world_size:
        raise ValueError(
            f"DeviceConfig asks for {config.num_gpus} GPUs, and each needs a process, but the number of processes is "
            f"{place.world_size}. Start the script with: torchrun --nproc-per-node {config.num_gpus}"
        )
    memory = (
        config.gpu_memory_gb * GIB if config.gpu_memory_gb else _memory_of(chosen) / (1 if gpus else place.local_size)
    )
    return chosen, Hardware(chosen.type, memory, place.world_size, place.local_size, gpus, has_bf16(chosen))


def _device_name(device: str | torch.device | DeviceConfig) -> str:
    if isinstance(device, DeviceConfig):
        if device.cuda_available or device.num_gpus:
            return "cuda"
        on_cpu = device.cuda_available is False or device.num_gpus == 0 or device.strategy == TrainerStrategy.SINGLE_CPU
        return "cpu" if on_cpu else "auto"
    name = str(device)
    choices = [*available_devices(), "cpu:auto", *(["cuda:auto"] if torch.cuda.is_available() else [])]
    if name not in choices:
        raise ValueError(f"The device {name!r} is unknown or not available here. Choose one of: {', '.join(choices)}.")
    if name.startswith("cuda:") and name[5:].isdecimal() and launch().local_size > 1:
        raise ValueError(f"With {name!r} all ranks would share one GPU. Use 'cuda', which gives each its own.")
    return name.removesuffix(":auto")


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def doctor() -> str:
    cpu, place = torch.device("cpu"), launch()
    rows = {
        "system": platform.platform(),
        "cpu": f"{os.cpu_count()} cores, {torch.get_num_threads()} torch threads, {_memory_of(cpu) / GIB:.1f} GiB",
    }
    for name in available_devices():
        if name.startswith("cuda:") or name == "mps":
            device = torch.device(name)
            model = torch.cuda.get_device_name(device) if device.type == "cuda" else "Apple GPU"
            rows[name] = f"{model}, {_memory_of(device) / GIB:.1f} GiB, {'bf16' if has_bf16(device) else 'no bf16'}"
    rows["cuda"] = str(torch.version.cuda) if torch.cuda.is_available() else "not available"
    for backend in ("gloo", "nccl"):
        rows[backend] = "available" if dist.is_available() and dist.is_backend_available(backend) else "not available"
    rows["ranks"] = f"this is rank {place.rank} of {place.world_size}"
    rows |= versions()
    for package in ("numpy", "safetensors", "mlflow", "rich", "psutil", "tensorboard", "wandb"):
        try:
            rows[package] = version(package)
        except PackageNotFoundError:
            rows[package] = "not installed"
    return "\n".join(f"{name:12} {value}" for name, value in rows.items())
