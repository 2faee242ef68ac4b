"""Forward and backward passes, as a step asks for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from camshaft.core.events import Events
from camshaft.data.batches import detach
from camshaft.losses.counting import count_targets
from camshaft.losses.empty import without_empty_means
from camshaft.losses.loss import Loss, LossFunction, check_first_result, on_host, scalar
from camshaft.losses.means import Means, Number

if TYPE_CHECKING:
    from camshaft.core.controller import Controller

Forward = Callable[[Any, Any], tuple[Any, Any]]
_SEQUENCES = (tuple, list)


class Scored(NamedTuple):
    """The result of a forward pass and its loss."""

    #: The mean to differentiate, and the number of targets that it is over.
    objective: Tensor
    count: Number  # type: ignore[assignment]
    #: The loss, its terms and the values that handlers reported, detached.
    means: Means
    #: What becomes `state.output`, and what metrics are given.
    output: dict[str, Any]


def unpack_and_call(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, _SEQUENCES) or len(batch) != 2:
        found = type(batch).__name__
        if isinstance(batch, Mapping | tuple | list):
            found += f" with keys {list(batch)}" if isinstance(batch, Mapping) else f" of {len(batch)}"
        raise TypeError(
            f"The default forward unpacks a batch as (x, y), but this one is a {found}. "
            "Pass forward=lambda model, batch: (prediction, target)."
        )
    return model(batch[0]), batch[1]


class Passes:
    """What a `Step` works through. It fires the events, so that every handler takes part in the step's passes."""

    def __init__(self, controller: Controller, *, training: bool) -> None:
        self.state, self.training = controller.state, training
        self._controller, self._keeper = controller, controller.keeper

    def score(self, batch: Any, forward: Forward, loss_fn: LossFunction | None) -> Scored:
        """Run `forward(model, batch)` and `loss_fn(prediction, target)`. With no `loss_fn`, the objective is 0."""
        state, fire, training, means = self.state, self._controller.fire, self.training, Means()
        state.batch = batch
        with state.forward_contexts:
            fire(Events.FORWARD_STARTED if training else Events.VALIDATION_FORWARD_STARTED)
            pair = forward(state.model, state.batch)
            if not isinstance(pair, _SEQUENCES) or len(pair) != 2:
                raise TypeError(f"forward must return (prediction, target), not a {type(pair).__name__}.")
            state.prediction, state.target = pair
            fire(Events.FORWARD_COMPLETED if training else Events.VALIDATION_FORWARD_COMPLETED)
            output = {"y_pred": detach(state.prediction), "y": detach(state.target), "criterion_kwargs": {}}
            result = None if loss_fn is None else loss_fn(state.prediction, state.target)
        if loss_fn is None:
            objective, count = torch.zeros(()), count_targets(None, state.target, state.batch)
        else:
            objective, count, values = self._read_loss(loss_fn, result)
            output["loss"] = values["loss"]
            means.add(values, count)
        if self._keeper.inbox.values:
            self._keeper.move_values(means, count)
        return Scored(objective, count, means, output)

    def _read_loss(self, loss_fn: LossFunction, result: Any) -> tuple[Tensor, Number, dict[str, Any]]:
        state = self.state
        if self.training and state.step == 0:
            check_first_result(loss_fn, result)
        loss = state.loss = result if isinstance(result, Loss) else Loss(result)
        objective = loss.value = scalar(loss.value, "The loss")
        loss.count = count_targets(loss_fn, state.target, state.batch) if loss.count is None else on_host(loss.count)
        count = 0 if state.filler else loss.count
        values: dict[str, Any] = {"loss": objective.detach()}
        for name, term in loss.terms.items():
            values[name] = scalar(term, f"The term {name!r}").detach() if isinstance(term, Tensor) else term
        if isinstance(count, Tensor) or not count:
            alone = state.layout.world_size == 1
            objective, values = without_empty_means(
                objective, values, count, state.prediction, state.loss_fn, state.batch_contexts, alone=alone
            )
        elif self.training and not objective.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "The loss has no gradient. Look for .detach(), .item() or no_grad between the model and the loss, "
                "and check that some parameter has requires_grad."
            )
        return objective, count, values

    def backward(self, score: Callable[[], Scored], *, passes: int = 1) -> None:
        """Call `score()`, and add its gradients to the window's. `passes` is how many such calls this batch gets."""
        controller, keeper, state = self._controller, self._keeper, self.state
        last, count = keeper.count_pass(passes), 0

        def forward() -> Tensor:
            nonlocal count
            state.objective, count, means, state.output = score()  # type: ignore[assignment]
            keeper.window.means.merge(means)
            controller.fire(Events.BACKWARD_STARTED)
            weight = keeper.weigh(count, passes)
            return state.objective if type(weight) is int and weight == 1 else state.objective * weight

        wrapped: Callable[[], Tensor] = forward
        for _, wrapper in reversed(controller.needs.wrappers):
            wrapped = partial(wrapper, wrapped, last)
        with state.batch_contexts:
            weighted = wrapped()
            if last:
                controller.start_agreeing()
            if weighted.requires_grad:  # a lone rank's batch with no targets has no graph
                weighted.backward()
        controller.fire(Events.BACKWARD_COMPLETED)
        if keeper.inbox.values:
            keeper.move_values(keeper.window.means, count)
        state.prediction = state.target = state.loss = state.objective = None

    def complete_gradients(self) -> bool:
        """After the window's last pass: sync, unscale and normalise the gradients now. False means a skipped update."""
        if not self.state.window.closes:
            raise RuntimeError("The gradients are complete only on a window's last batch. Check state.window.closes.")
        self._keeper.complete_gradients()
        return not self.state.window.skipped

    def repeat_window(self, train_batch: Callable[[Passes, Any], None]) -> None:
        """After `complete_gradients`: drop the gradients, and call `train_batch` on each of the window's batches."""
        if not self._controller.step.holds_batches:
            raise RuntimeError("repeat_window needs the window's batches. Set holds_batches = True on the step.")
        self.complete_gradients()
        self._keeper.repeat(train_batch)
