"""The one schedule, always passed as `when=`."""

from dataclasses import dataclass
from typing import Any

from camshaft.common.options import check_integer, check_positive
from camshaft.compat.shared_state import own_state
from camshaft.core.state import State


@dataclass(frozen=True)
class Every:
    """Fires when the rule for steps, epochs or minutes says so, and on a run's last step.

    It fires at most once a step, and only between windows. `Every(steps=4, after_steps=5)` over
    10 steps fires at 8 and 10. Minutes count from the call of `engine.run`, on a clock that all ranks agree on.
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
                raise ValueError(f"after_{unit} delays the rule for {unit}, so it needs {unit} as well.")

    def __repr__(self) -> str:
        return f"Every({', '.join(f'{name}={value}' for name, value in vars(self).items() if value)})"

    def due(self, state: State) -> bool:
        """Ask on ITERATION_COMPLETED, at the phase VALIDATE or later."""
        state = own_state(state)
        window = state.window
        if window.is_open:
            return False
        at_end = (state.last_in_epoch and self._at_epoch(state.epoch)) or state.finished
        at_step = self._at_step(state.step) or (self.minutes is not None and self._within(*state.clock.last_step))
        if window.applied:
            return at_step or at_end
        # The update was skipped, so this step may have fired already.
        return at_end and not at_step and not any(map(self._at_epoch, range(state.epoch_of_step, state.epoch)))

    def due_after_update(self, state: State) -> bool:
        """Ask on GRADIENTS_READY: whether it will be due once this window's update is applied."""
        state = own_state(state)
        at_end = state.next_step == state.max_steps or state.finished
        at_step = self._at_step(state.next_step) or self._within(state.clock.last_step[1], state.clock.now)
        return at_step or (state.last_in_epoch and self._at_epoch(state.epoch)) or at_end

    def covers(self, other: "Every") -> bool:
        """Whether this schedule fires wherever `other` does."""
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
        """Whether a multiple of the minutes lies between these seconds."""
        return self.minutes is not None and start // (60 * self.minutes) < end // (60 * self.minutes)

    def _at_epoch(self, epoch: int) -> bool:
        return self.epochs is not None and epoch % self.epochs == 0 and epoch >= self.after_epochs


def _first(interval: int, after: int) -> int:
    return max(-(-after // interval), 1) * interval


def check_when(when: Any) -> None:
    """Refuse a `when=` that is not an `Every`."""
    if not isinstance(when, Every):
        raise TypeError(f"when must be an Every, such as Every(steps=100) or Every(epochs=1), not {when!r}.")
