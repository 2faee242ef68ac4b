"""One scheduler: when it may be stepped, and its state."""

import copy
import inspect
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from camshaft.kit import set_rate, warn

from .calling import StepCall

#: Where torch's and timm's schedulers keep a rate for each group.
_SCALED = ("base_lrs", "max_lrs", "base_values")


def is_scheduler(value: Any) -> bool:
    return all(hasattr(value, part) for part in ("optimizer", "step", "state_dict", "load_state_dict"))


class Driver:
    """Calls a scheduler as its signature asks. `per` is "step", "epoch" or "validation"."""

    def __init__(self, scheduler: Any, per: str, metric: str | None) -> None:
        self.scheduler, self.per, self.metric = scheduler, per if metric is None else "validation", metric
        self._step = StepCall(scheduler, scored=metric is not None)
        self._check_occasion(per)
        #: For a scheduler that is given the epoch: the score at the end of the current one.
        self._epoch_score: float | None = None
        #: What it was built with. Loading replaces these too, so a change in the program needs a warning.
        self.built = _options_of(scheduler)
        #: The number of updates after which the rate stays as it is.
        self.last_update: float = math.inf

    def _check_occasion(self, per: str) -> None:
        kind, step = type(self.scheduler).__name__, self._step
        if self.metric is None and step.needs_score:
            raise ValueError(f"{kind} needs a metric, as in Schedule(scheduler, metric='valid/loss').")
        if self.metric is not None and (per != "step" or not step.takes("score")):
            raise ValueError(
                "metric= is for a scheduler that takes a score after each validation, such as ReduceLROnPlateau, and "
                f"cannot be combined with per=. Leave out {'per=' if step.takes('score') else 'metric='}."
            )
        # timm's schedulers take both calls, and silently ignore the one for the other unit.
        in_epochs = getattr(self.scheduler, "t_in_epochs", step.takes("epoch"))
        if in_epochs and self.per == "step":
            other = ", or build the scheduler with t_in_epochs=False" if hasattr(self.scheduler, "t_in_epochs") else ""
            raise ValueError(f"This {kind} counts epochs. Pass per='epoch'{other}.")
        if not in_epochs and step.takes("epoch") and self.per != "step":
            raise ValueError(f"This {kind} counts updates, so leave out per= and metric=.")

    @property
    def takes_epoch(self) -> bool:
        return self._step.takes("epoch")

    def settings(self) -> dict[str, Any]:
        peaks = {"max_lr": self.scheduler.max_lrs} if hasattr(self.scheduler, "max_lrs") else {}
        first_rule = next(iter(getattr(self.scheduler, "lr_lambdas", ())), None)  # transformers' are partial functions
        return {**peaks, **getattr(first_rule, "keywords", {}), **self.built}

    def after_update(self, epoch: int, updates: int) -> None:
        if updates >= self.last_update:
            return
        if hasattr(self.scheduler, "step_update"):
            self.scheduler.step_update(updates)
        elif self.per == "step":
            self._step(epoch=epoch, step=updates)

    def after_epoch(self, epoch: int, updates: int) -> None:
        score, self._epoch_score = self._epoch_score, None
        if self.per == "epoch" or self.takes_epoch:
            self._step(epoch=epoch, step=updates, score=score)

    def after_validation(self, epoch: int, updates: int, score: float, *, ends_epoch: bool) -> None:
        if not self.takes_epoch:
            self._step(epoch=epoch, step=updates, score=score)
        elif ends_epoch:
            self._epoch_score = score

    def state_dict(self) -> dict[str, Any]:
        groups, own = self.scheduler.optimizer.param_groups, _without_functions(self.scheduler.state_dict())
        return {
            "type": type(self.scheduler).__name__,
            "built": self.built,
            "scheduler": own,
            "omitted": _omitted_state(self.scheduler, own),
            "epoch_score": self._epoch_score,
            # Adafactor may have no rate.
            "rates": [[float(group["lr"] or 0), float(group.get("initial_lr", 0))] for group in groups],
        }

    def load_state_dict(self, state: dict[str, Any], handler: str) -> None:
        if state["type"] != type(self.scheduler).__name__:
            raise ValueError(f"it was saved with a {state['type']}, and now has a {type(self.scheduler).__name__}")
        if len(state["rates"]) < len(self.scheduler.optimizer.param_groups):
            raise ValueError(f"it was saved for {len(state['rates'])} parameter groups, and now has more")
        for key, value in self.built.items():
            if state["built"].get(key, value) != value:
                warn(
                    f"The scheduler's {key} changed in the program from {state['built'][key]} to {value}, but the "
                    f"checkpoint's is used. To start the new schedule, give {handler} another name=."
                )
        self.built |= state["built"]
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
