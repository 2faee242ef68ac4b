"""Naming the results of an ignite evaluator, which may be run on more than one set of data."""

from typing import Any, NamedTuple

from ignite.engine import State as IgniteState
from torch import Tensor

from camshaft import State
from camshaft.kit import plain_numbers, warn

TRAINING_SET = "train_set"


class Result(NamedTuple):
    """One run of an evaluator."""

    step: int
    prefix: str
    metrics: dict[str, Any]
    #: Whether it ran at a moment at which handlers can act on it, and a sample of the weights that it saw.
    in_time: bool
    weights: dict[str, Tensor]


class Watcher:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        #: Whether the evaluator has run on other data than the trainer's, and whether it has run on none but that.
        self.has_other_data = self.named_training_data = False
        #: What was found as the evaluator's current run began.
        self.in_time = False
        self.weights: dict[str, Tensor] = {}
        self.waiting: list[Result] = []
        self._warned = False
        self._last: Result | None = None

    def add(self, evaluator: IgniteState, trainer: State | None) -> None:
        on_training_data = trainer is not None and evaluator.dataloader is trainer.dataloader
        self.has_other_data |= not on_training_data
        matrices = {name: value.tolist() for name, value in evaluator.metrics.items() if getattr(value, "ndim", 0) == 2}
        metrics = plain_numbers(evaluator.metrics) | matrices
        prefix = TRAINING_SET if on_training_data else self.prefix
        self.waiting.append(Result(trainer.step if trainer else 0, prefix, metrics, self.in_time, self.weights))

    def take(self) -> list[Result]:
        """Return the waiting results with their full names. Call it when all of a step's runs are known."""
        results = []
        while self.waiting:
            result = self.waiting.pop(0)
            prefix = result.prefix if self.has_other_data else self.prefix
            self.named_training_data |= prefix != result.prefix
            metrics = {f"{prefix}/{name}": value for name, value in result.metrics.items()}
            results.append(result._replace(prefix=prefix, metrics=metrics))
            if prefix == self.prefix:
                self._check_for_a_second_value(results[-1])
        return results

    def _check_for_a_second_value(self, result: Result) -> None:
        last, self._last = self._last, result
        if last is None or last.step != result.step or self._warned:
            return
        if names := differing(last.metrics, result.metrics):
            self._warned = True
            warn(two_values(result.step, names))


def differing(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    return [name for name, value in second.items() if repr(first.get(name, value)) != repr(value)]


def two_values(step: int, names: list[str]) -> str:
    return (
        f"The watched evaluator ran twice at step {step}, so there are two values of {', '.join(names)}. "
        "If it runs on several sets of data, make an evaluator for each set, and watch each with its own prefix."
    )
