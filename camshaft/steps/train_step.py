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
    """The usual step: one forward and one backward pass for each batch, and an update after each window.

    Each batch is weighted by the number of targets in its loss, so accumulation and several ranks give the update
    of one large batch. The step reports `train/loss`, `train/lr`, and `train/<name>` for each term of the loss.

    Every module stays in the mode that you gave it, and a trained block in eval mode draws a warning. So do 16
    skipped updates in a row, and each doubling of that number.

    Args:
        model: The module to train.
        optimizer: An optimizer, or a list of them. Their parameters must belong to the model or the loss module.
            LBFGS must be the only one, and needs a single process.
        loss_fn: `loss_fn(prediction, target)` returns a mean, a `Loss`, or a dict of means, which are summed.
            Leave it out for a model that returns its own loss.
        forward: `forward(model, batch)` returns the prediction and the target. The default calls the model on the
            `x` of `(x, y)`. With no `loss_fn`, the default is `model(**batch)` for a mapping, `model(*batch)`
            for a tuple or a list, and otherwise `model(batch)`.
        counts: `counts(batch)` returns the number of targets, or a dict of those for a dict of means. All batches
            of a window are then read and counted before its first pass, and are held in memory. In training, the
            function gets each batch as the data yields it, before `ToDevice` or a listener changes it.

    Raises:
        TypeError: An argument is of the wrong kind.
        ValueError: The loss is not a mean, a parameter belongs to neither the model nor the loss module, or
            LBFGS is one of several optimizers.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> model = torch.nn.Linear(2, 1)
        >>> step = TrainStep(
        ...     model,
        ...     torch.optim.SGD(model.parameters(), lr=0.1),
        ...     torch.nn.MSELoss(),
        ...     forward=lambda model, batch: (model(batch["inputs"]), batch["observed"]),
        ... )
        >>> state = Engine(step).run([{"inputs": torch.ones(4, 2), "observed": torch.ones(4, 1)}], max_steps=20)
        >>> bool(state.metrics["train/loss"] < 1e-6)
        True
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
        for option, function in (("forward", forward), ("counts", counts)):
            if function is not None and not callable(function):
                raise TypeError(f"{option} must be a function, not {function!r}.")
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
