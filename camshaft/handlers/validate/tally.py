"""Adding up losses and metrics of any kind over a set of batches."""

import copy
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from ignite.metrics import Metric as IgniteMetric
from torch import Tensor, nn

from camshaft import Loss, State
from camshaft.kit import Means, Scored, gather_json


def _keeps_its_own_sums(metric: Any) -> bool:
    return all(hasattr(metric, method) for method in ("reset", "update", "compute"))


def check_metrics(metrics: Any) -> None:
    if metrics is not None and not isinstance(metrics, Mapping):
        raise TypeError("metrics must be a dict by name, such as {'accuracy': Accuracy()}.")
    for name, metric in (metrics or {}).items():
        if name == "loss":
            raise ValueError("The name 'loss' is the loss function's. Give the metric another.")
        if isinstance(metric, type) or not (_keeps_its_own_sums(metric) or callable(metric)):
            raise TypeError(f"The metric {name!r} must be a metric instance or a function, not {metric!r}.")


class Tally:
    """A labelled result, such as one lead time's, counts under its label and in the whole."""

    def __init__(self, metrics: Mapping[str, Any], device: torch.device) -> None:
        self._means = Means()
        self._functions = {name: metric for name, metric in metrics.items() if not _keeps_its_own_sums(metric)}
        self._keepers = {"": {name: metric for name, metric in metrics.items() if name not in self._functions}}
        for metric in self._keepers[""].values():
            if isinstance(metric, nn.Module):
                metric.to(device)
            metric.reset()

    def add(self, label: str, scored: Scored) -> None:
        count, output = float(scored.count), scored.output
        means = Means()
        means.merge(scored.means)
        for name, function in self._functions.items():
            result = function(output["y_pred"], output["y"])
            value, own_count = (result.value, result.count) if isinstance(result, Loss) else (result, None)
            if isinstance(value, Tensor) and value.numel() != 1:
                raise ValueError(f"The metric {name!r} must return a mean, not a tensor of shape {tuple(value.shape)}.")
            means.add({name: value}, count if own_count is None else float(own_count))
        for prefix in {"": None, f"{label}/" if label else "": None}:
            self._means.merge(means, prefix)
            for metric in self._keepers_of(prefix).values():
                if isinstance(metric, IgniteMetric):  # this way it applies its own output_transform
                    metric.iteration_completed(SimpleNamespace(state=SimpleNamespace(output=output)))  # type: ignore[arg-type]
                else:
                    metric.update(output["y_pred"], output["y"])

    def _keepers_of(self, prefix: str) -> dict[str, Any]:
        if prefix not in self._keepers:
            self._keepers[prefix] = copy.deepcopy(self._keepers[""])
            for metric in self._keepers[prefix].values():
                metric.reset()
        return self._keepers[prefix]

    def results(self, state: State) -> dict[str, Any]:
        """Over all ranks. Collective."""
        results: dict[str, Any] = dict(self._means.over_ranks(state.layout))
        for prefix in dict.fromkeys(prefix for own in gather_json(state.layout, list(self._keepers)) for prefix in own):
            for name, metric in self._keepers_of(prefix).items():
                results.update(_flattened(prefix + name, metric.compute()))
        return results


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flattened(f"{name}/{key}", item)
    elif isinstance(value, Tensor) and value.ndim:
        yield name, value.cpu()
    else:
        yield name, float(value) if hasattr(value, "__float__") and not getattr(value, "ndim", 0) else value
