"""The usual step."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from camshaft.common.optimizers import needs_closure
from camshaft.core.passes import Forward, Passes
from camshaft.core.step import Step
from camshaft.data.calling import call_with_labels, unpack_and_call
from camshaft.losses.loss import LossFunction, own_loss
from camshaft.steps.closure import check_closure, update_with_closure


class TrainStep(Step):
    """The usual step: one forward and one backward pass a batch.

    Args:
        optimizer: an optimizer or a list of them. LBFGS must be the only one, and needs a single process.
        loss_fn: `loss_fn(prediction, target)` returns a mean, a `Loss`, or a dict of means, which are summed.
            Without it, the model is called with the batch's items as its arguments, and returns its own loss.
        forward: `forward(model, batch)` returns the prediction and the target. The default unpacks `(x, y)`.
        counts: `counts(batch)` returns the number of targets of each mean, by name. A window's batches are
            then read and counted before its first pass.

    >>> import torch
    >>> from camshaft import Engine
    >>> model = nn.Linear(2, 1)
    >>> step = TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), nn.MSELoss())
    >>> Engine(step).run([(torch.ones(4, 2), torch.ones(4, 1))], max_steps=3).step
    3
    """

    loss_fn: LossFunction
    _has_closure = False

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        loss_fn: LossFunction | None = None,
        *,
        forward: Forward | None = None,
        counts: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(model, optimizer, own_loss if loss_fn is None else loss_fn)
        self.forward, self.counts = forward or (call_with_labels if loss_fn is None else unpack_and_call), counts
        if any(map(needs_closure, self.optimizers)):
            check_closure(self.optimizers)
            self._has_closure = self.holds_batches = True

    def train_batch(self, passes: Passes, batch: Any) -> None:
        passes.backward(lambda: passes.score(batch, self.forward, self.loss_fn))

    def apply_update(self, passes: Passes) -> None:
        if self._has_closure:
            update_with_closure(self.optimizers[0], passes, self.train_batch)
            return
        for optimizer in self.optimizers:
            optimizer.step()
