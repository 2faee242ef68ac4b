"""Noting what objects hold, so that a trial can be taken back."""

import copy
import functools
import operator
import random
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_DEEPEST = 4  # a listener is a method of a handler, which has a part, which has a generator
_MOST_ITEMS = 64  # a longer list is data
_FORM = operator.attrgetter("shape", "dtype", "device", "requires_grad")


class Buffers:
    """Copies of the buffers of some modules and of all their parts."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(modules)
        self._places: list[tuple[nn.Module, str]] = []
        self._buffers: list[Tensor] = []
        self._copies: list[Tensor] = []
        #: The modules with all their parts, and the parts and named buffers that these had at the last search.
        self._parts: list[Any] = []
        self._found: list[Any] = []
        #: None unless all buffers are plain tensors, whose copies can be written over.
        self._forms: list[Any] | None = None
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []

    def take(self) -> "Buffers":
        """This runs in every step, so it searches the modules and makes new copies only when they have changed."""
        if self._is_as_before():
            for copies, buffers in self._groups:
                torch._foreach_copy_(copies, buffers)
        else:
            self._search()
            self._copy_anew()
        return self

    def _contents(self) -> list[Any]:
        contents: list[Any] = []
        for part in self._parts:
            if part._modules:
                contents += part._modules.values()
            if part._buffers:
                contents += part, *part._buffers.keys(), *part._buffers.values()
        return contents

    def _is_as_before(self) -> bool:
        return (
            self._forms is not None
            and len(found := self._contents()) == len(self._found)
            and all(map(operator.is_, found, self._found))
            and list(map(_FORM, self._buffers)) == self._forms
        )

    def _search(self) -> None:
        self._parts = parts = list[Any](self._modules)
        for part in parts:  # the list grows
            parts += [each for each in part._modules.values() if each is not None]
        self._found = self._contents()
        held = [(part, name, each) for part in parts for name, each in part._buffers.items() if _has_values(each)]
        self._places, self._buffers = [(part, name) for part, name, _ in held], [each for _, _, each in held]

    def _copy_anew(self) -> None:
        self._copies = [each.detach().clone() for each in self._buffers]
        are_plain = all(_is_plain(each) for each in self._found if isinstance(each, Tensor))
        self._forms = list(map(_FORM, self._buffers)) if are_plain else None
        # On a GPU, one kernel copies a whole list only if its tensors are of one type.
        groups: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}
        for own_copy, buffer in zip(self._copies, self._buffers, strict=True):
            copies, buffers = groups.setdefault((buffer.device, buffer.dtype), ([], []))
            copies.append(own_copy)
            buffers.append(buffer)
        self._groups = list(groups.values())

    def put_back(self, *, caches: bool = False) -> None:
        """A buffer that is not saved and has been replaced is a cache, whose size its module may have noted."""
        for (module, name), buffer, before in zip(self._places, self._buffers, self._copies, strict=True):
            is_cache = name in getattr(module, "_non_persistent_buffers_set", ())
            if getattr(module, name, None) is not buffer and (caches or not is_cache):
                setattr(module, name, buffer)
            if buffer.shape != before.shape or buffer.is_sparse:
                buffer.data = before.clone()
            elif 0 not in buffer.stride():  # an expanded tensor cannot be written to, by us or by its module
                with torch.inference_mode(buffer.is_inference()):
                    buffer.data.copy_(before)


def _has_values(buffer: Tensor | None) -> bool:
    return (
        buffer is not None
        and (type(buffer) is Tensor or not isinstance(buffer, nn.UninitializedBuffer))  # the second check is slow
        and not buffer.is_nested
        and (buffer.layout in (torch.strided, torch.sparse_coo))
    )


def _is_plain(buffer: Tensor) -> bool:
    return type(buffer) is Tensor and buffer.layout is torch.strided and not (buffer.is_nested or buffer.requires_grad)


@contextmanager
def attributes_kept(holders: Iterable[Any]) -> Iterator[None]:
    """Afterwards each attribute is the object that it was. What has changed inside such an object stays."""
    before = [(vars(each), dict(vars(each))) for each in holders if isinstance(getattr(each, "__dict__", None), dict)]
    try:
        yield
    finally:
        for attributes, values in before:
            attributes.update(values)  # never empty, since another thread may be reading them
            for name in attributes.keys() - values.keys():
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
