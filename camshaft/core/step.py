"""One batch: forward, backward and, at a window's end, the update."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from ignite.engine import Engine as IgniteEngine
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from camshaft.core import scoring
from camshaft.core.events import Events
from camshaft.core.loss import LossFunction, check_loss_function
from camshaft.core.notices import warn
from camshaft.core.run import Run
from camshaft.core.scoring import Forward, Scored
from camshaft.core.trainee import as_optimizers, check_optimizers, device_of
from camshaft.core.update import close_window, offer_gradients


class TrainStep:
    """The process function that trains `model`. It runs on a stock ignite engine too.

    `forward(model, batch)` returns the prediction and the target; the default unpacks `(x, y)`.
    `loss_fn(prediction, target)` returns a mean, as a tensor or a `Loss`.

    >>> import torch
    >>> from camshaft import Engine
    >>> model = nn.Linear(2, 1)
    >>> step = TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), nn.MSELoss())
    >>> Engine(step).run([(torch.ones(4, 2), torch.ones(4, 1))], max_steps=3).step
    3
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        loss_fn: LossFunction,
        *,
        forward: Forward | None = None,
    ) -> None:
        self.model = model
        self.optimizers = as_optimizers(optimizer)
        self.loss_fn = loss_fn
        self.forward = forward or scoring.unpack_and_call
        check_loss_function(loss_fn)
        check_optimizers(model, self.optimizers, loss_fn)
        if any(isinstance(each, LBFGS) for each in self.optimizers):
            raise ValueError("LBFGS needs a closure, which TrainStep has not. Write the step, and adopt it.")

    def __call__(self, engine: IgniteEngine, batch: Any) -> dict[str, Any]:
        run = self._run_on(engine)
        state, window = run.state, run.state.window
        if window.batches == 1:
            window._drop_gradients()
            run.fire(Events.STEP_STARTED)
        self._learn_from_batch(run)
        if window.closes:
            with state.update_contexts:
                offer_gradients(run)
                for optimizer in () if window.skipped else self.optimizers:
                    optimizer.step()
            close_window(run, applied=not window.skipped)
        output: dict[str, Any] = state.output
        return output

    def _learn_from_batch(self, run: Run) -> None:
        self._backward(run, partial(scoring.score, run, self.forward, self.loss_fn, training=True))

    def _backward(self, run: Run, score: Callable[[], Scored], *, passes: int = 1, last: bool = True) -> None:
        """One forward and backward pass, of `passes` in this batch."""
        state, window, around = run.state, run.state.window, run.wiring.around_pass

        def objective() -> Tensor:
            scored = score()
            state.objective, state.output = scored.objective, scored.output
            window._losses.add(scored.values, scored.count)
            run.fire(Events.BACKWARD_STARTED)
            weight = window._weigh(scored.count, passes)
            return state.objective if type(weight) is int and weight == 1 else state.objective * weight

        with state.batch_contexts:
            weighted = objective() if around is None else around(objective, window.closes and last)
            if window.closes and last:
                run.start_agreeing()
            if weighted.requires_grad:  # a lone rank's batch with no targets has no graph
                weighted.backward()
        run.fire(Events.BACKWARD_COMPLETED)
        state.prediction = state.target = state.loss = state.objective = None

    def _evaluate(self, run: Run, forward: Forward | None, loss_fn: Any) -> Iterator[tuple[str, Scored]]:
        """Score a validation batch. A label other than "" is also reported on its own."""
        yield "", scoring.score(run, forward or self.forward, loss_fn or self.loss_fn, training=False)

    def _bind(self, run: Run) -> None:
        state = run.state
        run.step, state.model, state.loss_fn = self, self.model, self.loss_fn
        state.optimizers = state.window._optimizers = self.optimizers
        state.device = device_of(self.model)

    def _check(self, run: Run) -> None:
        check_optimizers(self.model, self.optimizers, self.loss_fn)
        if run.active and not any(module.training for module in self.model.modules()):
            warn("The whole model is in eval mode, and camshaft leaves it so. Call model.train() if that is a slip.")

    def _run_on(self, engine: IgniteEngine) -> Run:
        run: Run | None = getattr(engine, "_camshaft_run", None)
        if run is None:  # a stock engine with none of our handlers
            self._bind(run := Run(engine))
        if run.step is not self:
            raise TypeError(
                "Give the engine the TrainStep itself, not a function that calls it. Or extend its __call__."
            )
        if not run.active:
            run.state.window.is_open = False
            run.state.window._add_batch(last=True)
        return run
