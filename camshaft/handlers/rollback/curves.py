"""The recent losses and gradient norms, which are read from the device a few windows at a time."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from camshaft import State
from camshaft.kit import Means


class Reading(NamedTuple):
    """One window's values, alike on all ranks. The loss is None with no targets, and the norm if not measured."""

    turn: str
    step: int
    applied: bool
    loss: float | None
    norm: float | None


class Unread:
    """This rank's values of the windows since they were last read."""

    def __init__(self) -> None:
        self._windows: list[tuple[str, int, bool]] = []
        self._means = Means()

    def add(self, state: State, norm: Tensor | float | None, *, with_loss: bool) -> None:
        window, index = state.window, len(self._windows)
        self._windows.append((window.turn, state.step + (not window.applied), window.applied))
        if with_loss:
            self._means.merge(window.means, f"{index}/")
        if window.applied and norm is not None:
            self._means.add({str(index): norm}, 1)

    def read(self, state: State) -> list[Reading]:
        """Collective, and it waits for the device."""
        means = Means(self._means.totals()).over_ranks(state.layout)  # rounded as those from a checkpoint are
        windows, self._windows, self._means = self._windows, [], Means()
        return [Reading(*each, means.get(f"{i}/loss"), means.get(str(i))) for i, each in enumerate(windows)]

    def saved(self) -> dict[str, Any]:
        return {"windows": list(self._windows), "totals": self._means.totals()}

    def load(self, saved: dict[str, Any]) -> None:
        self._windows, self._means = list(saved["windows"]), Means(saved["totals"])


@dataclass
class Curve:
    """The finite values of one of the steps that take turns, oldest first."""

    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    first_loss: float | None = None
    #: Skipped windows in a row whose loss was not finite.
    failures: int = 0
    #: Since the last rollback: the windows, and the first values, which show how the good weights fare.
    since_rollback: int = 0
    opening: dict[str, float] = field(default_factory=dict)

    def add(self, reading: Reading, longest: int) -> str | None:
        """Return the name of a value that is not finite."""
        self.since_rollback += 1
        not_finite = None
        if reading.applied and reading.norm is None and self.norms:  # it was not measured, so the last one stands
            reading = reading._replace(norm=self.norms[-1])
        for name, value, series in (("gradient norm", reading.norm, self.norms), ("loss", reading.loss, self.losses)):
            if value is not None and math.isfinite(value):
                series.append(value)
                del series[:-longest]
                self.opening.setdefault(name, value)
            elif value is not None:
                not_finite = name
        if self.first_loss is None and self.losses:
            self.first_loss = self.losses[0]
        if reading.loss is not None:
            self.failures = self.failures + 1 if not_finite and not reading.applied else 0
        return not_finite

    def anew(self, last: int | None = None) -> "Curve":
        """Return a copy to go on with after a rollback. With `last`, it has only that many values."""
        start = -last if last else None
        return Curve(self.losses[start:], self.norms[start:], self.first_loss)
