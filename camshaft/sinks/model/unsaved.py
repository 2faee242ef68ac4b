"""A model's tensors that no checkpoint holds: non-persistent buffers, and plain attributes.

Most are tables and caches that the factory makes again. One that it makes otherwise, as by a random draw,
has to be logged. `trial` finds those, by their checksums.
"""

import base64
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from camshaft.common.models import plain_key
from camshaft.kit import fingerprint, notify, unwrapped

_MOST_BYTES = 16 * 2**20  # they travel as text in the spool
_REMEDY = "Register each as a buffer with persistent=True, so that checkpoints hold it."


def marks(model: nn.Module) -> dict[str, dict[str, Any]]:
    """By name, what tells each such tensor from another."""
    return {name: _mark(tensor) for name, tensor in _unsaved(model).items()}


def for_the_log(model: nn.Module, at_start: dict[str, Any], not_rebuilt: Iterable[str]) -> dict[str, Any]:
    """Return the tensors that the factory does not make again, as text. Say so where that cannot be exact."""
    tensors, logged, room = _unsaved(model), {}, _MOST_BYTES
    buffers = {plain_key(name) for name, _ in unwrapped(model).named_buffers()}
    changed = [name for name in at_start if name in tensors and _has_other_values(_mark(tensors[name]), at_start[name])]
    if changed := [name for name in changed if name in buffers or name in not_rebuilt]:
        notify(
            f"The model in MLflow may predict otherwise than it was scored: the values of {', '.join(changed)} "
            f"have changed since the run began, and are in no checkpoint. {_REMEDY} A cache needs nothing."
        )
    too_large = []
    for name in (name for name in not_rebuilt if name in tensors):
        if tensors[name].nbytes > room:
            too_large.append(name)
            continue
        data = torch.empty(tensors[name].shape, dtype=tensors[name].dtype, device="cpu").copy_(tensors[name])
        text = base64.b64encode(data.reshape(-1).view(torch.uint8).numpy().tobytes()).decode()
        logged[name], room = {**_mark(data), "base64": text}, room - data.nbytes
    if too_large:
        notify(
            f"The model in MLflow will predict wrongly: model_factory makes other values of {', '.join(too_large)} "
            f"than the run had, and they are too large to be logged beside the weights. {_REMEDY}"
        )
    return logged


def _mark(tensor: Tensor) -> dict[str, Any]:
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape), "crc": fingerprint(tensor)}


def _has_other_values(now: dict[str, Any], before: dict[str, Any]) -> bool:
    """A tensor whose shape has changed is a cache."""
    return now != before and {**now, "crc": None} == {**before, "crc": None}


def _unsaved(model: nn.Module) -> dict[str, Tensor]:
    found = {}
    for prefix, module in unwrapped(model).named_modules():
        buffers = {name: each for name, each in module._buffers.items() if name in module._non_persistent_buffers_set}
        for name, value in (vars(module) | buffers).items():
            is_dense = type(value) is Tensor and value.layout == torch.strided and not value.is_nested
            is_derived = f"{name}_orig" in module._parameters  # pruning and spectral_norm compute it at each call
            if is_dense and not is_derived and value.numel() and not (value.requires_grad or value.is_meta):
                found[plain_key(f"{prefix}.{name}").removeprefix(".")] = value
    return found
