"""An optimizer's state, by parameter name, to and from a checkpoint."""

from collections.abc import Collection, Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from camshaft.common.notices import warn
from camshaft.storage.reading import Stored, materialize

#: These choose a kernel for the present hardware, and are no part of the training.
_KERNEL_OPTIONS = ("fused", "foreach", "capturable")
_SCHEDULERS_OPTIONS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum")
_NOT_OPTIONS = ("params", "param_names")

Options = list[dict[str, Any]]


def options_of(optimizer: Optimizer) -> Options:
    """Each group's options as the user chose them, so with the rate from before any schedule."""
    groups = [{**group, "lr": group.get("initial_lr", group.get("lr"))} for group in optimizer.param_groups]
    ignored = (*_NOT_OPTIONS, *_KERNEL_OPTIONS, "initial_lr")
    return [
        {
            key: value.tolist() if isinstance(value, Tensor) else value
            for key, value in group.items()
            if key not in ignored
        }
        for group in groups
    ]


def optimizer_state(optimizer: Optimizer, names: Mapping[Tensor, str], chosen: Options) -> dict[str, Any]:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state = _own_state(optimizer, parameters)
    return {
        "type": kind_of(optimizer),
        "chosen": chosen,
        "groups": [
            {**group, "params": [names[parameters[i]] for i in group["params"]]} for group in state["param_groups"]
        ],
        "state": {names[parameters[index]]: values for index, values in state["state"].items() if type(index) is int},
        "other_state": {key: value for key, value in state["state"].items() if type(key) is not int},
        "dtypes": {names[parameter]: parameter.dtype for parameter in parameters},
        "rest": {key: value for key, value in state.items() if key not in ("state", "param_groups")},
    }


def is_split(optimizer: Optimizer) -> bool:
    """Whether each rank holds the state of some parameters only, as in torch's ZeroRedundancyOptimizer."""
    return hasattr(optimizer, "consolidate_state_dict") and hasattr(optimizer, "optim")


def kind_of(optimizer: Any) -> str:
    return type(optimizer).__name__ + (f"({type(optimizer.optim).__name__})" if is_split(optimizer) else "")


def _own_state(optimizer: Any, parameters: list[Tensor]) -> dict[str, Any]:
    if not is_split(optimizer):
        return dict(optimizer.state_dict())
    local = optimizer.optim.state  # its own state_dict gives whatever was last gathered from all ranks
    return Optimizer.state_dict(optimizer) | {"state": {i: local[p] for i, p in enumerate(parameters) if p in local}}


def load_optimizer(
    optimizer: Optimizer,
    saved: dict[str, Any],
    names: Mapping[Tensor, str],
    chosen: Options,
    left_out: Collection[str],
    *,
    schedule: Literal["none", "goes on", "new"],
) -> Options:
    """Returns the choice of options that is in force now."""
    if saved["type"] != kind_of(optimizer):
        raise ValueError(f"it was a {saved['type']}, and is now a {kind_of(optimizer)}")
    own = [sorted(names[parameter] for parameter in group["params"]) for group in optimizer.param_groups]
    if own[: len(saved["groups"])] != [sorted(group["params"]) for group in saved["groups"]]:
        differing = {name for group in own for name in group} ^ {
            n for group in saved["groups"] for n in group["params"]
        }
        raise ValueError(
            f"its parameter groups differ from the saved ones ({', '.join(sorted(differing)[:8]) or 'regrouped'})"
        )
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    index_of = {parameter: index for index, parameter in enumerate(parameters)}
    state = {
        index: {key: _state_value(value, parameter) for key, value in saved["state"][names[parameter]].items()}
        for parameter, index in index_of.items()
        if names[parameter] in saved["state"]
    }
    groups, in_force = materialize(saved["groups"]), materialize(saved["chosen"])
    for index in range(len(groups), len(own)):
        warn(f"The optimizer has a further group, which includes {own[index][0]}. Its state starts afresh.")
        in_force += chosen[index : index + 1] if index == len(in_force) else []
        groups.append(dict(optimizer.param_groups[index]))
    for index, (group, live) in enumerate(zip(groups, optimizer.param_groups, strict=True)):
        group["params"] = [index_of[parameter] for parameter in live["params"]]
        group.update({key: live[key] for key in (*_KERNEL_OPTIONS, "param_names") if key in live})
        if isinstance(live.get("lr"), Tensor):
            group["lr"] = torch.as_tensor(group["lr"]).to(live["lr"])
        if "initial_lr" in group and "initial_lr" not in live and schedule == "none":
            _end_schedule(group, live, left_out)
        afresh = _set_by_schedulers({*group, *live}, optimizer.defaults) if schedule == "new" else []
        if index < min(len(chosen), len(in_force)):
            _reconcile(group, chosen[index], in_force[index], {*left_out, *afresh})
        for key in afresh:
            group.pop(key, None)
            group.update({key: live[key]} if key in live else {})
    optimizer.load_state_dict(
        {**materialize(saved["rest"]), "state": {**materialize(saved["other_state"]), **state}, "param_groups": groups}
    )
    holder: Any = optimizer
    if is_split(optimizer):
        optimizer.state.clear()  # the wrapper's second copy of the state, which it never reads
        holder = holder.optim
    for parameter, index in index_of.items():
        if parameter in holder.state and saved["dtypes"].get(names[parameter]) == parameter.dtype:
            _undo_casts(holder.state[parameter], state.get(index, {}))
    return list(in_force)


def _set_by_schedulers(keys: set[str], defaults: dict[str, Any]) -> list[str]:
    """A scheduler writes its first values into the groups as it is built, and computes the next from those."""
    cycled = ("momentum", "betas") if "max_momentum" in keys else ()
    return ["lr", *cycled, *(key for key in _SCHEDULERS_OPTIONS if key not in defaults)]


def _end_schedule(group: dict[str, Any], live: dict[str, Any], left_out: Collection[str]) -> None:
    if "lr" in left_out:
        group["lr"] = live["lr"]
        del group["initial_lr"]
    elif group["lr"] != live["lr"]:
        warn(
            f"The checkpoint's rate of {group['lr']} came from a schedule that this run lacks, and stays as it is. "
            "To use the program's rate, pass Checkpoint(..., leave_out=['lr'])."
        )


def _state_value(value: Any, parameter: Tensor) -> Any:
    if not isinstance(value, Stored) or value.shape != tuple(parameter.shape) or not parameter.ndim:
        return materialize(value)
    tensor = value.like(parameter)
    if isinstance(tensor, DTensor) or parameter.is_contiguous():
        return tensor
    return torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor)  # fused kernels assume the same strides


def _undo_casts(live: dict[str, Any], saved: dict[str, Any]) -> None:
    """torch casts loaded state to its parameter's dtype, which changes what an optimizer kept in another."""
    for key, value in saved.items():
        if isinstance(value, Tensor) and key != "step" and key in live and live[key].dtype != value.dtype:
            live[key] = value.to(live[key].device)


def _reconcile(
    group: dict[str, Any], chosen: dict[str, Any], before: dict[str, Any], left_out: Collection[str]
) -> None:
    """Where the program's option differs from the saved one, use it only if `leave_out` names the option."""
    for option in [option for option in chosen if option in before and chosen[option] != before[option]]:
        if option not in left_out:
            warn(
                f"The optimizer's {option} is {chosen[option]} in the program, but was {before[option]} for the saved "
                f"run, and the checkpoint's value is used. To change it, "
                f"pass Checkpoint(..., leave_out=[{option!r}])."
            )
            continue
        before[option] = chosen[option]
        for key in ("lr", "initial_lr") if option == "lr" else (option,):
            if key in group:
                old = group[key]
                group[key] = old.new_tensor(chosen[option]) if isinstance(old, Tensor) else chosen[option]
