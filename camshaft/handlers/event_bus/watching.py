"""Naming the results of an ignite evaluator, which may be run on more than one set of data."""

from typing import Any, NamedTuple

from ignite.engine import State as IgniteState

from camshaft import State
from camshaft.kit import plain_numbers, warn
from camshaft.sinks import Message


class _Result(NamedTuple):
    step: int
    on_training_data: bool
    metrics: dict[str, Any]


class Watcher:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._waiting: list[_Result] = []
        self._has_other_data = self._warned = False
        self._last: Message | None = None

    def add(self, evaluator: IgniteState, trainer: State | None) -> None:
        on_training_data = trainer is not None and evaluator.dataloader is trainer.dataloader
        self._has_other_data |= not on_training_data
        self._waiting.append(
            _Result(trainer.step if trainer else 0, on_training_data, plain_numbers(evaluator.metrics))
        )

    def take(self) -> list[Message]:
        messages = []
        while self._waiting:
            step, on_training_data, metrics = self._waiting.pop(0)
            prefix = "train_set" if on_training_data and self._has_other_data else self._prefix
            messages.append(Message("validation", step, {f"{prefix}/{name}": metrics[name] for name in metrics}))
            if prefix == self._prefix:
                self._check_for_a_second_value(messages[-1])
        return messages

    def _check_for_a_second_value(self, message: Message) -> None:
        last, self._last = self._last, message
        if last is None or last.step != message.step or self._warned:
            return
        if names := [
            name for name, value in message.values.items() if repr(last.values.get(name, value)) != repr(value)
        ]:
            self._warned = True
            warn(
                f"The watched evaluator ran twice at step {message.step}, so there are two values of "
                f"{', '.join(names)}. If it runs on several sets of data, make an evaluator for each set, "
                "and watch each with its own prefix."
            )
