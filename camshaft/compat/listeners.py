"""Keeping ignite's lists of listeners in the order of our phases, and calling them."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from ignite.engine import Engine, EventsList

from camshaft.common.notices import printable
from camshaft.compat import ignite_internals as internals
from camshaft.compat.ignite_internals import Entry
from camshaft.compat.shared_state import COUNTER_PREFIX
from camshaft.core.events import COUNTERS, CallCount, Events, Phase, StepEvents

#: Within a phase the run's own bookkeeping goes first, then handlers by name, then plain functions.
_BOOKKEEPING, _HANDLER, _FUNCTION = range(3)


class Listener(NamedTuple):
    """A function that is called on an event, as `Run.listeners` describes it.

    Attributes:
        event: The event.
        phase: The phase within the event.
        label: What `engine.describe()` shows, such as "ClipGradients.clip".
        handler: The handler whose method it is, or None for a plain function or one of ignite's handlers.
        same_on_all_ranks: Whether it is marked as never skipping an update on only some ranks.

    Examples:
        >>> from camshaft import Engine, Events
        >>> from camshaft.kit import Listener, run_of
        >>> engine = Engine(lambda engine, batch: None)
        >>> @engine.on(Events.STARTED)
        ... def greet(): ...
        >>> first: Listener = run_of(engine).listeners()[0]
        >>> first.label, first.event.name, first.phase.name
        ('greet', 'STARTED', 'DEFAULT')
    """

    event: Any
    phase: Phase
    label: str
    handler: Any = None
    same_on_all_ranks: bool = False


class _Mark(NamedTuple):
    listener: Listener
    order: tuple[int, int, str]

    @property
    def is_bookkeeping(self) -> bool:
        return self.order[1] == _BOOKKEEPING


def _mark_of(event: Any, function: Any) -> _Mark:
    # functools.wraps copies the attribute, so it survives event filters and profilers.
    mark = getattr(function, "camshaft_mark", None)
    if isinstance(mark, _Mark):  # a Mock has every attribute
        return mark
    label = str(getattr(function, "__qualname__", type(function).__name__))
    return _Mark(Listener(event, Phase.DEFAULT, label), (Phase.DEFAULT.position, _FUNCTION, ""))


def _call(entry: Entry, *event_args: Any, **event_kwargs: Any) -> None:
    function, args, kwargs = entry
    if args and type(args[0]) is weakref.ref:
        function(args[0](), *event_args, *args[1:], **{**kwargs, **event_kwargs})
    else:
        function(*event_args, *args, **{**kwargs, **event_kwargs})


class Listeners:
    def __init__(self, engine: Engine) -> None:
        internals.check_ignite()
        self._engine, self._entries = engine, internals.entries_by_event(engine)
        self._overridden = internals.overridden_firing(engine)
        self.count = CallCount()
        # ignite gives every state in the process these counters, so their names must be no user's.
        counters = {event: name if name == "iteration" else COUNTER_PREFIX + name for event, name in COUNTERS.items()}
        engine.register_events(*StepEvents, event_to_attr=counters)

    def add(self, event: Any, method: Callable[..., Any], phase: Phase, handler: Any = None) -> None:
        """With no `handler`, the listener is the run's own bookkeeping."""
        function: Any = functools.partial(method)
        # A listener's underscore only keeps it out of help(), so its label has none.
        label = method.__qualname__ if handler is None else f"{handler.name}.{method.__name__.removeprefix('_')}"
        function.__qualname__ = label
        alike = handler is None or getattr(method, "camshaft_same_on_all_ranks", False)
        order = (phase.position, _BOOKKEEPING, "") if handler is None else (phase.position, _HANDLER, handler.name)
        function.camshaft_mark = _Mark(Listener(event, phase, label, handler, alike), order)
        self._engine.add_event_handler(event, function)

    def remove(self, handler: Any) -> None:
        for event, entries in self._entries.items():
            entries[:] = [entry for entry in entries if _mark_of(event, entry[0]).listener.handler is not handler]

    def keep_in_phase_order(self) -> None:
        """Make the engine file each new listener under its phase."""
        add = self._engine.add_event_handler

        def add_in_order(event_name: Any, handler: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            handle = add(event_name, handler, *args, **kwargs)
            if not isinstance(event_name, EventsList):  # ignite comes back here for each member of a list
                self._move_newest(event_name)
            return handle

        self._engine.add_event_handler = add_in_order  # type: ignore[method-assign]

    def _move_newest(self, event: Any) -> None:
        entries = self._entries[event]
        *older, newest = (_mark_of(event, function) for function, _, _ in entries)
        for place, mark in enumerate(older):
            # ignite's profilers put their listeners first and last by hand, and there they stay.
            if mark.order > newest.order and "TimeProfiler." not in mark.listener.label:
                entry = entries.pop()
                self._entries[event] = [*entries[:place], entry, *entries[place:]]  # a new list: it may be firing
                return

    def fire(self, event: Any, *event_args: Any, **event_kwargs: Any) -> None:
        """What `fire_event` does, without its scan of all events and its debug message."""
        engine, entries, ours = self._engine, self._entries[event], type(event) is StepEvents
        if ours:
            if not entries:
                return
        elif self._overridden is not None:
            self._overridden(event, *event_args, **event_kwargs)
            return
        outer, engine.last_event_name = engine.last_event_name, event
        for entry in entries:
            self.count.begun += 1
            function, args, kwargs = entry
            if len(args) == 1 and type(args[0]) is weakref.ref and not (kwargs or event_args or event_kwargs):
                function(args[0]())
            else:
                _call(entry, *event_args, **event_kwargs)
        if ours:  # our events fire within ignite's, whose later listeners may read the last event's name
            engine.last_event_name = outer

    def calls(self, event: Any, phases: range | None = None) -> Iterator[tuple[Listener, Callable[[], None]]]:
        """Yield the listeners of some phases, each with a function that calls it."""
        outer = self._engine.last_event_name
        for entry in list(self._entries[event]):
            listener = _mark_of(event, entry[0]).listener
            if phases is None or listener.phase.position in phases:
                self._engine.last_event_name = event
                self.count.begun += 1
                yield listener, functools.partial(_call, entry)
        self._engine.last_event_name = outer

    def any_for(self, event: Any) -> bool:
        return bool(self._entries[event])

    def of(self, event: Any) -> list[Listener]:
        """The event's listeners in order, without the run's own bookkeeping."""
        marks = [_mark_of(event, function) for function, _, _ in self._entries.get(event, ())]
        return [mark.listener for mark in marks if not mark.is_bookkeeping]

    def all(self) -> list[Listener]:
        events = dict.fromkeys([*Events, *internals.known_events(self._engine)])
        return [listener._replace(event=event) for event in events for listener in self.of(event)]

    def describe(self) -> str:
        """A table of what runs on each event, in order."""
        rows = [("event", "phase", "handler")]
        for event, phase, label, *_ in self.all():
            rows.append((getattr(event, "name", event), phase.name, printable(label).replace("\n", " ")))
        widths = [max(len(row[column]) for row in rows) for column in range(3)]
        lines = [" | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
        lines.insert(1, " | ".join("-" * width for width in widths))
        return "\n".join(f"| {line} |" for line in lines)

    @contextmanager
    def wrapped(self, around: Callable[[Listener], AbstractContextManager[Any]]) -> Iterator[None]:
        """For a while, run each listener inside the context `around(listener)`."""
        originals: dict[Any, Any] = {}

        def wrap(event: Any, function: Callable[..., Any]) -> Callable[..., Any]:
            listener = _mark_of(event, function).listener._replace(event=event)

            @functools.wraps(function)
            def wrapper(*args: Any, **kwargs: Any) -> None:
                with around(listener):
                    function(*args, **kwargs)

            internals.keep_removable(wrapper, function)
            originals[id(wrapper)] = wrapper, function
            return wrapper

        self._replace_each(wrap)
        try:
            yield
        finally:
            self._replace_each(lambda event, function: originals.get(id(function), (None, function))[1])

    def _replace_each(self, change: Callable[[Any, Any], Any]) -> None:
        for event, entries in list(self._entries.items()):
            self._entries[event] = [(change(event, function), args, kwargs) for function, args, kwargs in entries]
