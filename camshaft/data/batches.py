"""Reaching the tensors inside a batch, whatever holds them."""

import copy
import dataclasses
import operator
import zlib
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from camshaft.data.host_copies import remember_source

_WHOLE, _SEQUENCES = (Tensor, PackedSequence), (tuple, list)


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Apply a function to every item of a nested batch, whether or not the item is a tensor.

    It looks inside tuples, lists, named tuples, mappings and dataclasses. Anything else is a leaf, and so is a
    `PackedSequence`. The containers that you pass are not changed.

    Args:
        value: A batch, or any other nested value.
        change: Given a leaf, returns what takes its place.

    Returns:
        The new leaves in containers of the same types. A container in which nothing changed may be returned as is.

    Raises:
        TypeError: A mapping is of a class that cannot be copied with other entries.

    Examples:
        >>> from camshaft.kit import map_leaves
        >>> map_leaves({"ids": [1, 2], "text": "a"}, lambda leaf: leaf * 2)
        {'ids': [2, 4], 'text': 'aa'}
    """
    if isinstance(value, _WHOLE):
        return change(value)
    if isinstance(value, _SEQUENCES):
        items = [map_leaves(item, change) for item in value]
        if all(map(operator.is_, items, value)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        entries = {key: map_leaves(item, change) for key, item in value.items()}
        changed = {key: item for key, item in entries.items() if item is not value[key]}
        return _with_entries(value, entries, changed) if changed else value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)  # `replace` would run __post_init__ a second time
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(record, field.name, map_leaves(getattr(value, field.name), change))
        return record
    return change(value)


def _with_entries(mapping: Any, entries: dict[Any, Any], changed: dict[Any, Any]) -> Any:
    """Return a mapping of the same class with other entries, and leave the user's own as it is."""
    if isinstance(mapping, MutableMapping):
        twin, before = copy.copy(mapping), {key: mapping[key] for key in changed}  # it keeps a subclass's attributes
        for name, held in list(getattr(twin, "__dict__", {}).items()):
            if isinstance(held, dict | list):  # the entries may be here, and the copy still shares them
                vars(twin)[name] = copy.copy(held)
        for key, item in changed.items():
            twin[key] = item
        if not any(mapping[key] is item for key, item in changed.items()):
            return twin
        for key, item in before.items():
            mapping[key] = item
    # A deep copy takes what its memo holds in place of copying it, wherever the class keeps its entries.
    memo = {id(mapping[key]): item for key, item in entries.items()}
    makers: list[Any] = [partial(mapping.__class__, entries), partial(copy.deepcopy, mapping, memo)]
    for make in makers:
        with suppress(Exception):
            twin = make()
            if all(twin[key] is item for key, item in entries.items()):
                return twin
    raise TypeError(f"A {type(mapping).__name__} cannot be copied with other entries. Use a dict in its place.")


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Apply a function to every tensor of a nested batch.

    It looks inside the same containers as `map_leaves`. Of a `PackedSequence`, only the data is changed.

    Args:
        value: A batch, or any other nested value.
        change: Given a tensor, returns what takes its place.

    Returns:
        The same structure with the new tensors. All else is kept.

    Examples:
        >>> import torch
        >>> from camshaft.kit import map_tensors
        >>> map_tensors({"x": torch.ones(2), "name": "a"}, torch.neg)
        {'x': tensor([-1., -1.]), 'name': 'a'}
    """

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):
            return leaf._replace(data=change(leaf.data))
        return change(leaf) if isinstance(leaf, Tensor) else leaf

    return change(value) if isinstance(value, Tensor) else map_leaves(value, visit)


def tensors_in(value: Any) -> list[Tensor]:
    """List the tensors of a nested batch.

    Args:
        value: A batch, or any other value that `map_tensors` takes.

    Returns:
        The tensors, in the order in which `map_tensors` visits them.

    Examples:
        >>> import torch
        >>> from camshaft.kit import tensors_in
        >>> tensors_in((torch.zeros(1), {"y": torch.ones(2), "name": "a"}))
        [tensor([0.]), tensor([1., 1.])]
    """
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
    """Move a nested batch to a device, as `ToDevice` does.

    It moves the tensors, and any other object that has a `.to` method. Numpy arrays stay as they are. A copy to a
    CUDA device goes through pinned memory and does not block.

    Args:
        batch: A batch, or any other value that `map_leaves` takes.
        device: The device to move to.
        dtype: A type for the floating-point tensors. By default they keep theirs.

    Returns:
        The same structure on `device`.

    Examples:
        >>> import torch
        >>> from camshaft.kit import move
        >>> move([torch.ones(1), torch.tensor([7])], torch.device("cpu"), torch.float64)
        [tensor([1.], dtype=torch.float64), tensor([7])]
    """
    # A non-blocking copy is safe only towards CUDA, where later work queues behind it.
    non_blocking = device.type == "cuda"

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            source = leaf
            if non_blocking and leaf.is_cpu and not leaf.is_sparse:
                leaf = _without_repeats(leaf)
                source = leaf.pin_memory()
            result = source.to(device, dtype if leaf.is_floating_point() else None, non_blocking)
            if result is not leaf:
                remember_source(result, leaf)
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


def _without_repeats(tensor: Tensor) -> Tensor:
    """Pinning keeps the strides, and cannot write into those of an expanded tensor."""
    expanded = tensor.layout == torch.strided and not tensor.is_nested and 0 in tensor.stride()
    return tensor.clone(memory_format=torch.contiguous_format) if expanded else tensor


def _moves_itself(value: Any) -> bool:
    # Quantities with units are numpy arrays whose `.to` converts the unit.
    return callable(getattr(value, "to", None)) and not hasattr(value, "__array_interface__")


def listed_samples(batch: Any) -> int | None:
    """The number of samples of a batch that has a dict for each, as for detection, or of a batch of graphs."""
    for part in batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, _SEQUENCES) else ():
        if type(part) in _SEQUENCES and part and all(isinstance(item, Mapping) for item in part):
            return len(part)
    return getattr(batch, "num_graphs", None) if hasattr(type(batch), "num_graphs") else None


def batch_size(batch: Any) -> int | None:
    """Return the number of samples in a batch.

    That is the first dimension of the batch's first tensor or array that is not a scalar. Where a part of the batch
    is a list with a dict for each sample, as in object detection, it is the length of that list. For a batch of
    graphs it is `num_graphs`, and for a `PackedSequence` the number of sequences.

    Args:
        batch: A batch, however it is nested.

    Returns:
        The number of samples, or None if nothing in the batch tells it.

    Examples:
        >>> import torch
        >>> from camshaft.kit import batch_size
        >>> batch_size({"epoch": torch.tensor(1), "x": torch.ones(8, 3)})
        8
    """
    if (listed := listed_samples(batch)) is not None:
        return listed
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
    """Return a checksum of the tensors in a nested value, to compare values between ranks or runs.

    It is a CRC-32 of the tensors' bytes, so it does not cover their shapes. Sparse and nested tensors are left out.
    The bytes are copied to the host, which waits for the device.

    Args:
        value: A batch, or any other value that `map_tensors` takes.
        sample: Cover only about this many evenly spaced elements of each tensor, which is cheap. By default all
            are covered.

    Returns:
        The checksum, or None if there is no tensor to cover.

    Examples:
        >>> import torch
        >>> from camshaft.kit import fingerprint
        >>> fingerprint({"x": torch.ones(3)}) == fingerprint(torch.ones(3)) != fingerprint(torch.zeros(3))
        True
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


def host_checksum(batch: Any) -> int | None:
    """A checksum of all tensors, arrays, numbers and strings that a batch has on the host, or None if it has none."""
    parts: list[Any] = []

    def note(leaf: Any) -> Any:
        if isinstance(leaf, _WHOLE):
            parts.extend(fingerprint(tensor) for tensor in tensors_in(leaf) if tensor.is_cpu)
        elif isinstance(leaf, str | bytes | int | float):
            parts.append(leaf)
        elif hasattr(leaf, "__array_interface__") and not (array := np.asarray(leaf)).dtype.hasobject:
            parts.append(zlib.crc32(array.tobytes()))
        return leaf

    map_leaves(batch, note)
    return zlib.crc32(ascii(parts).encode()) if parts else None
