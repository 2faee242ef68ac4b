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
    """Where the run stands and what it works on. This is `engine.state`, and what `engine.run` returns.

    It also has ignite's `epoch`, `iteration`, `epoch_length`, `max_epochs`, `max_iters`, `dataloader` and `times`.

    You may put your own attributes on `engine.state`, under any name. If camshaft uses the name too, you read your
    value back, and the run goes on with its own. The exceptions are the assignments that are meant for the run:
    `prediction`, `target` and `objective` during a pass, and `max_steps` on camshaft's engine.

    Args:
        **kwargs: Attributes to set, as for ignite's `State`.

    Attributes:
        step: The number of updates that were applied.
        skipped_steps: The number of updates that were left out.
        max_steps: The limit on `step`, or None.
        total_steps: The step at which the run will end, or None if that cannot be known.
        epoch_of_step: The epoch in which the latest update was applied.
        in_epoch: Whether an epoch has started and has not yet completed.
        last_in_epoch: Whether the current batch is its epoch's last.
        resumed: Whether this run carries on from an earlier one.
        stop_reason: Why the run stops, once all ranks have agreed on a request to stop.
        stopped_early: Whether `request_end` has ended the run, as early stopping does.
        metrics: The latest values by name. They include `train/loss` (this rank's mean over the last window),
            `train/lr` (the rate that the last update used) and `valid/...`. Where parameter groups have different
            rates, the further ones are `train/lr_1` and so on. Training values may be tensors on the device.
        validation: The metrics of the validation that ran in this iteration. Otherwise it is empty.
        batch: The current batch.
        output: What the step returned. For a `TrainStep`, this is a dict of `y_pred`, `y`, `loss` and
            `criterion_kwargs`, detached, as ignite's metrics expect.
        prediction: The current batch's prediction. Like the next three, it is None after the backward pass.
        target: The current batch's target.
        loss: The current batch's `Loss`, with its count.
        objective: The tensor that the backward pass starts from, before the engine weights it.
        window: The batches of the current update, with the methods that read, scale and skip that update.
        model: The model. Under `Alternate`, an `nn.ModuleDict` of all models.
        optimizers: A list of all optimizers.
        loss_fn: The loss function.
        device: This rank's device.
        layout: This process's place among the ranks, with `rank` and `world_size`.
        filler: Whether this rank has run out of data before the others, and repeats a batch at zero weight.
        clock: The time since `run` was called, as all ranks have agreed on it for `Every(minutes=...)`.
        forward_contexts: An exit stack that is closed after the forward pass and the loss. Call its `enter_context`
            from a listener. All five stacks are closed after an exception too.
        batch_contexts: An exit stack that is closed after the backward pass.
        update_contexts: An exit stack that is closed after the optimizers' step.
        validation_contexts: An exit stack that is closed after a validation.
        run_contexts: An exit stack that is closed after the run.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, State, TrainStep
        >>> model = torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), torch.nn.MSELoss()))
        >>> state: State = engine.run([(torch.ones(8, 4), torch.ones(8, 1))] * 2, max_steps=3)
        >>> state.epoch, state.step, state.finished, state.metrics["train/lr"]
        (2, 3, True, 0.1)
    """

    batch: Any
    output: Any

    def __init__(self, **kwargs: Any) -> None:
        self._add_own_attributes()
        super().__init__(**kwargs)

    def _add_own_attributes(self) -> None:
        self.step = 0
        self.skipped_steps = 0
        self.max_steps: int | None = None
        self.total_steps: int | None = None
        self.epoch_of_step = 1
        self.in_epoch = False
        self.last_in_epoch = False
        self.filler = False
        self.resumed = False
        self.stop_reason: str | None = None
        self.stopped_early = False

        self.model: nn.Module = nn.Module()
        self.optimizers: list[Optimizer] = []
        self.loss_fn: LossFunction | None = None
        self.device = torch.device("cpu")
        self.layout = Layout()
        self.window = Window(self, Inbox())
        self.clock = Clock()

        self.prediction: Any = None
        self.target: Any = None
        self.loss: Loss | None = None
        self.objective: Tensor | None = None
        self.validation: dict[str, Any] = {}

        self.forward_contexts = Contexts()
        self.batch_contexts = Contexts()
        self.update_contexts = Contexts()
        self.validation_contexts = Contexts()
        self.run_contexts = Contexts()

    @property
    def next_step(self) -> int:
        """The number that the next applied update will have."""
        return self.step + 1

    @property
    def finished(self) -> bool:
        """Whether the run has reached a limit or was ended. It is False for a run that was interrupted."""
        return (
            self.stopped_early
            or (self.max_steps is not None and self.step >= self.max_steps)
            or (self.max_iters is not None and self.iteration >= self.max_iters)
            or (
                self.max_epochs is not None
                and self.epoch - (self.in_epoch and not self.last_in_epoch) >= self.max_epochs
            )
        )
