"""Driving one of torch's learning-rate schedulers."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import Attachment, Score, check_choice, rate_claims, run_of, set_rate, warn


class Schedule(Handler):
    """Step a torch scheduler after each applied update, or `per="epoch"`.

    With `metric`, it is stepped after each validation and given that metric's value, as
    `ReduceLROnPlateau` needs.
    """

    needs = "model"
    shared_state = True
    reported_metrics = ()

    def __init__(
        self, scheduler: Any, *, per: str = "step", metric: str | None = None, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        if not all(hasattr(scheduler, part) for part in ("optimizer", "step", "state_dict")):
            raise TypeError(f"scheduler must be an instance from torch.optim.lr_scheduler, not {scheduler!r}.")
        check_choice("per", per, ("step", "epoch"))
        if isinstance(scheduler, ReduceLROnPlateau) and metric is None:
            raise ValueError("ReduceLROnPlateau needs a metric, as in Schedule(scheduler, metric='valid/loss').")
        if metric is not None and (per != "step" or _is_torch_but_not_plateau(scheduler)):
            raise ValueError("metric= is for a scheduler that takes a score after each validation, and excludes per=.")
        self.scheduler = scheduler
        self.per = per if metric is None else "validation"
        self.metric = metric
        # What it was built with. Loading replaces these too, so a change in the program needs a warning.
        options = inspect.signature(type(scheduler)).parameters.keys() - {"last_epoch"}
        built = {key: value for key, value in vars(scheduler).items() if key in options}
        self._built = {key: value for key, value in built.items() if type(value) in (int, float, str, bool)}
        self._score = None if metric is None else Score(metric)

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), **self._built}

    def on_attach(self, attachment: Attachment) -> None:
        optimizers = attachment.run.state.optimizers
        if self.scheduler.optimizer not in optimizers:
            raise ValueError("The scheduler drives an optimizer that this engine does not step. Build it on that one.")
        attachment.claim(*rate_claims([optimizers.index(self.scheduler.optimizer)], [self.per]))

    @on(Events.STARTED, phase=Phase.PLAN)
    def check(self, engine: Engine) -> None:
        if self._score is not None:
            self._score.check(run_of(engine), self.name)

    @on(Events.OPTIMIZER_STEPPED, phase=Phase.DECIDE)
    def after_step(self, engine: Engine) -> None:
        if self.per == "step":
            self.scheduler.step()

    @on(Events.EPOCH_COMPLETED, phase=Phase.PLAN)
    def after_epoch(self, engine: Engine) -> None:
        if self.per == "epoch":
            self.scheduler.step()

    @on(Events.STARTED | Events.ITERATION_COMPLETED, phase=Phase.DECIDE)
    def after_validation(self, engine: Engine) -> None:
        if self._score is not None and (score := self._score.read(run_of(engine), self.name)) is not None:
            self.scheduler.step(score)

    def state_dict(self) -> dict[str, Any]:
        groups = self.scheduler.optimizer.param_groups
        return {
            "type": type(self.scheduler).__name__,
            "built": self._built,
            "scheduler": _without_functions(self.scheduler.state_dict()),
            "rates": [[float(group["lr"]), float(group.get("initial_lr", 0))] for group in groups],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["type"] != type(self.scheduler).__name__:
            raise ValueError(f"it was saved with a {state['type']}, and now has a {type(self.scheduler).__name__}")
        if changed := [key for key, value in self._built.items() if state["built"].get(key, value) != value]:
            warn(
                f"The scheduler's {', '.join(changed)} changed in the program, but the checkpoint's is used. "
                f"To start the new schedule, pass Checkpoint(..., leave_out=[{self.name!r}])."
            )
        self._built = state["built"]
        self.scheduler.load_state_dict(copy.deepcopy(state["scheduler"]))
        # Where the user has chosen a new base rate, the schedule goes on from the same place, to scale.
        for index, group in enumerate(self.scheduler.optimizer.param_groups[: len(state["rates"])]):
            rate, base = state["rates"][index]
            if base:
                factor = float(group.get("initial_lr", base)) / base
                set_rate(group, rate * factor)
                for scheduler in _nested(self.scheduler):
                    if hasattr(scheduler, "base_lrs"):
                        scheduler.base_lrs[index] = scheduler.base_lrs[index] * factor


def _is_torch_but_not_plateau(scheduler: Any) -> bool:
    return type(scheduler).__module__.startswith("torch.") and not isinstance(scheduler, ReduceLROnPlateau)


def _nested(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _nested(inner)


def _without_functions(state: dict[str, Any]) -> dict[str, Any]:
    """A scheduler's state is its attributes, and a function among them comes back with the code."""
    return {key: value for key, value in state.items() if not callable(value)}
