"""The only module that touches the private names of ignite's engine. `check_ignite` tries each before its first use."""

import functools
import logging
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import ignite
from ignite.engine import Engine, Events

#: A listener as ignite keeps it: the function, its arguments and its keywords.
Entry = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]

TESTED_VERSION = "0.5.5"


def process_function(engine: Engine) -> Callable[..., Any]:
    return engine._process_function


def entries_by_event(engine: Engine) -> dict[Any, list[Entry]]:
    return engine._event_handlers


def known_events(engine: Engine) -> list[Any]:
    return engine._allowed_events


def overridden_firing(engine: Engine) -> Callable[..., None] | None:
    """The method with which a subclass watches ignite's events, if it has one."""
    return None if type(engine)._fire_event is Engine._fire_event else engine._fire_event


def keep_removable(wrapper: Callable[..., Any], function: Callable[..., Any]) -> None:
    """Let `remove_event_handler(function)` find the wrapper that stands in for it."""
    wrapper.__dict__.setdefault("_parent", weakref.ref(function))


class LoopHooks:
    """The places at which ignite's own loop can be steered. Each method replaces one on a single engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine: Any = engine

    def around_runs(self, around: Callable[[], Any]) -> None:
        """Run the loop inside the context `around()`, and let every exception through."""
        engine, internal_run = self._engine, self._engine._internal_run
        contexts: list[Any] = []

        def run() -> Any:
            if engine._internal_run_generator is None:  # otherwise it goes on after interrupt()
                if contexts:
                    dropped = RuntimeError("The run was interrupted, and the engine was then made to start over.")
                    contexts.pop().__exit__(RuntimeError, dropped, None)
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

        engine._internal_run = engine._internal_run_legacy = run
        engine._handle_exception = reraise

    def decide_the_end(self, is_done: Callable[[bool], bool]) -> None:
        """`is_done` is given ignite's own verdict."""
        ignites = self._engine._is_done
        self._engine._is_done = lambda state: is_done(ignites(state))

    def filter_the_flags(self, flags: Callable[[], tuple[Any, Any]]) -> None:
        """Between events, show the loop `flags()` in place of `should_terminate` and its twin for the epoch."""
        engine, look_at_flags = self._engine, self._engine._maybe_terminate_or_interrupt

        def look() -> Iterator[Any]:
            shown = flags()
            if any(shown) or engine.should_interrupt:
                true = engine.should_terminate, engine.should_terminate_single_epoch
                engine.should_terminate, engine.should_terminate_single_epoch = shown
                yield from look_at_flags()  # it raises if a flag is set, and the flags then stay as shown
                engine.should_terminate = engine.should_terminate or true[0]
                engine.should_terminate_single_epoch = engine.should_terminate_single_epoch or true[1]

        engine._maybe_terminate_or_interrupt = look

    def open_the_data_if(self, allowed: Callable[[], bool]) -> None:
        open_data = self._engine._setup_dataloader_iter
        self._engine._setup_dataloader_iter = lambda: open_data() if allowed() else None

    @property
    def iterator(self) -> Iterator[Any] | None:
        """Where the loop takes its next batch from."""
        iterator: Iterator[Any] | None = self._engine._dataloader_iter
        return iterator

    @iterator.setter
    def iterator(self, iterator: Iterator[Any] | None) -> None:
        self._engine._dataloader_iter = iterator

    @property
    def batches_done(self) -> int:
        """How many batches of the epoch that starts now the loop takes as done."""
        engine, state = self._engine, self._engine.state
        if engine._init_iter is None and self.iterator is None:
            return int(state.iteration % state.epoch_length if state.epoch_length else state.iteration)
        return int(engine._init_iter or 0)

    @batches_done.setter
    def batches_done(self, done: int) -> None:
        self._engine._init_iter = done


def _step(engine: Engine, batch: Any) -> Any:
    return batch


def _quiet_engine(step: Callable[[Engine, Any], Any] = _step) -> Engine:
    engine = Engine(step)
    engine.logger, engine.interrupt_resume_enabled = logging.Logger("probe", logging.CRITICAL), True
    return engine


def _listeners_are_triples() -> bool:
    engine = _quiet_engine()
    engine.add_event_handler(Events.STARTED, _step, 1)
    ((function, (reference, argument), keywords),) = engine._event_handlers[Events.STARTED]
    return (function, type(reference), reference(), argument, keywords) == (_step, weakref.ref, engine, 1, {})


def _a_filter_keeps_attributes() -> bool:
    engine, listener = _quiet_engine(), functools.partial(print)
    vars(listener)["mark"] = 1
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=2), listener)
    wrapper = engine._event_handlers[Events.ITERATION_COMPLETED][0][0]
    return bool(wrapper.mark == 1 and wrapper._parent() is listener)


def _the_loop_takes_an_iterator() -> bool:
    engine = _quiet_engine()
    given = {"_dataloader_iter": iter("abc"), "_init_iter": 3}
    had_them = given.keys() <= vars(engine).keys()
    engine.add_event_handler(Events.EPOCH_STARTED, lambda: vars(engine).update(given))
    output: Any = engine.run(range(5)).output
    return had_them and output == "b"


def _a_paused_loop_keeps_its_generator() -> bool:
    engine = _quiet_engine(lambda engine, batch: engine.interrupt())
    before = engine._internal_run_generator
    engine.run([1, 2])
    return before is None and engine._internal_run_generator is not None


def _the_loop_calls(name: str) -> bool:
    def replacement(*args: Any) -> None:
        raise LookupError(name)

    engine = _quiet_engine(lambda engine, batch: 1 / 0)
    setattr(engine, name, getattr(engine, name) and replacement)
    try:
        engine.run([1])
    except LookupError as error:
        return error.args == (name,)
    return False


_CALLED = (
    "_fire_event",
    "_internal_run",
    "_is_done",
    "_setup_dataloader_iter",
    "_handle_exception",
    "_maybe_terminate_or_interrupt",
)
_PROBES: dict[str, Callable[[], bool]] = {
    "_process_function": lambda: _quiet_engine()._process_function is _step,
    "_allowed_events": lambda: Events.STARTED in _quiet_engine()._allowed_events,
    "_event_handlers": _listeners_are_triples,
    "_parent": _a_filter_keeps_attributes,
    **{name: functools.partial(_the_loop_calls, name) for name in _CALLED},
    "_dataloader_iter and _init_iter": _the_loop_takes_an_iterator,
    "_internal_run_generator": _a_paused_loop_keeps_its_generator,
}


@functools.cache
def check_ignite() -> None:
    """Raise if this release of ignite has changed a private name that camshaft relies on."""
    for name, probe in _PROBES.items():
        cause = None
        try:
            if probe():
                continue
        except Exception as error:
            cause = error
        raise RuntimeError(
            f"camshaft relies on the private {name} of ignite's Engine, which has changed in ignite "
            f'{ignite.__version__}. Upgrade camshaft, or run: pip install "pytorch-ignite=={TESTED_VERSION}"'
        ) from cause
