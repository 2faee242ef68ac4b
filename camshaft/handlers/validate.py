"""Measuring the model on held-out data."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from ignite.engine import Engine as IgniteEngine

from camshaft.core.engine import Engine
from camshaft.core.events import Events, Phase, PrivateEvents
from camshaft.core.every import Every, check_when
from camshaft.core.handler import Handler, on
from camshaft.core.loss import LossFunction, check_loss_function
from camshaft.core.prepare import prepare
from camshaft.core.ranks import synced_by_user
from camshaft.core.run import Run, run_of
from camshaft.core.scoring import Forward
from camshaft.core.state import State
from camshaft.core.step import TrainStep
from camshaft.core.trainee import modules_of
from camshaft.core.wiring import Validation
from camshaft.data import inspection, randomness
from camshaft.data.feed import whole_pass
from camshaft.distributed.collectives import gather_json
from camshaft.results.tally import Tally, check_metrics


@dataclass(frozen=True)
class ValidationSet:
    """One of `Validate`'s sets, where it has its own loss, forward function or further metrics."""

    data: Iterable[Any]
    loss_fn: LossFunction | None = None
    forward: Forward | None = None
    metrics: Mapping[str, Any] | None = None


class Validate(Handler):
    """Report `valid/loss` and `valid/<metric>` as means over all targets of all ranks.

    `data` may be a dict of named sets: each reports `valid/<set>/<metric>`, and `valid/<metric>`
    is the mean over the sets that have it. A metric is an ignite metric, a torchmetrics one, or a
    function `(prediction, target) -> mean`. Modes and random states are left as they were found.
    """

    needs = "model"

    def __init__(
        self,
        data: Iterable[Any] | ValidationSet | Mapping[str, Iterable[Any] | ValidationSet],
        when: Every = Every(epochs=1),
        metrics: Mapping[str, Any] | None = None,
        at_start: bool = False,
        *,
        prefix: str = "valid",
        name: str | None = None,
    ) -> None:
        super().__init__(name=name or (None if prefix == "valid" else f"Validate({prefix})"))
        check_when(when)
        check_metrics(metrics)
        named = data if isinstance(data, Mapping) else {"": data}
        if not named:
            raise ValueError("Validate needs at least one set of data.")
        self._sets = {key: _checked(each) for key, each in named.items()}
        self.when = when
        self.metrics = dict(metrics or {})
        self.at_start = at_start
        self.prefix = prefix

    def run(self, engine: IgniteEngine) -> dict[str, Any]:
        """Evaluate now, on all ranks, and return the metrics. No handler acts on them."""
        run = prepare(engine)
        self._check_needs(run)
        if not run.active:
            run.set_up()
        return self._validate(run)

    def _claims(self, run: Run) -> list[str]:
        return [f"report {self.prefix}/... (or give one another prefix=)"]

    def _wire(self, run: Run) -> None:
        names, open_ended = set(), type(run.step) is not TrainStep
        for key, each in self._sets.items():
            loss_fn = each.loss_fn or run.state.loss_fn
            own = [*(["loss"] if loss_fn else []), *self.metrics, *(each.metrics or {})]
            if not own:
                raise ValueError("Validate has nothing to measure. Give adopt() a loss_fn, or Validate some metrics.")
            names |= {_path(self.prefix, part, name) for name in own for part in ("", key)}
            open_ended |= own != ["loss"] or not type(loss_fn).__module__.startswith("torch.")
        run.wiring.validations[self.prefix] = Validation(self.when, sorted(names), open_ended)

    @on(Events.STARTED, phase=Phase.VALIDATE)
    def validate_at_start(self, engine: Engine) -> None:
        for key, each in self._sets.items():
            if engine.state.layout.world_size == 1 and inspection.length_of(each.data) == 0:
                raise _empty(key)
            if each.data is engine.state.dataloader and inspection.has_one_iterator(each.data):
                raise ValueError("This loader can be in one pass at a time, and is the training's. Make a second one.")
        if self.at_start and not engine.state.resumed:
            self._validate_and_report(run_of(engine))

    @on(Events.ITERATION_COMPLETED, phase=Phase.VALIDATE)
    def validate_if_due(self, engine: Engine) -> None:
        if self.when.due(engine.state):
            self._validate_and_report(run_of(engine))

    def _validate_and_report(self, run: Run) -> None:
        state = run.state
        before = dict(state.metrics)
        self._validate(run)
        # What a listener of VALIDATION_COMPLETED adds is a result too, even where it sets the same value again.
        fresh = {
            name: value
            for name, value in state.metrics.items()
            if before.get(name, before) is not value or self._is_result(name, run)
        }
        run.wiring.validated.update(fresh)
        state.validation = {**state.validation, **fresh}
        run.wiring.announce("validation", state.step, fresh)

    def _is_result(self, name: str, run: Run) -> bool:
        others = tuple(f"{prefix}/" for prefix in run.wiring.validations if prefix != self.prefix)
        return name in run.wiring.validated and not name.startswith(others)

    def _validate(self, run: Run) -> dict[str, Any]:
        state = run.state
        with _leaving_no_trace(state), torch.no_grad(), state.validation_contexts:
            for module in modules_of(state):
                module.eval()
            run.fire(Events.VALIDATION_STARTED)
            by_set = {key: self._measure(run, key, each) for key, each in self._sets.items()}
        results = {_path(self.prefix, key, name): value for key, own in by_set.items() for name, value in own.items()}
        for name in dict.fromkeys(name for own in by_set.values() for name in own):
            values = [own[name] for own in by_set.values() if isinstance(own.get(name), float)]
            if values:
                results[_path(self.prefix, name)] = sum(values) / len(values)
        state.metrics.update(results)
        run.wiring.validated.update(results)
        with _leaving_no_trace(state):
            run.fire(Events.VALIDATION_COMPLETED)
        return results

    def _measure(self, run: Run, key: str, each: ValidationSet) -> dict[str, Any]:
        state, metrics = run.state, {**self.metrics, **(each.metrics or {})}
        tally, batches = Tally(metrics, state.device), 0
        may_idle = not synced_by_user(state.model)  # a sharded model needs every rank in every forward pass
        with ExitStack() as stack:
            stack.enter_context(inspection.without_padding(each.data))
            for generator in inspection.own_generators(each.data):
                stack.callback(randomness.set_state, generator, randomness.state_of(generator))
            for batch, filler in whole_pass(each.data, state.layout, may_idle=may_idle):
                state.batch, state.filler = batch, filler
                run.fire(PrivateEvents.VALIDATION_BATCH_READ)
                batches += not state.filler
                for label, scored in run.step._evaluate(run, each.forward, each.loss_fn):
                    if not state.filler:
                        tally.add(label, scored)
        if not any(gather_json(state.layout, batches)):
            raise _empty(key)
        return tally.results(state.layout)


def _checked(data: Any) -> ValidationSet:
    each = data if isinstance(data, ValidationSet) else ValidationSet(data)
    if inspection.is_one_shot(each.data) or not (hasattr(each.data, "__iter__") or hasattr(each.data, "__getitem__")):
        raise ValueError("Validation data is read many times. Pass a list or a DataLoader, not a one-shot iterator.")
    check_metrics(each.metrics)
    if each.loss_fn is not None:
        check_loss_function(each.loss_fn)
    return each


def _empty(key: str) -> ValueError:
    return ValueError(f"The validation data{f' {key!r}' if key else ''} is empty. Check its source, and drop_last.")


def _path(*parts: str) -> str:
    return "/".join(part for part in parts if part)


@contextmanager
def _leaving_no_trace(state: State) -> Iterator[None]:
    modes = [(module, module.training) for root in modules_of(state) for module in root.modules()]
    values = {name: getattr(state, name) for name in ("batch", "filler", "prediction", "target", "loss")}
    try:
        with randomness.preserved(state.device):
            yield
    finally:
        vars(state).update(values)
        for module, training in modes:  # parents first, and through train(), which modules may override
            if module.training != training:
                module.train(training)
