"""Taking this process's place among the ranks, at a run's start."""

from contextlib import suppress
from datetime import timedelta

import ignite.distributed as idist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from camshaft.core.state import State
from camshaft.core.wiring import Wiring
from camshaft.distributed.launch import join, launch
from camshaft.distributed.layout import Layout, set_current_layout


def synced_by_user(model: nn.Module) -> bool:
    return any(isinstance(module, DistributedDataParallel | FSDPModule) for module in model.modules())


def _planned(state: State, wiring: Wiring) -> Layout:
    place, options = launch(), dict(wiring.layout_options)
    if options.get("ensemble_size", 1) is None:
        options["ensemble_size"] = max(place.world_size // options.get("tensor_size", 1), 1)
    if options.get("shard_size") == "node":
        options["shard_size"] = max(place.local_size // options.get("tensor_size", 1), 1)
    return Layout(place.rank, place.world_size, device_type=state.device.type, **options)


def foretell_layout(state: State, wiring: Wiring) -> None:
    """So that a Loader's length is right before the run. A handler still to come may mend a bad layout."""
    if wiring.layout_options:
        with suppress(ValueError):
            set_current_layout(_planned(state, wiring))


def take_place(state: State, wiring: Wiring) -> Layout:
    place = launch()
    if place.world_size == 1 or not state.optimizers:  # an evaluator may well run on one rank alone
        return Layout()
    layout = _planned(state, wiring)
    if layout.replicas > 1 and not wiring.synced and not synced_by_user(state.model):
        raise RuntimeError(
            f"{place.world_size} ranks were launched, but nothing keeps their models the same. "
            "Attach GradientSync() or Shard()."
        )
    join(state.device, timedelta(seconds=layout.timeout))
    # Both make groups on first use, which hangs unless all ranks do it together.
    layout.host_group()
    idist.get_world_size()
    set_current_layout(layout)
    return layout
