"""Noticing, in a few microseconds, whether some code has used the host's global random generators."""

import ctypes
import random
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

from camshaft.data import randomness


def _memory(generator: object) -> memoryview:
    """A view of an object's bytes after its header. Asking numpy for its state takes as long as a small batch.

    In CPython, `id` is the object's address. The view ends with the object, is only read, and must not outlive it.
    """
    size = type(generator).__basicsize__ - object.__basicsize__
    return memoryview((ctypes.c_char * size).from_address(id(generator) + object.__basicsize__)).toreadonly()


# These names keep the objects alive, so the views stay valid.
_PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
_NUMPY: Any = np.random.rand.__self__  # type: ignore[attr-defined]
_BITS = np.random.mtrand.get_bit_generator()
_PYTHON_VIEW, *_NUMPY_VIEWS = map(_memory, (_PYTHON, _NUMPY, _BITS))


@cache
def _memory_shows_draws() -> bool:
    python, bits = random.Random(0), np.random.MT19937(0)
    numpy = np.random.RandomState(bits)
    numpy.standard_normal()  # numpy draws two normals at a time, and keeps the second for the next call
    for holder, draw in ((python, python.random), (numpy, numpy.standard_normal), (bits, numpy.rand)):
        before = bytes(_memory(holder))
        draw()
        if bytes(_memory(holder)) == before:
            return False
    return type(_BITS) is np.random.MT19937


def can_be_noticed() -> bool:
    """Whether a `Watch` works with this Python and numpy, and with the bit generator that numpy has now."""
    return _memory_shows_draws() and np.random.mtrand.get_bit_generator() is _BITS


class _Spy:
    """Stands in for a name through which a generator's state can be read with no draw, and counts its uses."""

    uses = 0

    def __init__(self, module: Any, name: str) -> None:
        self.names, self.name, self.original = vars(module), name, getattr(module, name)

    def step_in(self) -> None:
        self.names[self.name] = self

    def step_out(self) -> None:
        self.names[self.name] = self.original

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        _Spy.uses += 1
        return self.original(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        _Spy.uses += 1
        return getattr(self.original, name)


class _TorchRandom(ModuleType):
    """The class of `torch.random` during a watch. It hands out the real generator, since operators refuse a spy."""

    @property
    def default_generator(self) -> torch.Generator:
        _Spy.uses += 1
        return torch.default_generator


class _GeneratorSpy(_Spy):
    """Only the functions of `torch.random` see this spy, since they read their globals and not their module."""

    def step_in(self) -> None:
        torch.random.__class__, self.names[self.name] = _TorchRandom, self

    def step_out(self) -> None:
        self.names[self.name], torch.random.__class__ = self.original, ModuleType


# torch.initial_seed, get_rng_state and fork_rng all go through `default_generator`.
_SPIES = [_GeneratorSpy(torch.random, "default_generator"), _Spy(random, "getstate"), _Spy(np.random, "get_state")]


class _LastState:
    """Asks for a generator's state only if its memory has changed since the last time."""

    def __init__(self, ask: Callable[[], Any]) -> None:
        self._ask, self._memory, self._state = ask, object(), None

    def given(self, memory: object) -> Any:
        if self._memory != memory:
            self._state, self._memory = self._ask(), memory
        return self._state


_LAST_PYTHON, _LAST_NUMPY = _LastState(_PYTHON.getstate), _LastState(partial(_NUMPY.get_state, legacy=False))


def _states_given(others: tuple[Any, Any]) -> randomness.RandomState:
    return {"python": _LAST_PYTHON.given(others[0]), "numpy": _LAST_NUMPY.given(others[1])}


def capture(device: torch.device) -> randomness.RandomState:
    """As `randomness.random_state`, and several times as fast while `random` and numpy are not used."""
    if not can_be_noticed():
        return randomness.random_state(device)
    state = {**_states_given(_others()), "torch": torch.default_generator.get_state()}
    if device.type not in ("cpu", "meta"):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


class Watch:
    """A context that says in `used` whether its block has used the generators. With `undo`, it puts them back."""

    used = False

    def __init__(self, *, undo: bool) -> None:
        self._undo = undo

    def __enter__(self) -> None:
        self._torch, self._others = torch.default_generator.get_state(), _others()
        self._state, self._spy_uses = _states_given(self._others) if self._undo else {}, _Spy.uses
        self._spies = [spy for spy in _SPIES if spy.names[spy.name] is spy.original]
        for spy in self._spies:
            spy.step_in()

    def __exit__(self, *error: object) -> None:
        for spy in self._spies:
            spy.step_out()
        now = _bytes(torch.default_generator.get_state()), _others(), _Spy.uses
        self.used = now != (_bytes(self._torch), self._others, self._spy_uses)
        if self.used and self._undo:
            randomness.restore({**self._state, "torch": self._torch})


def _bytes(state: torch.Tensor) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def _others() -> tuple[Any, Any]:
    """The memory of `random`, and that of numpy."""
    return (_PYTHON_VIEW.tobytes(), _PYTHON.gauss_next), b"".join(_NUMPY_VIEWS)
