"""Measuring the model on held-out data."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ignite.engine import Engine as IgniteEngine

from camshaft import Engine, Events, Every, Handler, Phase, TrainStep, on
from camshaft.kit import (
    Attachment,
    Run,
    Scores,
    check_flags,
    check_integer,
    check_loss_function,
    check_validation_data,
    check_when,
    run_of,
    scored_batches,
    validating,
)

from .reporting import stale_entries, warn_of_unlogged
from .tally import Tally, check_metrics


@dataclass(frozen=True)
class ValidationSet:
    """Data for `Validate` that has its own loss, forward function or further metrics.

    Args:
        data: The batches, such as a `Loader`, a `DataLoader` or a list.
        loss_fn: Replaces the step's loss function for this set.
        forward: Replaces the step's forward function for this set. `forward(model, batch)` returns the prediction
            and the target. Under `Alternate`, it gets the dict of all models.
        metrics: Metrics by name, which this set reports in addition to those of `Validate`.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import Validate, ValidationSet
        >>> model = torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> batches = [(torch.ones(2, 4), torch.ones(2, 1))]
        >>> shifted = ValidationSet(batches, forward=lambda model, batch: (model(batch[0] + 0.1), batch[1]))
        >>> state = engine.attach(Validate({"clean": batches, "shifted": shifted})).run(batches)
        >>> sorted(name for name in state.metrics if name.startswith("valid/"))
        ['valid/clean/loss', 'valid/loss', 'valid/shifted/loss']
    """

    data: Iterable[Any]
    loss_fn: Callable[[Any, Any], Any] | None = None
    forward: Callable[[Any, Any], tuple[Any, Any]] | None = None
    metrics: Mapping[str, Any] | None = None


class Validate(Handler):
    """Measure the model on held-out data during a run, and report `valid/loss` and `valid/<metric>`.

    The loss is the mean over all targets of all ranks, summed in float64. The model runs in eval mode under
    `torch.no_grad()`, and afterwards has the modes and the weights that it had before. The random state is put back
    too, so validating does not change the training. A validation that takes more than ten seconds shows its
    progress on standard error.

    On several ranks, use a `Loader`, which gives each sample to one rank. Other data that is the same on all ranks is
    scored whole by every rank, unless `max_batches` is given. Means are then still right, but a count, such as a
    confusion matrix, is multiplied by the number of ranks.

    Under `Alternate`, each step scores each batch, and reports `valid/<step>/loss` and so on. To score a model
    outside a run, use `camshaft.evaluate`.

    Args:
        data: The batches, a `ValidationSet`, or a dict that gives each of several such sets a name. A named set
            reports `valid/<set>/<metric>`, and `valid/<metric>` is the plain mean over the sets that have the metric.
        when: How often to validate. The run's last step is always validated.
        metrics: Metrics by name. Each is an ignite metric, a torchmetrics metric, another object with `reset`,
            `update` and `compute`, or a function `(prediction, target)`. A function returns the batch's mean, a
            `Loss` with its own count, or a dict of these.
        at_start: Whether to validate before the first step too. A resumed run does not do that again.
        prefix: Replaces `valid` in the names. A second `Validate` needs another prefix.
        name: The handler's label in messages and params.
        max_batches: Ends each set after this many batches, counted over all ranks together. With a `Loader`, these
            are the same samples each time and on any number of ranks. A list, a `DataLoader` or a stream that is the
            same on all ranks is shared out between them, so that no batch counts twice.

    Raises:
        TypeError: `when` is not an `Every`, or `metrics` is not a dict of metric instances and functions.
        ValueError: The data can be read only once, as a generator can, or a metric is named "loss".

    Examples:
        >>> import torch
        >>> from ignite.metrics import Accuracy
        >>> from camshaft import Engine, Every, TrainStep
        >>> from camshaft.handlers import Validate
        >>> model = torch.nn.Linear(2, 2)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=1), torch.nn.CrossEntropyLoss()))
        >>> batches = [(torch.eye(2), torch.tensor([0, 1]))]
        >>> validate = Validate(batches, when=Every(steps=5), metrics={"accuracy": Accuracy()})
        >>> engine.attach(validate).run(batches, max_steps=10).metrics["valid/accuracy"]
        1.0
    """

    needs = "model"
    reported_metrics = ()

    def __init__(
        self,
        data: Iterable[Any] | ValidationSet | Mapping[str, Iterable[Any] | ValidationSet],
        when: Every = Every(epochs=1),
        metrics: Mapping[str, Any] | None = None,
        at_start: bool = False,
        *,
        prefix: str = "valid",
        name: str | None = None,
        max_batches: int | None = None,
    ) -> None:
        super().__init__(name=name or (None if prefix == "valid" else f"Validate({prefix})"))
        check_when(when)
        check_metrics(metrics)
        check_flags(at_start=at_start)
        check_integer("max_batches", max_batches, optional=True)
        named = data if isinstance(data, Mapping) else {"": data}
        if not named:
            raise ValueError("Validate needs at least one set of data.")
        for key in named:
            if key and not isinstance(key, str):
                raise TypeError(f"The name of a set of data must be text, not {key!r}.")
        self._sets = {key: _checked(each) for key, each in named.items()}
        self.when = when
        self.metrics = dict(metrics or {})
        self.at_start = at_start
        self.prefix = prefix
        self.max_batches = max_batches
        self._offer = Scores((), when)
        self._unlogged: set[str] = set()

    def run(self, engine: IgniteEngine) -> dict[str, Any]:
        """Validate now, outside the schedule. Every rank must make the call.

        This restores no checkpoint and sends nothing to the sinks, and `EarlyStopping` does not see the result.

        Args:
            engine: The engine whose model is scored.

        Returns:
            The metrics by their full names, such as "valid/loss".

        Raises:
            ValueError: camshaft does not know the engine's model, or a set has no batches.
        """
        run = run_of(engine)
        self._check_needs(run)
        run.set_up()
        return self._validate(run)

    def on_attach(self, attachment: Attachment) -> None:
        run = attachment.run
        attachment.claim(f"report {self.prefix}/... (or give one another prefix=)")
        names, open_ended = set(), type(run.step) is not TrainStep
        for key, each in self._sets.items():
            losses, metrics = _losses_by_turn(run, each), [*self.metrics, *(each.metrics or {})]
            own = [_path(turn, "loss") for turn, loss_fn in losses.items() if loss_fn is not None]
            own += [_path(turn, name) for turn in losses for name in metrics]
            if not own:
                raise ValueError("Validate has nothing to measure. Give adopt() a loss_fn, or Validate some metrics.")
            names |= {_path(self.prefix, part, name) for name in own for part in ("", key)}
            open_ended |= own != ["loss"] or not type(losses[""]).__module__.startswith("torch.")
        self._offer = Scores(sorted(names), self.when, f"{self.prefix}/", complete=not open_ended)

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        for key, each in self._sets.items():
            prefix = f"{key}." if key else ""
            settings |= {f"{prefix}loss_fn": each.loss_fn} if each.loss_fn is not None else {}
            settings |= {f"{prefix}data": each.data} if hasattr(each.data, "dataset") else {}
        return settings

    def offered_scores(self) -> Scores:
        """The names of the metrics that this handler reports, and their schedule."""
        return self._offer

    @on(Events.STARTED, phase=Phase.VALIDATE)
    def _validate_at_start(self, engine: Engine) -> None:
        for key, each in self._sets.items():
            check_validation_data(each.data, run_of(engine), name=key)
        if self.at_start and not run_of(engine).state.resumed:
            self._validate_and_report(run_of(engine))

    @on(Events.ITERATION_COMPLETED, phase=Phase.VALIDATE)
    def _validate_if_due(self, engine: Engine) -> None:
        if self.when.due(run_of(engine).state):
            self._validate_and_report(run_of(engine))

    def _validate_and_report(self, run: Run) -> None:
        results = self._validate(run)
        warn_of_unlogged(run, results, self._unlogged)
        run.report_validation(results)

    def _validate(self, run: Run) -> dict[str, Any]:
        with validating(run) as results:
            by_set = {key: self._measure(run, key, each) for key, each in self._sets.items()}
            for key, own in by_set.items():
                results |= {_path(self.prefix, key, name): value for name, value in own.items()}
            for name in dict.fromkeys(name for own in by_set.values() for name in own):
                values = [own[name] for own in by_set.values() if isinstance(own.get(name), float)]
                if values:
                    results[_path(self.prefix, name)] = sum(values) / len(values)
            for name in stale_entries(run.state.metrics, results):
                del run.state.metrics[name]
        return results

    def _measure(self, run: Run, key: str, each: ValidationSet) -> dict[str, Any]:
        tally = Tally({**self.metrics, **(each.metrics or {})}, run.state)
        results = scored_batches(run, each.data, each.forward, each.loss_fn, name=key, max_batches=self.max_batches)
        for label, scored in results:
            tally.add(label, scored)
        return tally.results()


def _losses_by_turn(run: Run, each: ValidationSet) -> dict[str, Any]:
    """Where steps take turns, each scores the set under its own name, unless the set has its own forward function."""
    if each.forward is not None and "" not in run.steps:
        return {"": each.loss_fn}
    return {turn: step.loss_fn if each.loss_fn is None else each.loss_fn for turn, step in run.steps.items()}


def _checked(data: Any) -> ValidationSet:
    each = data if isinstance(data, ValidationSet) else ValidationSet(data)
    check_validation_data(each.data)
    check_metrics(each.metrics)
    if each.loss_fn is not None:
        check_loss_function(each.loss_fn)
    return each


def _path(*parts: str) -> str:
    return "/".join(part for part in parts if part)
