"""Taking this process's place among the ranks, at a run's start."""

import os
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

import ignite.distributed as idist
import torch

from camshaft.distributed.launch import join, launch, timed_groups
from camshaft.distributed.layout import Layout, set_current_layout
from camshaft.distributed.network import (
    allow_sockets_for,
    connecting_on_demand,
    environment_with,
    follow_nccls_interface,
)
from camshaft.distributed.roll_call import begin_a_new_list


def _planned(device: torch.device, wanted: Mapping[str, Any]) -> Layout:
    place, options = launch(), {option: value for option, value in wanted.items() if option != "device"}
    if options.get("ensemble_size") == "all":
        options["ensemble_size"] = max(place.world_size // options.get("tensor_size", 1), 1)
    if options.get("shard_size") == "node":
        options["shard_size"] = max(place.local_size // options.get("tensor_size", 1), 1)
    return Layout(place.rank, place.world_size, device_type=device.type, **options)


def foretell_layout(device: torch.device, wanted: Mapping[str, Any]) -> None:
    """Make a Loader's length right before the run. A handler that is still to come may mend a bad layout."""
    with suppress(ValueError):
        set_current_layout(_planned(device, wanted))


def take_place(device: torch.device, wanted: Mapping[str, Any], *, synced: bool) -> Layout:
    """`synced` says that something keeps the replicas of the model equal."""
    place = launch()
    if place.world_size == 1:
        return Layout(device_type=device.type)
    layout = _planned(device, wanted)
    if layout.replicas > 1 and not synced:
        raise RuntimeError(
            f"{place.world_size} ranks were launched, but nothing keeps their models the same. "
            "Attach GradientSync() or Shard(), or a handler of your own that claims Claim.SYNC_GRADIENTS."
        )
    timeout = timedelta(seconds=layout.timeout)
    allow_sockets_for(place.world_size)
    follow_nccls_interface()
    join(device, timeout)
    begin_a_new_list()
    for group in timed_groups():  # an earlier run or evaluation may have made them
        group.set_timeout(timeout)
    # Both make groups on first use, which hangs unless all ranks do it together.
    layout.host()
    # In a SLURM job, ignite would take SLURM_LOCALID for the local rank, although torchrun's ranks share one.
    os.environ["LOCAL_RANK"] = str(place.local_rank)
    with environment_with({"SLURM_JOB_ID": None}), connecting_on_demand():
        idist.get_world_size()
    set_current_layout(layout)
    return layout
