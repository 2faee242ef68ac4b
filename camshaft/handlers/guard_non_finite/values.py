"""Looking for NaN and infinity in tensors, and naming the tensors of a batch."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from camshaft.kit import local_part

NAN, INFINITY, MINUS_INFINITY = "NaN", "inf", "-inf"
_READABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MOST_ITEMS = 10_000


def readable(tensor: Tensor) -> Tensor | None:
    """Return this rank's floating-point values as a plain tensor that shares their memory, or None if it has none."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    try:
        values = local_part(tensor.detach())
        if hasattr(values, "trigger_wait"):  # the result of a collective that is under way
            values = values.trigger_wait()
        if values.layout is not torch.strided or values.is_nested:
            values = values._values() if values.is_sparse else values.values()
        values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        # Sharding frees a weight's memory between uses, and reading it then would end the process.
        has_memory = type(values) is Tensor and values.numel() and values.untyped_storage().data_ptr()
    except RuntimeError:  # as inside vmap
        return None
    return values if has_memory and values.dtype in _READABLE else None


def kind_in(values: Tensor | None) -> str | None:
    """Return the worst kind of value that is not finite, or None. It needs no memory of the tensor's size."""
    if values is None:
        return None
    least, most = torch.stack([values.amin(), values.amax()]).tolist()
    return NAN if math.isnan(most) else INFINITY if most == math.inf else MINUS_INFINITY if least == -math.inf else None


def kind_of(tensor: Tensor | None) -> str | None:
    return None if tensor is None else kind_in(readable(tensor))


def rows_in(tensor: Tensor) -> list[int]:
    """Return the places along the first dimension that hold a value which is not finite."""
    if not tensor.ndim or tensor.layout is not torch.strided or tensor.is_nested:
        return []
    return [row for row, values in enumerate(tensor) if kind_of(values)]


def named_tensors(value: Any, path: str = "batch", depth: int = 8) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor with the expression that reaches it, such as `batch['image']`."""
    parts: Any = ()
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping):
        parts = ((f"{path}[{key!r}]", value[key]) for key in value)
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        parts = ((f"{path}.{name}", each) for name, each in zip(getattr(value, "_fields", ()), value, strict=True))
    elif isinstance(value, list | tuple):
        parts = ((f"{path}[{index}]", each) for index, each in enumerate(value[:_MOST_ITEMS]))
    elif dataclasses.is_dataclass(value):
        parts = ((f"{path}.{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value))
    elif hasattr(type(value), "to_dict"):  # as a batch of graphs has
        with suppress(Exception):  # another class may mean something else by that name
            parts = ((f"{path}.{name}", each) for name, each in value.to_dict().items())
    for name, part in parts if depth else ():
        yield from named_tensors(part, name, depth - 1)
