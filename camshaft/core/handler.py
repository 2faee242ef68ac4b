"""The base class of every feature."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeVar

from ignite.engine import Engine as IgniteEngine

from camshaft.core.events import Phase
from camshaft.core.foreign import USE_TRAIN_STEP, ForeignStep
from camshaft.core.ignite_internals import listen
from camshaft.core.prepare import prepare
from camshaft.core.ranks import foretell_layout
from camshaft.core.run import Run

Method = TypeVar("Method", bound=Callable[..., Any])


def on(event: Any, phase: Phase = Phase.DEFAULT) -> Callable[[Method], Method]:
    """Mark a handler's method to be called with the engine. Filters work, and marks can be stacked."""
    if not isinstance(phase, Phase):
        raise TypeError(f"phase must be a member of Phase, such as Phase.CLIP, not {phase!r}.")

    def mark(method: Method) -> Method:
        method.__dict__.setdefault("camshaft_events", []).append((event, phase))
        return method

    return mark


class Handler:
    """A feature: methods marked with `on`, and optionally `state_dict` and `load_state_dict`.

    >>> from camshaft import Events
    >>> class CountSkips(Handler):
    ...     skips = 0
    ...     @on(Events.STEP_SKIPPED)
    ...     def count(self, engine):
    ...         self.skips += 1
    """

    #: Whether `state_dict` is the same on all ranks, so that a checkpoint needs it only once.
    shared_state: ClassVar[bool] = False
    #: What the handler needs: "engine" (any), "model" (a TrainStep or `adopt`) or "step" (a TrainStep).
    needs: ClassVar[str] = "engine"
    #: What no other handler may do as well, each ending the sentence "both would ...".
    claims: ClassVar[tuple[str, ...]] = ()
    _name: str | None = None

    def __init__(self, *, name: str | None = None) -> None:
        self._name = name

    @property
    def name(self) -> str:
        """The key of its state in a checkpoint, and its place among the handlers of one phase."""
        return self._name or type(self).__name__

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    def attach(self, engine: IgniteEngine) -> None:
        run = prepare(engine)
        if run.active:
            raise RuntimeError(f"{self.name} cannot be attached during a run. Attach it before.")
        self._check_needs(run)
        claims = list(self._claims(run))
        for claim in claims:
            if claim in run.wiring.claims:
                raise ValueError(
                    f"{self.name} and {run.wiring.claims[claim]} conflict: both would {claim}. Attach only one."
                )
        self._check_name(run)
        self._wire(run)
        foretell_layout(run.state, run.wiring)
        run.wiring.claims.update(dict.fromkeys(claims, self.name))
        run.wiring.handlers.append(self)
        marks: dict[str, list[tuple[Any, Phase]]] = {}
        for cls in reversed(type(self).__mro__):  # an override keeps its marks unless it has its own
            marks |= {name: m.camshaft_events for name, m in vars(cls).items() if hasattr(m, "camshaft_events")}
        for name, events in marks.items():
            for event, phase in events:
                listen(engine, event, getattr(self, name), phase, self.name)

    def settings(self) -> dict[str, Any]:
        """What is logged as the run's params: constructor arguments kept under their own names."""
        options = [name for name in inspect.signature(type(self).__init__).parameters if name != "name"]
        return {name: vars(self)[name] for name in options if name in vars(self)}

    def _claims(self, run: Run) -> Iterable[str]:
        """`claims`, for a handler whose claims depend on its options."""
        return self.claims

    def _wire(self, run: Run) -> None:
        """Tell the run what this handler needs of it."""

    def _check_needs(self, run: Run) -> None:
        if self.needs == "step" and isinstance(run.step, ForeignStep):
            raise ValueError(
                f"{self.name} cannot be added to a step function that does its own backward pass. Use\n"
                f"    {USE_TRAIN_STEP}"
            )
        if self.needs == "model" and not run.state.optimizers:
            raise ValueError(
                f"{self.name} needs to know what this engine trains. First call "
                f"camshaft.adopt(trainer, model=model, optimizer=optimizer), or use\n    {USE_TRAIN_STEP}"
            )

    def _check_name(self, run: Run) -> None:
        if hasattr(self, "state_dict") != hasattr(self, "load_state_dict"):
            raise TypeError(f"{self.name} needs both state_dict and load_state_dict, or neither.")
        for other in run.wiring.handlers:
            if other is self:
                raise ValueError(f"This {self.name} is attached already.")
            if other.name == self.name and hasattr(self, "state_dict") and hasattr(other, "state_dict"):
                raise ValueError(f"Two handlers with state are both called {self.name!r}. Give each its own name=.")
