"""Copies of tensors in the host's memory, whether they are plain, sharded or quantized."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from camshaft.kit import shard_like
from camshaft.storage.subclasses import plain_parts


def map_state(state: Any, function: Callable[[Tensor], Any]) -> Any:
    """Return a deep copy of a `state_dict` in which each tensor has been replaced by `function(tensor)`."""
    return copy.deepcopy(state, {id(tensor): function(tensor) for tensor in _tensors(state)})


def _tensors(state: Any) -> Iterator[Tensor]:
    if isinstance(state, Tensor):
        yield state
    elif isinstance(state, dict | list | tuple):
        for item in state.values() if isinstance(state, dict) else state:
            yield from _tensors(item)


def blank(tensor: Any, device: torch.device | str = "cpu", *, pinned: bool = False) -> Tensor:
    """Return a tensor of the same kind, whose memory is not yet written."""
    tensor = tensor.detach()
    if not hasattr(tensor, "__tensor_flatten__"):
        pinned = pinned and tensor.is_cuda and tensor.layout == torch.strided
        return torch.empty_like(tensor, device=device, pin_memory=pinned)
    names, context = tensor.__tensor_flatten__()
    parts = {name: getattr(tensor, name) for name in names}
    parts |= {name: blank(part, device, pinned=pinned) for name, part in parts.items() if torch.is_tensor(part)}
    made: Tensor = type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())
    return made


@torch.no_grad()
def fill(target: Tensor, source: Tensor) -> Tensor:
    """Give `target` the values of `source`, and return it."""
    if isinstance(target, DTensor) and not isinstance(source, DTensor):
        source = shard_like(source, target)
    for own, other in zip(plain_parts(target), plain_parts(source), strict=True):
        own.copy_(other)
    return target


def on_host(tensor: Tensor) -> Tensor:
    return fill(blank(tensor, pinned=True), tensor)


def copy_like(saved: Tensor, like: Tensor | None) -> Tensor:
    """Return a new copy, on the device of `like`, and with its shards and strides if it has the same shape."""
    if like is not None and like.shape == saved.shape and type(saved) is Tensor and not saved.is_sparse:
        return fill(torch.empty_like(like.detach(), dtype=saved.dtype), saved)
    return fill(blank(saved, "cpu" if like is None else like.device), saved)
