"""Deciding from the readings whether to go back, and whether a copy has proved good. It is the same on all ranks."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from statistics import median
from typing import Any, NamedTuple

from .curves import Curve, Reading
from .rule import ends_high, find_rise, loss_ceiling

IsSpike = Callable[[list[float], list[float]], bool]

_HISTORY, _PROBATION = 6, 2  # times the patience
_FAILURES = 3
_LAST_PATIENCE = 5  # at the end of the run, a value has no time left to come back
_OPENING = 3  # the windows after a copy that show whether it was taken in a spike


class Alarm(NamedTuple):
    why: str
    #: Whether the good weights were out of range as soon as they were back, so that the data is the cause.
    blames_data: bool = False


class Judge:
    def __init__(self, turns: Iterable[str], patience: int, is_spike: IsSpike | None) -> None:
        self._patience, self._is_spike = patience, is_spike
        self._curves = {turn: Curve() for turn in turns}
        #: The curves as they were when the good copy passed, and each turn's windows since the candidate was taken.
        self._good_curves = {turn: Curve() for turn in self._curves}
        self._on_probation = dict.fromkeys(self._curves, 0)
        self._is_on_trial = False
        self._note_curves()

    def take(self, readings: list[Reading], candidate_at: int | None, *, is_last: bool) -> Alarm | None:
        """Add the readings and judge the run. `candidate_at` is the step of the copy that is on probation."""
        alarm = None
        for reading in readings:
            if (curve := self._curves.get(reading.turn)) is None:  # read from a checkpoint with other steps
                continue
            not_finite = curve.add(reading, _HISTORY * self._patience)
            self._on_probation[reading.turn] += candidate_at is not None and reading.step > candidate_at
            if not_finite and reading.applied:
                alarm = alarm or Alarm(f"{_named(not_finite, reading.turn)} of step {reading.step} was not finite")
            elif curve.failures >= _FAILURES:
                alarm = alarm or Alarm(f"{_named('loss', reading.turn)} was not finite {curve.failures} times in a row")
        self._note_curves()
        for turn, curve in self._curves.items():
            alarm = alarm or self._find_spike(turn, curve, is_last)
        return alarm

    def _find_spike(self, turn: str, curve: Curve, is_last: bool) -> Alarm | None:
        if self._is_spike is not None:
            fires = (curve.losses or curve.norms) and self._is_spike(list(curve.losses), list(curve.norms))
            return Alarm(f"is_spike found a spike{f' in {turn!r}' if turn else ''}") if fires else None
        recent = min(self._patience, _LAST_PATIENCE) if is_last else self._patience
        rise = find_rise(curve.losses, curve.norms, curve.first_loss or 0.0, recent=recent, earlier=self._patience)
        if rise is None:
            return None
        is_soon = self._is_on_trial and curve.since_rollback <= _PROBATION * self._patience
        why = f"{_named(rise.of, turn)} rose from about {rise.usual:.4g} to about {rise.now:.4g} and stayed there"
        return Alarm(why, is_soon and curve.opening.get(rise.of, rise.usual) > rise.ceiling)

    def _note_curves(self) -> None:
        #: Whether to measure the norm at every step. Otherwise once per reading is enough, at a tenth of the cost.
        self.needs_every_norm = self._is_spike is not None or any(
            curve.since_rollback < _PROBATION * self._patience or ends_high(curve.norms)
            for curve in self._curves.values()
        )

    def begin_probation(self) -> None:
        self._on_probation = dict.fromkeys(self._curves, 0)

    @property
    def probation_is_over(self) -> bool:
        return min(self._on_probation.values()) >= _PROBATION * self._patience

    def began_in_range(self) -> bool:
        """Whether the copy was taken outside any spike, even one that has passed by itself."""
        for turn, curve in self._curves.items() if self._is_spike is None else ():
            earlier, later = curve.losses[: -self._on_probation[turn]], curve.losses[-self._on_probation[turn] :]
            has_range = len(earlier) >= self._patience
            if has_range and median(later[:_OPENING]) > loss_ceiling(earlier, curve.first_loss or 0.0):
                return False
        return True

    def note_good(self) -> None:
        self._good_curves = {turn: curve.anew() for turn, curve in self._curves.items()}

    def go_back(self, *, to_new_range: bool) -> None:
        """With `to_new_range`, the range becomes that of the windows since the last rollback."""
        if to_new_range:
            self._good_curves = {turn: curve.anew(curve.since_rollback) for turn, curve in self._curves.items()}
        self._curves = {turn: curve.anew() for turn, curve in self._good_curves.items()}
        self._is_on_trial = not to_new_range
        self._note_curves()

    def forget(self) -> None:
        self._good_curves = {turn: Curve() for turn in self._curves}
        self._curves = {turn: Curve() for turn in self._curves}
        self._note_curves()

    def saved(self) -> dict[str, Any]:
        return {
            "curves": {turn: asdict(curve) for turn, curve in self._curves.items()},
            "good_curves": {turn: asdict(curve) for turn, curve in self._good_curves.items()},
            "on_probation": dict(self._on_probation),
            "is_on_trial": self._is_on_trial,
        }

    def load(self, saved: dict[str, Any]) -> None:
        self._curves, self._good_curves = (
            {turn: Curve(**saved[key].get(turn, {})) for turn in self._curves} for key in ("curves", "good_curves")
        )
        self._on_probation = {turn: saved["on_probation"].get(turn, 0) for turn in self._curves}
        self._is_on_trial = saved["is_on_trial"]
        self._note_curves()


def _named(value: str, turn: str) -> str:
    return f"the {value} of {turn!r}" if turn else f"the {value}"
