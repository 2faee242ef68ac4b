"""The training loop. It fires events, and leaves every feature to handlers."""

import time
from collections.abc import Callable, Iterable
from typing import Any, Self

from camshaft.common.options import check_integer
from camshaft.compat.adopt import attach_all, prepare
from camshaft.compat.ignite_internals import process_function
from camshaft.compat.lacking import EngineWithRefusals
from camshaft.core.events import Events
from camshaft.core.state import State
from camshaft.data.reader import Nothing


class Engine(EngineWithRefusals):
    """The training loop: it calls a step on each batch, and fires events around it.

    This is an ignite engine with a loop of its own, so ignite's handlers and metrics attach to it. The loop has no
    features. Validation, checkpoints and all else are handlers, which you add with `attach`.

    Args:
        process_function: A `TrainStep` or another `Step`. A plain function `(engine, batch)` works as in ignite,
            but needs `adopt` before handlers that work on the model.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import Accumulate
        >>> model = torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> state = engine.attach(Accumulate(2)).run([(torch.ones(8, 4), torch.ones(8, 1))] * 4, max_epochs=3)
        >>> state.iteration, state.step
        (12, 6)
    """

    state: State

    def __init__(self, process_function: Callable[[Any, Any], Any]) -> None:
        super().__init__(process_function)
        self._controller = prepare(self, own_loop=True)

    def attach(self, *handlers: Any) -> Self:
        """Attach handlers. The order in which you give camshaft's handlers changes nothing.

        Args:
            *handlers: Instances of `Handler`, or any objects that have an `attach(engine)` method.

        Returns:
            This engine.

        Raises:
            TypeError: An argument is a class or a plain function.
            ValueError: Two handlers conflict, or a handler cannot work with this engine's step.
        """
        return attach_all(self, *handlers)

    def request_stop(self, *, reason: str = "a stop was requested") -> None:
        """Interrupt the run on all ranks after the current window. The next call of `run` carries on from there.

        Args:
            reason: The text that `state.stop_reason` and the sinks show.
        """
        self._controller.request_stop(reason=reason)

    def request_end(self, *, reason: str = "an end was requested") -> None:
        """End the run on all ranks after the current window. Resuming from its checkpoint trains nothing.

        Args:
            reason: The text that `state.stop_reason` and the sinks show.
        """
        self._controller.request_end(reason=reason)

    def describe(self) -> str:
        """List what runs on each event, in the order in which it runs.

        Returns:
            A Markdown table of events, phases and listeners.
        """
        return self._controller.listeners.describe()

    def run(
        self,
        data: Iterable[Any] | None = None,
        max_epochs: int | None = None,
        max_iters: int | None = None,
        epoch_length: int | None = None,
        *,
        max_steps: int | None = None,
    ) -> State:
        """Train until the first limit is reached, or for one epoch if there is no limit.

        A `set_epoch` method of the data or its sampler is called before each pass over the data, counting from 0,
        unless you have set a `Loader`'s epoch yourself.

        Args:
            data: Any iterable of batches. With None, every batch is None, and `epoch_length` is required.
            max_epochs: The most epochs.
            max_iters: The most batches.
            epoch_length: The number of batches in an epoch. A pass over the data then goes on across epochs.
                By default, an epoch is one pass.
            max_steps: The most applied updates. If this is the only limit, epochs repeat until it is reached.

        Returns:
            `engine.state`.

        Raises:
            ValueError: The data is missing or empty, or a limit is not a positive integer.
            TypeError: The data cannot be iterated.
            RuntimeError: The engine is running already, or it would never end: `max_steps` is the only limit,
                and whole epochs, of 1,000 batches or more together, have passed without an update.
        """
        limits = {"max_epochs": max_epochs, "max_iters": max_iters, "max_steps": max_steps}
        _check_arguments(data, epoch_length, limits)
        afresh = self._set_limits(limits)
        self.state.dataloader = data
        self._controller.epochs.source = Nothing(epoch_length or 0) if data is None else data, epoch_length
        with self._controller.running(afresh=afresh):
            self._loop()
        return self.state

    def _loop(self) -> None:
        run, process, started = self._controller, process_function(self), time.time()
        state, own, fire = self.state, run.state, run.fire
        fire(Events.STARTED)
        while run.goes_on():
            epoch_started = time.time()
            state.epoch += 1
            fire(Events.EPOCH_STARTED)
            while not own.last_in_epoch and run.goes_on() and self._survives(Events.GET_BATCH_STARTED):
                state.batch = run.epochs.next_batch()
                if self._survives(Events.GET_BATCH_COMPLETED):
                    state.iteration += 1
                    if self._survives(Events.ITERATION_STARTED):
                        state.output = process(self, state.batch)
                        fire(Events.ITERATION_COMPLETED)
            state.times["EPOCH_COMPLETED"] = time.time() - epoch_started
            if own.last_in_epoch and not run.terminated:
                run.epochs.complete_epoch()
        state.times["COMPLETED"] = time.time() - started
        self._complete()

    def _survives(self, event: Any) -> bool:
        """Fire an event. Returns False if a listener called `terminate`, and no update is left to finish."""
        self._controller.fire(event)
        return not self.should_terminate or self._controller.goes_on()

    def _complete(self) -> None:
        if self.should_terminate or not self._controller.state.finished:
            self.should_terminate = self.should_terminate or True
            self._controller.fire(Events.TERMINATE)
        if self.should_terminate != "skip_completed":
            self._controller.fire(Events.COMPLETED)

    def _set_limits(self, limits: dict[str, int | None]) -> bool:
        """Returns whether the run starts over."""
        run, state = self._controller, self._controller.state
        if run.active:
            raise RuntimeError("This engine is running already. Use a second engine for a run within a run.")
        loaded = run.epochs.moved_by_user and state.iteration > 0
        # Clearing the limits is ignite's way to ask for a fresh start.
        has_limits = any(getattr(state, name) is not None for name in limits)
        carries_on = loaded or (run.interrupted and has_limits and not run.epochs.moved_by_user)
        if any(limits.values()) or not (carries_on and has_limits):
            for name, limit in (limits if any(limits.values()) else {**limits, "max_epochs": 1}).items():
                setattr(state, name, limit)
        if loaded:
            state.step, state.in_epoch, state.stopped_early = 0, False, False
            return state.finished
        return not carries_on

    def terminate(self, skip_completed: bool = False) -> None:
        """Stop where ignite's engine would, or after the update if a window is open. The next run carries on.

        Args:
            skip_completed: Whether to leave out the event COMPLETED.
        """
        super().terminate(skip_completed)

    def terminate_epoch(self, skip_epoch_completed: bool = False) -> None:
        """End the epoch after the current window.

        Args:
            skip_epoch_completed: Whether to leave out the event EPOCH_COMPLETED.
        """
        super().terminate_epoch(skip_epoch_completed)


def _check_arguments(data: Any, epoch_length: int | None, limits: dict[str, int | None]) -> None:
    for option, value in {**limits, "epoch_length": epoch_length}.items():
        check_integer(option, value, optional=True)
    if data is None and epoch_length is None:
        raise ValueError("run needs data. To run with None as every batch, give an epoch_length.")
    if data is not None and not hasattr(data, "__iter__") and not hasattr(data, "__getitem__"):
        raise TypeError(f"data must be something to iterate, such as a DataLoader, not a {type(data).__name__}.")
