"""The one schedule, always passed as `when=`."""

from dataclasses import dataclass
from typing import Any

from camshaft.common.options import check_integer, check_positive
from camshaft.compat.shared_state import own_state
from camshaft.core.state import State


@dataclass(frozen=True)
class Every:
    """A schedule in steps, epochs or minutes, which handlers take as `when=`.

    The schedule is due when any one of its rules is, and always on a run's last step. It is due at most once
    a step, and never between the batches of one update. For example, in a run of 10 steps,
    `Every(steps=4, after_steps=5)` is due at steps 8 and 10.

    Args:
        steps: It is due at each multiple of this many applied updates.
        epochs: It is due at the end of each multiple of this many epochs.
        after_steps: The rule for `steps` holds only from this step on.
        after_epochs: The rule for `epochs` holds only from this epoch on.
        minutes: It is due at the first update after each multiple of this time. The time counts from the call of
            `engine.run`, so a resume starts it anew. The ranks average their clocks, so all are due at the same
            step. Which step that is differs from run to run, so validate by steps if the scores steer the training.

    Raises:
        ValueError: No rule is given, a number is out of range, or a delay is given without its rule.

    Examples:
        >>> from camshaft import Engine, Events, Every, Handler, Phase, on
        >>> class Show(Handler):
        ...     when = Every(steps=4, after_steps=5)
        ...     @on(Events.ITERATION_COMPLETED, phase=Phase.REPORT)
        ...     def show(self, engine):
        ...         if self.when.due(engine.state):
        ...             print(engine.state.step)
        >>> _ = Engine(lambda engine, batch: None).attach(Show()).run(range(10))
        8
        10
    """

    steps: int | None = None
    epochs: int | None = None
    after_steps: int = 0
    after_epochs: int = 0
    minutes: float | None = None

    def __post_init__(self) -> None:
        check_integer("steps", self.steps, optional=True)
        check_integer("epochs", self.epochs, optional=True)
        check_integer("after_steps", self.after_steps, minimum=0)
        check_integer("after_epochs", self.after_epochs, minimum=0)
        if self.minutes is not None:
            check_positive("minutes", self.minutes)
        if self.steps is None and self.epochs is None and self.minutes is None:
            raise ValueError("Every needs steps or epochs, or minutes, as in Every(steps=100).")
        for unit in ("steps", "epochs"):
            if getattr(self, f"after_{unit}") and getattr(self, unit) is None:
                raise ValueError(f"after_{unit} needs {unit} as well, as in Every({unit}=2, after_{unit}=10).")

    def __repr__(self) -> str:
        return f"Every({', '.join(f'{name}={value}' for name, value in vars(self).items() if value)})"

    def due(self, state: State) -> bool:
        """Tell whether the schedule is due now. Call it on ITERATION_COMPLETED, at the phase VALIDATE or later.

        Args:
            state: The engine's state.

        Returns:
            Whether it is due. All ranks get the same answer.
        """
        state = own_state(state)
        window = state.window
        if window.is_open:
            return False
        at_end = (state.last_in_epoch and self._at_epoch(state.epoch)) or state.finished
        at_step = self._at_step(state.step) or (self.minutes is not None and self._within(*state.clock.last_step))
        if window.applied:
            return at_step or at_end
        # The update was skipped, so the schedule may have been due at this step already.
        return at_end and not at_step and not any(map(self._at_epoch, range(state.epoch_of_step, state.epoch)))

    def due_after_update(self, state: State) -> bool:
        """Look ahead from GRADIENTS_READY, for a handler that must see the gradients of the steps that are due.

        Args:
            state: The engine's state.

        Returns:
            Whether the schedule will be due once this window's update is applied.
        """
        state = own_state(state)
        at_end = state.next_step == state.max_steps or state.finished
        at_step = self._at_step(state.next_step) or self._within(state.clock.last_step[1], state.clock.now)
        return at_step or (state.last_in_epoch and self._at_epoch(state.epoch)) or at_end

    def covers(self, other: "Every") -> bool:
        """Compare two schedules.

        Args:
            other: The other schedule.

        Returns:
            Whether this schedule is sure to be due wherever `other` is.
        """
        if self.steps == 1 and self.after_steps <= 1:
            return True
        steps = other.steps is None or (
            self.steps is not None
            and other.steps % self.steps == 0
            and self._at_step(_first(other.steps, other.after_steps))
        )
        epochs = other.epochs is None or (
            self.epochs is not None
            and other.epochs % self.epochs == 0
            and self._at_epoch(_first(other.epochs, other.after_epochs))
        )
        minutes = other.minutes is None or (self.minutes is not None and 60 * other.minutes % (60 * self.minutes) == 0)
        return steps and epochs and minutes

    def _at_step(self, step: int) -> bool:
        return self.steps is not None and step % self.steps == 0 and step >= max(self.after_steps, 1)

    def _within(self, start: float, end: float) -> bool:
        """Whether a multiple of `minutes` lies between two times, which are given in seconds."""
        return self.minutes is not None and start // (60 * self.minutes) < end // (60 * self.minutes)

    def _at_epoch(self, epoch: int) -> bool:
        return self.epochs is not None and epoch % self.epochs == 0 and epoch >= self.after_epochs


def _first(interval: int, after: int) -> int:
    return max(-(-after // interval), 1) * interval


def check_when(when: Any) -> None:
    """Refuse a `when=` option that is not an `Every`.

    Args:
        when: What the user gave.

    Raises:
        TypeError: It is not an `Every`.

    Examples:
        >>> from camshaft.kit import check_when
        >>> check_when(100)
        Traceback (most recent call last):
        TypeError: when must be an Every, such as Every(steps=100) or Every(epochs=1), not 100.
    """
    if not isinstance(when, Every):
        raise TypeError(f"when must be an Every, such as Every(steps=100) or Every(epochs=1), not {when!r}.")
