"""Copying a metric without the model, the engine or a pretrained network that it refers to."""

import copy
import operator
from collections import deque
from collections.abc import Mapping
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
from ignite.engine import Engine as IgniteEngine
from ignite.engine import State as IgniteState
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from camshaft import Handler, Loader

_OF_THE_RUN = (IgniteEngine, IgniteState, Handler, Optimizer, nn.Parameter, DataLoader, Dataset, Loader)
_HAS_NO_CONSTRUCTOR = 1 << 7  # Py_TPFLAGS_DISALLOW_INSTANTIATION
_WHOLE = (Tensor, np.ndarray, np.generic, int, float, str, bytes, type, FunctionType, type(None))


def keeps_its_own_sums(metric: Any) -> bool:
    return all(hasattr(metric, method) for method in ("reset", "update", "compute"))


def own_copy(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Metrics that share no sums with these. A part that several of them share is copied once."""
    stateful = {name: metric for name, metric in metrics.items() if keeps_its_own_sums(metric)}
    seen: dict[int, Any] = {}
    shared: dict[int, Any] = {}
    waiting = list(stateful.values())
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if _is_only_referred_to(value):
            shared[id(value)] = value
        elif not isinstance(value, (*_WHOLE, MethodType)):
            try:
                waiting += parts_of(value).values() if is_transparent(value) else contents_of(value)
            except TypeError:  # it cannot be copied, as a lock or an open file cannot
                shared[id(value)] = value
    # Copying a method would copy its object, which may be the user's whole program.
    shared |= {key: each for key, each in seen.items() if type(each) is MethodType and id(each.__self__) not in seen}
    cells = {key: CellType() for key, each in seen.items() if key not in shared and keeps_its_own_sums(type(each))}
    closures = {key: _with_cells(each, cells) for key, each in seen.items() if isinstance(each, FunctionType)}
    copied, contents = copy.deepcopy((stateful, [seen[key] for key in cells]), shared | closures)
    for cell, content in zip(cells.values(), contents, strict=True):
        cell.cell_contents = content
    return {**metrics, **copied}


def _with_cells(function: FunctionType, cells: dict[int, CellType]) -> FunctionType:
    """A lambda that a metric has made refers to that metric, and in the copy it must refer to the copy."""
    closure = function.__closure__ or ()
    new = tuple(cell if cell == CellType() else cells.get(id(cell.cell_contents), cell) for cell in closure)
    if all(map(operator.is_, new, closure)):
        return function
    twin = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, new)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _is_only_referred_to(value: Any) -> bool:
    if isinstance(value, nn.Module) and not isinstance(value, nn.ModuleList | nn.ModuleDict):
        return not keeps_its_own_sums(value) and next(value.parameters(), None) is not None
    return isinstance(value, _OF_THE_RUN)


def is_transparent(value: Any) -> bool:
    """Whether `parts_of` gives all that the value holds, which is not so for a class written in C."""
    if isinstance(value, dict | list | tuple | deque | SimpleNamespace):
        return True
    return not any(map(_is_written_in_c, type(value).__mro__[:-1]))


def _is_written_in_c(kind: type) -> bool:
    return isinstance(vars(kind).get("__new__"), BuiltinFunctionType) or bool(kind.__flags__ & _HAS_NO_CONSTRUCTOR)


def parts_of(value: Any) -> dict[Any, Any]:
    """A container's items, or an object's attributes."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    state: Any = object.__getstate__(value)
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    return {**(attributes or {}), **(slots or {})}


def contents_of(value: Any) -> list[Any]:
    """What a copy of an object that is not transparent would be made from."""
    recipe = value.__reduce_ex__(4)
    return [] if isinstance(recipe, str) else [*recipe[1:3], *(list(items or ()) for items in recipe[3:5])]
