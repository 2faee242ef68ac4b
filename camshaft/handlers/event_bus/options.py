"""Telling the options that the user chose from those that were left at their defaults."""

import inspect
from collections.abc import Mapping
from inspect import Parameter
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from camshaft import Handler

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def prefixed(prefix: str, options: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{name}": value for name, value in options.items()}


def _arguments(kind: Any) -> dict[str, Any]:
    """The constructor's defaults by argument, with those of a base class to which it passes `**kwargs`."""
    found: dict[str, Any] = {}
    for base in kind.__mro__[:-1]:
        if "__init__" in vars(base):
            _, *parameters = inspect.signature(base.__init__).parameters.values()
            named = [each for each in parameters if each.kind not in _VARIADIC]
            found |= {each.name: each.default for each in named if each.name not in found}
            if len(named) == len(parameters):
                break
    return found


def _defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not Parameter.empty}


def handler_defaults(handler: Handler) -> dict[str, Any]:
    """A first argument, such as that of `Seed(0)`, counts as chosen even if it equals its default."""
    _, *parameters = inspect.signature(type(handler).__init__).parameters.values()
    main = [each.name for each in parameters[:1] if each.kind is Parameter.POSITIONAL_OR_KEYWORD]
    return {name: value for name, value in _defaults(_arguments(type(handler))).items() if name not in main}


def optimizer_defaults(optimizer: Optimizer, logged: Mapping[str, Any]) -> dict[str, Any]:
    """The rate always counts as chosen. `logged` has the optimizer's options as they are reported."""
    arguments = _arguments(type(optimizer))
    defaults = _defaults(arguments)
    # If every argument is kept under its own name, the optimizer itself has set any further option, as AdamW sets
    # decoupled_weight_decay. Otherwise it may be an argument under another name. What a subclass passes on to one of
    # torch's optimizers is compared with that optimizer's default.
    if "lr" in arguments and all(name in optimizer.defaults for name in list(arguments)[1:]):
        base = next((each for each in type(optimizer).__mro__ if each.__module__.startswith("torch.optim.")), object)
        further = {**logged, **_defaults(_arguments(base))}
        defaults |= {name: further.get(name) for name in optimizer.defaults if name not in arguments}
    defaults |= cycled_momentum({**optimizer.param_groups[0], **defaults})
    return {name: value for name, value in defaults.items() if name != "lr"}


def cycled_momentum(group: Mapping[str, Any]) -> dict[str, Any]:
    """The momentum with which OneCycleLR or CyclicLR starts. Its value in mid-cycle is nobody's choice."""
    if "max_momentum" not in group:
        return {}
    if "betas" not in group:
        return {"momentum": group["max_momentum"]}
    return {"betas": (group["max_momentum"], *group["betas"][1:])} if isinstance(group["betas"], tuple | list) else {}


def schedulers_of(handler: Any) -> list[tuple[Any, dict[str, Any]]]:
    """Each scheduler that a handler steps, with those of its options that the handler's settings may lack."""
    offered = handler.offered_schedulers() if hasattr(handler, "offered_schedulers") else []
    return [(scheduler, options | _one_cycle_options(scheduler)) for scheduler, options in offered]


def scheduler_defaults(scheduler: Any) -> dict[str, Any]:
    defaults = _defaults(_arguments(type(scheduler)))
    for index, inner in enumerate(getattr(scheduler, "_schedulers", ())):
        defaults |= prefixed(str(index), scheduler_defaults(inner))
    return defaults


def _one_cycle_options(scheduler: Any) -> dict[str, Any]:
    """OneCycleLR keeps only what follows from these arguments, so they are worked out again."""
    if not isinstance(scheduler, OneCycleLR) or not (phases := vars(scheduler).get("_schedule_phases")):
        return {}
    group = scheduler.optimizer.param_groups[0]
    ratios = {
        "pct_start": (phases[0]["end_step"] + 1, scheduler.total_steps),
        "div_factor": (group.get("max_lr"), group.get("initial_lr")),
        "final_div_factor": (group.get("initial_lr"), group.get("min_lr")),
    }
    options = {name: float(f"{float(a / b):.6g}") for name, (a, b) in ratios.items() if a and b}
    return options | {"anneal_strategy": vars(scheduler).get("_anneal_func_type"), "three_phase": len(phases) == 3}
