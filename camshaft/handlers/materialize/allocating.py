"""Giving memory to tensors on the meta device."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Adagrad, Optimizer

from camshaft.kit import Run


def named_modules(run: Run) -> dict[str, nn.Module]:
    """Those of the model and of a loss module, each once, parents first."""
    seen: set[nn.Module] = set()
    roots = zip(run.modules, ("", "<loss>"), strict=False)
    return {name: module for root, prefix in roots for name, module in root.named_modules(seen, prefix)}


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=False, remove_duplicate=False)
    yield from module.named_buffers(recurse=False, remove_duplicate=False)


@torch.no_grad()
def allocate(modules: Iterable[nn.Module], device: torch.device, shard_device: torch.device) -> list[Tensor]:
    """Fill this rank's part of each meta tensor with zeros, and return those tensors.

    Unlike `to_empty`, it keeps each object, so that ties, optimizers and the user's references still hold.
    """
    modules = list(modules)
    tensors = list(dict.fromkeys(tensor for module in modules for _, tensor in own_tensors(module) if tensor.is_meta))
    with recurrent_layers_relinked(modules):
        for tensor in tensors:
            real = torch.zeros_like(tensor, device=shard_device if isinstance(tensor, DTensor) else device)
            if type(real) is Tensor and type(tensor) is not Tensor:
                real = real.as_subclass(type(tensor))
            real.requires_grad_(tensor.requires_grad)
            vars(real).update(vars(tensor))
            torch.utils.swap_tensors(tensor, real)
    return tensors


@contextmanager
def recurrent_layers_relinked(modules: Iterable[nn.Module]) -> Iterator[None]:
    """They keep weak references to their weights, and a tensor that has one cannot be swapped."""
    layers = [module for module in modules if isinstance(module, nn.RNNBase)]
    for layer in layers:
        layer._flat_weight_refs = []
    try:
        yield
    finally:
        for layer in layers:
            layer._init_flat_weights()


def drop_meta_state(optimizers: Sequence[Optimizer]) -> None:
    """Most optimizers make their state at the first step. Adagrad does so at once, and again if it finds none."""
    for optimizer in optimizers:
        for parameter, state in list(optimizer.state.items()):
            if not isinstance(state, dict) or not any(getattr(value, "is_meta", False) for value in state.values()):
                continue
            if not isinstance(optimizer, Adagrad):
                raise ValueError(
                    f"{type(optimizer).__name__} has made its state on the meta device, where it has no values. "
                    "Use an optimizer that makes its state at the first step, or build the model on a real device."
                )
            del optimizer.state[parameter]
