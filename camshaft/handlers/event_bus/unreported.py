"""The values in `state.metrics` that have not been sent yet."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from camshaft.kit import Run, plain_numbers
from camshaft.sinks import Message

#: In place of a step: the value was set as an epoch or the run ended, and waits for no schedule.
_FINAL = -1

Values = dict[str, tuple[int, Any]]


class Unreported:
    """Each name's latest value since the last report, with the step that the value belongs to."""

    _run: Run

    def __init__(self) -> None:
        #: What has been assigned since `_step` was last set, and what was assigned before.
        self._fresh: dict[str, Any] = {}
        self._values: Values = {}
        self._step = 1
        #: What an earlier run has left in `state.metrics`, and its numbers while this run is resuming that one.
        self._old: dict[str, Any] = {}
        self._restored: dict[str, Any] = {}
        self._observed: dict[str, Any] | None = None
        self._observing = ExitStack()

    @contextmanager
    def following(self, run: Run) -> Iterator[None]:
        """Enter it on STARTED, once any checkpoint is restored."""
        state, self._run, self._observed = run.state, run, None
        if state.resumed:
            self._old, self._restored = dict(state.metrics), plain_numbers(state.metrics)
        else:
            self._values, self._restored = {}, {}
        self._step = state.step + 1
        with self._observing:
            self._observe()
            try:
                yield
            finally:
                self._file()
                self._old = dict(state.metrics)

    def _observe(self) -> None:
        """Take up a dict that has been filled unobserved: before the run, or by a listener that replaced it."""
        run = self._run
        self._observing.close()
        self._observing.enter_context(run.collecting_metrics(self._fresh))
        self._observed = metrics = run.state.metrics
        self._fresh |= {name: value for name, value in metrics.items() if self._old.get(name, self) is not value}
        self._old = {}

    def _file(self) -> None:
        """Give the fresh values their step."""
        if self._restored:  # listeners of STARTED run again on a resume, and what they set again is not new
            for name, _ in plain_numbers(self._fresh).items() & self._restored.items():
                del self._fresh[name]
        for name, value in self._fresh.items():
            self._values[name] = self._step, value
        self._fresh.clear()

    def begin_epoch(self) -> None:
        self.begin_step()
        self._restored = {}

    def begin_step(self) -> None:
        if self._fresh:
            self._file()
        self._step = self._run.state.step + 1

    def begin_ending(self) -> None:
        self._file()
        self._restored, self._step = {}, _FINAL

    def move_into(self, report: dict[str, Any]) -> list[Message]:
        """Add this step's numbers to a report, and return messages with those of earlier steps."""
        run, current = self._run, self._fresh
        if run.state.metrics is not self._observed:
            self._observe()
        earlier: dict[int, dict[str, Any]] = {}
        if self._values:
            for name, (step, value) in self._values.items():
                if name not in current and name not in report and name not in run.validated:
                    (earlier.setdefault(step, {}) if _FINAL < step < run.state.step else current)[name] = value
            self._values.clear()
        report |= plain_numbers(
            {k: value for k, value in current.items() if k not in report and k not in run.validated}
        )
        current.clear()
        return _messages(earlier) if earlier else []

    def take_final(self) -> list[Message]:
        """Return a message with what was set as an epoch or the run ended, if there is any."""
        run = self._run
        if run.state.metrics is not self._observed:
            self._observe()
        self._file()
        final = {name: self._values.pop(name)[1] for name, (step, _) in list(self._values.items()) if step == _FINAL}
        return _messages({run.state.step: {name: final[name] for name in final if name not in run.validated}})

    def saved(self) -> Values:
        self._file()
        numbers = plain_numbers({name: value for name, (_, value) in self._values.items()})
        return {name: (self._values[name][0], number) for name, number in numbers.items()}

    def load(self, values: Values) -> None:
        self._values = dict(values)
        self._fresh.clear()


def _messages(by_step: dict[int, dict[str, Any]]) -> list[Message]:
    numbers = {step: plain_numbers(by_step[step]) for step in sorted(by_step)}
    return [Message("training_metrics", step, values) for step, values in numbers.items() if values]
