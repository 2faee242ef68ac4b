"""The length that a scheduler was built for, and the run's in the same unit."""

import inspect
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, OneCycleLR, PolynomialLR, SequentialLR

from camshaft.kit import Run, warn

from .driver import Driver


def run_length(run: Run, optimizer: Optimizer, per: str) -> int | None:
    """The run's epochs for `per="epoch"`, and otherwise the optimizer's updates."""
    return run.total_epochs() if per == "epoch" else run.total_updates(optimizer)


def own_length(scheduler: Any) -> int | None:
    """None for a scheduler that has no end, or that does not tell."""
    if isinstance(scheduler, OneCycleLR):
        return scheduler.total_steps
    if isinstance(scheduler, CosineAnnealingLR):
        return scheduler.T_max
    if isinstance(scheduler, PolynomialLR):
        return scheduler.total_iters
    if isinstance(scheduler, LinearLR):  # one that rises is a warm-up
        return scheduler.total_iters if scheduler.end_factor < scheduler.start_factor else None
    inner = [own_length(each) for each in getattr(scheduler, "_schedulers", ())]
    if isinstance(scheduler, SequentialLR):
        return inner[-1] and inner[-1] + max(vars(scheduler)["_milestones"], default=0)
    if inner:
        return max(filter(None, inner), default=None)
    if hasattr(scheduler, "t_initial") and getattr(scheduler, "cycle_limit", None) == 1:  # timm's
        return int(scheduler.t_initial + (scheduler.warmup_t if getattr(scheduler, "warmup_prefix", False) else 0))
    # transformers' rules are partial functions, and diffusers' are closures.
    rule: Any = next(iter(getattr(scheduler, "lr_lambdas", ())), None)
    values = inspect.getclosurevars(rule).nonlocals if inspect.isfunction(rule) else getattr(rule, "keywords", {})
    length = values.get("num_training_steps")
    return int(length) if isinstance(length, int | float) else None


def warn_of_another_length(run: Run, driver: Driver) -> None:
    scheduler = driver.scheduler
    own, length = own_length(scheduler), run_length(run, scheduler.optimizer, driver.per)
    if own is None or not length or driver.metric is not None or run.state.finished:
        return
    done = run.state.epoch - run.state.in_epoch if driver.per == "epoch" else run.updates(scheduler.optimizer)
    length += getattr(scheduler, "last_epoch", done) - done  # a scheduler may have joined the run on its way
    # With one step fewer, the run's last update has the final rate, which is often what is meant.
    if own == length or (own == length - 1 and not isinstance(scheduler, OneCycleLR)):
        return
    unit = "epochs" if driver.per == "epoch" else "updates"
    in_epochs = driver.per == "step" and own == run_length(run, scheduler.optimizer, "epoch")
    warn(
        f"The {type(scheduler).__name__} is built for {own} {unit}, but the run will step it {length} times. "
        + ("If it counts epochs, pass per='epoch'. " if in_epochs else "")
        + "To build it from the run's length, pass Schedule(lambda optimizer, total_steps: ...)."
    )
