"""Keeping NaN and infinity out of the weights."""

from typing import Any

import torch
from torch import Tensor

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import check_integer, run_of, same_on_all_ranks, warn


class GuardNonFinite(Handler):
    """Raise before non-finite gradients reach the weights, or skip up to `max_skips` such steps in a row.

    A skipped step's changes to buffers, such as BatchNorm's statistics, are undone too. An fp16
    overflow is `MixedPrecision`'s business and does not count.
    """

    needs = "model"
    claims = ("guard against non-finite gradients",)
    shared_state = True
    reported_metrics = ()

    def __init__(self, max_skips: int = 0, *, name: str | None = None) -> None:
        super().__init__(name=name)
        check_integer("max_skips", max_skips, minimum=0)
        self.max_skips = max_skips
        self._skips = 0
        self._buffers: list[tuple[Tensor, Tensor]] = []

    @on(Events.STEP_STARTED, phase=Phase.GUARD)
    def remember_buffers(self, engine: Engine) -> None:
        if self.max_skips:
            self._buffers = [(buffer, buffer.clone()) for buffer in run_of(engine).state.model.buffers()]

    @on(Events.GRADIENTS_READY, phase=Phase.GUARD)
    @same_on_all_ranks
    def guard(self, engine: Engine) -> None:
        state = run_of(engine).state
        if state.window.skipped:
            return
        if state.window.gradient_norm().isfinite():
            self._skips = 0
            return
        self._skips += 1
        problem = f"The gradients of step {state.next_step} (batch {state.iteration}) are not finite"
        if self._skips > self.max_skips:
            raise FloatingPointError(
                f"{problem}, for {self._skips} updates in a row; the weights are unharmed. Attach DetectAnomaly "
                "to find the operation, or raise max_skips to pass over such batches."
            )
        warn(f"{problem}, so the update is skipped.")
        state.window.skip("the gradients are not finite")

    @on(Events.STEP_SKIPPED, phase=Phase.GUARD)
    def restore_buffers(self, engine: Engine) -> None:
        with torch.no_grad():
            for buffer, before in self._buffers:
                buffer.copy_(before)

    def state_dict(self) -> dict[str, Any]:
        return {"skips": self._skips}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._skips = state["skips"]
