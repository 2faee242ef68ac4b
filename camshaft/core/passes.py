"""Forward and backward passes, as a step asks for them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from camshaft.core.events import Events
from camshaft.data.batches import detach
from camshaft.data.calling import as_pair
from camshaft.losses.absence import unless_empty, without_batch
from camshaft.losses.counting import Counter, guess_count
from camshaft.losses.loss import LossFunction, check_first_result, own_loss
from camshaft.losses.means import Means, Number
from camshaft.losses.reading import Stated, read_loss, stated_counts
from camshaft.losses.watching import Watcher

if TYPE_CHECKING:
    from camshaft.core.controller import Controller
    from camshaft.core.step import Step

Forward = Callable[[Any, Any], tuple[Any, Any]]


class Scored(NamedTuple):
    """The result of a forward pass and its loss, as `Passes.score` returns it.

    Attributes:
        objective: The mean to differentiate.
        count: The number of targets that the mean is over.
        means: The loss, its terms and the values that handlers reported, detached.
        output: What becomes `state.output`, and what metrics are given.

    Examples:
        >>> import torch
        >>> from camshaft.kit import Means, Scored
        >>> scored = Scored(torch.tensor(3.0), count=8, means=Means(), output={})
        >>> scored._replace(objective=scored.objective / 2).objective
        tensor(1.5000)
    """

    objective: Tensor
    count: Number  # type: ignore[assignment]
    means: Means
    output: dict[str, Any]


class Passes:
    """Makes a step's forward and backward passes, and fires their events so that every handler takes part.

    The engine builds this object, and gives it to the methods of a `Step`. `passes.state` is the run's state.

    Args:
        controller: The engine's own bookkeeping.
        training: Whether the passes train, or validate.
        part: Under `Alternate`, the step whose passes these are.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.kit import Passes
        >>> class Mirrored(TrainStep):
        ...     def train_batch(self, passes: Passes, batch):
        ...         for view in (batch, (batch[0].flip(1), batch[1])):
        ...             passes.backward(lambda: passes.score(view, self.forward, self.loss_fn), passes=2)
        >>> model = torch.nn.Linear(4, 1)
        >>> step = Mirrored(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss())
        >>> Engine(step).run([(torch.randn(8, 4), torch.randn(8, 1))]).window.count
        16.0
    """

    def __init__(self, controller: Controller, *, training: bool, part: Step | None = None) -> None:
        self.state, self.training, self._part = controller.state, training, part
        self._of_parts: dict[str, Passes] = {}
        self._controller, self._keeper = controller, controller.keeper
        from_batch = 1 if training or self.state.layout.world_size > 1 else 2
        self._counter = Counter(controller.said, training=training, from_batch=from_batch)
        self._watcher = Watcher(training=training)

    def of(self, name: str) -> Passes:
        """Get the passes of one of several steps that take turns.

        Args:
            name: The step's name in `Step.cycle`.

        Returns:
            Passes that use that step's model and counts.
        """
        if name not in self._of_parts:
            part = dict(self._controller.turns.cycle)[name]
            self._of_parts[name] = Passes(self._controller, training=self.training, part=part)
        return self._of_parts[name]

    def score(self, batch: Any, forward: Forward, loss_fn: LossFunction | None) -> Scored:
        """Make a forward pass, and compute its loss.

        Args:
            batch: The batch.
            forward: `forward(model, batch)` returns the prediction and the target.
            loss_fn: `loss_fn(prediction, target)` returns the loss. With None, the objective is 0.

        Returns:
            The objective, its count, and the values to report.
        """
        state, fire, training, watcher = self.state, self._controller.fire, self.training, self._watcher
        state.batch = batch
        with state.forward_contexts:
            fire(Events.FORWARD_STARTED if training else Events.VALIDATION_FORWARD_STARTED)
            returned = watcher.forward(forward, (self._part or state).model, state.batch, loss_fn)
            state.prediction, state.target = as_pair(returned, state.batch, own_loss=loss_fn is own_loss)
            fire(Events.FORWARD_COMPLETED if training else Events.VALIDATION_FORWARD_COMPLETED)
            output = {"y_pred": detach(state.prediction), "y": detach(state.target), "criterion_kwargs": {}}
            result = None if loss_fn is None else watcher.loss(loss_fn, state.prediction, state.target)
        if loss_fn is None:
            objective, count, means = torch.zeros(()), guess_count(None, state.target, state.batch), Means()
        else:
            objective, count, means = self._read_loss(result, batch, forward, loss_fn)
            output["loss"] = objective.detach()
        if self._keeper.inbox.values:
            self._keeper.move_values(means, count)
        return Scored(objective, count, means, output)

    def _read_loss(self, result: Any, batch: Any, forward: Forward, loss_fn: Any) -> tuple[Tensor, Number, Means]:
        state, step, training, stated = self.state, self._part or self._controller.step, self.training, None
        if step.counts is not None and loss_fn is step.loss_fn and (training or forward is step.forward):
            stated = self._keeper.stated_counts(batch) if training else Stated(stated_counts(step.counts(batch)))
        alone = state.layout.world_size == 1
        if training and state.step < len(self._controller.turns.cycle):
            check_first_result(result)
        self._counter.matters = not state.filler and (not training or not alone or state.window.size > 1)
        loss, means = read_loss(result, self._counter, stated, loss_fn, state.target, state.batch, training=training)
        state.loss, objective, count = loss, loss.value, 0 if state.filler else loss.count
        if isinstance(count, Tensor):
            if not training:
                return objective.detach(), count, means
            self._watcher.count_was_on_the_device()
            return unless_empty(objective, count, state.prediction, loss_fn, state.batch_contexts), count, means
        if not count:
            if alone or not training:
                return torch.zeros_like(objective), 0, Means()
            modules = [module for module in (state.model, loss_fn) if isinstance(module, nn.Module)]
            return without_batch(objective, state.prediction, modules, state.batch_contexts), 0, Means()
        if training and not objective.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "The loss has no gradient. Look for .detach(), .item() or no_grad between the model and the loss, "
                "and check that some parameter has requires_grad."
            )
        return objective if training else objective.detach(), count, means

    def backward(self, score: Callable[[], Scored], *, passes: int = 1) -> None:
        """Call `score()`, and add the gradients of its objective to the window's, weighted by its count.

        Args:
            score: A function that returns a `Scored`, usually by calling `Passes.score`.
            passes: How many times the step calls `backward` for this batch. Give the same number to each call.

        Raises:
            RuntimeError: The step has called `backward` more often than `passes` says.
        """
        controller, keeper, state = self._controller, self._keeper, self.state
        last, count = keeper.count_pass(passes), 0

        def forward() -> Tensor:
            nonlocal count
            state.objective, count, means, state.output = score()  # type: ignore[assignment]
            keeper.window.means.merge(means)
            if controller.listeners.any_for(Events.BACKWARD_STARTED):
                state.objective = state.objective.clone()  # or `+=` would change the reported loss too
                controller.fire(Events.BACKWARD_STARTED)
            if keeper.objectives is not None:
                keeper.objectives.add({"": state.objective.detach()}, count)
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
        """Synchronise, unscale and normalise the gradients now. Call it after the window's last backward pass.

        The later phases of GRADIENTS_READY, such as clipping, wait until `train_batch` has returned.

        Returns:
            False if the update is skipped.

        Raises:
            RuntimeError: The batch is not the window's last.
        """
        if not self.state.window.closes:
            raise RuntimeError("The gradients are complete only on a window's last batch. Check state.window.closes.")
        self._keeper.complete_gradients()
        return not self.state.window.skipped

    def repeat_window(self, train_batch: Callable[[Passes, Any], None]) -> None:
        """Drop the gradients, and train on the window's batches again. The reported loss stays the first one.

        When it is called from `apply_update`, it fires GRADIENTS_READY for the new gradients before it returns.

        Args:
            train_batch: It is called as `train_batch(passes, batch)` for each batch.

        Raises:
            RuntimeError: The step has not set `holds_batches`, or the batch is not the window's last.
        """
        self.window_objective()
        self.complete_gradients()
        self._keeper.repeat(lambda _, batch: train_batch(self, batch))

    def window_objective(self) -> Number:
        """Get the window's objective, as an optimizer with a closure needs it.

        Returns:
            This rank's mean of what was differentiated when the window was last trained on.

        Raises:
            RuntimeError: The step has not set `holds_batches`.
        """
        if self._keeper.objectives is None:
            raise RuntimeError("repeat_window and window_objective need a step that sets holds_batches = True.")
        return self._keeper.objectives.on_device().get("", 0.0)
