"""Looking at a model and its loss module, whatever wraps them."""

from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from camshaft.common.notices import warn


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the user's own module from inside any wrappers of DDP, `DataParallel` or `torch.compile`.

    Args:
        model: A module, wrapped or not.

    Returns:
        The module inside the wrappers, or `model` itself if it has none. Wrapped submodules stay wrapped.

    Examples:
        >>> import torch
        >>> from camshaft.kit import unwrapped
        >>> model = torch.nn.Linear(1, 1)
        >>> unwrapped(torch.nn.DataParallel(model)) is model
        True
    """
    while True:
        if isinstance(model, DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def plain_key(key: str) -> str:
    """Return a state key without what torch.compile and checkpoint_wrapper add for a wrapped part."""
    return key.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def named_parameters(model: nn.Module, loss_fn: Any = None) -> dict[str, nn.Parameter]:
    """Return the parameters of a model and of its loss module, by the names that checkpoints use.

    The names lack the prefixes that DDP, `torch.compile` and activation checkpointing add.

    Args:
        model: The model, wrapped or not.
        loss_fn: The loss function. If it is a module, its own parameters are listed as `<loss>.NAME`.

    Returns:
        The parameters by name. A shared parameter is listed once.

    Examples:
        >>> import torch
        >>> from camshaft.kit import named_parameters
        >>> list(named_parameters(torch.nn.Linear(1, 1), loss_fn=torch.nn.PReLU()))
        ['weight', 'bias', '<loss>.weight']
    """
    named = {plain_key(name): parameter for name, parameter in unwrapped(model).named_parameters()}
    if isinstance(loss_fn, nn.Module):
        known = set(named.values())
        named |= {f"<loss>.{name}": each for name, each in loss_fn.named_parameters() if each not in known}
    return named


def device_of(model: nn.Module) -> torch.device:
    tensors = chain(model.parameters(), model.buffers())
    return next((tensor.device for tensor in tensors if not tensor.is_meta), torch.device("cpu"))


def is_distributed(model: nn.Module) -> bool:
    """Return whether any part of a model is wrapped in DDP or sharded by FSDP.

    The forward pass of such a model may communicate, so no rank can make one alone.

    Args:
        model: The model.

    Returns:
        True if the model or any of its submodules is a DDP or FSDP2 module.

    Examples:
        >>> import torch
        >>> from camshaft.kit import is_distributed
        >>> is_distributed(torch.nn.Linear(1, 1))
        False
    """
    return any(isinstance(module, DistributedDataParallel | FSDPModule) for module in model.modules())


def warn_of_eval_mode(model: nn.Module) -> None:
    """A frozen part, or a single layer such as a BatchNorm, is in eval mode on purpose. A trained block hardly is."""
    remedy = "and camshaft will train it in that mode. If you did not intend this, call model.train() first."
    if not any(module.training for module in model.modules()):
        warn(f"The whole model is in eval mode, {remedy}")
        return
    for name, module in model.named_modules():
        if not module.training and next(module.children(), None) is not None:
            recomputes = getattr(module, "gradient_checkpointing", False) is True
            if recomputes or any(parameter.requires_grad for parameter in module.parameters()):
                warn(
                    f"The model's {name or 'top module'} is in eval mode, which turns off dropout and activation "
                    f"checkpointing, {remedy}"
                )
                return
