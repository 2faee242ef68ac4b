"""Our events around a step function that is not ours."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import torch
from ignite.engine import Engine as IgniteEngine
from torch import Tensor
from torch.optim import Optimizer

from camshaft.core import scoring
from camshaft.core.events import Events, Phase
from camshaft.core.ignite_internals import listen, slots
from camshaft.core.means import Number
from camshaft.core.notices import warn
from camshaft.core.run import Run
from camshaft.core.scoring import Forward, Scored
from camshaft.core.trainee import check_optimizers
from camshaft.core.update import close_window, offer_gradients
from camshaft.data.batches import batch_size

USE_TRAIN_STEP = "trainer = ignite.engine.Engine(camshaft.TrainStep(model, optimizer, loss_fn))"


class ForeignStep:
    """GRADIENTS_READY fires from a hook on each optimizer, with that optimizer's gradients.

    An iteration in which any optimizer steps is one step. With no optimizer, as in an evaluator,
    every iteration is.
    """

    def __init__(self, run: Run) -> None:
        self.run, run.step = run, self
        self.forward: Forward = scoring.unpack_and_call
        self._offered = self._applied = False
        self._norms: list[Tensor] = []
        self._count: Number = 0
        listen(run.engine, Events.ITERATION_STARTED, self._before_batch, Phase.FINISH)
        listen(run.engine, Events.ITERATION_COMPLETED, self._after_batch, Phase.PLACE)

    def _check(self, run: Run) -> None:
        state = run.state
        check_optimizers(state.model, state.optimizers, state.loss_fn)
        for optimizer in state.optimizers if run.active else ():
            state.run_contexts.callback(optimizer.register_step_pre_hook(self._before_update).remove)

    def _evaluate(self, run: Run, forward: Forward | None, loss_fn: Any) -> Iterator[tuple[str, Scored]]:
        yield "", scoring.score(run, forward or self.forward, loss_fn or run.state.loss_fn, training=False)

    def _before_batch(self, engine: IgniteEngine) -> None:
        state, window = self.run.state, self.run.state.window
        self._offered = self._applied = False
        self._norms = []
        self._count = 0 if state.filler else self._count_targets(state.batch)
        window._own_count = window._own_count + self._count
        if window.batches == 1:
            self.run.fire(Events.STEP_STARTED)

    def _count_targets(self, batch: Any) -> Number:
        if isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[1], Tensor):
            return self.run.wiring.counter.count(self.run.state.loss_fn, batch[1], batch)
        return batch_size(batch) or 1

    def _before_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        run, state, window = self.run, self.run.state, self.run.state.window
        if not window.is_open:
            return
        self._refuse_unusable_gradients(optimizer, closure=any(args[1:]) or kwargs.get("closure") is not None)
        window._optimizers, window.skipped, self._offered = [optimizer], None, True
        offer_gradients(run, point=1 + state.optimizers.index(optimizer))
        if "train/grad_norm" in state.metrics:
            self._norms.append(state.metrics["train/grad_norm"])
        if window.skipped:
            window._drop_gradients()  # an optimizer passes over a parameter that has none
        overflow = getattr(optimizer, "found_inf", None)
        if overflow is not None and overflow.item():
            window.skip("the GradScaler found an overflow")
        self._applied = self._applied or not window.skipped

    def _refuse_unusable_gradients(self, optimizer: Optimizer, *, closure: bool) -> None:
        scaled = getattr(optimizer, "grad_scale", None) is not None
        if not scaled and not closure:
            return
        users = [s.label for s in slots(self.run.engine, Events.GRADIENTS_READY) if s.phase in _CHANGING]
        if users:
            state = "are still scaled by a GradScaler" if scaled else "are computed inside a closure"
            raise RuntimeError(
                f"{users[0]} cannot be right here: this optimizer's gradients {state}. Use\n"
                f"    {USE_TRAIN_STEP}\nand attach MixedPrecision('fp16') for loss scaling."
            )

    def _after_batch(self, engine: IgniteEngine) -> None:
        run, state, window = self.run, self.run.state, self.run.state.window
        state.update_contexts.close()
        state.batch_contexts.close()
        window._optimizers = state.optimizers
        window._losses.add(_numbers_in(state.output), self._count)
        if not self._offered:
            run.agree(totals=True)
        if len(self._norms) > 1:
            state.metrics["train/grad_norm"] = torch.linalg.vector_norm(torch.stack(self._norms))
        if self._offered or not state.optimizers:
            close_window(run, applied=self._applied or not state.optimizers)
        elif state.last_in_epoch or state.finished:
            if run.wiring.track_position:
                warn("The optimizer did not step on an epoch's last batch. No checkpoint holds leftover gradients.")
            window.skip("the optimizer did not step")
            close_window(run, applied=False)


_CHANGING = (Phase.SYNC, Phase.UNSCALE, Phase.NORMALIZE, Phase.GUARD, Phase.CLIP)


def _numbers_in(output: Any) -> dict[str, Number]:
    """A number is the loss. Of a mapping, each number goes by its key; of a tuple, the last is the loss."""
    if isinstance(output, tuple) and output:
        output = output[-1]
    named = output if isinstance(output, Mapping) else {"loss": output}
    return {
        str(name): value.detach() if isinstance(value, Tensor) else float(value)
        for name, value in named.items()
        if isinstance(value, Real) or (isinstance(value, Tensor) and value.ndim == 0)
    }
