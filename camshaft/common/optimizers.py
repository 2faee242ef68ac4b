"""Checking optimizers against their model, and reading and setting their rates."""

import inspect
from collections.abc import Container, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from camshaft.common.models import named_parameters


def as_optimizers(optimizer: Optimizer | Sequence[Optimizer]) -> list[Optimizer]:
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise TypeError(f"optimizer must be a torch optimizer or a list of them, not {optimizer!r}.")
    return optimizers  # type: ignore[return-value]


def parameters_of(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    """Return each parameter once, though two optimizers may share one."""
    parameters = [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
    return list(dict.fromkeys(parameters)) if len(optimizers) > 1 else parameters


def needs_closure(optimizer: Optimizer) -> bool:
    """Return whether an optimizer's `step` requires a function that computes the loss again, as that of LBFGS does.

    Args:
        optimizer: Any optimizer.

    Returns:
        True if its `step` has a `closure` argument without a default.

    Examples:
        >>> import torch
        >>> from camshaft.kit import needs_closure
        >>> weights = [torch.zeros(1, requires_grad=True)]
        >>> needs_closure(torch.optim.LBFGS(weights)), needs_closure(torch.optim.SGD(weights))
        (True, False)
    """
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def drop_gradients(optimizers: Sequence[Optimizer]) -> None:
    for optimizer in optimizers:
        if type(optimizer).zero_grad is not Optimizer.zero_grad or "zero_grad" in vars(optimizer):
            optimizer.zero_grad()  # it may clear more, as Opacus's does. torch's own is slower than the loop below.
    for parameter in parameters_of(optimizers):
        parameter.grad = None


def refuse_per_sample_gradients(optimizers: Sequence[Optimizer]) -> None:
    """Before the gradients are scaled. Opacus's optimizer makes its own from those of the samples."""
    for optimizer in optimizers:
        if hasattr(type(optimizer), "grad_samples"):
            raise ValueError(
                f"{type(optimizer).__name__} makes its update from per-sample gradients, so accumulating, syncing, "
                "clipping and fp16 scaling would not reach it. Leave those handlers out, and use the optimizer's "
                "max_grad_norm, Opacus's BatchMemoryManager, or bf16."
            )


def check_optimizers(model: Any, optimizers: list[Optimizer], loss_fn: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    known, held = set(named_parameters(model, loss_fn).values()), parameters_of(optimizers)
    strangers = [parameter for parameter in held if parameter not in known]
    if strangers:
        raise ValueError(
            f"{len(strangers)} of the optimizer's {len(held)} parameters (the first has shape "
            f"{tuple(strangers[0].shape)}) belong to neither the model nor the loss module. Build the optimizer "
            "from this model after its last change, and register any other parameter on one of the two."
        )


def set_rate(group: dict[str, Any], rate: float) -> None:
    """Set the learning rate of a parameter group.

    A rate that is a tensor is changed in place, so a compiled optimizer sees the new value.

    Args:
        group: One of an optimizer's `param_groups`.
        rate: The new learning rate.

    Examples:
        >>> import torch
        >>> from camshaft.kit import set_rate
        >>> group = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=torch.tensor(1.0)).param_groups[0]
        >>> set_rate(group, 0.5)
        >>> group["lr"]
        tensor(0.5000)
    """
    if isinstance(group["lr"], Tensor):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


def learning_rates(optimizers: Sequence[Optimizer], prefix: str, reported: Container[str]) -> dict[str, Any]:
    """`<prefix>lr` is the first group's. The others are named once the rates have differed, as `reported` shows."""
    rates = [group.get("lr") for optimizer in optimizers for group in optimizer.param_groups]
    if len(rates) == 1 and type(rates[0]) is float:
        return {prefix + "lr": rates[0]}
    # A scheduler changes a tensor rate in place.
    rates = [rate.clone() if isinstance(rate, Tensor) else rate for rate in rates]
    named = {} if rates[0] is None else {prefix + "lr": rates[0]}
    if len(rates) > 1 and (isinstance(rates[0], Tensor) or len(set(rates)) > 1 or f"{prefix}lr_1" in reported):
        named |= {f"{prefix}lr_{index}": rate for index, rate in enumerate(rates) if index and rate is not None}
    return named
