"""Where each tensor is now."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from camshaft.checks.devices.report import table
from camshaft.checks.devices.walk import Held, walk
from camshaft.kit import map_leaves


@dataclass(frozen=True)
class Location:
    """`kind` is parameter, buffer, batch, or hidden: one that moving the model or batch leaves behind."""

    path: str
    kind: str
    device: torch.device
    dtype: torch.dtype
    shape: tuple[int, ...] | None
    """None for a lazy parameter or a nested tensor."""


class Locations(tuple[Location, ...]):
    def __repr__(self) -> str:
        rows = [
            (
                found.path,
                found.kind,
                str(found.device),
                str(found.dtype).removeprefix("torch."),
                "?" if found.shape is None else str(list(found.shape)),
            )
            for found in self
        ]
        return table(("tensor", "kind", "device", "dtype", "shape"), rows)


def locate_tensors(model: nn.Module, batch: Any = None) -> Locations:
    """List every tensor that a model and a batch hold, and where it is now.

    It runs nothing, and works on any device.

    Args:
        model: The model.
        batch: A batch, whose tensors are listed after the model's.

    Returns:
        A tuple that prints as a table, with each tensor's `path`, `kind`, `device`, `dtype` and `shape`. The kind is
        "parameter", "buffer", "batch" or "hidden". A hidden tensor is one that `ToDevice` would leave behind, since
        it is not registered with the model or is out of reach in the batch.

    Raises:
        TypeError: `model` is not a module.

    Examples:
        >>> import torch
        >>> from camshaft.checks import locate_tensors
        >>> model = torch.nn.Linear(3, 1, bias=False)
        >>> model.scale = torch.ones(3)
        >>> locate_tensors(model)
        tensor        kind       device  dtype    shape
        ------------  ---------  ------  -------  ------
        model.weight  parameter  cpu     float32  [1, 3]
        model.scale   hidden     cpu     float32  [3]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}.")
    movable: set[int] = set()

    def collect(leaf: Any) -> Any:
        if callable(getattr(leaf, "to", None)):  # a tensor, or an object that moves its own
            movable.update(id(held.value) for held in walk(leaf=leaf))
        return leaf

    map_leaves(batch, collect)
    return Locations(
        Location(held.path, _kind(held, movable), tensor.device, tensor.dtype, _shape(tensor))
        for held in (*walk(model=model), *walk(batch=batch))
        if isinstance(tensor := held.value, Tensor)
    )


def _kind(held: Held, movable: set[int]) -> str:
    if held.path.startswith("batch"):
        return "batch" if id(held.value) in movable else "hidden"
    if not held.registered:
        return "hidden"
    return "parameter" if isinstance(held.value, nn.Parameter) else "buffer"


def _shape(tensor: Tensor) -> tuple[int, ...] | None:
    return None if nn.parameter.is_lazy(tensor) or tensor.is_nested else tuple(tensor.shape)
