"""Giving memory to tensors on the meta device."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Adagrad, Optimizer

from camshaft.kit import Run


def named_modules(run: Run) -> dict[str, nn.Module]:
    """Return the modules of the model and of a loss module, each once, parents first."""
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
    for holder in map(vars, modules):  # the old weight norm keeps a result whose graph would prevent the swap
        holder.update({name: each.detach() for name, each in holder.items() if _is_derived_on_meta(each)})
    with recurrent_layers_relinked(modules):
        for tensor in tensors:
            _swap_for_zeros(tensor, shard_device if isinstance(tensor, DTensor) else device)
    return tensors


@torch.no_grad()
def take_back(modules: Iterable[nn.Module], tensors: Collection[Tensor], error: BaseException) -> set[Tensor]:
    """Put tensors back on the meta device after `error`, or the next engine would take their zeros for values.

    Returns those that cannot go back, since something has a view of them.
    """
    with recurrent_layers_relinked(modules):
        for tensor in tensors:
            with suppress(RuntimeError):
                _swap_for_zeros(tensor, torch.device("meta"))
    if left := {tensor for tensor in tensors if not tensor.is_meta}:
        error.add_note(
            "Some of the model's tensors could not go back to the meta device, and hold zeros now. "
            "Build the model again before you give it to a new engine."
        )
    return left


def _is_derived_on_meta(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_meta and not value.is_leaf


def _swap_for_zeros(tensor: Tensor, device: torch.device) -> None:
    zeros = torch.zeros_like(tensor, device=device)
    if type(zeros) is Tensor and type(tensor) is not Tensor:
        zeros = Tensor._make_subclass(type(tensor), zeros)  # noqa: SLF001 (as_subclass would make it a view)
    zeros.requires_grad_(tensor.requires_grad)
    vars(zeros).update(vars(tensor))
    torch.utils.swap_tensors(tensor, zeros)


@contextmanager
def recurrent_layers_relinked(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Recurrent layers keep weak references to their weights, and a tensor that has one cannot be swapped."""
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
