"""Ending a run that no longer improves."""

from collections.abc import Callable
from typing import Any

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import Score, check_integer, check_positive, run_of


class EarlyStopping(Handler):
    """End the run once a metric has stopped improving.

    The handler reads the metric each time that it is measured, and counts the results in a row that do not beat the
    best. NaN is never the best, and uses up patience. A checkpoint holds the best value and the count. To go on with
    a run that has been ended, raise `patience` or remove the handler, and run the program again.

    A name that nothing reports is refused before the first step where that is certain. Otherwise the run stops at
    its first validation, saves, and raises `ValueError`.

    Args:
        metric: The metric's name, such as "valid/loss". It may come from `Validate`, from `TrainMetrics`, or from an
            ignite evaluator that the `EventBus` watches.
        patience: How many validations in a row without an improvement end the run. Give this or `should_stop`.
        mode: "min" if lower values are better, and "max" if higher ones are.
        min_delta: A value is an improvement only if it beats the best by more than this.
        should_stop: A rule of your own. `should_stop(step, score)` is called with each value, and returns whether to
            end the run. If it has `state_dict` and `load_state_dict`, its state is saved in checkpoints.
        name: The handler's label in messages, params and checkpoints.

    Raises:
        TypeError: `metric` is not a name, or `should_stop` is not a function.
        ValueError: Both `patience` and `should_stop` are given, or neither, or an option is out of range.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import EarlyStopping, Validate
        >>> model = torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0), torch.nn.MSELoss()))
        >>> batches = [(torch.ones(2, 4), torch.ones(2, 1))]
        >>> state = engine.attach(Validate(batches), EarlyStopping("valid/loss", patience=3)).run(batches, 100)
        >>> state.epoch, state.stop_reason
        (4, 'early stopping: valid/loss did not improve in 3 validations')
    """

    shared_state = True
    reported_metrics = ()

    def __init__(
        self,
        metric: str,
        patience: int | None = None,
        mode: str = "min",
        min_delta: float = 0,
        *,
        should_stop: Callable[[int, float], bool] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if (patience is None) == (should_stop is None):
            raise ValueError(
                "EarlyStopping needs either patience or should_stop, and not both. "
                "Pass patience=3, for example, or a function should_stop(step, score)."
            )
        if should_stop is not None and not callable(should_stop):
            raise TypeError(f"should_stop must be a function of the step and the score, not {should_stop!r}.")
        check_integer("patience", patience, optional=True)
        check_positive("min_delta", min_delta, zero=True, infinite=True)
        self.metric = metric
        self.patience = patience
        self.mode = mode
        self.min_delta = min_delta
        self.should_stop: Any = should_stop
        self.best: float | None = None
        self._misses = 0
        self._rule_said_stop = False
        self._score = Score(metric, mode)

    @on(Events.STARTED, phase=Phase.PLAN)
    def _check(self, engine: Engine) -> None:
        self._score.check(run_of(engine), self.name)
        self._score.check_mode(run_of(engine), self.name)
        if not run_of(engine).state.resumed:
            self.best, self._misses, self._rule_said_stop = None, 0, False

    @on(Events.STARTED | Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED, phase=Phase.DECIDE)
    def _decide(self, engine: Engine) -> None:
        run = run_of(engine)
        if (score := self._score.read(run, self.name)) is None:
            return
        if self._score.improves(score, self.best, self.min_delta):
            self.best, self._misses = score, 0
        else:
            self._misses += 1
        self._rule_said_stop = self.should_stop is not None and bool(self.should_stop(run.state.step, score))
        if self.has_ended_run():
            why = f"is {score:g}" if self._rule_said_stop else f"did not improve in {self.patience} validations"
            engine.request_end(reason=f"early stopping: {self.metric} {why}")

    def has_ended_run(self) -> bool:
        """Whether the run must end. An ended run goes on from its checkpoint once this is false again."""
        return self._rule_said_stop if self.patience is None else self._misses >= self.patience

    def state_dict(self) -> dict[str, Any]:
        rule = self.should_stop.state_dict() if hasattr(self.should_stop, "state_dict") else None
        own = {"best": self.best, "misses": self._misses, "rule": rule, "rule_said_stop": self._rule_said_stop}
        return {"watches": [self.metric, self.mode], **own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["watches"] != [self.metric, self.mode]:
            raise ValueError(f"it watched {state['watches']}, and now watches {[self.metric, self.mode]}")
        self.best, self._misses = state["best"], state["misses"]
        self._rule_said_stop = state.get("rule_said_stop", False)
        if state["rule"] is not None and hasattr(self.should_stop, "load_state_dict"):
            self.should_stop.load_state_dict(state["rule"])
