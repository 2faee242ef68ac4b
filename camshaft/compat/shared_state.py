"""One state in two objects, so that what users put on `engine.state` never collides with what is ours.

ignite's attributes live on `engine.state`, and ours on the run's own state. Each object shows the
other's. A value that a user assigns to `engine.state` hides ours there, and the run never sees it.
"""

import inspect
from numbers import Integral
from operator import attrgetter
from typing import Any

from ignite.engine import Engine
from ignite.engine import State as IgniteState

from camshaft.core.events import COUNTERS
from camshaft.core.state import State

COUNTER_PREFIX = "camshaft_"

_LINK = "camshaft_state"
_IGNITES = ("iteration", "epoch", "epoch_length", "max_epochs", "max_iters", "output", "batch", "metrics")
_IGNITES_OTHERS = ("dataloader", "seed", "times")


class _OwnState(State):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.has_max_steps = hasattr(type(engine), "request_stop")  # our Engine, and not ignite's
        self._add_own_attributes()


class _EngineState(State):
    """The class that `engine.state` is given."""


class _Ours:
    """An attribute of ours on `engine.state`. It has no `__set__`, so a value of the user's hides it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, state: Any, owner: type) -> Any:
        if state is None:
            return self
        # Before ignite's EMAHandler or a state scheduler takes a name, its attach() asks whether the name is free.
        caller = inspect.currentframe().f_back  # type: ignore[union-attr]
        if caller.f_code.co_name == "attach" and caller.f_globals["__name__"].startswith("ignite.handlers."):  # type: ignore[union-attr]
            raise AttributeError(self._name)
        return getattr(vars(state)[_LINK], self._name)


class _Assignable(_Ours):
    """Listeners may replace this value while the run has one. At other times the name is the user's."""

    def __get__(self, state: Any, owner: type) -> Any:
        if state is None:
            return self
        return vars(state).get(self._name, getattr(vars(state)[_LINK], self._name))

    def __set__(self, state: Any, value: Any) -> None:
        own = vars(state)[_LINK]
        if self._name == "max_steps":
            meant_for_us = own.has_max_steps and (value is None or isinstance(value, Integral))
        else:
            meant_for_us = own.prediction is not None
        if meant_for_us and self._name not in vars(state):
            setattr(own, self._name, value)
        else:
            vars(state)[self._name] = value


def _ignites(name: str) -> property:
    return property(attrgetter(f"_engine.state.{name}"), lambda self, value: setattr(self._engine.state, name, value))


for _name in (*_IGNITES, *_IGNITES_OTHERS):
    setattr(_OwnState, _name, _ignites(_name))
for _name in (vars(State()).keys() | {"next_step", "finished"}) - vars(IgniteState()).keys():
    assignable = _name in ("prediction", "target", "objective", "max_steps")
    setattr(_EngineState, _name, (_Assignable if assignable else _Ours)(_name))
for _name in set(COUNTERS.values()):
    setattr(_EngineState, COUNTER_PREFIX + _name, property(attrgetter(f"{_LINK}.{_name}")))


def share_state(engine: Engine, own: State | None = None) -> State:
    """Make `engine.state` show the run's own state, and return that. The object stays, since users may hold it."""
    own, theirs = own or _OwnState(engine), engine.state
    vars(theirs)[_LINK] = own
    if type(theirs) is IgniteState:
        theirs.__class__ = _EngineState
    elif not isinstance(theirs, _EngineState):
        theirs.__class__ = type(type(theirs).__name__, (_EngineState, type(theirs)), {})
    return own


def own_state(state: State) -> State:
    """Return the run's own state, given either object."""
    own: State = getattr(state, _LINK, state)
    return own
