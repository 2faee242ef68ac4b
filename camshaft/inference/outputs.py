"""A model's outputs for one batch, and joining those of many by sample."""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from camshaft.kit import map_leaves, move

_HOST = torch.device("cpu")
_PICK = "Pass a forward that returns only values with a row or an item for each sample"


class Unjoinable(ValueError):
    """The outputs cannot be taken apart by sample."""


def on_host(outputs: Any) -> Any:
    """Return a copy, without the loss and the cache that a Hugging Face model adds for the whole batch."""
    if isinstance(outputs, Mapping):
        outputs = _rebuilt(outputs, {name: value for name, value in outputs.items() if _is_kept(name, value)})
    return map_leaves(outputs, _copied)


def _is_kept(name: Any, value: Any) -> bool:
    if isinstance(value, Tensor):
        return name != "loss" or value.ndim > 0
    return not any(kind.__name__ == "Cache" for kind in type(value).__mro__)


def _copied(leaf: Any) -> Any:
    """A model may fill the same buffer again, and a view would keep all that it is a view of."""
    if isinstance(leaf, Tensor):
        return (leaf.full_tensor() if isinstance(leaf, DTensor) else leaf).to(_HOST, copy=True)
    return leaf.copy() if isinstance(leaf, np.ndarray) else move(leaf, _HOST)


def joined(batches: Sequence[Any], sizes: Sequence[int], order: Tensor | None = None, path: str = "output") -> Any:
    """Join the outputs of batches of these sizes. Sample i of the result is sample `order[i]` of them all."""
    first, kinds = batches[0], dict.fromkeys(map(_kind, batches))
    if len(kinds) > 1:
        raise Unjoinable(
            f"The {path} is {' in one batch, and '.join(list(kinds)[:2])} in another. "
            "Pass a forward that returns the same kind of value for every batch."
        )
    if first is None:
        return None
    if isinstance(first, Tensor | np.ndarray):
        return _rows(batches, sizes, order, path)
    if (names := _fields(first)) is not None:
        records: list[Any] = list(map(_fields, batches))
        parts = {name: joined([each[name] for each in records], sizes, order, f"{path}[{name!r}]") for name in names}
        return _rebuilt(first, parts)
    if not isinstance(first, list | tuple):
        raise Unjoinable(f"The {path} is {_kind(first)}, which cannot be taken apart by sample. {_PICK}.")
    return _sequences(batches, sizes, order, path)


def _rows(batches: Sequence[Any], sizes: Sequence[int], order: Tensor | None, path: str) -> Any:
    # squeeze() takes the only axis of a batch of one.
    rows = [batch[None] if not batch.ndim and size == 1 else batch for batch, size in zip(batches, sizes, strict=True)]
    for batch, size in zip(rows, sizes, strict=True):
        if not batch.ndim or batch.shape[0] != size:
            raise Unjoinable(
                f"The {path} has the shape {tuple(batch.shape)} for a batch of {size} samples. {_PICK}. "
                "To take a mean over the data, use evaluate."
            )
        if batch.shape[1:] != rows[0].shape[1:]:
            raise Unjoinable(
                f"The {path} has the shape {tuple(rows[0].shape)} in one batch, and {tuple(batch.shape)} in another. "
                "Pass a forward that returns a list with an item for each sample, such as list(output), "
                "or pad all batches alike."
            )
    if isinstance(rows[0], Tensor):
        return torch.cat(rows) if order is None else torch.cat(rows)[order]
    return np.concatenate(rows) if order is None else np.concatenate(rows)[order.numpy()]


def _sequences(batches: Sequence[Any], sizes: Sequence[int], order: Tensor | None, path: str) -> Any:
    """A list has an item for each sample, and a tuple has parts. Either is read the other way if only that fits."""
    first, lengths = batches[0], [len(batch) for batch in batches]
    by_sample = lengths == list(sizes)
    if len(set(lengths)) == 1 and not (by_sample and isinstance(first, list)):
        try:
            parts = [
                joined(each, sizes, order, f"{path}[{place}]") for place, each in enumerate(zip(*batches, strict=True))
            ]
            return parts if isinstance(first, list) else tuple(parts)
        except Unjoinable:
            if not by_sample and isinstance(first, tuple):
                raise
    if not by_sample:
        length, size = next(pair for pair in zip(lengths, sizes, strict=True) if pair[0] != pair[1])
        raise Unjoinable(f"The {path} has {length} items for a batch of {size} samples. {_PICK}.")
    items = [item for batch in batches for item in batch]
    return items if order is None else [items[place] for place in order.tolist()]


def _kind(value: Any) -> str:
    if isinstance(value, Tensor):
        return "a Tensor"
    if (fields := _fields(value)) is not None:
        return f"a record of {sorted(map(str, fields))}"
    return "None" if value is None else f"a {type(value).__name__}"


def _fields(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, Tensor):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return (
        dict(zip(value._fields, value, strict=True)) if isinstance(value, tuple) and hasattr(value, "_fields") else None
    )


def _rebuilt(like: Any, fields: dict[Any, Any]) -> Any:
    """A mapping that is no dataclass becomes a dict, as it does on its way to another rank."""
    if isinstance(like, Mapping):
        return type(like)(**fields) if dataclasses.is_dataclass(like) else fields
    if isinstance(like, tuple):
        return type(like)(**fields)
    record = copy.copy(like)  # the constructor would run __post_init__ a second time
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record
