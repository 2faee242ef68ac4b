"""A validation metric that a handler acts on."""

import math
from typing import Any

from camshaft.core.events import Events
from camshaft.core.every import Every
from camshaft.core.ignite_internals import slots
from camshaft.core.options import check_choice, suggest
from camshaft.core.run import Run


class Score:
    def __init__(self, metric: str, mode: str = "min") -> None:
        if not isinstance(metric, str):
            raise TypeError(f"A metric is given by its name, such as 'valid/loss', not by {metric!r}.")
        check_choice("mode", mode, ("min", "max"))
        self.metric, self.mode = metric, mode

    def check(self, run: Run, reader: str) -> None:
        """Refuse, before the first step, a name that surely nothing will report."""
        validations = run.wiring.validations
        if not validations:
            raise ValueError(
                f"{reader} reads {self.metric!r} after each validation, but there is none. Attach Validate."
            )
        names = [name for validation in validations.values() for name in validation.names]
        own = validations.get(self._prefix(run) or "")
        users = any(not slot.builtin for event in Events for slot in slots(run.engine, event))
        possible = users or self.metric.startswith("train/") or (own is not None and own.open_ended)
        if self.metric not in names and not possible:
            raise self._unknown(reader, names)

    def schedules(self, run: Run) -> list[Every]:
        """When the metric is read."""
        prefix = self._prefix(run)
        return [each.when for name, each in run.wiring.validations.items() if prefix in (None, name)]

    def read(self, run: Run, reader: str) -> float | None:
        """The value, if a validation measured it in this iteration."""
        state, prefix = run.state, self._prefix(run)
        if not any(name.startswith(f"{prefix}/" if prefix else "") for name in state.validation):
            return None
        value: Any = (state.validation if prefix else state.metrics).get(self.metric)
        if value is None:
            if state.iteration or prefix:  # before the first step there are no training metrics
                run.stop_and_raise(self._unknown(reader, list(state.metrics)))
            return None
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            run.stop_and_raise(ValueError(f"{reader} needs {self.metric!r} to be a single number."))
            return None

    def improves(self, value: float, best: float | None, margin: float = 0.0) -> bool:
        if math.isnan(value):
            return False
        return best is None or (value < best - margin if self.mode == "min" else value > best + margin)

    def _prefix(self, run: Run) -> str | None:
        return next((prefix for prefix in run.wiring.validations if self.metric.startswith(prefix + "/")), None)

    def _unknown(self, reader: str, names: list[str]) -> ValueError:
        return ValueError(
            f"{reader} reads {self.metric!r}, which nothing reports. "
            f"There are: {', '.join(sorted(names))}.{suggest(self.metric, names)}"
        )
