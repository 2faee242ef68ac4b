"""Messages as a table in memory."""

from typing import Any

from camshaft.common.credentials import scrub
from camshaft.sinks.base import Message, Sink
from camshaft.sinks.incidents import named_values

_OWN_COLUMNS = ("run_id", "step", "time")


class MemorySink(Sink):
    """Keeps the history for a notebook, as rows that `pandas.DataFrame` takes.

    It holds what it has received, so after a resume in a new process the rows begin at that step.
    A run that resumes in the same process replaces the rows of the steps that it trains again.

    >>> sink = MemorySink()
    >>> sink.receive(Message("run_started", 0, {"run_id": "a"}))
    >>> sink.receive(Message("training_step", 10, {"train/loss": 0.5}, time=1.0))
    >>> sink.receive(Message("validation", 10, {"valid/loss": 0.75}))
    >>> sink.rows
    [{'run_id': 'a', 'step': 10, 'time': 1.0, 'train/loss': 0.5, 'valid/loss': 0.75}]
    """

    def __init__(self) -> None:
        self._runs: dict[str, dict[int, dict[str, Any]]] = {}
        self._run_id: str | None = None

    @property
    def rows(self) -> list[dict[str, Any]]:
        """A dict for each step of each run, in order: `run_id`, `step`, `time` and that step's values by name."""
        return [dict(rows[step]) for rows in self._runs.values() for step in sorted(rows)]

    def receive(self, message: Message) -> None:
        if message.topic == "run_started":
            run_id = self._run_id = message.values["run_id"]
            self._runs[run_id] = {step: row for step, row in self._runs.get(run_id, {}).items() if step <= message.step}
        elif self._run_id is None:
            raise RuntimeError("MemorySink got a message outside a run. Send run_started first.")
        elif message.topic == "run_ended":
            self._run_id = None
        elif message.topic not in ("params", "checkpoint"):
            blank = {"run_id": self._run_id, "step": message.step, "time": message.time}
            row = self._runs[self._run_id].setdefault(message.step, blank)
            for name, value in named_values(message).items():
                column = f"{message.topic}/{name}" if name in _OWN_COLUMNS else name
                row[column] = scrub(value) if isinstance(value, str) else value
