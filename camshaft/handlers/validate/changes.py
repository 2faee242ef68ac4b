"""A metric's state as the difference from an unused copy, since most metrics have no complete `state_dict`.

Options and pretrained networks are the same in both copies, so they are neither saved nor overwritten.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .copying import contents_of, is_transparent, parts_of
from .isolation import alone

_SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_SEQUENCES = (list, tuple, set, frozenset, deque, torch.Size)
_MAPPINGS = (dict, Counter, OrderedDict)
_ABSENT = object()


class Change(NamedTuple):
    #: "set" a value, "load" it with `load_state_dict`, "make" a defaultdict's entry, or "lost" if it cannot be saved.
    action: str
    #: The attributes, keys and indices that lead to it.
    path: tuple[Any, ...]
    value: Any = None


def changes_in(used: Any, unused: Any) -> list[Change]:
    return list(_changes(used, unused, (), {}))


def apply_changes(unused: Any, changes: list[Any]) -> None:
    for action, (*way, last), value in changes:
        owner = unused
        for key in way:
            owner = _part(owner, key)
        if action == "make":
            _part(owner, last)
        elif action == "load":
            with alone():
                _part(owner, last).load_state_dict(value)
        elif _has_items(owner):
            owner[last] = value
        else:
            object.__setattr__(owner, last, value)


def _changes(now: Any, first: Any, path: tuple[Any, ...], seen: dict[int, Any]) -> Iterator[Change]:
    if now is first or id(now) in seen:
        return
    if _is_data(now):
        if not _equal(now, first):
            yield Change("set", path, now)
        return
    seen[id(now)] = now
    if type(now) is not type(first):
        yield Change("lost", path, now)
    elif _saves_itself(now):
        with alone():
            state = now.state_dict()
        yield Change("load", path, state)
    elif is_transparent(now):
        yield from _changed_parts(now, first, path, seen)
    elif not isinstance(now, FunctionType | MethodType) and _differs_within(now, first, seen):
        yield Change("lost", path, now)


def _differs_within(now: Any, first: Any, seen: dict[int, Any]) -> bool:
    try:
        contents = contents_of(now), contents_of(first)
    except TypeError:  # the object's contents cannot be read
        return bool(now != first)
    return any(_changes(*contents, (), seen))


def _changed_parts(now: Any, first: Any, path: tuple[Any, ...], seen: dict[int, Any]) -> Iterator[Change]:
    parts, before = parts_of(now), parts_of(first)
    is_sequence = isinstance(now, list | tuple | deque)
    if before.keys() - parts.keys() or (is_sequence and len(parts) != len(before)):
        yield Change("lost", path, next((part for part in parts.values() if not _is_data(part)), now))
        return
    for key, part in parts.items():
        if key not in before and isinstance(first, defaultdict) and first.default_factory is not None:
            before[key] = first.default_factory()
            yield Change("make", (*path, key))
        for change in _changes(part, before.get(key, _ABSENT), (*path, key), seen):
            cannot_be_set = isinstance(now, tuple) and change.action == "set" and len(change.path) == len(path) + 1
            yield Change("lost", path, now) if cannot_be_set else change


def _saves_itself(value: Any) -> bool:
    """The `state_dict` of these libraries leaves out what a metric has not declared, or not made persistent."""
    method = getattr(type(value), "state_dict", None)
    library = str(getattr(method, "__module__", "")).partition(".")[0]
    is_own = method is not None and library not in ("torch", "ignite", "torchmetrics")
    return is_own and hasattr(type(value), "load_state_dict")


def _is_data(value: Any) -> bool:
    """Whether a checkpoint gives the value back with the same types."""
    if isinstance(value, np.ndarray | np.generic):
        return not value.dtype.hasobject and value.dtype.names is None
    if type(value) in _MAPPINGS:
        return all(map(_is_data, value.items()))
    if type(value) in _SEQUENCES:
        return all(map(_is_data, value))
    return type(value) in _SCALARS or isinstance(value, Tensor)


def _equal(data: Any, other: Any) -> bool:
    if data is other or type(data) is not type(other):
        return data is other
    if isinstance(data, Tensor):
        alike = data.dtype == other.dtype and data.layout == other.layout == torch.strided
        return alike and torch.equal(data, other.to(data.device))
    if isinstance(data, np.ndarray):
        return data.dtype == other.dtype and np.array_equal(data, other)
    if isinstance(data, dict):
        return _equal(list(data.items()), list(other.items()))
    if isinstance(data, list | tuple | deque):
        return len(data) == len(other) and all(map(_equal, data, other))
    return bool(data == other)


def _has_items(value: Any) -> bool:
    return isinstance(value, dict | list | tuple | deque)


def _part(owner: Any, key: Any) -> Any:
    return owner[key] if _has_items(owner) else parts_of(owner)[key]
