"""What a handler can know of the run."""

from typing import Any

import torch
from ignite.engine import State as IgniteState
from torch import Tensor, nn
from torch.optim import Optimizer

from camshaft.common.clock import Clock
from camshaft.common.contexts import Contexts
from camshaft.core.window import Inbox, Window
from camshaft.distributed.layout import Layout
from camshaft.losses.loss import Loss, LossFunction


class State(IgniteState):
    """`engine.state`: ignite's counters and metrics, and these."""

    batch: Any
    output: Any

    def __init__(self, **kwargs: Any) -> None:
        self._add_own_attributes()
        super().__init__(**kwargs)

    def _add_own_attributes(self) -> None:
        #: Updates that were applied, and those that were left out.
        self.step = 0
        self.skipped_steps = 0
        self.max_steps: int | None = None
        #: The step at which the run will end, if that can be known.
        self.total_steps: int | None = None
        #: The epoch in which the latest update was applied.
        self.epoch_of_step = 1
        #: Whether an epoch has started and has not yet completed.
        self.in_epoch = False
        #: Whether this is, or was, its epoch's last batch.
        self.last_in_epoch = False
        #: Whether this rank has run out of data, and repeats a batch at zero weight.
        self.filler = False
        #: Whether this run carries on from an earlier one.
        self.resumed = False
        #: Why the run stops, once all ranks agree that it does.
        self.stop_reason: str | None = None
        #: Whether a handler has ended the run for good, with `request_end`.
        self.stopped_early = False

        self.model: nn.Module = nn.Module()
        self.optimizers: list[Optimizer] = []
        self.loss_fn: LossFunction | None = None
        self.device = torch.device("cpu")
        self.layout = Layout()
        self.window = Window(self, Inbox())
        self.clock = Clock()

        #: The current batch's values. They are dropped after it, to free its graph.
        self.prediction: Any = None
        self.target: Any = None
        self.loss: Loss | None = None
        self.objective: Tensor | None = None
        #: The metrics of the validation that was due in this iteration; otherwise empty.
        self.validation: dict[str, Any] = {}

        #: Contexts entered on these stacks are left again even after an exception. They last for
        #: the forward pass and the loss; that and the backward pass; the optimizers' step; a
        #: validation; the whole run.
        self.forward_contexts = Contexts()
        self.batch_contexts = Contexts()
        self.update_contexts = Contexts()
        self.validation_contexts = Contexts()
        self.run_contexts = Contexts()

    @property
    def next_step(self) -> int:
        return self.step + 1

    @property
    def finished(self) -> bool:
        """Whether the run is at its end, as opposed to under way or interrupted."""
        return (
            self.stopped_early
            or (self.max_steps is not None and self.step >= self.max_steps)
            or (self.max_iters is not None and self.iteration >= self.max_iters)
            or (
                self.max_epochs is not None
                and self.epoch - (self.in_epoch and not self.last_in_epoch) >= self.max_epochs
            )
        )
