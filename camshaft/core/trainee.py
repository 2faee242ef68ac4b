"""The model and optimizers of a run, and the checks that they belong together."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from camshaft.core.state import State


def as_optimizers(optimizer: Optimizer | Sequence[Optimizer]) -> list[Optimizer]:
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise TypeError(f"optimizer must be a torch optimizer or a list of them, not {optimizer!r}.")
    return optimizers  # type: ignore[return-value]


def unwrapped(model: nn.Module) -> nn.Module:
    """The user's own module, inside any DDP or torch.compile wrapper."""
    while True:
        if isinstance(model, DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def plain_key(key: str) -> str:
    """A state key without what torch.compile adds for a compiled part."""
    return key.replace("_orig_mod.", "")


def modules_of(state: State) -> list[nn.Module]:
    return [state.model, state.loss_fn] if isinstance(state.loss_fn, nn.Module) else [state.model]


def named_parameters(model: nn.Module, loss_fn: Any) -> dict[str, nn.Parameter]:
    """The model's parameters and the loss module's, each once."""
    named = {plain_key(name): parameter for name, parameter in unwrapped(model).named_parameters()}
    if isinstance(loss_fn, nn.Module):
        known = set(named.values())
        named |= {f"<loss>.{name}": each for name, each in loss_fn.named_parameters() if each not in known}
    return named


def check_optimizers(model: Any, optimizers: list[Optimizer], loss_fn: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    known = set(named_parameters(model, loss_fn).values())
    held = [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
    strangers = [parameter for parameter in held if parameter not in known]
    if strangers:
        raise ValueError(
            f"{len(strangers)} of the optimizer's {len(held)} parameters (the first has shape "
            f"{tuple(strangers[0].shape)}) belong to neither the model nor the loss module. Build the optimizer "
            "from this model after its last change, and register any other parameter on one of the two."
        )


def device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), torch.device("cpu"))


def callable_parts(model: nn.Module) -> list[nn.Module]:
    """The model, or the several models that `adopt` put in one container."""
    return list(model.children()) if type(model) in (nn.ModuleDict, nn.ModuleList) else [model]


def rate_claims(optimizers: Iterable[int], occasions: Iterable[str] = ("step", "epoch", "validation")) -> list[str]:
    return [f"set the rate of optimizer {index} after each {when}" for when in occasions for index in optimizers]


def set_rate(group: dict[str, Any], rate: float) -> None:
    if isinstance(group["lr"], torch.Tensor):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


def learning_rates(optimizers: list[Optimizer]) -> dict[str, Any]:
    """`train/lr` is the first group's; another group is named only where its rate differs."""
    rates = [group.get("lr") for optimizer in optimizers for group in optimizer.param_groups]
    if len(rates) == 1 and type(rates[0]) is float:
        return {"train/lr": rates[0]}
    # A scheduler changes a tensor rate in place.
    rates = [rate.clone() if isinstance(rate, torch.Tensor) else rate for rate in rates]
    named = {} if rates[0] is None else {"train/lr": rates[0]}
    if len(rates) > 1 and (isinstance(rates[0], torch.Tensor) or len(set(rates)) > 1):
        named |= {f"train/lr_{index}": rate for index, rate in enumerate(rates) if index and rate is not None}
    return named
