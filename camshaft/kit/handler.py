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
    """Mark a handler's method to be called with the engine. Filters work, and marks can be stacked."""
    if not isinstance(phase, Phase):
        raise TypeError(f"phase must be a member of Phase, such as Phase.CLIP, not {phase!r}.")

    def mark(method: Method) -> Method:
        method.__dict__.setdefault("camshaft_events", []).append((event, phase))
        return method

    return mark


def same_on_all_ranks(method: Method) -> Method:
    """Mark a listener that calls `window.skip()` on all ranks or on none. That saves a collective after it.

    It matters on BACKWARD_COMPLETED and GRADIENTS_READY. A method that overrides a marked one is not marked.
    """
    method.__dict__["camshaft_same_on_all_ranks"] = True
    return method


class Handler:
    """A feature: methods marked with `on`, and optionally `state_dict` and `load_state_dict`.

    More optional methods offer something to other handlers. `offered_scores()` returns the
    `Scores` that a validator reports. `offered_weights()` returns the tensors, by parameter name,
    that validation sees in place of the model's. `on_publish(topic, step, values)` receives what
    any handler publishes. `has_ended_run()` says whether an end that it requested still holds.
    `offered_seed()` returns the run's seed. With `rolls_back = True`, `Rollback` puts its state back too.

    >>> from camshaft import Events
    >>> class CountSkips(Handler):
    ...     skips = 0
    ...     @on(Events.STEP_SKIPPED)
    ...     def count(self, engine):
    ...         self.skips += 1
    """

    #: Whether `state_dict` is the same on all ranks, so that a checkpoint needs it only once.
    shared_state: ClassVar[bool] = False
    #: What the handler needs: "engine" (any), "model" (a Step or `adopt`) or "step" (a Step).
    needs: ClassVar[str] = "engine"
    #: What no other handler may do as well: members of `Claim`, or words that end the sentence "both would ...".
    claims: ClassVar[tuple[str, ...]] = ()
    #: All that the handler puts in `state.metrics`, so that a misspelt score can be refused. It is not inherited.
    reported_metrics: ClassVar[tuple[str, ...]]
    #: Whether an engine has the handler, so that `evaluate` and `predict` must use a copy. It is no part of the API.
    camshaft_attached = False
    _name: str | None = None

    def __init__(self, *, name: str | None = None) -> None:
        self._name = name

    @property
    def name(self) -> str:
        """The key of its state in a checkpoint, and its label in messages."""
        return self._name or type(self).__name__

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    def attach(self, engine: IgniteEngine) -> None:
        controller, run, needs = prepare(engine), run_of(engine), Needs()
        if run.is_active:
            raise RuntimeError(f"{self.name} cannot be attached during a run. Attach it before.")
        self._check_needs(run)
        attachment = Attachment(run, self.name, needs)
        attachment.claim(*self.claims)
        self.on_attach(attachment)
        self._check_name(run)
        controller.set_attached([*controller.attached, (self, needs)])
        self.camshaft_attached = True
        marks: dict[str, list[tuple[Any, Phase]]] = {}
        for cls in reversed(type(self).__mro__):  # an override keeps its marks unless it has its own
            marks |= {name: m.camshaft_events for name, m in vars(cls).items() if hasattr(m, "camshaft_events")}
        for name, events in marks.items():
            for event, phase in events:
                controller.listeners.add(event, getattr(self, name), phase, self)

    def on_attach(self, attachment: Attachment) -> None:
        """Override this to tell the engine what the handler needs, or to refuse an engine by raising."""

    def settings(self) -> dict[str, Any]:
        """What is logged as the run's params: constructor arguments kept under their own names."""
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
                raise ValueError(f"This {self.name} is attached already.")
            if other.name == self.name and hasattr(self, "state_dict") and hasattr(other, "state_dict"):
                raise ValueError(f"Two handlers with state are both called {self.name!r}. Give each its own name=.")
