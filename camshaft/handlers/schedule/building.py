"""Building a scheduler once the run's length is known, and bringing it to where the run stands."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from camshaft.kit import Run, notify, plain_settings

from .driver import Driver, is_scheduler
from .lengths import run_length

Factory = Callable[[Optimizer, int], Any]
Options = list[dict[str, Any]]

_OF_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum")


def is_factory(value: Any) -> bool:
    try:
        inspect.signature(value).bind("optimizer", "total_steps")
    except (TypeError, ValueError):
        return False
    return not isinstance(value, type)  # a scheduler's second argument need not be a length


class Builder:
    """Builds the scheduler of one optimizer anew for each run, so the schedule follows the program."""

    def __init__(self, factory: Factory, optimizer: Optimizer, per: str, metric: str | None) -> None:
        self._factory, self.optimizer, self._per, self._metric = factory, optimizer, per, metric
        self.driver: Driver | None = None
        #: The groups' options as the program gave them, and as the scheduler last left them.
        self._chosen: Options = []
        self._left: Options = []
        self._plan = ""
        #: The state that the next run goes on from, if it resumes.
        self._saved: dict[str, Any] | None = None

    def note_options(self) -> None:
        """Before a checkpoint is restored. An option that the scheduler has not set is the user's choice."""
        self._saved, now = self._saved or self.state_dict(), _options(self.optimizer)
        for chosen, left, group in zip(self._chosen, self._left, now, strict=False):
            chosen |= {key: group[key] for key in chosen if key in group and not _equal(group[key], left.get(key))}
        for group in now[len(self._chosen) :]:
            own = {key: group[key] for key in group if key not in _OF_SCHEDULERS or key in self.optimizer.defaults}
            self._chosen.append(own | {"lr": group.get("initial_lr", group["lr"])})

    def note_end(self) -> None:
        self._left, self._saved = _options(self.optimizer), None

    def build(self, run: Run, name: str) -> Driver:
        saved, self._saved = self._saved if run.state.resumed else None, None
        length = run_length(run, self.optimizer, self._per)
        if length is None and self._metric is None:
            raise ValueError(f"{name} cannot know the run's length, since the data has none. Pass max_steps to run().")
        restored = _options(self.optimizer)
        for chosen, group, rate in zip(self._chosen, restored, saved["chosen"] if saved else (), strict=False):
            # The checkpoint's rate wins over the program's, unless the optimizer was left out of the resume.
            if group["lr"] != chosen["lr"]:
                chosen["lr"] = rate
        self._set_rates([*self._chosen, *restored[len(self._chosen) :]])
        scheduler = self._factory(self.optimizer, length or 1)
        if not is_scheduler(scheduler) or scheduler.optimizer is not self.optimizer:
            raise TypeError(
                f"The function passed to {name} must return a scheduler of the optimizer that it is given, "
                f"not {scheduler!r}."
            )
        driver = self.driver = Driver(scheduler, self._per, self._metric)
        rates = [float(group.get("initial_lr", group["lr"]) or 0) for group in self.optimizer.param_groups]
        # A schedule that follows scores cannot be worked out again, so it goes on whatever its options.
        options = [] if self._metric else [length, rates, plain_settings(driver.settings())]
        self._plan = str([type(scheduler).__name__, *options])
        if saved is not None and saved["plan"] == self._plan:
            self._set_rates(restored, keep_bases=True)
            driver.load_state_dict(saved["driver"], name)
        elif run.state.resumed and self._metric is None:
            _catch_up(driver, run, length or 1)
            if run.state.layout.rank == 0 and not run.state.finished:
                notify(f"{name} has built a new schedule of length {length}, and joins it at step {run.state.step}.")
        return driver

    def _set_rates(self, options: Options, *, keep_bases: bool = False) -> None:
        """Set what schedulers change. The other options stay as the checkpoint or the user has them."""
        for group, own in zip(self.optimizer.param_groups, options, strict=True):
            cycled = ("momentum", "betas") if "max_momentum" in group else ()
            for key in _OF_SCHEDULERS:
                if not keep_bases and key not in self.optimizer.defaults:
                    group.pop(key, None)
            for key in (key for key in ("lr", *cycled) if key in own):
                group[key] = group[key].fill_(own[key]) if isinstance(group[key], Tensor) else own[key]

    def state_dict(self) -> dict[str, Any] | None:
        if self.driver is None:
            return self._saved
        return {"plan": self._plan, "chosen": [each["lr"] for each in self._chosen], "driver": self.driver.state_dict()}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """The run's length is known only later, so the state waits for `build`."""
        self._saved = state


def _catch_up(driver: Driver, run: Run, length: int) -> None:
    state, updates = run.state, run.updates(driver.scheduler.optimizer)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*before `optimizer.step|.*has been overridden")
        for epoch in range(1, min(state.epoch - state.in_epoch, length) + 1) if driver.per == "epoch" else ():
            driver.after_epoch(epoch, updates)
        for update in range(1, min(updates, length) + 1) if driver.per == "step" else ():
            driver.after_update(state.epoch, update)


def _options(optimizer: Optimizer) -> Options:
    return [
        {key: value.item() if _is_number(value) else value for key, value in group.items() if key != "params"}
        for group in optimizer.param_groups
    ]


def _is_number(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() == 1


def _equal(one: Any, other: Any) -> bool:
    return one is other or str(one) == str(other)
