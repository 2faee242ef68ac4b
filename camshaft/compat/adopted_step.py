"""Our events around a step function that is not ours."""

from collections import Counter
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from ignite.engine import Engine as IgniteEngine
from torch import Tensor, nn
from torch.optim import Optimizer

from camshaft.common.notices import warn
from camshaft.common.optimizers import parameters_of
from camshaft.core.controller import Controller
from camshaft.core.events import Events, Phase
from camshaft.core.needs import Claim
from camshaft.core.step import Step
from camshaft.data.batches import batch_size
from camshaft.data.calling import unpack_and_call
from camshaft.losses.counting import guess_count
from camshaft.losses.loss import as_it_is_now
from camshaft.losses.means import Number

USE_TRAIN_STEP = "trainer = ignite.engine.Engine(camshaft.TrainStep(model, optimizer, loss_fn))"
_CHANGING = (Phase.SYNC, Phase.UNSCALE, Phase.NORMALIZE, Phase.GUARD, Phase.CLIP)


class AdoptedStep(Step):
    """GRADIENTS_READY fires from a hook on each optimizer, with that optimizer's gradients.

    An iteration in which any optimizer steps is one step. With no optimizer, as in an evaluator,
    every iteration is.
    """

    def __init__(self, controller: Controller) -> None:
        self.model, self.optimizers, self.loss_fn, self.forward = nn.Module(), [], None, unpack_and_call
        self._controller, self._state, self._keeper = controller, controller.state, controller.keeper
        self._offered = self._applied = False
        self._skipped_beforehand: str | None = None
        self._norms: list[Tensor] = []
        self._depths: Counter[Optimizer] = Counter()
        controller.listeners.add(Events.STARTED, self._hook_optimizers, Phase.PLAN)
        controller.listeners.add(Events.ITERATION_STARTED, self._before_batch, Phase.FINISH)
        controller.listeners.add(Events.ITERATION_COMPLETED, self._after_batch, Phase.PLACE)

    def _hook_optimizers(self, engine: IgniteEngine) -> None:
        for optimizer in self.optimizers:
            self._state.run_contexts.callback(optimizer.register_step_pre_hook(self._enter_step).remove)
            self._state.run_contexts.callback(optimizer.register_step_post_hook(self._leave_step).remove)

    def _enter_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """torch calls the hooks again where a subclass's `step` calls `super().step()`. That is still one update."""
        self._depths[optimizer] += 1
        return self._before_update(optimizer, args, kwargs) if self._depths[optimizer] == 1 else None

    def _leave_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._depths[optimizer] -= 1

    def _before_batch(self, engine: IgniteEngine) -> None:
        state, keeper = self._state, self._keeper
        self._offered = self._applied = False
        self._norms = []
        self._depths.clear()  # a step that raised has called no closing hook
        keeper.batch_count = 0 if state.filler else self._count_targets(state.batch)
        keeper.own_count = keeper.own_count + keeper.batch_count
        if state.window.batches == 1:
            self._controller.fire(Events.STEP_STARTED)

    def _count_targets(self, batch: Any) -> Number:
        if isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[1], Tensor):
            return guess_count(self.loss_fn, batch[1], batch)
        return batch_size(batch) or 1

    def _before_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        controller, state, window = self._controller, self._state, self._state.window
        if not window.is_open:
            return None
        self._refuse_unusable_gradients(optimizer, closure=any(args[1:]) or kwargs.get("closure") is not None)
        if self._offered:  # a skip of the previous optimizer's update does not apply to this optimizer
            window.skipped = self._skipped_beforehand
        controller.agree(totals=True, point=len(Phase) + state.optimizers.index(optimizer))
        window.optimizers, self._skipped_beforehand, self._offered = [optimizer], window.skipped, True
        if state.layout.replicas > 1 and Claim.SYNC_GRADIENTS in controller.needs.claims:
            self._keeper.weigh_gradients()
        controller.skips.fire_gradients_ready()
        if "train/grad_norm" in state.metrics:
            self._norms.append(state.metrics["train/grad_norm"])
        if window.skipped:
            self._clear(optimizer)
        overflow = getattr(optimizer, "found_inf", None)
        if overflow is not None and overflow.item():
            window.skipped = window.skipped or "the GradScaler found an overflow"
        self._applied = self._applied or not window.skipped
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if not window.skipped or closure is None:
            return None

        def without_gradients() -> Any:
            loss = closure()
            self._clear(optimizer)
            return loss

        return args[:1], {**kwargs, "closure": without_gradients}

    def _clear(self, optimizer: Optimizer) -> None:
        for parameter in parameters_of([optimizer]):
            parameter.grad = None  # an optimizer passes over a parameter that has none

    def _refuse_unusable_gradients(self, optimizer: Optimizer, *, closure: bool) -> None:
        scaled = getattr(optimizer, "grad_scale", None) is not None
        if not scaled and not closure:
            return
        users = [
            each.label for each in self._controller.listeners.of(Events.GRADIENTS_READY) if each.phase in _CHANGING
        ]
        if users:
            state = "are still scaled by a GradScaler" if scaled else "are computed inside a closure"
            raise RuntimeError(
                f"{users[0]} cannot work with this step function, since the optimizer's gradients {state}. Use\n"
                f"    {USE_TRAIN_STEP}\nand attach MixedPrecision('fp16') for loss scaling."
            )

    def _after_batch(self, engine: IgniteEngine) -> None:
        controller, state, keeper, window = self._controller, self._state, self._keeper, self._state.window
        if not window.is_open:  # the user has fired the event outside a run
            return
        state.update_contexts.close()
        state.batch_contexts.close()
        window.optimizers = state.optimizers
        window.means.add(_numbers_in(state.output), keeper.batch_count)
        if not self._offered:
            controller.agree(totals=True)
        if len(self._norms) > 1:
            state.metrics["train/grad_norm"] = torch.linalg.vector_norm(torch.stack(self._norms))
        if self._offered or not state.optimizers:
            keeper.close(applied=self._applied or not state.optimizers)
        elif state.last_in_epoch or state.finished:
            if "position" in controller.needs.data:
                warn(
                    "The optimizer did not step on an epoch's last batch. Checkpoints do not hold the leftover "
                    "gradients, so a resumed run would lose them. Make the step function update on that batch."
                )
            window.skipped = window.skipped or "the optimizer did not step"
            keeper.close(applied=False)
        else:  # the step function accumulates by itself, so the number of steps cannot be foreseen
            state.total_steps = state.max_steps


def _numbers_in(output: Any) -> dict[str, Number]:
    """A number is the loss. Of a mapping, each number goes by its key; of a tuple, the last is the loss."""
    if isinstance(output, tuple) and output:
        output = output[-1]
    named = output if isinstance(output, Mapping) else {"loss": output}
    return {
        str(name): as_it_is_now(value) if isinstance(value, Tensor) else float(value)
        for name, value in named.items()
        if isinstance(value, Real) or (isinstance(value, Tensor) and value.ndim == 0)
    }
