"""A resumed run fires EPOCH_STARTED again, as listeners that were written for ignite expect."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from ignite.exceptions import NotComputableError
from torch import Tensor

from camshaft.common.notices import warn
from camshaft.compat.listeners import Listener
from camshaft.core.events import Events
from camshaft.data import randomness

if TYPE_CHECKING:
    from camshaft.core.controller import Controller


@contextmanager
def entering_again(controller: Controller) -> Iterator[None]:
    """Let listeners set up what no checkpoint holds, but undo their changes to saved state, which has them already."""
    listeners, state = controller.listeners.of(Events.EPOCH_STARTED), controller.state
    holders = [each.handler for each in listeners]
    holders += [controller.step, *controller.needs.extra.values()] if listeners else []
    holders = [holder for holder in holders if hasattr(holder, "state_dict")]
    states = [copy.deepcopy(holder.state_dict()) for holder in holders]
    groups = [group for optimizer in state.optimizers for group in optimizer.param_groups]
    options = [{key: (group[key], copy.deepcopy(group[key])) for key in group if key != "params"} for group in groups]
    with randomness.preserved_randomness(state.device):
        yield
    for holder, saved in zip(holders, states, strict=True):
        holder.load_state_dict(saved)
    for group, saved in zip(groups, options, strict=True):
        for key, (original, value) in saved.items():
            group[key] = original if isinstance(original, Tensor) else value
            if isinstance(original, Tensor):  # in place, since the user or a compiled optimizer may hold this tensor
                original.data.copy_(value.data)


def tolerating_empty_metrics(controller: Controller) -> AbstractContextManager[None]:
    """For a run that stopped after an epoch's last batch: ignite's metrics have seen no batch since the resume."""

    @contextmanager
    def around(listener: Listener) -> Iterator[None]:
        try:
            yield
        except NotComputableError:
            if listener.event != Events.EPOCH_COMPLETED:
                raise
            warn(
                "An ignite metric has no value for this epoch, since the run was resumed after the epoch's last "
                "batch. To keep a metric's running total across a resume, pass the metric in Checkpoint's extra."
            )

    return controller.listeners.wrapped(around)
