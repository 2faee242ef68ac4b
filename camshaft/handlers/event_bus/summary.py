"""A run put into plain values: its settings, its metrics and how it ended."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, cast

from torch.nn.parameter import is_lazy

from camshaft import Engine, State
from camshaft.kit import Run, plain_settings, unwrapped, versions

from .options import cycled_momentum, handler_defaults, optimizer_defaults, prefixed, scheduler_defaults, schedulers_of

#: What OneCycleLR and CyclicLR keep in the optimizer's groups.
_CYCLE_OPTIONS = ("max_lr", "min_lr", "base_momentum", "max_momentum")
_SMOOTHING = 0.98
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")


def plain(value: Any) -> Any:
    """Tensors and numpy values as Python numbers or lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def introduction(run: Run, options: Mapping[str, Any]) -> dict[str, Any]:
    state, engine = run.state, cast(Engine, run.engine)
    params = plain_settings({**_settings(run), **options})
    return {
        "run_id": run.id,
        "resumed": state.resumed,
        "rewound_from": run.rewound_from,
        "resumed_from": run.resumed_from,
        "total_steps": state.total_steps,
        "params": params,
        "defaults": _defaults(run, params),
        "tags": {f"version.{name}": number for name, number in versions().items()},
        "summary": _summary(run, params),
        "description": f"```text\n{engine.describe()}\n```",
    }


def _summary(run: Run, params: Mapping[str, Any]) -> str:
    """A sentence or two, in Markdown. It leaves out the run's length, which a resume often changes."""
    optimizers = _listed(type(optimizer).__name__ for optimizer in run.state.optimizers)
    text = f"Trains `{params['model']}`" if optimizers else "Runs a step function"
    if "model.parameters" in params:
        text += f" ({params['model.parameters']:,} parameter{'s' * (params['model.parameters'] != 1)})"
    if optimizers:
        text += f" with {optimizers}"
    device, ranks = params["device"].upper(), params["world_size"]
    text += f" on {ranks} {device} ranks." if ranks > 1 else f" in one {device} process."
    handlers = _listed(handler.name for handler in run.handlers if not hasattr(handler, "sinks"))
    return f"{text} It uses {handlers}." if handlers else text


def _listed(names: Iterable[str]) -> str:
    *most, last = dict.fromkeys(names) or [""]
    return f"{', '.join(most)} and {last}" if most else last


def _defaults(run: Run, params: Mapping[str, Any]) -> dict[str, Any]:
    """The default of each param that has one, so that a sink can show only what the user chose."""
    defaults: dict[str, Any] = {}
    for index, optimizer in enumerate(run.state.optimizers):
        prefix = f"optimizer{index or ''}"
        logged = {name: params.get(f"{prefix}.{name}") for name in optimizer.defaults}
        defaults |= prefixed(prefix, optimizer_defaults(optimizer, logged))
    for handler in run.handlers:
        for index, (scheduler, _) in enumerate(schedulers_of(handler)):
            own = plain_settings(prefixed(f"{handler.name}{index or ''}", scheduler_defaults(scheduler)))
            # A ready-made scheduler's options hold for the whole run. The first release did not log them, so a
            # sink must not take one that is new to it for a change from the default.
            is_fixed = scheduler is getattr(handler, "scheduler", None)
            defaults |= {name: value for name, value in own.items() if not is_fixed or value == params.get(name)}
        defaults |= prefixed(handler.name, handler_defaults(handler))
    # Of two equal values, such as 0 and 0.0, take the one that reads like the param.
    return {
        name: params[name] if params[name] == value else value
        for name, value in plain_settings({name: defaults.get(name) for name in params}).items()
    }


def _settings(run: Run) -> dict[str, Any]:
    state = run.state
    settings: dict[str, Any] = {"world_size": state.layout.world_size, "device": state.device.type}
    settings |= {name: getattr(state, name) for name in ("max_steps", "max_epochs", "max_iters")}
    if state.optimizers:
        settings["model"] = type(unwrapped(state.model)).__name__
        if not any(map(is_lazy, state.model.parameters())):  # a lazy module has no size before its first batch
            settings["model.parameters"] = sum(parameter.numel() for parameter in state.model.parameters())
        settings["loss"] = state.loss_fn
    for handler in run.handlers:
        settings |= prefixed(handler.name, handler.settings())
        for index, (scheduler, options) in enumerate(schedulers_of(handler)):
            settings |= prefixed(f"{handler.name}{index or ''}", {"scheduler": type(scheduler), **options})
    return settings


def optimizer_options(state: State) -> dict[str, Any]:
    """The optimizers' options as they are now, but with the rate that a schedule starts from or peaks at."""
    settings: dict[str, Any] = {}
    for index, optimizer in enumerate(state.optimizers):
        prefix = f"optimizer{index or ''}"
        settings[prefix] = type(optimizer).__name__
        groups = [
            {**group, **cycled_momentum(group), "lr": _chosen_rate(group, optimizer.defaults)}
            for group in optimizer.param_groups
        ]
        for option in (*optimizer.defaults, *_CYCLE_OPTIONS):
            values = [plain(group.get(option)) for group in groups]
            settings[f"{prefix}.{option}"] = values[0] if all(value == values[0] for value in values) else values
    return plain_settings(settings)


def _chosen_rate(group: dict[str, Any], defaults: dict[str, Any]) -> Any:
    if "max_lr" in group and "max_lr" not in defaults:  # OneCycleLR's initial_lr is a fraction of what was chosen
        return group["max_lr"]
    return group.get("initial_lr", group.get("lr"))


def first_update(state: State, introduced: Mapping[str, Any]) -> dict[str, Any]:
    """The params that a start's first update shows. Samples and targets are over all ranks and accumulated batches."""
    params: dict[str, Any] = {}
    if not introduced["resumed"] or introduced["rewound_from"] is not None:  # a branch needs all params of its own
        params = {"effective_batch": round(state.window.samples), "targets_per_step": round(state.window.count)}
    if state.total_steps is None and introduced["total_steps"] is not None:  # the step accumulates by itself
        params["total_steps"] = "unknown"
    return params


def running_average(sums: list[float], loss: float, steps: int) -> float:
    """Add the mean loss of some steps to `sums`, which are a total and its weight, and return the average."""
    if not math.isfinite(loss):  # report it, but keep it out of the sums, which would never recover
        return loss
    (total, weight), kept = sums, _SMOOTHING**steps
    total, weight = sums[:] = [kept * total + (1 - kept) * loss, kept * weight + (1 - kept)]
    return total / weight


def outcome(run: Run, error: BaseException | None, non_finite: str | None = None) -> dict[str, Any]:
    state = run.state
    if error is not None:
        status = "FAILED" if isinstance(error, Exception) else "KILLED"
        # A note may hold the cause, such as the rank that a collective was waiting for.
        lines = [f"{type(error).__name__}: {error}".removesuffix(": "), *getattr(error, "__notes__", ())]
        reason = _URL_CREDENTIALS.sub("", "\n".join(map(str, lines)))
    elif non_finite is not None:
        status, reason = "FAILED", f"the run has diverged: {non_finite} is not finite"
    elif state.finished or state.stop_reason is None:
        status = "FINISHED"
        reason = (state.stop_reason or "early stopping") if state.stopped_early else "the maximum was reached"
    else:
        status, reason = "KILLED", state.stop_reason
    return {"status": status, "reason": reason, "urgent": isinstance(error, KeyboardInterrupt)}
