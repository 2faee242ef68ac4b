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
    """One of `Validate`'s sets, where it has its own loss, forward function or further metrics."""

    data: Iterable[Any]
    loss_fn: Callable[[Any, Any], Any] | None = None
    forward: Callable[[Any, Any], tuple[Any, Any]] | None = None
    metrics: Mapping[str, Any] | None = None


class Validate(Handler):
    """Report `valid/loss` and `valid/<metric>` as means over all targets of all ranks.

    Modes and random states are left as they were found. A long validation shows its progress on standard error.

    Args:
        data: batches, a `ValidationSet`, or a dict of named sets. Each set reports `valid/<set>/<metric>`, and
            `valid/<metric>` is the mean over the sets that have it.
        when: the schedule.
        metrics: a dict by name. A metric is an ignite metric, a torchmetrics one, or a function
            `(prediction, target)` that returns a mean or a dict of means. On any ranks, it has the value that one
            process would get.
        at_start: also validate before the first step.
        prefix: replaces `valid` in the names.
        max_batches: use only each set's first batches, counted over all ranks together.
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
        self._sets = {key: _checked(each) for key, each in named.items()}
        self.when = when
        self.metrics = dict(metrics or {})
        self.at_start = at_start
        self.prefix = prefix
        self.max_batches = max_batches
        self._offer = Scores((), when)
        self._unlogged: set[str] = set()

    def run(self, engine: IgniteEngine) -> dict[str, Any]:
        """Evaluate now, on all ranks, and return the metrics. No handler acts on them."""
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
        """The metrics that it reports, and when."""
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
