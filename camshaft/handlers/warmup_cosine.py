"""The usual learning-rate schedule of language models."""

import math
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import (
    Attachment,
    check_integer,
    check_positive,
    rate_claims,
    run_of,
    same_on_all_ranks,
    set_rate,
    warn,
)

_LONGEST_WARMUP = 5000
_last_rates: WeakKeyDictionary[Optimizer, list[float]] = WeakKeyDictionary()


class WarmupCosine(Handler):
    """Raise the learning rate linearly, and then lower it along a cosine.

    The peak is the rate that each parameter group has in the optimizer. The rate follows from the step alone, so the
    handler saves nothing, and raising a resumed run's limit stretches the schedule.

    Under `Alternate`, each optimizer's schedule counts that optimizer's updates. If another step's skips give it more
    updates than were planned, those keep the last rate.

    Args:
        warmup_steps: The number of updates until the peak. The default is a tenth of the length, from 1 to 5,000.
        total_steps: The schedule's length in updates, with the warm-up. The default is the run's length. If the data
            has no length, give this or the run's `max_steps`. An adopted step function that accumulates needs it too.
        min_lr: The rate of the last step, and of any steps beyond `total_steps`.
        name: The handler's label in messages and params.
        step: Under `Alternate`, the name of the one step whose optimizers are scheduled.

    Raises:
        ValueError: An option is out of range, or the warm-up is longer than `total_steps`. The run raises it at its
            start if the length is unknown, or if `min_lr` is above the optimizer's rate.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, Events, TrainStep
        >>> from camshaft.handlers import WarmupCosine
        >>> model, rates = torch.nn.Linear(4, 1), []
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> engine = Engine(TrainStep(model, optimizer, torch.nn.MSELoss())).attach(WarmupCosine(warmup_steps=2))
        >>> @engine.on(Events.OPTIMIZER_STEPPED)
        ... def note_rate():
        ...     rates.append(optimizer.param_groups[0]["lr"])
        >>> _ = engine.run([(torch.ones(2, 4), torch.ones(2, 1))], max_steps=5)
        >>> [round(rate, 3) for rate in rates]
        [0.05, 0.1, 0.075, 0.025, 0.0]
    """

    needs = "model"
    reported_metrics = ()

    def __init__(
        self,
        warmup_steps: int | None = None,
        total_steps: int | None = None,
        min_lr: float = 0,
        *,
        name: str | None = None,
        step: str | None = None,
    ) -> None:
        super().__init__(name=name or (step and f"WarmupCosine({step})"))
        check_integer("warmup_steps", warmup_steps, minimum=0, optional=True)
        check_integer("total_steps", total_steps, optional=True)
        check_positive("min_lr", min_lr, zero=True)
        if warmup_steps is not None and total_steps is not None and warmup_steps > total_steps:
            raise ValueError(f"warmup_steps ({warmup_steps}) must not exceed total_steps ({total_steps}).")
        self.warmup_steps = warmup_steps
        self.total_steps = total_steps
        self.min_lr = min_lr
        self.step = step
        #: The length of each optimizer's schedule.
        self._totals: dict[Optimizer, int] = {}
        self._planned: int | None = None

    def on_attach(self, attachment: Attachment) -> None:
        self._totals = {optimizer: 0 for step in attachment.aim(self.step).values() for optimizer in step.optimizers}
        attachment.claim(*rate_claims(map(attachment.run.state.optimizers.index, self._totals)))

    @on(Events.STARTED, phase=Phase.PLAN)
    def _plan(self, engine: Engine) -> None:
        run = run_of(engine)
        state = run.state
        if self.step is None:  # `adopt` may have been called again
            self._totals = dict.fromkeys(state.optimizers, 0)
        total = self._planned = self.total_steps or state.total_steps
        if total is None and state.epoch_length == 0:
            return  # the loop has the better message for empty data
        if total is None:
            raise ValueError(
                "WarmupCosine cannot know the run's length, since the data has none. "
                "Pass max_steps to run(), or total_steps to WarmupCosine."
            )
        for optimizer in () if state.resumed else self._totals:  # a rate set by hand for a second stage
            for group, last in zip(optimizer.param_groups, _last_rates.get(optimizer, ()), strict=False):
                if float(group["lr"]) != last and not isinstance(group["lr"], Tensor):
                    group["initial_lr"] = group["lr"]
        peak = max(_peak(group, optimizer) for optimizer in self._totals for group in optimizer.param_groups)
        if self.min_lr > peak:
            raise ValueError(f"min_lr ({self.min_lr}) is above the optimizer's rate ({peak}). Lower min_lr.")
        self._totals = {each: self.total_steps or run.total_updates(each) or 0 for each in self._totals}

    @on(Events.STEP_STARTED, phase=Phase.PLAN)
    def _set_rates(self, engine: Engine) -> None:
        run = run_of(engine)
        for optimizer, total in self._totals.items():
            update = run.updates(optimizer) + 1
            for group in optimizer.param_groups:
                set_rate(group, self._rate(update, total, _peak(group, optimizer)))

    @on(Events.COMPLETED | Events.EXCEPTION_RAISED, phase=Phase.PLAN)
    def _note_rates(self, engine: Engine, error: BaseException | None = None) -> None:
        for optimizer in self._totals:
            _last_rates[optimizer] = [float(group["lr"]) for group in optimizer.param_groups]

    @on(Events.GRADIENTS_READY, phase=Phase.PLAN)
    @same_on_all_ranks
    def _check_length(self, engine: Engine) -> None:
        window = run_of(engine).state.window
        if window.batches > window.size and self.total_steps is None:
            warn(
                "The step function has not updated on every batch, so WarmupCosine's schedule is too long. "
                "If the function accumulates gradients, pass the number of updates to WarmupCosine as total_steps."
            )

    @on(Events.ITERATION_STARTED | Events.COMPLETED, phase=Phase.PLAN)
    def _check_plan(self, engine: Engine) -> None:
        total = run_of(engine).state.total_steps
        if self.total_steps is None and total not in (None, self._planned):
            warn(
                f"The data has changed the run's length to {total} steps, but {self.name} was planned for "
                f"{self._planned}, and keeps that schedule. Pass the true length to {self.name} as total_steps."
            )
            self._planned = total

    def _rate(self, step: int, total: int, peak: float) -> float:
        warmup = min(max(total // 10, 1), _LONGEST_WARMUP) if self.warmup_steps is None else self.warmup_steps
        if step <= warmup:
            return peak * step / warmup
        floor = min(self.min_lr, peak)
        progress = min((step - warmup) / max(total - warmup, 1), 1.0)
        return floor + (peak - floor) * (1 + math.cos(math.pi * progress)) / 2


def _peak(group: dict[str, Any], optimizer: Optimizer) -> float:
    if "initial_lr" not in group:
        rate = group["lr"]
        # A group that is added during the run may share its tensor with another, whose schedule has changed it.
        twins = [each for each in optimizer.param_groups if isinstance(rate, Tensor) and each["lr"] is rate]
        group["initial_lr"] = float(twins[0].get("initial_lr", rate) if twins else rate)
    return float(group["initial_lr"])
