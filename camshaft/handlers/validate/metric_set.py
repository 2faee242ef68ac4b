"""Metrics that keep their own sums, taken apart so that a part which several share sees each batch once."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from ignite.metrics import Metric as IgniteMetric
from ignite.metrics import MetricGroup, MetricsLambda, RunningAverage
from torch import nn

from camshaft import State

from .ignite_sums import IgniteSums, declares_its_sums
from .isolation import replaced, torchmetrics_in
from .replay import Replayed
from .share import Share
from .torchmetrics_states import MergedStates, has_mergeable_states, is_collection, is_stock


class MetricSet:
    """Named objects with `reset`, `update` and `compute`. They are reset when the set is made."""

    def __init__(self, metrics: Mapping[str, Any], state: State) -> None:
        self._metrics, self._state = metrics, state
        for metric in metrics.values():
            if isinstance(metric, nn.Module):
                metric.to(state.device)
            metric.reset()
        leaves = leaves_of(metrics.values())
        for part in (part for metric in metrics.values() if _parts(metric) for part in leaves_of([metric]).values()):
            _give_own_states(part)
        self._shares = {key: _share_of(leaf, state) for key, leaf in leaves.items()}

    @property
    def shares(self) -> list[Share]:
        return list(self._shares.values())

    def fresh_copy(self) -> "MetricSet":
        # A MetricsLambda holds the engine that it was once attached to, and that holds the model.
        engines = [each.engine for each in _walk(self._metrics.values()) if isinstance(each, MetricsLambda)]
        return MetricSet(copy.deepcopy(self._metrics, {id(engine): engine for engine in engines}), self._state)

    def update(self, batch: int, output: Mapping[str, Any]) -> None:
        """Add a step's output for this rank's batch number `batch`."""
        seen: set[int] = set()
        for name, metric in self._metrics.items():
            with naming(name):
                self._feed(metric, batch, [output], seen, in_group=False)

    def _feed(self, metric: Any, batch: int, outputs: list[Any], seen: set[int], *, in_group: bool) -> None:
        if id(metric) in seen:
            return
        seen.add(id(metric))
        if isinstance(metric, IgniteMetric) and not isinstance(metric, MetricsLambda) and not _reads_the_engine(metric):
            outputs = [each for output in outputs for each in _transformed(metric, output, in_group)]
        if share := self._shares.get(id(metric)):
            for output in outputs:
                arguments = [output] if isinstance(metric, IgniteMetric) else [output["y_pred"], output["y"]]
                share.update(batch, *arguments)
        for part in _parts(metric):
            self._feed(part, batch, outputs, seen, in_group=in_group or isinstance(metric, MetricGroup))

    def compute(self) -> dict[str, Any]:
        """Each metric's value over all ranks. Collective."""
        values: dict[int, Any] = {}
        results = {}
        for name, metric in self._metrics.items():
            with naming(name), ExitStack() as stack:
                leaves = leaves_of([metric])
                values |= {key: self._shares[key].value() for key in leaves if key not in values}
                if id(metric) in leaves:
                    results[name] = values[id(metric)]
                    continue
                for key, leaf in leaves.items():
                    stack.enter_context(replaced(leaf, "compute", partial(values.get, key)))
                results[name] = metric.compute()
        return results


@contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This came from the metric {name!r}.")
        raise


def _parts(metric: Any) -> list[Any]:
    """The metrics that this one only combines the values of."""
    if isinstance(metric, MetricsLambda):
        return [each for each in (*metric.args, *metric.kwargs.values()) if isinstance(each, IgniteMetric)]
    if isinstance(metric, MetricGroup):
        is_plain = type(metric).update is MetricGroup.update and not _reads_the_engine(metric)
        return list(metric.metrics.values()) if is_plain else []
    if is_stock(metric, "update") and (is_collection(metric) or type(metric).__name__ == "CompositionalMetric"):
        return list(metric.children())
    return []


def _walk(metrics: Iterable[Any]) -> Iterator[Any]:
    for metric in metrics:
        yield metric
        yield from _walk(_parts(metric))


def leaves_of(metrics: Iterable[Any]) -> dict[int, Any]:
    return {id(metric): metric for metric in _walk(metrics) if not _parts(metric)}


def _give_own_states(part: Any) -> None:
    """The members of a collection's compute group hold the very same tensors and lists, even after its reset."""
    if any(each is part for each in torchmetrics_in(part)):
        part.reset()
        for name, value in part.metric_state.items():
            if isinstance(value, list):
                setattr(part, name, list(value))


def _share_of(metric: Any, state: State) -> Share:
    is_split = state.layout.data_size > 1
    if isinstance(metric, IgniteMetric):
        update = partial(_complete_iteration, metric) if _reads_the_engine(metric) else metric.update
        return (IgniteSums if is_split and declares_its_sums(metric) else Replayed)(metric, update, state)
    return (MergedStates if is_split and has_mergeable_states(metric) else Replayed)(metric, metric.update, state)


def _reads_the_engine(metric: IgniteMetric) -> bool:
    """Whether a batch does more to the metric than call `update` with the transformed output."""
    return type(metric).iteration_completed is not IgniteMetric.iteration_completed or _averages_a_metric(metric)


def _averages_a_metric(metric: IgniteMetric) -> bool:
    return isinstance(metric, RunningAverage) and metric.src is not None


def _complete_iteration(metric: Any, output: Any) -> None:
    engine = SimpleNamespace(state=SimpleNamespace(output=output))
    if _averages_a_metric(metric):  # a RunningAverage reads its source metric, which must be updated first
        metric.src.iteration_completed(engine)
        metric.update(output)
    else:
        metric.iteration_completed(engine)


def _transformed(metric: IgniteMetric, output: Any, in_group: bool) -> list[Any]:
    """What ignite would call `update` with: several values where it unrolls lists, which a group does not."""
    if in_group:
        return [metric._output_transform(output)]
    arguments: list[Any] = []
    with replaced(metric, "update", arguments.append):
        _complete_iteration(metric, output)
    return arguments
