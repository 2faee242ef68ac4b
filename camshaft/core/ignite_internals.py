"""The only module that touches ignite's private names. Contract tests pin each of them."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ignite.engine import Engine, EventsList

from camshaft.core.events import Events, Phase

_PHASES = {phase: index for index, phase in enumerate(Phase)}
#: Within a phase the run's own bookkeeping goes first, then handlers by name, then plain functions.
_RUN, _HANDLER, _FUNCTION = range(3)


class Slot(NamedTuple):
    """A listener's place within an event, and what to call it."""

    phase: Phase
    kind: int
    owner: str
    label: str
    builtin: bool

    @property
    def order(self) -> tuple[int, int, str]:
        return _PHASES[self.phase], self.kind, self.owner

    @property
    def is_bookkeeping(self) -> bool:
        return self.kind == _RUN


def _slot(function: Any) -> Slot:
    # functools.wraps copies the attribute, so it survives event filters and profilers.
    slot: Slot | None = getattr(function, "camshaft_slot", None)
    return slot or Slot(Phase.DEFAULT, _FUNCTION, "", _name(function), builtin=False)


def _name(function: Any) -> str:
    return str(getattr(function, "__qualname__", type(function).__name__))


def process_function(engine: Engine) -> Callable[..., Any]:
    return engine._process_function


def listen(engine: Engine, event: Any, method: Callable[..., Any], phase: Phase, owner: str = "") -> None:
    """Add a listener at a phase. With no `owner` it is the run's own."""
    listener: Any = functools.partial(method)
    listener.__qualname__ = f"{owner}.{method.__name__}" if owner else _name(method)
    builtin = (method.__module__ or "").startswith("camshaft.")
    listener.camshaft_slot = Slot(phase, _HANDLER if owner else _RUN, owner, listener.__qualname__, builtin)
    engine.add_event_handler(event, listener)


def remove_listeners(engine: Engine, owner: object) -> None:
    for entries in engine._event_handlers.values():
        entries[:] = [e for e in entries if getattr(getattr(e[0], "func", None), "__self__", None) is not owner]


def keep_in_phase_order(engine: Engine) -> None:
    """Make the engine file each new listener under its phase."""
    add = engine.add_event_handler

    def add_in_order(event_name: Any, handler: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        handle = add(event_name, handler, *args, **kwargs)
        if not isinstance(event_name, EventsList):  # ignite comes back here for each member of a list
            entries = engine._event_handlers[event_name]
            # Only the new one moves: ignite's profilers put theirs first and last by hand.
            order = _slot(entries[-1][0]).order
            place = next((i for i, entry in enumerate(entries) if _comes_after(entry[0], order)), None)
            if place is not None:
                entry = entries.pop()
                # A new list, since this event may be firing now.
                engine._event_handlers[event_name] = [*entries[:place], entry, *entries[place:]]
        return handle

    engine.add_event_handler = add_in_order  # type: ignore[method-assign]


def _is_ours(function: Any) -> bool:
    return hasattr(function, "camshaft_slot")


def _comes_after(function: Any, order: tuple[int, int, str]) -> bool:
    return _slot(function).order > order and "TimeProfiler." not in _name(function)


def fire(engine: Engine, event: Any, *event_args: Any, **event_kwargs: Any) -> None:
    """What `fire_event` does, without its scan of all events and its debug message."""
    engine.last_event_name = event
    for function, args, kwargs in engine._event_handlers[event]:
        if args and type(args[0]) is weakref.ref:
            if len(args) == 1 and not (kwargs or event_args or event_kwargs):
                function(args[0]())
            else:
                function(args[0](), *event_args, *args[1:], **kwargs, **event_kwargs)
        else:
            function(*event_args, *args, **kwargs, **event_kwargs)


def fire_up_to(engine: Engine, event: Any, last: Phase) -> None:
    """Run only the handlers of the early phases."""
    for function, _, _ in engine._event_handlers[event]:
        if _is_ours(function) and _PHASES[_slot(function).phase] <= _PHASES[last]:
            function(engine)


def slots(engine: Engine, event: Any) -> list[Slot]:
    return [_slot(function) for function, _, _ in engine._event_handlers.get(event, ())]


def known_events(engine: Engine) -> list[Any]:
    return list(dict.fromkeys([*Events, *engine._allowed_events]))


@contextmanager
def listeners_wrapped(engine: Engine, wrap: Callable[[Any, Slot, Any], Any]) -> Iterator[None]:
    """For a while, call `wrap(event, slot, function)` in place of each listener."""
    originals = {}
    for event, entries in list(engine._event_handlers.items()):
        engine._event_handlers[event] = []
        for function, args, kwargs in entries:
            wrapper = functools.update_wrapper(wrap(event, _slot(function), function), function)
            wrapper.__dict__.setdefault("_parent", weakref.ref(function))  # so that it can still be removed
            originals[wrapper] = function
            engine._event_handlers[event].append((wrapper, args, kwargs))
    try:
        yield
    finally:
        for event, entries in list(engine._event_handlers.items()):
            engine._event_handlers[event] = [
                (next((old for new, old in originals.items() if new is function), function), args, kwargs)
                for function, args, kwargs in entries
            ]


def surround_stock_loop(engine: Engine, around: Callable[[], Any], finished: Callable[[], bool]) -> None:
    """Run ignite's own loop inside the context `around()`, and let `finished` say when it is done."""
    internal_run = engine._internal_run
    contexts: list[Any] = []

    def run() -> Any:
        if engine._internal_run_generator is None:  # otherwise it goes on after interrupt()
            context = around()
            context.__enter__()
            contexts.append(context)
        try:
            state = internal_run()
        except BaseException as error:
            engine._internal_run_generator = None
            contexts.pop().__exit__(type(error), error, error.__traceback__)
            raise
        if engine._internal_run_generator is None:
            contexts.pop().__exit__(None, None, None)
        return state

    def reraise(error: BaseException) -> None:
        raise error  # ignite would call the listeners twice, and then carry on as if nothing had happened

    patched: Any = engine
    patched._internal_run = patched._internal_run_legacy = run
    patched._handle_exception = reraise
    patched._is_done = lambda _: finished()
    patched._setup_dataloader_iter = lambda: None


def feed_stock_loop(engine: Engine, batches: Iterator[Any], done: int) -> None:
    engine._dataloader_iter = batches
    engine._init_iter = done
