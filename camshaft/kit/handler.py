"""The base class of every feature."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from ignite.engine import Engine as IgniteEngine

from camshaft.compat.adopt import prepare
from camshaft.compat.adopted_step import USE_TRAIN_STEP
from camshaft.core.events import Phase
from camshaft.core.needs import Needs
from camshaft.kit.attachment import Attachment
from camshaft.kit.run import Run, run_of

Method = TypeVar("Method", bound=Callable[..., Any])


def on(event: Any, phase: Phase = Phase.DEFAULT) -> Callable[[Method], Method]:
    """Mark a method of a `Handler` as a listener, which is called with the engine whenever an event fires.

    Marks can be stacked. A method that overrides a marked one keeps its marks, unless it has marks of its own.

    Args:
        event: A member of `Events`. It may have a filter, and several may be joined with `|`.
        phase: When the method runs among the event's other listeners.

    Returns:
        A decorator that leaves the method as it is, apart from the mark.

    Raises:
        TypeError: The event is left out, or `phase` is not a member of `Phase`.

    Examples:
        >>> from camshaft import Engine, Events, Handler, Phase, on
        >>> class Announce(Handler):
        ...     @on(Events.EPOCH_COMPLETED(every=2), phase=Phase.REPORT)
        ...     def announce(self, engine):
        ...         print("epoch", engine.state.epoch)
        >>> _ = Engine(lambda engine, batch: None).attach(Announce()).run([0], max_epochs=4)
        epoch 2
        epoch 4
    """
    if inspect.isfunction(event):
        raise TypeError(f"on needs an event, as in @on(Events.STARTED), and {event.__name__} has none.")
    if not isinstance(phase, Phase):
        raise TypeError(f"phase must be a member of Phase, such as Phase.CLIP, not {phase!r}.")

    def mark(method: Method) -> Method:
        method.__dict__.setdefault("camshaft_events", []).append((event, phase))
        return method

    return mark


def same_on_all_ranks(method: Method) -> Method:
    """Mark a listener that never calls `window.skip()`, or calls it on all ranks alike.

    Any other listener of GRADIENTS_READY might have skipped the update on one rank alone. So the ranks exchange a
    small message after it, or at the end of its phase if the ranks have different listeners. The mark saves that
    exchange. Every update needs one exchange anyway, and if all listeners of BACKWARD_COMPLETED are marked, that one
    overlaps with the backward pass.

    A method that overrides a marked one is not marked.

    Args:
        method: A method of a `Handler`.

    Returns:
        The same method.

    Examples:
        >>> from camshaft import Engine, Events, Handler, on
        >>> from camshaft.kit import run_of, same_on_all_ranks
        >>> class HalveGradients(Handler):
        ...     @on(Events.GRADIENTS_READY)
        ...     @same_on_all_ranks
        ...     def halve(self, engine):
        ...         engine.state.window.scale_gradients(0.5)
        >>> run_of(Engine(lambda engine, batch: None).attach(HalveGradients())).listeners()[0].same_on_all_ranks
        True
    """
    method.__dict__["camshaft_same_on_all_ranks"] = True
    return method


class Handler:
    """The base class of every feature: methods that listen to events, and state that is saved with the run.

    Mark each listener with `on`. To have `Checkpoint` save the handler, define `state_dict()` and
    `load_state_dict(state)`. The state may hold tensors, numpy arrays, numbers, text, bytes and paths, in lists,
    tuples, sets, deques and dicts that are nested up to 32 deep. Anything else is refused, before the first step
    if it is there by then. A named tuple comes back as a tuple. Each rank's state is saved, and after a resume on
    another number of ranks, every rank gets the first rank's.

    Other handlers look for these optional members:

    - `offered_scores()` returns the `Scores` that the handler reports, and makes it a validator.
    - `offered_weights()` returns tensors by parameter name, which validation sees in place of the model's.
      A checkpoint keeps them as its `ema` weights.
    - `offered_cause()` returns the place where this window's NaN arose, or None. `Rollback` does not go back if
      that place is "input".
    - `offered_dtype(device)` returns the type that the passes compute in, or None. `Shard` gathers weights in it.
    - `offered_seed()` returns the run's seed, from which `Materialize` and `EnsembleGather` draw.
    - `keeps_shards_on_host()` tells `Materialize` whether the sharded weights belong on the CPU.
    - `has_ended_run()` returns whether the handler's state still calls for the end that it requested. Once that is
      false, the run goes on from its checkpoint when it is started again.
    - `on_publish(topic, step, values)` receives what any handler publishes, as `EventBus` does.
    - `rolls_back = True` has `Rollback` put the handler's state back too. That is the default for a handler
      with `offered_weights`.

    Args:
        name: The key of the handler's state in a checkpoint, and its label in messages. The default is the class's
            name. Two handlers with state need different names.

    Attributes:
        needs: What the handler needs of an engine. "engine", the default, accepts any. "model" needs a `Step` or
            an adopted engine, and "step" needs a `Step`.
        claims: The jobs that no other handler on the engine may do too. Each is a member of `Claim`, or your own
            words that end the sentence "both would ...".
        shared_state: Set it to True if `state_dict` is the same on all ranks, so that it is saved only once.
        reported_metrics: All names that the handler puts in `state.metrics`. If every listener's handler lists its
            own, a misspelt score is refused before the first step. A subclass must list them again.

    Examples:
        >>> from camshaft import Engine, Events, Handler, on
        >>> class CountBatches(Handler):
        ...     batches = 0
        ...     @on(Events.ITERATION_COMPLETED)
        ...     def count(self, engine):
        ...         self.batches += 1
        ...     def state_dict(self):
        ...         return {"batches": self.batches}
        ...     def load_state_dict(self, state):
        ...         self.batches = state["batches"]
        >>> counter = CountBatches()
        >>> _ = Engine(lambda engine, batch: None).attach(counter).run(range(3))
        >>> counter.state_dict()
        {'batches': 3}
    """

    shared_state: ClassVar[bool] = False
    needs: ClassVar[str] = "engine"
    claims: ClassVar[tuple[str, ...]] = ()
    reported_metrics: ClassVar[tuple[str, ...]]
    #: Whether an engine has the handler, so that `evaluate` and `predict` must use a copy. It is no part of the API.
    camshaft_attached = False
    _name: str | None = None

    def __init__(self, *, name: str | None = None) -> None:
        self._name = name

    @property
    def name(self) -> str:
        """The key of the handler's state in a checkpoint, and its label in messages."""
        return self._name or type(self).__name__

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    def attach(self, engine: IgniteEngine) -> None:
        """Add the handler's listeners to an engine. `engine.attach(handler)` does the same.

        Args:
            engine: A camshaft or ignite engine.

        Raises:
            ValueError: The engine lacks what the handler needs, or has a handler that conflicts with this one.
            TypeError: The handler has only one of `state_dict` and `load_state_dict`.
            RuntimeError: The engine is running.
        """
        controller, run, needs = prepare(engine), run_of(engine), Needs()
        if run.is_active:
            raise RuntimeError(f"{self.name} cannot be attached during a run. Attach it before you call run().")
        self._check_needs(run)
        attachment = Attachment(run, self.name, needs)
        attachment.claim(*([self.claims] if isinstance(self.claims, str) else self.claims))
        size = run.state.window.size
        self.on_attach(attachment)
        if run.state.window.size != size:
            needs.data["window_size"] = run.state.window.size  # so that detaching the handler undoes it
        self._check_name(run)
        for other, theirs in controller.attached:
            _check_requests(f"{self.name} and {other.name}", needs, theirs)
        controller.set_attached([*controller.attached, (self, needs)])
        self.camshaft_attached = True
        marks: dict[str, list[tuple[Any, Phase]]] = {}
        for cls in reversed(type(self).__mro__):  # an override keeps its marks unless it has its own
            marks |= {name: m.camshaft_events for name, m in vars(cls).items() if hasattr(m, "camshaft_events")}
        try:
            for name, events in marks.items():
                for event, phase in events:
                    controller.listeners.add(event, getattr(self, name), phase, self)
        except Exception:  # such as for an event that is not registered yet
            run.detach(self)
            raise

    def on_attach(self, attachment: Attachment) -> None:
        """Override this to tell the engine what the handler needs, or to refuse an engine by raising.

        Args:
            attachment: Takes the handler's requests, and has the engine's `Run`.
        """

    def settings(self) -> dict[str, Any]:
        """Give the options that are logged as the run's params, and recorded in its checkpoints.

        Returns:
            By default, those arguments of the constructor that the handler keeps as attributes of the same name.
        """
        options = [name for name in inspect.signature(type(self).__init__).parameters if name != "name"]
        return {name: vars(self)[name] for name in options if name in vars(self)}

    def _check_needs(self, run: Run) -> None:
        if self.needs == "step" and run.step is None:
            raise ValueError(
                f"{self.name} cannot be added to a step function that does its own backward pass. Use\n"
                f"    {USE_TRAIN_STEP}"
            )
        if self.needs == "model" and run.step is None and not run.state.optimizers:
            raise ValueError(
                f"{self.name} needs to know what this engine trains. First call "
                f"camshaft.adopt(trainer, model=model, optimizer=optimizer), or use\n    {USE_TRAIN_STEP}"
            )

    def _check_name(self, run: Run) -> None:
        if hasattr(self, "state_dict") != hasattr(self, "load_state_dict"):
            raise TypeError(f"{self.name} needs both state_dict and load_state_dict, or neither.")
        for other in run.handlers:
            if other is self:
                raise ValueError(f"This {self.name} is attached already. Attach each handler only once.")
            if other.name == self.name and hasattr(self, "state_dict") and hasattr(other, "state_dict"):
                raise ValueError(f"Two handlers with state are both called {self.name!r}. Give each its own name=.")


def _check_requests(both: str, ours: Needs, theirs: Needs) -> None:
    """Otherwise the handler whose name sorts last would silently have its way."""
    asked = theirs.data | theirs.layout
    for option, value in (ours.data | ours.layout).items():
        if asked.get(option, value) != value:
            raise ValueError(f"{both} conflict: they need {option}={value!r} and {option}={asked[option]!r}.")
    for name, holder in ours.extra.items():
        if theirs.extra.get(name, holder) is not holder:
            raise ValueError(f"{both} conflict: each would save another object as {name!r}. Rename one of them.")
