"""Nested tensors and plain values as JSON and raw bytes, so that ranks can send them without pickle."""

import dataclasses
import math
import sys
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Unsendable(TypeError):
    """A value is of a kind that only pickle could send."""


class Packed:
    """A copy of a value on the host: its `structure` as JSON, and the bytes of its tensors in `blocks`."""

    def __init__(self, value: Any) -> None:
        self.blocks: list[Tensor] = []
        self.structure = self._describe(value)

    def data(self) -> Tensor:
        return torch.cat([torch.empty(0, dtype=torch.uint8, device="cpu"), *self.blocks])

    def _describe(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Packed):
            self.blocks += value.blocks
            return value.structure
        if isinstance(value, Tensor) and not value.is_nested:
            flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
            flat.view(value.shape).copy_(value.detach().to_dense())
            self.blocks.append(flat.view(torch.uint8))
            return ["tensor", str(value.dtype).removeprefix("torch."), list(value.shape), value.is_cpu]
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return ["array", self._describe(torch.from_numpy(value.copy()))]
        if isinstance(value, np.ndarray) and value.dtype.kind in "USO":  # text, bytes or objects
            return ["items", value.dtype.str, list(value.shape), *map(self._describe, value.flat)]
        if isinstance(value, bytes):
            return ["bytes", value.hex()]
        if names := _field_names(type(value)):
            place = type(value).__module__, type(value).__qualname__
            if _record_class(*place) is type(value):
                return ["record", *place, self._describe({name: getattr(value, name) for name in names})]
        elif isinstance(value, Mapping):
            return ["dict", *map(self._describe, value.items())]
        elif isinstance(value, list | tuple):
            return ["list" if isinstance(value, list) else "tuple", *map(self._describe, value)]
        kind = f"numpy array of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__qualname__
        raise Unsendable(
            f"A {kind} cannot be sent to the other ranks. Give the metric only tensors, arrays, "
            "numbers and text, in lists, tuples, dicts or top-level dataclasses: convert the value in the forward "
            "function, or in the metric's output_transform."
        )


def unpack(structure: Any, data: Tensor, device: torch.device) -> Any:
    """Rebuild a `Packed` value. Tensors that were on the sender's accelerator go to `device`."""
    offset = 0

    def build(node: Any) -> Any:
        nonlocal offset
        if not isinstance(node, list):
            return node
        kind, *parts = node
        if kind == "tensor":
            dtype, shape, on_cpu = getattr(torch, parts[0]), parts[1], parts[2]
            flat = torch.empty(math.prod(shape), dtype=dtype, device="cpu")
            flat.view(torch.uint8).copy_(data[offset : offset + flat.nbytes])
            offset += flat.nbytes
            return flat.view(shape).to("cpu" if on_cpu else device)
        if kind == "array":
            return build(parts[0]).numpy()
        if kind == "items":
            items = np.fromiter(map(build, parts[2:]), dtype=object)
            return items.astype(parts[0]).reshape(parts[1])
        if kind == "bytes":
            return bytes.fromhex(parts[0])
        if kind == "record":
            return _record(_record_class(parts[0], parts[1]), build(parts[2]))
        return {"dict": dict, "list": list, "tuple": tuple}[kind](map(build, parts))

    return build(structure)


def _field_names(kind: type) -> list[str]:
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(getattr(kind, "_fields", ())) if issubclass(kind, tuple) else []


def _record_class(module: str, name: str) -> Any:
    """A dataclass or named tuple that this process has imported already, or None."""
    found = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))
    return found if isinstance(found, type) and _field_names(found) else None


def _record(kind: Any, fields: dict[str, Any]) -> Any:
    if issubclass(kind, tuple | Mapping):
        return kind(**fields)
    record = object.__new__(kind)  # the constructor would run __post_init__ a second time
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record
