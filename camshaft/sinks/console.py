"""Progress on the terminal."""

import math
import os
import re
import statistics
import sys
from collections.abc import Mapping
from numbers import Real
from typing import Any, TextIO

from camshaft.common.credentials import scrub
from camshaft.common.notices import printable
from camshaft.common.options import check_positive
from camshaft.sinks.base import Message, Sink
from camshaft.sinks.incidents import is_incident
from camshaft.sinks.values import is_figure, shape_of

_ENDINGS = {"FINISHED": "finished", "FAILED": "failed", "KILLED": "stopped"}


class ConsoleSink(Sink):
    """A progress bar with the time left, or plain lines when `stream` is no terminal.

    Training reports show at most once in `min_seconds`, and always the first and the last.
    Results, saves and incidents get a line each. `stream` is standard output by default.
    """

    def __init__(self, stream: TextIO | None = None, *, min_seconds: float = 0.5) -> None:
        check_positive("min_seconds", min_seconds, zero=True, infinite=True)
        self._stream = stream
        self._min_seconds = min_seconds
        self._bar: _Bar | None = None
        self._reset(None)

    def _reset(self, start: Message | None) -> None:
        self._total: int | None = start.values.get("total_steps") if start else None
        self._first: Message | None = None
        self._unshown: Message | None = None
        self._next_time = 0.0
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.close()

    def receive(self, message: Message) -> None:
        if message.topic == "training_step":
            self._unshown = message
            if message.time >= self._next_time:
                self._next_time = message.time + self._min_seconds
                self._show_progress()
        elif message.topic == "run_started":
            self._reset(message)
        elif message.topic == "run_ended":
            self._end(message)
        elif message.topic == "params":
            self._total = None if message.values.get("total_steps") == "unknown" else self._total
        elif is_incident(message.topic, message.values):
            self._show_progress()
            self._show_incident(message)
        elif message.topic == "gradient_stats" and (ranges := _ranges(message.values)):
            self._show_progress()
            for line in ranges:
                self._print(f"{self._position(message.step)}  {line}")
        else:
            self._show_progress()
            saved = message.topic == "checkpoint"
            text = f"saved {_one_line(message.values.get('path'))}" if saved else _describe(message.values)
            self._print(f"{self._position(message.step)}  {text}")

    def _show_incident(self, message: Message) -> None:
        kind, text = _one_line(message.values["kind"]), scrub(message.values["text"])
        if message.values.get("printed"):
            if _goes_to_standard_error(self._output()):
                return
            text = text.partition("\n")[0]  # a notebook or a container's log may still join the two streams
        self._print(f"{self._position(message.step)}  {kind}: {text}")

    def _end(self, message: Message) -> None:
        status, reason = message.values.get("status", "FINISHED"), message.values.get("reason")
        try:
            self._show_progress()
            trained = self._first is not None
        finally:
            self._reset(None)
        # Publishing after training opens and ends the run again, which is no news.
        if trained or status == "FAILED":
            why = f": {scrub(str(reason))}" if reason else ""
            self._print(f"{_ENDINGS.get(status, status)} at step {message.step}{why}")

    def _show_progress(self) -> None:
        message, self._unshown = self._unshown, None
        if message is None:
            return
        if self._first is None:
            self._first = message
            if self._output().isatty():
                self._bar = _Bar.open(self._output(), self._total)
        left = self._time_left(self._first, message)
        if self._bar is None:
            self._print(f"{self._position(message.step)}  {_describe(message.values)}  {left}".rstrip())
        else:
            brief = _brief(message.values)
            self._bar.show(message.step, f"{self._position(message.step)}  {left}  {_describe(brief)}")

    def _time_left(self, first: Message, latest: Message) -> str:
        # Measured from the first report, so neither start-up nor the steps before a resume count.
        if self._total is None or not first.step < latest.step < self._total:
            return ""
        pace = max(latest.time - first.time, 0) / (latest.step - first.step)
        minutes, seconds = divmod(round(pace * (self._total - latest.step)), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left"

    def _position(self, step: int) -> str:
        return f"step {step}" if self._total is None else f"step {step}/{self._total}"

    def _output(self) -> TextIO:
        return sys.stdout if self._stream is None else self._stream

    def _print(self, text: str) -> None:
        output = self._output()
        encoding = getattr(output, "encoding", None) or "utf-8"
        text = printable(text).encode(encoding, "backslashreplace").decode(encoding)
        if self._bar is None:
            print(text, file=output, flush=True)
        else:
            self._bar.print(text)


class _Bar:
    def __init__(self, progress: Any, total: int | None) -> None:
        self._progress = progress
        self._task = progress.add_task("", total=total)
        progress.start()

    @classmethod
    def open(cls, terminal: TextIO, total: int | None) -> "_Bar | None":
        """A bar, unless the terminal cannot redraw a line."""
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        console = Console(file=terminal, markup=False, emoji=False, highlight=False)
        if not console.is_interactive:
            return None
        columns = BarColumn(bar_width=16), TextColumn("{task.description}", markup=False)
        # A refreshing thread would compete with training, and could hold a lock when workers fork.
        # Redirecting standard output is only right when it goes to a terminal too.
        progress = Progress(
            *columns,
            console=console,
            auto_refresh=False,
            redirect_stdout=sys.stdout.isatty(),
            redirect_stderr=sys.stderr.isatty(),
        )
        return cls(progress, total)

    def show(self, step: int, text: str) -> None:
        self._progress.update(self._task, completed=step, description=printable(text), refresh=True)

    def print(self, text: str) -> None:
        self._progress.console.print(text, soft_wrap=True)

    def close(self) -> None:
        self._progress.stop()


def _goes_to_standard_error(stream: TextIO) -> bool:
    try:
        return os.path.sameopenfile(stream.fileno(), 2)
    except (AttributeError, OSError, ValueError):
        return False


def _ranges(values: Mapping[str, Any]) -> list[str]:
    """A line for each measure among numbers that are named `<measure>/<layer>`. Other values get none."""
    measures: dict[str, dict[str, float]] = {}
    for name, value in values.items():
        measure, _, layer = _one_line(name).partition("/")
        if not layer or not isinstance(value, Real):
            return []
        measures.setdefault(measure, {})[layer] = float(value)
    return [f"{measure}: {_range(by_layer)}" for measure, by_layer in measures.items()]


def _range(by_layer: dict[str, float]) -> str:
    if broken := [layer for layer, value in by_layer.items() if not math.isfinite(value)]:
        return f"not finite in {len(broken)} of {len(by_layer)} layers, first in {broken[0]}"
    low, high = min(by_layer, key=by_layer.__getitem__), max(by_layer, key=by_layer.__getitem__)
    if len(by_layer) == 1:
        return f"{by_layer[low]:.3g} ({low})"
    median = statistics.median(by_layer.values())
    return f"median {median:.3g}, from {by_layer[low]:.3g} ({low}) to {by_layer[high]:.3g} ({high})"


def _brief(values: Mapping[str, Any]) -> dict[str, Any]:
    """What fits beside the bar. A run of several steps in turn has a loss for each, and no `train/loss`."""
    if "train/loss" in values:
        return {name: value for name, value in values.items() if name in ("epoch", "train/loss", "train/lr")}
    losses = {name: value for name, value in values.items() if re.fullmatch("train/.+/loss", str(name))}
    shown = {name: value for name, value in values.items() if name == "epoch" or (name == "train/lr" and not losses)}
    return shown | {name.removeprefix("train/"): value for name, value in losses.items()}


def _describe(values: Mapping[str, Any]) -> str:
    return "  ".join(f"{_one_line(name)} {_format(value)}" for name, value in values.items())


def _one_line(name: object) -> str:
    return str(name).replace("\n", "\\n")


def _format(value: Any) -> str:
    if isinstance(value, int):
        return str(value)
    if isinstance(value, Real):
        return f"{float(value):.5g}"
    if len(shape := shape_of(value)) > 1:
        return f"(a {' x '.join(map(str, shape))} matrix)"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format, value[:20]))}{', ...' if len(value) > 20 else ''}]"
    return "(a figure)" if is_figure(value) else scrub(str(value))
