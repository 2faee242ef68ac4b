"""Which messages the console shows, and when."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

from camshaft.common.credentials import scrub
from camshaft.common.notices import notify
from camshaft.common.options import check_positive
from camshaft.sinks.base import Message, Sink
from camshaft.sinks.console.choice import Choice
from camshaft.sinks.console.progress import ROUTINE, Progress
from camshaft.sinks.console.results import range_lines, save_line, value_lines
from camshaft.sinks.console.screens import Plain, screen_for
from camshaft.sinks.console.text import one_line
from camshaft.sinks.incidents import is_incident

_ENDINGS = {"FINISHED": "finished", "FAILED": "failed", "KILLED": "stopped"}


class ConsoleSink(Sink):
    """Show a run's progress: as a bar in a terminal or a notebook, and as plain lines anywhere else.

    The progress line has the step, the epoch, the losses and their terms, the learning rate, one speed and the
    time left. Names are shown without `train/`, and a number of your own under `train/` counts as a term. The speed
    is in samples a second if `Throughput` is attached, and otherwise in steps. Each value is the latest that was
    reported since the line before.

    The line fits 120 characters, or the terminal. Values for which there is no room are left out whole and counted,
    as in `+3 more`. Losses and values that are not finite are the last to go: the speed and the time left give way
    to them. If leaving out the epoch makes enough room, only the epoch goes, and is not counted.

    Validations, saves, incidents and published values get lines of their own. More than four values, or more than
    fit a line, make a table of at most 30 numbers. Of `GradientStats`, the console shows each measure's median,
    lowest layer and highest layer. A picture or a matrix is named, and not printed.

    Texts and paths are never cut, so they can make a line longer. Markup is not interpreted, and control characters
    are escaped, except for the newlines in a text. An incident that is on standard error already, such as a hang,
    is left out if `stream` goes to the same place, and is otherwise shortened to its first line.

    Args:
        stream: Where to write. The default is standard output. In a notebook, pass `sys.stdout` to get plain lines.
        min_seconds: The shortest time between two progress lines. The first and the last report always show, and
            so does the latest one before any other line.
        metrics: Further metrics to show, however long the line gets: a name or a glob pattern, or a list of them,
            such as `["train/grad_norm", "throughput/*"]`. `"*"` shows all, and `train/` may be left out.
            A pattern that has matched nothing gets one notice when the run ends.

    Raises:
        TypeError: `stream` is not an open file, or `metrics` holds something other than text.
        ValueError: `min_seconds` is negative, or `metrics` holds an empty name.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import EventBus
        >>> from camshaft.sinks import ConsoleSink
        >>> model = torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), torch.nn.MSELoss()))
        >>> _ = engine.attach(EventBus(ConsoleSink(metrics="grad_norm")))
        >>> state = engine.run([(torch.ones(2, 4), torch.ones(2, 1))] * 10)
        step 10/10  epoch 1  loss ...  lr 0.1  grad_norm ...
        finished at step 10: the maximum was reached
    """

    def __init__(
        self, stream: TextIO | None = None, *, min_seconds: float = 0.5, metrics: str | Iterable[str] = ()
    ) -> None:
        if stream is not None and not hasattr(stream, "write"):
            raise TypeError(
                f"stream must be an open file, such as sys.stderr, not {stream!r}. "
                "To choose what is shown, pass metrics=."
            )
        check_positive("min_seconds", min_seconds, zero=True, infinite=True)
        self._stream = stream
        self._min_seconds = min_seconds
        self._choice = Choice(() if metrics is None else metrics)
        self._progress = Progress(self._choice)
        self._screen = Plain(stream)
        self._next_time = 0.0

    def receive(self, message: Message) -> None:
        topic, values = message.topic, message.values
        if topic == "training_step":
            self._choice.note(values)
            self._progress.add_report(message)
            if message.time >= self._next_time:
                self._next_time = message.time + self._min_seconds
                self._show_progress()
        elif topic == "run_started":
            self._reset(screen_for(self._stream), values.get("total_steps"))
        elif topic == "run_ended":
            self._end(message)
        elif topic == "params":
            if values.get("total_steps") == "unknown":
                self._progress.total = None
        elif lines := self._lines_for(message):
            self._show_progress()
            self._screen.print("\n".join(lines))

    def _reset(self, screen: Plain, total: int | None) -> None:
        old, self._screen = self._screen, screen
        self._progress, self._next_time = Progress(self._choice, total), 0.0
        old.close()

    def _show_progress(self) -> None:
        if (report := self._progress.unshown) is not None:
            line = self._progress.take_line(self._screen.progress_width())
            self._screen.show_progress(report.step, self._progress.total, line)

    def _lines_for(self, message: Message) -> list[str]:
        topic, position, width = message.topic, self._progress.position(message.step), self._screen.width()
        if topic == "checkpoint":
            return [save_line(position, message.values)]
        if is_incident(topic, message.values):
            return self._incident_lines(position, message.values)
        values, lines = {str(name): value for name, value in message.values.items()}, []
        self._choice.note(values)
        if topic == "training_metrics":
            # Under Alternate, the other steps' rates and norms come this way before every report.
            routine = {name: values.pop(name) for name in list(values) if ROUTINE.fullmatch(name)}
            self._progress.add_values(routine)
        elif topic == "gradient_stats" and (lines := range_lines(position, values, width)):
            values = {name: value for name, value in values.items() if self._choice.wants(name)}
        return [*lines, *value_lines(position, topic, values, self._choice, width)] if values else lines

    def _incident_lines(self, position: str, values: Mapping[str, Any]) -> list[str]:
        text = scrub(values["text"])
        if values.get("printed"):
            if _goes_to_standard_error(self._screen.output):
                return []
            text = text.partition("\n")[0]  # a notebook or a container's log may still join the two streams
        return [f"{position}  {one_line(values['kind'])}: {text}"]

    def _end(self, message: Message) -> None:
        status, reason = message.values.get("status", "FINISHED"), message.values.get("reason")
        trained = self._progress.first is not None
        try:
            self._show_progress()
        finally:
            self._reset(Plain(self._stream), None)
        # Publishing after training opens and ends the run again, which is no news.
        if trained or status == "FAILED":
            why = f": {scrub(str(reason))}" if reason else ""
            self._screen.print(f"{_ENDINGS.get(status, status)} at step {message.step}{why}")
        for complaint in self._choice.take_complaints() if trained else ():
            notify(complaint)


def _goes_to_standard_error(stream: TextIO) -> bool:
    try:
        return os.path.sameopenfile(stream.fileno(), 2)
    except (AttributeError, OSError, ValueError):
        return False
