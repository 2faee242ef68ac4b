"""Messages as a table in memory."""

from typing import Any

from camshaft.common.credentials import scrub
from camshaft.sinks.base import Message, Sink
from camshaft.sinks.incidents import named_values

_OWN_COLUMNS = ("run_id", "step", "time")


class MemorySink(Sink):
    """Keep a run's history in memory, as `rows` that `pandas.DataFrame` takes.

    One sink can serve a sweep, whose runs differ in `run_id`. A run that resumes with the same sink replaces the rows
    of the steps that it trains again. The rows are not in a checkpoint, so a new sink begins at the resumed step.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import EventBus
        >>> from camshaft.sinks import MemorySink
        >>> model = torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> history = MemorySink()
        >>> state = engine.attach(EventBus(history)).run([(torch.ones(2, 4), torch.ones(2, 1))] * 20)
        >>> [(row["step"], row["train/lr"]) for row in history.rows]
        [(10, 0.001), (20, 0.001)]
    """

    def __init__(self) -> None:
        self._runs: dict[str, dict[int, dict[str, Any]]] = {}
        self._run_id: str | None = None

    @property
    def rows(self) -> list[dict[str, Any]]:
        """A dict for each reported step of each run, in order.

        A row has `run_id`, `step`, `time`, and that step's training metrics, validation metrics and published values.
        If a name gets two values at one step, the later one stays.
        """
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
