"""Driving a learning-rate scheduler."""

import copy
import inspect
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import Attachment, Score, check_choice, rate_claims, run_of, set_rate, warn

from .calling import StepCall

#: Where torch's and timm's schedulers keep a rate for each group.
_SCALED = ("base_lrs", "max_lrs", "base_values")


class Schedule(Handler):
    """Step a scheduler after each applied update, or `per="epoch"`.

    With `metric`, it is stepped after each validation and given that metric's value, as
    `ReduceLROnPlateau` needs. A scheduler whose `step` requires the epoch or the step, as timm's
    do, is given the number that have been completed.
    """

    needs = "model"
    shared_state = True
    reported_metrics = ()

    def __init__(
        self, scheduler: Any, *, per: str = "step", metric: str | None = None, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        if not all(hasattr(scheduler, part) for part in ("optimizer", "step", "state_dict", "load_state_dict")):
            raise TypeError(
                "scheduler must be a learning-rate scheduler with optimizer, step, state_dict and load_state_dict, "
                f"such as one from torch.optim.lr_scheduler, not {scheduler!r}."
            )
        check_choice("per", per, ("step", "epoch"))
        self._step = StepCall(scheduler, scored=metric is not None)
        self.scheduler = scheduler
        self.per = per if metric is None else "validation"
        self.metric = metric
        self._check_occasion(per)
        #: For a scheduler that is given the epoch: the score at the end of the current one.
        self._epoch_score: float | None = None
        # What it was built with. Loading replaces these too, so a change in the program needs a warning.
        self._built = _options_of(scheduler)
        self._score = None if metric is None else Score(metric)

    def _check_occasion(self, per: str) -> None:
        kind, step = type(self.scheduler).__name__, self._step
        if self.metric is None and step.needs_score:
            raise ValueError(f"{kind} needs a metric, as in Schedule(scheduler, metric='valid/loss').")
        if self.metric is not None and (per != "step" or not step.takes("score")):
            raise ValueError("metric= is for a scheduler that takes a score after each validation, and excludes per=.")
        # timm's schedulers take both calls, and silently ignore the one for the other unit.
        in_epochs = getattr(self.scheduler, "t_in_epochs", step.takes("epoch"))
        if in_epochs and self.per == "step":
            other = ", or build the scheduler with t_in_epochs=False" if hasattr(self.scheduler, "t_in_epochs") else ""
            raise ValueError(f"This {kind} counts epochs. Pass per='epoch'{other}.")
        if not in_epochs and step.takes("epoch") and self.per != "step":
            raise ValueError(f"This {kind} counts updates, so leave out per= and metric=.")

    def settings(self) -> dict[str, Any]:
        peaks = {"max_lr": self.scheduler.max_lrs} if hasattr(self.scheduler, "max_lrs") else {}
        first_rule = next(iter(getattr(self.scheduler, "lr_lambdas", ())), None)  # transformers' are partial functions
        return {**super().settings(), **peaks, **getattr(first_rule, "keywords", {}), **self._built}

    def on_attach(self, attachment: Attachment) -> None:
        optimizers = attachment.run.state.optimizers
        if self.scheduler.optimizer not in optimizers:
            raise ValueError("The scheduler drives an optimizer that this engine does not step. Build it on that one.")
        occasions = {self.per, "epoch"} if self._step.takes("epoch") and self.metric else {self.per}
        attachment.claim(*rate_claims([optimizers.index(self.scheduler.optimizer)], sorted(occasions)))

    @on(Events.STARTED, phase=Phase.PLAN)
    def check(self, engine: Engine) -> None:
        run = run_of(engine)
        if self._score is None:
            return
        self._score.check(run, self.name)
        if self._step.takes("epoch") and any(when.steps for when in self._score.schedules(run)):
            raise ValueError(
                f"{type(self.scheduler).__name__} takes one score for each epoch, but {self.metric} is measured "
                "within epochs. Validate with when=Every(epochs=1)."
            )

    @on(Events.OPTIMIZER_STEPPED, phase=Phase.DECIDE)
    def after_step(self, engine: Engine) -> None:
        state = run_of(engine).state
        if hasattr(self.scheduler, "step_update"):
            self.scheduler.step_update(state.step)
        elif self.per == "step":
            self._step(epoch=state.epoch, step=state.step)

    @on(Events.EPOCH_COMPLETED, phase=Phase.PLAN)
    def after_epoch(self, engine: Engine) -> None:
        state, score, self._epoch_score = run_of(engine).state, self._epoch_score, None
        if self.per == "epoch" or self._step.takes("epoch"):
            self._step(epoch=state.epoch, step=state.step, score=score)

    @on(Events.STARTED | Events.ITERATION_COMPLETED, phase=Phase.DECIDE)
    def after_validation(self, engine: Engine) -> None:
        if self._score is None or (score := self._score.read(run_of(engine), self.name)) is None:
            return
        state = run_of(engine).state
        if not self._step.takes("epoch"):
            self._step(epoch=state.epoch, step=state.step, score=score)
        elif state.last_in_epoch:
            self._epoch_score = score

    def state_dict(self) -> dict[str, Any]:
        groups, own = self.scheduler.optimizer.param_groups, _without_functions(self.scheduler.state_dict())
        return {
            "type": type(self.scheduler).__name__,
            "built": self._built,
            "scheduler": own,
            "omitted": _omitted_state(self.scheduler, own),
            "epoch_score": self._epoch_score,
            # Adafactor may have no rate.
            "rates": [[float(group["lr"] or 0), float(group.get("initial_lr", 0))] for group in groups],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["type"] != type(self.scheduler).__name__:
            raise ValueError(f"it was saved with a {state['type']}, and now has a {type(self.scheduler).__name__}")
        if len(state["rates"]) < len(self.scheduler.optimizer.param_groups):
            raise ValueError(f"it was saved for {len(state['rates'])} parameter groups, and now has more")
        for key, value in self._built.items():
            if state["built"].get(key, value) != value:
                warn(
                    f"The scheduler's {key} changed in the program from {state['built'][key]} to {value}, but the "
                    f"checkpoint's is used. To start the new schedule, give {self.name} another name=."
                )
        self._built |= state["built"]
        self.scheduler.load_state_dict(copy.deepcopy(state["scheduler"]))
        self._epoch_score = state.get("epoch_score")
        for key, value in copy.deepcopy(state.get("omitted", {})).items():
            if isinstance(inner := getattr(self.scheduler, key, None), LRScheduler):
                inner.load_state_dict(value)
            else:
                setattr(self.scheduler, key, value)
        # Where the user has chosen a new base rate, the schedule goes on from the same place, to scale.
        for index, group in enumerate(self.scheduler.optimizer.param_groups[: len(state["rates"])]):
            rate, base = state["rates"][index]
            if base:
                factor = float(group.get("initial_lr", base)) / base
                set_rate(group, rate * factor)
                for scheduler in _nested(self.scheduler):
                    for bases in filter(None, (getattr(scheduler, key, None) for key in _SCALED)):
                        bases[index] = bases[index] * factor


def _options_of(scheduler: Any, prefix: str = "") -> dict[str, Any]:
    """The arguments that it has kept, with those of the schedulers within it as "<position>.<name>"."""
    options, kept = {}, vars(scheduler)
    for key in inspect.signature(type(scheduler)).parameters:
        value = kept.get(key, kept.get(f"_{key}"))
        value = sorted(value.elements()) if isinstance(value, Counter) else value  # milestones
        items = value if isinstance(value, list | tuple) else [value]
        if key != "last_epoch" and all(type(item) in (int, float, str, bool) for item in items):
            options[prefix + key] = list(value) if items is value else value
    if all(kept.get("base_lrs", ())) and "max_lrs" in kept:  # a CyclicLR's peaks follow a new base rate
        ratios = zip(kept["max_lrs"], kept.get("base_lrs", ()), strict=False)
        options[f"{prefix}max_lr/base_lr"] = [float(f"{peak / base:.9g}") for peak, base in ratios]
    for index, inner in enumerate(getattr(scheduler, "_schedulers", ())):
        options |= {f"{prefix}{index}": type(inner).__name__, **_options_of(inner, f"{prefix}{index}.")}
    return options


def _omitted_state(scheduler: Any, own: dict[str, Any]) -> dict[str, Any]:
    """What a wrapper of a torch scheduler has left out of its state, as timm's plateau does with its patience."""
    rest = {key: value for key, value in vars(scheduler).items() if key not in own}
    inner = {key: _without_functions(each.state_dict()) for key, each in rest.items() if isinstance(each, LRScheduler)}
    numbers = {key: value for key, value in rest.items() if _is_numeric(value)}
    return inner and inner | numbers


def _is_numeric(value: Any) -> bool:
    return all(isinstance(item, int | float | None) for item in (value if isinstance(value, list) else [value]))


def _nested(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _nested(inner)


def _without_functions(state: dict[str, Any]) -> dict[str, Any]:
    """A scheduler's state is its attributes. A function among them comes back with the code, as does a scheduler."""
    return {key: value for key, value in state.items() if not callable(value) and not isinstance(value, LRScheduler)}
