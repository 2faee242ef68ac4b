"""Noting what objects hold, so that a trial can be taken back."""

import copy
import functools
import random
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_DEEPEST = 4  # a listener is a method of a handler, which has a part, which has a generator
_MOST_ITEMS = 64  # a longer list is data


@contextmanager
def attributes_kept(holders: Iterable[Any]) -> Iterator[None]:
    """Afterwards each attribute is the object that it was. What has changed inside such an object stays."""
    before = [(vars(each), dict(vars(each))) for each in holders if isinstance(getattr(each, "__dict__", None), dict)]
    try:
        yield
    finally:
        for attributes, values in before:
            put_back_attributes(attributes, values)


def put_back_attributes(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    attributes.update(before)  # never empty, since another thread may be reading them
    for name in attributes.keys() - before.keys():
        del attributes[name]


@contextmanager
def states_kept(holders: Iterable[Any]) -> Iterator[None]:
    """Only a state that has changed is loaded, since some objects take loading for the start of a resume."""
    before = [(each, copy.deepcopy(each.state_dict())) for each in holders if hasattr(each, "load_state_dict")]
    try:
        yield
    finally:
        for holder, state in before:
            if not _same(holder.state_dict(), state):
                holder.load_state_dict(state)


def _same(one: Any, other: Any) -> bool:
    (ones, shape), (others, other_shape) = map(torch.utils._pytree.tree_flatten, (one, other))
    return shape == other_shape and all(map(_same_leaf, ones, others))


def _same_leaf(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        one, other = _local(one).to_dense(), _local(other).to_dense()
    elif not isinstance(one, np.ndarray):
        return one is other or bool(one == other)
    return one.shape == np.shape(other) and bool(((one == other) | ((one != one) & (other != other))).all())


def _local(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).data


@contextmanager
def parameters_kept(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Meanwhile there are no gradients. The copies wait on the host, so that the device needs no more memory."""
    before = []
    for parameter in parameters:
        values, gradient = _local(parameter), parameter.grad
        is_plain = type(values) is Tensor and not values.is_meta  # a quantised weight is never changed by a pass
        copies = values.to("cpu", copy=True) if is_plain else None, None if gradient is None else _on_host(gradient)
        before.append((parameter, *copies))
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, weights, gradient in before:
            if weights is not None:
                _local(parameter).copy_(weights)
            parameter.grad = None if gradient is None else gradient.to(parameter.device)


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def generators_within(roots: Iterable[Any]) -> list[Any]:
    """Return the random generators that these objects have as attributes, or that these functions name."""
    found, seen, level = [], set[int](), list(roots)
    for _ in range(_DEEPEST + 1):
        fresh = list({id(each): each for each in level if id(each) not in seen}.values())
        seen.update(map(id, fresh))
        found += [each for each in fresh if issubclass(type(each), _GENERATORS)]
        level = [part for each in fresh for part in _parts_of(each)]
    return [each for each in found if not isinstance(each, random.SystemRandom)]


def _parts_of(value: Any) -> Iterable[Any]:
    kind = type(value)
    if kind is types.MethodType:
        return value.__self__, value.__func__
    if kind is functools.partial:
        return value.func, *value.args, *value.keywords.values()
    if kind is types.FunctionType:
        return _named_by(value)
    if kind in (list, tuple, dict):
        return () if len(value) > _MOST_ITEMS else value.values() if kind is dict else value
    # A loader's generator is the data's business, and may be in use on another thread.
    if issubclass(kind, (type, types.ModuleType, Tensor, torch.utils.data.DataLoader)):
        return ()
    attributes: Any = None
    with suppress(AttributeError):
        attributes = object.__getattribute__(value, "__dict__")  # which wakes no lazy proxy
    return list(attributes.values()) if isinstance(attributes, dict) else ()


def _named_by(function: Callable[..., Any]) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a name that has no value yet
            yield cell.cell_contents
    yield from function.__defaults__ or ()
    yield from (function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__)
