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
    """The base of process functions that every handler works with. A step runs on a stock ignite engine too.

    Override `train_batch`, and if need be the other two. A step's own `state_dict` is saved with the run.
    """

    #: Whether the window's batches are kept until its update, for `Passes.repeat_window`.
    holds_batches = False
    #: As for `TrainStep`.
    counts: Callable[[Any], Any] | None = None

    def __init__(
        self, model: nn.Module, optimizer: Optimizer | Sequence[Optimizer], loss_fn: LossFunction | None = None
    ) -> None:
        self.model = model
        self.optimizers = as_optimizers(optimizer)
        self.loss_fn = loss_fn
        #: What `evaluate_batch` uses, unless it is given another.
        self.forward: Forward = unpack_and_call
        if loss_fn is not None:
            check_loss_function(loss_fn)
        check_optimizers(model, self.optimizers, loss_fn)

    @property
    def cycle(self) -> Sequence[tuple[str, "Step"]]:
        """The named steps that get the windows, one window each and round and round. By default that is this one."""
        return [("", self)]

    def __call__(self, engine: IgniteEngine, batch: Any) -> dict[str, Any]:
        controller = controller_of(engine, self)
        if controller.step is not self:
            raise TypeError("Give the engine the step itself, not a function that calls it. Or extend its __call__.")
        if not controller.active:  # a stock engine with none of our handlers
            controller.modes.start_training(self.optimizers)
            controller.keeper.window.is_open = False
            controller.keeper.add_batch(last=True)
        controller.state.batch = batch
        controller.keeper.process()
        output: dict[str, Any] = controller.state.output
        return output

    def train_batch(self, passes: Passes, batch: Any) -> None:
        """Add the batch's gradients to the window, through `passes.backward`."""
        raise NotImplementedError(f"{type(self).__name__} must define train_batch(passes, batch).")

    def evaluate_batch(
        self, passes: Passes, batch: Any, forward: Forward | None, loss_fn: LossFunction | None
    ) -> Iterable[tuple[str, Scored]]:
        """Score a validation batch, and yield each result with a label. A label other than "" is also reported alone.

        A result labelled "a/b" counts towards "a" instead of towards the whole.
        `forward` and `loss_fn` are None unless this set of data has its own.
        """
        yield "", passes.score(batch, forward or self.forward, loss_fn or self.loss_fn)

    def apply_update(self, passes: Passes) -> None:
        """Change the weights. It is called after GRADIENTS_READY, and never for a skipped window."""
        for optimizer in self.optimizers:
            optimizer.step()
