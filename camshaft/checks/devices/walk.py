"""Everything that a model or a batch holds, and putting it all back after a trial run."""

import copy
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_ATOMS = (str, bytes, int, float, complex, type(None), type, types.ModuleType)
_HOLDERS = (nn.Module, types.SimpleNamespace, functools.partial)
_REGISTRIES = ("_parameters", "_buffers", "_modules")


@dataclass(frozen=True)
class Held:
    value: Any
    path: str
    owner: "Held | None" = None
    registered: bool = True
    """Whether the way here from the root is by parameters, buffers and submodules only."""

    def hidden_module(self) -> "Held | None":
        """The outermost module above this one that the root does not know of."""
        if self.registered or self.owner is None:
            return None
        return self.owner.hidden_module() or (self if isinstance(self.value, nn.Module) else None)


def walk(**roots: Any) -> list[Held]:
    """Each object once, by its registered path if it has one and otherwise by its shortest."""
    queue = deque(Held(value, name) for name, value in roots.items())
    hidden: deque[Held] = deque()
    found: dict[int, Held] = {}
    while queue or hidden:
        held = (queue or hidden).popleft()
        if id(held.value) in found:
            continue
        found[id(held.value)] = held
        for step, child, registered in _children(held.value):
            if not isinstance(child, _ATOMS):
                known = held.registered and registered
                (queue if known else hidden).append(Held(child, held.path + step, held, known))
    return list(found.values())


def _children(value: Any) -> Iterator[tuple[str, Any, bool]]:
    if isinstance(value, nn.Module):
        for registry in _REGISTRIES:
            for name, child in getattr(value, registry).items():
                yield f"[{name}]" if name.isdigit() else f".{name}", child, True
    elif isinstance(value, Mapping):
        yield from ((f"[{key!r}]", child, False) for key, child in value.items())
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        yield from ((f".{name}", getattr(value, name), False) for name in value._fields)
    elif isinstance(value, list | tuple | deque | set | frozenset):
        yield from ((f"[{index}]", child, False) for index, child in enumerate(value))
    elif isinstance(value, types.MethodType):
        yield ".__self__", value.__self__, False
    elif isinstance(value, functools.partial):
        yield from ((f".{name}", getattr(value, name), False) for name in ("func", "args", "keywords"))
    yield from ((f".{name}", child, False) for name, child in _attributes(value).items())


def _is_open(value: Any) -> bool:
    """Loggers, threads and the like lead to the whole process, and hold no tensor of the model's."""
    package = type(value).__module__.partition(".")[0]
    # A class that `exec` defined claims to be from builtins.
    foreign = package in sys.stdlib_module_names and package != "builtins" and not isinstance(value, _HOLDERS)
    return not foreign and not isinstance(value, (Tensor, np.ndarray, *_ATOMS))


def _slots(value: Any) -> Iterator[tuple[str, Any]]:
    for base in type(value).__mro__:
        if "__slots__" in vars(base):
            for name, slot in vars(base).items():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
                    yield name, slot


def _attributes(value: Any) -> dict[str, Any]:
    if not _is_open(value):
        return {}
    return {**getattr(value, "__dict__", {}), **{name: slot.__get__(value) for name, slot in _slots(value)}}


@contextmanager
def restored(everything: list[Held]) -> Iterator[None]:
    """Undo what happens to these objects inside the block. Tensors get their old memory back.

    A deep copy would not do: hooks and lambdas of the copy would still reach the original.
    """
    with ExitStack() as undo:
        for value in (held.value for held in everything):
            _remember(value, undo)
            if _is_open(value):
                if isinstance(getattr(value, "__dict__", None), dict):
                    _remember(vars(value), undo)
                for _, slot in _slots(value):
                    undo.callback(slot.__set__, value, slot.__get__(value))
        yield


def _remember(value: Any, undo: ExitStack) -> None:
    if isinstance(value, Tensor):
        if value.is_leaf:
            undo.callback(setattr, value, "grad", value.grad)
            undo.callback(setattr, value, "requires_grad", value.requires_grad)
            _remember(value.grad, undo)
        undo.callback(setattr, value, "data", value.data)
    elif isinstance(value, dict):
        undo.callback(_refill, value, list(value.items()))
    elif isinstance(value, list | deque | set):
        undo.callback(_refill, value, list(value))
    elif type(value) is np.ndarray and value.flags.writeable:
        undo.callback(np.copyto, value, value.copy())
    elif isinstance(value, torch.Generator):
        undo.callback(value.set_state, value.get_state())
    elif isinstance(value, np.random.Generator):
        undo.callback(setattr, value.bit_generator, "state", copy.deepcopy(value.bit_generator.state))
    elif isinstance(value, np.random.RandomState):
        undo.callback(value.set_state, value.get_state())
    elif type(value) is random.Random:
        undo.callback(value.setstate, value.getstate())


def _refill(container: Any, items: list[Any]) -> None:
    def identities(entries: Any) -> list[Any]:
        return [tuple(map(id, entry)) if isinstance(container, dict) else id(entry) for entry in entries]

    # Left alone if unchanged, since some containers are read-only.
    if identities(container.items() if isinstance(container, dict) else container) == identities(items):
        return
    container.clear()
    if isinstance(container, dict):
        for key, item in items:
            container[key] = item
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
