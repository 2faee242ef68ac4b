"""Reaching the tensors inside a batch, whatever holds them."""

import copy
import dataclasses
import operator
import zlib
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakIdKeyDictionary

_WHOLE, _SEQUENCES = (Tensor, PackedSequence), (tuple, list)

#: For each integer tensor that was moved: its version then, and its source. Counting there waits for no device.
_sources: Any = WeakIdKeyDictionary()


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Rebuild nested containers with their own types, applying `change` to everything else."""
    if isinstance(value, _WHOLE):
        return change(value)
    if isinstance(value, _SEQUENCES):
        items = [map_leaves(item, change) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        entries = {key: map_leaves(item, change) for key, item in value.items()}
        if not isinstance(value, MutableMapping):
            return type(value)(entries)  # type: ignore[call-arg]
        mapping = copy.copy(value)  # keeps a default factory, and a subclass's attributes
        for key, item in entries.items():
            mapping[key] = item
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)  # `replace` would run __post_init__ a second time
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(record, field.name, map_leaves(getattr(value, field.name), change))
        return record
    return change(value)


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Return `value` with `change` applied to each tensor in it."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):
            return leaf._replace(data=change(leaf.data))
        return change(leaf) if isinstance(leaf, Tensor) else leaf

    return change(value) if isinstance(value, Tensor) else map_leaves(value, visit)


def tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in `value`, however they are nested."""
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, collect)
    return found


def detach(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach() if value.requires_grad else value
    return map_tensors(value, lambda tensor: tensor.detach() if tensor.requires_grad else tensor)


def move(batch: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """Return the batch with its tensors, and its objects that have `.to`, on `device`.

    `dtype` applies to floating-point tensors only.
    """
    # A non-blocking copy is safe only towards CUDA, where later work queues behind it.
    non_blocking = device.type == "cuda"

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            source = leaf.pin_memory() if non_blocking and leaf.is_cpu and not leaf.is_sparse else leaf
            result = source.to(device, dtype if leaf.is_floating_point() else None, non_blocking)
            if result is not leaf and leaf.is_cpu and _could_be_labels(leaf, result):
                _sources[result] = result._version, leaf
            return result
        if isinstance(leaf, PackedSequence):
            # Its batch sizes must stay on the host.
            names = ("data", "sorted_indices", "unsorted_indices")
            return leaf._replace(**{name: visit(getattr(leaf, name)) for name in names})
        if _moves_itself(leaf):
            result = leaf.to(device)
            return leaf if result is None else result
        return leaf

    return map_leaves(batch, visit)


def _could_be_labels(before: Tensor, after: Tensor) -> bool:
    plain = before.layout == torch.strided and not before.is_nested and not after.is_inference()
    return plain and not before.is_floating_point() and before.stride() == after.stride()


def host_copy(tensor: Tensor) -> Tensor:
    """If `move` made this tensor or its base, return the same values on the host. Otherwise return the tensor."""
    moved = tensor if tensor._base is None else tensor._base
    version, source = _sources.get(moved, (None, None))
    if source is None or moved._version != version or tensor.dtype != source.dtype:
        return tensor
    offset = source.storage_offset() + tensor.storage_offset() - moved.storage_offset()
    copy: Tensor = source.as_strided(tensor.shape, tensor.stride(), offset)
    return copy


def _moves_itself(value: Any) -> bool:
    # Quantities with units are numpy arrays whose `.to` converts the unit.
    return callable(getattr(value, "to", None)) and not hasattr(value, "__array_interface__")


def batch_size(batch: Any) -> int | None:
    """The number of samples: the first dimension of the first tensor that has one."""
    sizes: list[int] = []

    def measure(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):
            sizes.append(int(leaf.batch_sizes[0]))
        elif getattr(leaf, "ndim", 0):
            sizes.append(leaf.shape[0])
        return leaf

    map_leaves(batch, measure)
    return sizes[0] if sizes else None


def fingerprint(value: Any, *, sample: int | None = None) -> int | None:
    """A checksum of the tensors in `value`, or None if it has none.

    With `sample`, it covers about that many elements of each tensor, which is cheap.
    """
    checksum = None
    for tensor in tensors_in(value):
        if tensor.layout != torch.strided or tensor.is_nested:
            continue
        flat = tensor.detach().reshape(-1)
        if sample:
            flat = flat[:: len(flat) // sample + 1]
        packed = torch.empty(len(flat), dtype=flat.dtype, device="cpu").copy_(flat)
        checksum = zlib.crc32(packed.view(torch.uint8).numpy().data, checksum or 0)
    return checksum
