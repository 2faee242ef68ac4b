"""Which operations CUDA lets mix devices, and where their results land."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The result is on the CPU unless `device=` says otherwise, even if a size is a device tensor.
FACTORIES = _names(
    """arange empty empty_strided eye full linspace logspace ones rand randint randn randperm zeros
    tril_indices triu_indices hann_window hamming_window"""
)
CONVERTERS = _names("tensor as_tensor asarray")
MOVES = _names("to cpu cuda type type_as")
NEEDS_HOST = _names("numpy __array__ pin_memory apply_ map_")
# Only the first argument counts: the others give a shape, or are copied from any device.
_FOLLOWS_FIRST = _names(
    """copy_ fill_ expand_as view_as reshape_as resize_as_ is_same_size is_set_to new_tensor
    broadcast_tensors atleast_1d atleast_2d atleast_3d ctc_loss tensor_split
    _pack_padded_sequence _pad_packed_sequence"""
)
_RECURRENT = _names("lstm gru rnn_tanh rnn_relu")
# Elsewhere a CPU tensor with no dimensions is as good as a Python number.
_NO_CPU_SCALARS = _names("stack hstack vstack dstack column_stack row_stack embedding index_select gather")
_AUGMENTED = _names(
    """__iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__
    __iand__ __ior__ __ixor__ __ilshift__ __irshift__"""
)
# Their second argument must be on the CPU, and so is the second result of the first two.
HOST_LENGTHS = _names("_pack_padded_sequence _pad_packed_sequence tensor_split")


def tensors_among(*values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_among(*value)


def operands(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors of a call that have to share a device, the indexed or written one first."""
    if name in _FOLLOWS_FIRST:
        return list(tensors_among(*args, *kwargs.values()))[:1]
    if name in _RECURRENT and isinstance(args[1], Tensor) and not args[1].is_floating_point():
        return list(tensors_among(args[0], *args[2:]))  # a packed sequence's sizes stay on the CPU
    if name == "__setitem__" and not _is_advanced(args[1]):
        return [args[0]]  # assigning to a slice is a copy
    if name in ("__getitem__", "__setitem__"):
        values = [value for value in tensors_among(*args[2:]) if value.ndim]
        return [args[0], *values]
    if name in ("index_put", "index_put_"):
        return list(tensors_among(args[0], *args[2:], kwargs.get("values")))
    return list(tensors_among(*args, *kwargs.values()))


def indices(name: str, args: tuple[Any, ...]) -> list[Tensor]:
    """Index tensors, which may be on the CPU or on the indexed tensor's device."""
    if name not in ("__getitem__", "__setitem__", "index_put", "index_put_"):
        return []
    return [index for index in tensors_among(*args[1:2]) if index.ndim]


def _is_advanced(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, list) or getattr(part, "ndim", 0) for part in parts)


def passes_as_number(tensor: Tensor, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a CPU tensor may meet device tensors in this call."""
    in_place = name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))
    written = tensors_among(args[:1] if in_place else None, kwargs.get("out"))
    return tensor.ndim == 0 and name not in _NO_CPU_SCALARS and all(tensor is not other for other in written)


def means_device(device: Any) -> bool | None:
    """True for an accelerator, False for the CPU, and None for `meta` or what is no device."""
    if isinstance(device, int) and not isinstance(device, bool):
        return True
    if not isinstance(device, str | torch.device):
        return None
    kind = torch.device(device).type
    return None if kind == "meta" else kind != "cpu"
