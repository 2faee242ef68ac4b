"""What a handler can do with the run, beyond reading its state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from ignite.engine import Engine as IgniteEngine
from torch import Tensor, nn
from torch.optim import Optimizer

from camshaft.common.metric_writes import Metrics
from camshaft.compat.adopt import prepare
from camshaft.compat.adopted_step import AdoptedStep
from camshaft.compat.listeners import Listener
from camshaft.core.controller import Controller
from camshaft.core.events import Events, Phase
from camshaft.core.state import State
from camshaft.core.step import Step
from camshaft.data import randomness
from camshaft.data.run_length import total_epochs

if TYPE_CHECKING:
    from camshaft.kit.handler import Handler


class Progress(NamedTuple):
    """How far this rank has come, as `Run.progress` returns it and `Run.resume` takes it.

    Each part holds only values that a `state_dict` may hold, so it can be saved in the same way.

    Attributes:
        counters: The step, the epoch and so on. They are the same on all ranks.
        data: The place in the data. With None, a resumed run starts the epoch again.
        random: The states of the global random generators. With None, a resumed run does not restore them.

    Examples:
        >>> from camshaft import Engine, Handler
        >>> from camshaft.kit import Progress, run_of
        >>> class KeepPlace(Handler):
        ...     def on_attach(self, attachment):
        ...         attachment.need_data(position=True)
        >>> engine = Engine(lambda engine, batch: None).attach(KeepPlace())
        >>> state = engine.run([1, 2, 3])
        >>> progress: Progress = run_of(engine).progress()
        >>> progress.counters["iteration"]
        3
    """

    counters: dict[str, Any]
    data: dict[str, Any] | None
    random: dict[str, Any] | None


class Run:
    """An engine as its handlers see it.

    Get it with `run_of(engine)`, or as `attachment.run`. There is one for each engine, and it lasts through all of
    that engine's runs. Through it a handler finds other handlers, asks all ranks for something, sends values to
    the sinks, and saves or restores the run's progress.

    Args:
        controller: The engine's internals. You do not make a `Run` yourself.

    Attributes:
        engine: The camshaft or ignite engine.
        state: `engine.state` without the values that users have assigned to it. So `run.state.model` is the model
            even if a program has set `engine.state.model` to something else.
        validated: The names in `state.metrics` that are published by the handler that measures them, as a
            validation's are. They are left out of the training's reports.
        resumed_from: The values of the `checkpoint` message for the checkpoint that this run was resumed from,
            or None.

    Examples:
        >>> from camshaft import Engine
        >>> from camshaft.handlers import Seed
        >>> from camshaft.kit import Run, run_of
        >>> run: Run = run_of(Engine(lambda engine, batch: None).attach(Seed(7)))
        >>> [handler.offered_seed() for handler in run.handlers_with("offered_seed")]
        [7]
    """

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self.engine: IgniteEngine = controller.engine
        self.state: State = controller.state
        self.validated: set[str] = set()
        self.resumed_from: dict[str, Any] | None = None
        self._collectors: list[dict[str, Any]] = []
        self._reported_at: dict[str, tuple[int, bool]] = {}

    @property
    def id(self) -> str:
        """The id by which the sinks know the run. A resumed run keeps it. It is empty before the first run."""
        return self._controller.id

    @property
    def rewound_from(self) -> str | None:
        """The id of the run that this one branches off, after a rewind or in a copy of its checkpoints, or None."""
        return self._controller.rewound_from

    @property
    def is_active(self) -> bool:
        """Whether `engine.run` is under way."""
        return self._controller.active

    @property
    def step(self) -> Step | None:
        """The engine's process function, or None if that is not a `Step`."""
        return None if isinstance(self._controller.step, AdoptedStep) else self._controller.step

    @property
    def steps(self) -> dict[str, Step]:
        """The steps that take turns under `Alternate`, by name. An engine's only step has the name ""."""
        return dict(self._controller.turns.cycle)

    def updates(self, optimizer: Optimizer) -> int:
        """Return how many updates an optimizer has made.

        Args:
            optimizer: One of `state.optimizers`.

        Returns:
            `state.step`, or under `Alternate` the updates of the steps that use this optimizer.
        """
        made = self._controller.turns.updates()
        return sum(made.get(name, 0) for name, step in self.steps.items() if optimizer in step.optimizers)

    def total_updates(self, optimizer: Optimizer) -> int | None:
        """Return how many updates an optimizer will have made when the run ends.

        Args:
            optimizer: One of `state.optimizers`.

        Returns:
            `state.total_steps`, or under `Alternate` the optimizer's share of that. None if the total is unknown.
        """
        total, share = self.state.total_steps, self._controller.turns.share
        owners = [name for name, step in self.steps.items() if optimizer in step.optimizers]
        return None if total is None else sum(share(name, total) for name in owners)

    def total_epochs(self) -> int | None:
        """Return the epoch in which the run will end. Call it from `Phase.PLAN` of `STARTED` on.

        Returns:
            The epoch, counted from 1, or None if it cannot be known.
        """
        return total_epochs(self.state, self._controller.epochs.feed, self.state.total_steps)

    @property
    def modules(self) -> list[nn.Module]:
        """The model, and the loss function if that is a module."""
        return [module for module in (self.state.model, self.state.loss_fn) if isinstance(module, nn.Module)]

    @property
    def upcoming_batch(self) -> Any:
        """The next batch, if `need_data(read_ahead=True)` has had it read early. Otherwise None."""
        return self._controller.epochs.feed.upcoming

    def eval_weights(self) -> AbstractContextManager[list[Tensor]]:
        """Give the model the weights that a schedule-free optimizer is evaluated on.

        Returns:
            A context in which the optimizers that have `train()` and `eval()` are in eval mode. It yields their
            parameters, and afterwards restores those bit for bit.
        """
        return self._controller.modes.evaluating(self.state.optimizers)

    @contextmanager
    def collecting_metrics(self, assigned: dict[str, Any]) -> Iterator[None]:
        """Collect what is assigned to `state.metrics` during a block of code.

        Args:
            assigned: The dict that gets a copy of each assignment, even of one that does not change the value.

        Yields:
            Nothing. Use it in a `with` statement.
        """
        values = self.state.metrics
        metrics = self.state.metrics = values if isinstance(values, Metrics) else Metrics(values)
        self._collectors.append(assigned)
        metrics.copy_writes_to(self._collectors)
        try:
            yield
        finally:
            self._collectors[:] = [each for each in self._collectors if each is not assigned]
            metrics.copy_writes_to(self._collectors)

    # The other handlers

    @property
    def handlers(self) -> list[Handler]:
        """The attached handlers, in order of name."""
        return sorted((handler for handler, _ in self._controller.attached), key=lambda handler: handler.name)

    def handlers_with(self, method: str) -> list[Any]:
        """Find the handlers that have an optional method.

        Args:
            method: The method's name, such as "offered_scores". The handler's class must define it.

        Returns:
            The handlers, in order of name.
        """
        return [handler for handler in self.handlers if callable(getattr(type(handler), method, None))]

    def claimant(self, claim: str) -> Handler | None:
        """Find the handler that has made a claim.

        Args:
            claim: A member of `Claim`, or the words of another claim.

        Returns:
            The handler, or None.
        """
        return next((handler for handler, needs in self._controller.attached if claim in needs.claims), None)

    def stateful(self) -> dict[str, Any]:
        """Return the objects that have a `state_dict`, apart from `modules` and the optimizers.

        Returns:
            The handlers as "handler/NAME", the step as "step/step", and what was given to `Attachment.add_state`
            as "extra/NAME".
        """
        extra = self._controller.needs.extra
        holders = {f"handler/{handler.name}": handler for handler in self.handlers} | {"step/step": self.step}
        own = {key: each for key, each in holders.items() if hasattr(each, "state_dict")}
        if any(each is self.step for each in extra.values()):
            own.pop("step/step", None)
        return own | {f"extra/{name}": each for name, each in extra.items()}

    def listeners(self) -> list[Listener]:
        """List the functions that the engine calls on its events.

        Returns:
            A `Listener` for each, in the order in which each event calls them.
        """
        return self._controller.listeners.all()

    def around_listeners(
        self, around: Callable[[Listener], AbstractContextManager[Any]]
    ) -> AbstractContextManager[None]:
        """Have every listener called inside a context of yours, for instance to time it.

        Args:
            around: Given a `Listener`, returns the context for one call of that listener.

        Returns:
            A context. The listeners are wrapped for as long as it is open.
        """
        return self._controller.listeners.wrapped(around)

    def detach(self, handler: Handler) -> None:
        """Remove a handler from the engine, with its listeners, its claims and what it asked for in `on_attach`.

        Args:
            handler: An attached handler.

        Raises:
            RuntimeError: A run is under way.
        """
        if self.is_active:
            raise RuntimeError(f"{handler.name} cannot be detached during a run. Detach it before or after.")
        self._controller.listeners.remove(handler)
        for each, needs in self._controller.attached:
            if each is handler and needs.data.keys() & {"window_size", "window_samples"}:
                self.state.window.size = 1
        self._controller.set_attached([pair for pair in self._controller.attached if pair[0] is not handler])

    # Asking all ranks

    def ask(self, request: str, reason: str = "") -> None:
        """Make a request on one rank that all ranks are to act on. `take` tells them of it.

        It may be called at any time, and does not communicate. The request travels with the small collective that
        the ranks make in each window's last backward pass. In a run of one process it arrives at once.

        Args:
            request: A name of your choice, such as "write samples".
            reason: Words on why, which travel with the request.
        """
        self._controller.agreement.ask(request, str(reason or ""))

    def take(self, request: str) -> bool:
        """Return whether a request has arrived, and clear it. Call it at the same point on all ranks.

        Args:
            request: The name that was passed to `ask`.

        Returns:
            True if any rank's request has arrived since it was last taken. All ranks get the same answer.
        """
        return self._controller.agreement.agreed.pop(request, None) is not None

    def stop_and_raise(self, error: BaseException) -> None:
        """Stop the run in good order, so that its work is saved, and then have `engine.run` raise an error.

        Args:
            error: The error to raise. If this is called more than once, the first error is raised.
        """
        self._controller.failure = self._controller.failure or error
        self._controller.request_stop(reason=str(error))

    # Telling the other handlers

    def fire(self, event: Any) -> None:
        """Call an event's listeners.

        Args:
            event: A member of `Events`, or an event that was registered with the engine.
        """
        self._controller.fire(event)

    def publish(self, topic: str, values: Mapping[str, Any], step: int | None = None) -> None:
        """Give values to every handler that has `on_publish`, and so to the sinks of an `EventBus`.

        Args:
            topic: The message's topic. An "incident" is sent at once, and may be published from any thread.
            values: The values by name.
            step: The step that the values belong to. By default it is the current one.
        """
        for handler in self.handlers_with("on_publish"):
            handler.on_publish(topic, self.state.step if step is None else step, values)

    def report_validation(self, scores: Mapping[str, Any], topic: str = "validation") -> None:
        """Report a validation's results, so that `EarlyStopping`, `Checkpoint` and `Schedule` can act on them.

        The results are put in `state.metrics` and `state.validation`, and are published. Call it on all ranks, on
        `ITERATION_COMPLETED` or `EPOCH_COMPLETED`, at `Phase.VALIDATE` or earlier.

        Args:
            scores: The results by name, the same on all ranks.
            topic: The topic under which they are published.
        """
        state = self.state
        self._reported_at |= dict.fromkeys(scores, (state.iteration, state.in_epoch))
        state.metrics.update(scores)
        state.validation = {**state.validation, **scores}
        self.validated.update(scores)
        self.publish(topic, scores)

    @property
    def new_scores(self) -> dict[str, Any]:
        """The validation results that were reported on the current event.

        This is `state.validation`, except on `EPOCH_COMPLETED`. There it leaves out what the epoch's last iteration
        reported, so a handler that listens to both events sees each result once.
        """
        now = self.state.iteration, self.state.in_epoch
        return {name: value for name, value in self.state.validation.items() if self._reported_at.get(name, now) == now}

    # Saving and resuming

    def progress(self) -> Progress:
        """Return how far the run has come, for saving. Call it between windows.

        Returns:
            This rank's counters, place in the data and random states.

        Raises:
            RuntimeError: No handler has called `need_data(position=True)`.
        """
        if "position" not in self._controller.needs.data:
            raise RuntimeError("The place in the data is not kept. Call need_data(position=True) in on_attach.")
        epochs = self._controller.epochs
        random = randomness.random_state(self.state.device) if self.is_active else epochs.random
        return Progress(epochs.counters(), epochs.feed.position(), random)

    def resume(self, progress: Progress, run_id: str, rewound_from: str | None = None) -> None:
        """Carry on from saved progress. Call it at `Phase.RESTORE` of `STARTED`.

        The caller restores the weights, the optimizers and what `stateful` returns.

        Args:
            progress: What `progress` returned when the run was saved.
            run_id: The `id` that the run has from now on.
            rewound_from: The saved run's id, if this run branches off that one under a new id.
        """
        controller, epochs, counters = self._controller, self._controller.epochs, dict(progress.counters)
        if progress.data is None:  # the epoch starts again
            counters.update(epoch=counters["epoch"] - counters["in_epoch"], in_epoch=False)
            epochs.earlier_feed = None
        epochs.load_counters(counters)
        epochs.position, epochs.random, self.state.resumed = progress.data, progress.random, True
        controller.id, controller.rewound_from = run_id, rewound_from

    def set_up(self) -> None:
        """Put the model in place outside a run, as the start of a run would.

        It calls the listeners of `STARTED` up to and including `Phase.COMPILE`. During a run it does nothing.
        """
        phases = range(0 if self.is_active else Phase.COMPILE.position + 1)
        for _, call in self._controller.listeners.calls(Events.STARTED, phases):
            call()


def run_of(engine: IgniteEngine) -> Run:
    """Return an engine's `Run`.

    Args:
        engine: A camshaft or ignite engine.

    Returns:
        The same `Run` each time for one engine.

    Examples:
        >>> from camshaft import Engine
        >>> from camshaft.kit import run_of
        >>> engine = Engine(lambda engine, batch: print(run_of(engine).is_active))
        >>> state = engine.run([1])
        True
    """
    run: Run | None = getattr(engine, "camshaft_run", None)
    if run is None:
        run = vars(engine)["camshaft_run"] = Run(prepare(engine))
    return run
