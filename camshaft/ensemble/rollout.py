"""Training a forecast model on its own forecasts."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from camshaft.core import scoring
from camshaft.core.loss import LossFunction
from camshaft.core.means import Number
from camshaft.core.options import check_integer
from camshaft.core.run import Run
from camshaft.core.scoring import Forward, Scored
from camshaft.core.step import TrainStep
from camshaft.data.batches import detach

Advance = Callable[[Any, Any, Any, int], Any]


class RolloutStep(TrainStep):
    """A process function for autoregressive forecasts. One rollout is one batch of the window.

    A batch is `(inputs, targets, ...)`, or whatever `unpack(batch)` turns into that pair. The
    targets are `[batch, leads, ...]`, and lead 1 is `targets[:, 0]`. At each lead the model is
    called on the inputs, and `advance(inputs, prediction, batch, lead)` makes the next inputs from
    that lead's prediction; by default they are the prediction. It sees only this rank's members,
    so each stays its own trajectory.

    The loss is the mean over all targets at `leads`, by default all. The inputs are detached
    between leads, so that memory stays flat, unless `through_time`. Validation reports every lead
    in its targets as `valid/lead_<n>/...`, and their mean as usual.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        loss_fn: LossFunction,
        *,
        advance: Advance | None = None,
        leads: Sequence[int] | None = None,
        through_time: bool = False,
        unpack: Callable[[Any], tuple[Any, Tensor]] | None = None,
    ) -> None:
        super().__init__(model, optimizer, loss_fn)
        if leads is not None and (not isinstance(leads, Sequence) or not leads):
            raise ValueError(f"leads must list the lead times that have a loss, such as [1, 4], not {leads!r}.")
        for lead in leads or ():
            check_integer("Each of leads", lead)
        self.advance: Advance = advance or (lambda inputs, prediction, batch, lead: prediction)
        self.leads = None if leads is None else sorted(set(leads))
        self.through_time = through_time
        self.unpack = unpack or _first_two

    def _learn_from_batch(self, run: Run) -> None:
        rollout = _Rollout(self, run, self.loss_fn, training=True)
        leads = self.leads or range(1, rollout.length + 1)
        if leads[-1] > rollout.length:
            raise ValueError(f"leads goes up to {leads[-1]}, but the batch has targets for {rollout.length}.")
        if self.through_time:
            self._backward(run, lambda: _pooled([rollout.score(lead) for lead in leads]))
        else:
            for lead in leads:
                self._backward(run, partial(rollout.score, lead), passes=len(leads), last=lead == leads[-1])
        run.state.batch = rollout.batch

    def _evaluate(self, run: Run, forward: Forward | None, loss_fn: Any) -> Iterator[tuple[str, Scored]]:
        if forward is not None:  # a set with its own forward function is no rollout
            yield from super()._evaluate(run, forward, loss_fn)
            return
        rollout = _Rollout(self, run, loss_fn or self.loss_fn, training=False)
        for lead in range(1, rollout.length + 1):
            yield f"lead_{lead}", rollout.score(lead)


class _Rollout:
    """One batch's trajectory."""

    def __init__(self, step: RolloutStep, run: Run, loss_fn: Any, *, training: bool) -> None:
        self.step, self.run, self.loss_fn, self.training = step, run, loss_fn, training
        self.batch = run.state.batch
        targets = step.unpack(self.batch)[1]
        if not isinstance(targets, Tensor) or targets.ndim < 2 or not targets.shape[1]:
            raise ValueError("RolloutStep needs the targets as one tensor of [batch, leads, ...].")
        self.length = targets.shape[1]
        self._lead = 0
        self._inputs = self._prediction = None

    def score(self, lead: int) -> Scored:
        while self._lead < lead - 1:
            with torch.set_grad_enabled(self.training and self.step.through_time):
                self._next(None)
        return self._next(self.loss_fn)

    def _next(self, loss_fn: Any) -> Scored:
        self.run.state.batch = self.batch  # listeners get the same batch at every lead, not their own last result
        return scoring.score(self.run, self._forward, loss_fn, training=self.training)

    def _forward(self, model: nn.Module, batch: Any) -> tuple[Any, Tensor]:
        inputs, targets = self.step.unpack(batch)
        if self._lead:
            inputs = self.step.advance(self._inputs, self._prediction, batch, self._lead)
        prediction = model(inputs)
        kept = (inputs, prediction) if self.step.through_time else detach((inputs, prediction))
        self._inputs, self._prediction = kept
        self._lead += 1
        return prediction, targets[:, self._lead - 1]


def _first_two(batch: Any) -> tuple[Any, Tensor]:
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise TypeError("RolloutStep takes (inputs, targets, ...). For other batches, pass unpack=.")
    return batch[0], batch[1]


def _pooled(leads: list[Scored]) -> Scored:
    count: Number = sum(lead.count for lead in leads)
    divisor = torch.where(count > 0, count, 1) if isinstance(count, Tensor) else count or 1

    def mean(values: list[Any]) -> Any:
        return sum(value * lead.count / divisor for value, lead in zip(values, leads, strict=True))

    values = {name: mean([lead.values[name] for lead in leads]) for name in leads[0].values}
    return Scored(mean([lead.objective for lead in leads]), count, values, {**leads[-1].output, "loss": values["loss"]})
