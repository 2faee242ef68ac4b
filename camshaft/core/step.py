"""What is done with a batch, and how the update is made."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ignite.engine import Engine as IgniteEngine
from torch import nn
from torch.optim import Optimizer

from camshaft.common.optimizers import as_optimizers, check_optimizers
from camshaft.core.controller import controller_of
from camshaft.core.passes import Forward, Passes, Scored
from camshaft.data.calling import unpack_and_call
from camshaft.losses.loss import LossFunction, check_loss_function


class Step:
    """The base class of steps. A step says what is done with a batch, and how the update is made.

    Every handler works with a subclass, on camshaft's engine and on ignite's. Override `train_batch`, and if need be
    `evaluate_batch` and `apply_update`. If the step has `state_dict` and `load_state_dict`, checkpoints include it.

    Args:
        model: The module to train.
        optimizer: An optimizer, or a list of them. Their parameters must belong to the model or the loss module.
        loss_fn: `loss_fn(prediction, target)` returns a mean.

    Attributes:
        holds_batches: Set it to True to keep each window's batches until its update, for `Passes.repeat_window`.
        forward: The forward function of `evaluate_batch`. The default calls the model on the `x` of `(x, y)`.
        counts: None, or a function like the `counts` of `TrainStep`.

    Raises:
        TypeError: An argument is of the wrong kind.
        ValueError: The loss is not a mean, or a parameter belongs to neither the model nor the loss module.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, Step
        >>> class Denoise(Step):
        ...     def train_batch(self, passes, batch):
        ...         pair = batch + torch.randn_like(batch), batch
        ...         passes.backward(lambda: passes.score(pair, self.forward, self.loss_fn))
        >>> model = torch.nn.Linear(4, 4)
        >>> step = Denoise(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss())
        >>> Engine(step).run([torch.randn(8, 4)] * 3).step
        3
    """

    holds_batches = False
    counts: Callable[[Any], Any] | None = None

    def __init__(
        self, model: nn.Module, optimizer: Optimizer | Sequence[Optimizer], loss_fn: LossFunction | None = None
    ) -> None:
        self.model = model
        self.optimizers = as_optimizers(optimizer)
        self.loss_fn = loss_fn
        self.forward: Forward = unpack_and_call
        if loss_fn is not None:
            check_loss_function(loss_fn)
        check_optimizers(model, self.optimizers, loss_fn)

    @property
    def cycle(self) -> Sequence[tuple[str, "Step"]]:
        """The `(name, step)` pairs that take turns, with one window each. By default it is this step alone."""
        return [("", self)]

    def __call__(self, engine: IgniteEngine, batch: Any) -> dict[str, Any]:
        controller = controller_of(engine, self)
        if controller.step is not self:
            raise TypeError(
                "Give the engine the step itself, not a function that calls it. To run code around each batch, "
                "listen to an event, or subclass the step and extend its __call__."
            )
        if not controller.active:  # a stock engine with none of our handlers
            controller.modes.start_training(self.optimizers)
            controller.keeper.window.is_open = False
            controller.keeper.add_batch(last=True)
        controller.state.batch = batch
        controller.keeper.process()
        output: dict[str, Any] = controller.state.output
        return output

    def train_batch(self, passes: Passes, batch: Any) -> None:
        """Add a batch's gradients to the window, by calling `passes.backward`.

        Args:
            passes: What makes the forward and backward passes.
            batch: The batch.
        """
        raise NotImplementedError(f"{type(self).__name__} must define train_batch(passes, batch).")

    def evaluate_batch(
        self, passes: Passes, batch: Any, forward: Forward | None, loss_fn: LossFunction | None
    ) -> Iterable[tuple[str, Scored]]:
        """Score a validation batch.

        Args:
            passes: What makes the forward passes.
            batch: The batch.
            forward: The validation set's own forward function, or None.
            loss_fn: The validation set's own loss function, or None.

        Yields:
            `(label, scored)` pairs. A result whose label is not "" is also reported on its own, under that label.
            A result labelled "a/b" counts towards "a" instead of towards the whole set.
        """
        yield "", passes.score(batch, forward or self.forward, loss_fn or self.loss_fn)

    def apply_update(self, passes: Passes) -> None:
        """Change the weights, by default with each optimizer's `step()`. A skipped window never gets here.

        Args:
            passes: What can repeat the window's passes.
        """
        for optimizer in self.optimizers:
            optimizer.step()
