"""The line that tells how far the training is."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from numbers import Real
from typing import Any

from camshaft.sinks.base import Message
from camshaft.sinks.console.choice import Choice
from camshaft.sinks.console.text import GAP, formatted, is_broken, joined, one_line

# Under Alternate, a name has its step's in the middle, as in train/critic/loss.
_LOSS, _RATE = re.compile(r"train/(.+/)?loss"), re.compile(r"train/(.+/)?lr")
#: What the engine and its handlers report all the time. Any other number under train/ is taken for a loss term.
ROUTINE = re.compile(r"train/(.+/)?(lr(_\d+)?|loss_avg|grad_norm|loss_scale)|(throughput|watchdog|incidents)/.*")
_SAMPLE_RATE = "throughput/samples_per_second"
_LONGEST_LABEL = 36


class Progress:
    """One run's training reports. A line has the latest of each value that has come since the line before."""

    def __init__(self, choice: Choice, total: int | None = None) -> None:
        self.total = total
        self.first: Message | None = None
        self.unshown: Message | None = None
        self._choice = choice
        self._values: dict[str, Any] = {}
        self._order: dict[str, None] = {}

    def position(self, step: int) -> str:
        return f"step {step}" if self.total is None else f"step {step}/{self.total}"

    def add_report(self, report: Message) -> None:
        self.first, self.unshown = self.first or report, report
        self.add_values(report.values)

    def add_values(self, values: Mapping[str, Any]) -> None:
        self._values.update(values)

    def take_line(self, width: int) -> str:
        """Describe the unshown report in `width` characters, and beyond them what the user has asked for."""
        assert self.first is not None and self.unshown is not None
        report, latest = self.unshown, {str(name): value for name, value in self._values.items()}
        self.unshown, self._values = None, {}
        self._order |= dict.fromkeys(latest)
        values = {name: latest[name] for name in self._order if name in latest}

        losses, rates = list(filter(_LOSS.fullmatch, values)), list(filter(_RATE.fullmatch, values))
        terms = [name for name in values if name.startswith("train/") and not ROUTINE.fullmatch(name)]
        usual = list(dict.fromkeys([*(["epoch"] if "epoch" in values else []), *losses, *terms, *rates]))
        asked = [name for name in values if self._choice.wants(name)]
        labels = _labels(dict.fromkeys([*usual, *asked]), whole=asked)
        parts = {name: f"{label} {formatted(values[name])}" for name, label in labels.items()}
        parts |= {name: f"{labels[name]} {formatted(values[name], digits=3)}" for name in rates if name not in asked}

        # A NaN must never hide behind "+3 more".
        urgent = dict.fromkeys([*(name for name in usual if is_broken(values[name])), *losses])
        room = width - len(self.position(report.step))
        tail = _tail(
            *self._speed_and_time_left(self.first, report),
            [parts[name] for name in urgent if name not in asked],
            room - len(GAP + _more(len(parts))),
        )
        room -= _length(tail)
        # Where only the epoch is too much, as in 80 columns, "+1 more" would take its room and push the rate out.
        essential = [name for name in usual if name != "epoch"]
        if "epoch" not in asked and _length(parts[n] for n in essential) <= room < _length(parts[n] for n in usual):
            usual = essential
            del parts["epoch"]
        fitting = _fitting({name: parts[name] for name in (*urgent, *rates, *usual) if name in parts}, room)
        shown = [part for name, part in parts.items() if name in fitting or name in asked]
        return joined([self.position(report.step), *shown, _more(len(parts) - len(shown)), *tail])

    def _speed_and_time_left(self, first: Message, latest: Message) -> tuple[str, str]:
        # Measured from the first report, so neither start-up nor the steps before a resume count.
        pace = max(latest.time - first.time, 0) / (latest.step - first.step) if latest.step > first.step else None
        speed = left = ""
        if isinstance(samples := latest.values.get(_SAMPLE_RATE), Real):
            speed = f"{_rounded(float(samples))} samples/s"
        elif pace:
            speed = f"{_rounded(pace)} s/step" if pace > 1 else f"{_rounded(1 / pace)} steps/s"
        if pace is not None and self.total is not None and latest.step < self.total:
            minutes, seconds = divmod(round(pace * (self.total - latest.step)), 60)
            left = f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left"
        return speed, left


def _labels(names: Collection[str], whole: Collection[str]) -> dict[str, str]:
    """Names without `train/` and without the middle of a long one, unless two would then read the same."""
    short = {name: one_line(name.removeprefix("train/")) for name in names}
    for name, label in short.items():
        if len(label) > _LONGEST_LABEL and name not in whole:
            short[name] = f"{label[: _LONGEST_LABEL // 2 - 3]}...{label[-_LONGEST_LABEL // 2 :]}"
    uses = Counter(short.values())
    return {name: label if uses[label] == 1 else one_line(name) for name, label in short.items()}


def _tail(speed: str, left: str, urgent: list[str], room: int) -> list[str]:
    """The line's end. The speed and then the time left give way if that fits all `urgent` parts, or else the first."""
    tails = [list(filter(None, each)) for each in ([speed, left], [left], [])]
    return next((tail for parts in (urgent, urgent[:1]) for tail in tails if _length(parts + tail) <= room), tails[0])


def _fitting(parts: Mapping[str, str], room: int) -> list[str]:
    """The names of all parts, or of those that fit beside a count of the others. Earlier ones are preferred."""
    if _length(parts.values()) > room:
        room -= len(GAP + _more(len(parts)))
    names = []
    for name, part in parts.items():
        if len(GAP + part) <= room:
            room -= len(GAP + part)
            names.append(name)
    return names


def _length(parts: Iterable[str]) -> int:
    return sum(len(GAP + part) for part in parts)


def _more(count: int) -> str:
    return f"+{count} more" if count else ""


def _rounded(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"
