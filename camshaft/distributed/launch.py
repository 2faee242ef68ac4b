"""Finding the other ranks: torchrun's environment, SLURM's, or the user's own process group."""

import atexit
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from camshaft.distributed.network import explaining_the_interface

T = TypeVar("T")


class Launch(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1


def launch() -> Launch:
    """Return this process's place among the ranks. It starts nothing, and works before a run has begun.

    The place is read from the process group if there is one, and otherwise from the variables of torchrun or SLURM.

    Returns:
        A named tuple of `rank`, `world_size`, `local_rank` and `local_size`. The last two count within this machine.

    Examples:
        >>> from camshaft.kit import launch
        >>> launch()
        Launch(rank=0, world_size=1, local_rank=0, local_size=1)
    """
    found = _from_environment()
    if not joined():
        return found
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if found.world_size == world_size:
        return found._replace(rank=rank)
    # Started by hand, as with multiprocessing.spawn: that is one node.
    return Launch(rank, world_size, int(os.environ.get("LOCAL_RANK", rank)), world_size)


def _from_environment() -> Launch:
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
        local_rank, local_size = int(env.get("LOCAL_RANK", rank)), int(env.get("LOCAL_WORLD_SIZE", size))
        if "SLURM_JOB_ID" in env and local_size * int(env.get("GROUP_WORLD_SIZE", 0)) == size:
            local_rank = rank % local_size  # torchrun's own value, which ignite may have overwritten with SLURM's
        return Launch(rank, size, local_rank, local_size)
    # A batch script sees SLURM_NTASKS as well, though only srun starts that many processes.
    batch_script = env.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in env
    if "SLURM_PROCID" in env and not batch_script:
        size = int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1)))
        nodes = int(env.get("SLURM_STEP_NUM_NODES", env.get("SLURM_NNODES", 1)))
        return Launch(int(env["SLURM_PROCID"]), size, int(env.get("SLURM_LOCALID", 0)), max(size // nodes, 1))
    return Launch()


def joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def join(device: torch.device, timeout: timedelta) -> None:
    """Make the default process group, unless the user has."""
    if joined():
        return
    if device.type not in ("cpu", "cuda"):
        raise RuntimeError(f"Ranks cannot train together on {device.type}. Use ToDevice('cpu') or CUDA.")
    place = launch()
    if "MASTER_ADDR" not in os.environ:
        os.environ["MASTER_ADDR"] = _first_slurm_host()
    if "MASTER_PORT" not in os.environ and "SLURM_JOB_ID" in os.environ:
        os.environ["MASTER_PORT"] = str(15000 + int(os.environ["SLURM_JOB_ID"]) % 15000)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store, _, _ = next(rendezvous("env://", place.rank, place.world_size, timeout=timeout))
    # torchrun's store outlives a restart, and still holds the addresses of the dead attempt.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    with explaining_the_interface():
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=PrefixStore(f"camshaft/{attempt}", store),
            rank=place.rank,
            world_size=place.world_size,
            timeout=timeout,
        )
    timed_groups().append(dist.group.WORLD)
    atexit.register(_leave)


def _first_slurm_host() -> str:
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST")
    if not nodes or not shutil.which("scontrol"):
        raise RuntimeError("The ranks cannot find each other. Set MASTER_ADDR and MASTER_PORT, or use torchrun.")
    return subprocess.check_output(["scontrol", "show", "hostnames", nodes], text=True).split()[0]


def _leave() -> None:
    # After an uncaught exception, a peer may be in a collective that this would wait for.
    if joined() and not hasattr(sys, "last_value"):
        _made.clear()
        dist.destroy_process_group()


_made: dict[tuple[Any, ...], Any] = {}


def timed_groups() -> list[Any]:
    """Return the list of process groups that runs share. Each run gives them its own timeout."""
    return made_once(("timed groups",), list)


def made_once(key: tuple[Any, ...], make: Callable[[], T]) -> T:
    """Groups are sockets and threads, so later runs of this process use the same ones."""
    key = (dist.group.WORLD, *key)
    if key not in _made:
        _made[key] = make()
    return cast(T, _made[key])
