"""Training a forecast model on its own forecasts."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from camshaft import TrainStep
from camshaft.kit import Means, Passes, Scored, check_flags, check_integer, map_tensors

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
        loss_fn: Callable[[Any, Any], Any],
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
        check_flags(through_time=through_time)
        self.advance: Advance = advance or (lambda inputs, prediction, batch, lead: prediction)
        self.leads = None if leads is None else sorted(set(leads))
        self.through_time = through_time
        self.unpack = unpack or _first_two

    def train_batch(self, passes: Passes, batch: Any) -> None:
        rollout = _Rollout(self, passes, batch, self.loss_fn)
        leads = self.leads or range(1, rollout.length + 1)
        if leads[-1] > rollout.length:
            raise ValueError(f"leads goes up to {leads[-1]}, but the batch has targets for {rollout.length}.")
        if self.through_time:
            passes.backward(lambda: _pooled([rollout.score(lead) for lead in leads]))
        else:
            for lead in leads:
                passes.backward(partial(rollout.score, lead), passes=len(leads))
        passes.state.batch = batch

    def evaluate_batch(self, passes: Passes, batch: Any, forward: Any, loss_fn: Any) -> Iterator[tuple[str, Scored]]:
        if forward is not None:  # a set with its own forward function is no rollout
            yield from super().evaluate_batch(passes, batch, forward, loss_fn)
            return
        rollout = _Rollout(self, passes, batch, loss_fn or self.loss_fn)
        for lead in range(1, rollout.length + 1):
            yield f"lead_{lead}", rollout.score(lead)


class _Rollout:
    """One batch's trajectory."""

    def __init__(self, step: RolloutStep, passes: Passes, batch: Any, loss_fn: Any) -> None:
        self.step, self.passes, self.batch, self.loss_fn = step, passes, batch, loss_fn
        targets = step.unpack(batch)[1]
        if not isinstance(targets, Tensor) or targets.ndim < 2 or not targets.shape[1]:
            raise ValueError("RolloutStep needs the targets as one tensor of [batch, leads, ...].")
        self.length = targets.shape[1]
        self._lead = 0
        self._inputs = self._prediction = None

    def score(self, lead: int) -> Scored:
        while self._lead < lead - 1:
            with torch.set_grad_enabled(self.passes.training and self.step.through_time):
                self.passes.score(self.batch, self._forward, None)
        return self.passes.score(self.batch, self._forward, self.loss_fn)

    def _forward(self, model: nn.Module, batch: Any) -> tuple[Any, Tensor]:
        inputs, targets = self.step.unpack(batch)
        if self._lead:
            inputs = self.step.advance(self._inputs, self._prediction, batch, self._lead)
        prediction = model(inputs)
        kept = (inputs, prediction) if self.step.through_time else map_tensors((inputs, prediction), Tensor.detach)
        self._inputs, self._prediction = kept
        self._lead += 1
        return prediction, targets[:, self._lead - 1]


def _first_two(batch: Any) -> tuple[Any, Tensor]:
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise TypeError("RolloutStep takes (inputs, targets, ...). For other batches, pass unpack=.")
    return batch[0], batch[1]


def _pooled(leads: list[Scored]) -> Scored:
    count: Any = sum(lead.count for lead in leads)
    divisor = torch.where(count > 0, count, 1) if isinstance(count, Tensor) else count or 1
    objective: Any = sum(lead.objective * lead.count / divisor for lead in leads)
    means = Means()
    for lead in leads:
        means.merge(lead.means)
    parts = [lead._replace(objective=lead.objective.detach()) for lead in leads]
    return Scored(objective, count, means, {**leads[-1].output, "loss": objective.detach(), "parts": parts})
