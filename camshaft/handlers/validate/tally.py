"""Adding up losses and metrics of any kind over a set of batches."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from camshaft import Loss, State
from camshaft.kit import Means, Scored, batch_size, call_and_count, map_tensors, warn

from .copying import keeps_its_own_sums
from .exchange import Exchange
from .metric_set import MetricSet, naming
from .reporting import flattened

#: Comes before the names of the loss and its terms, so that a metric of the same name is not averaged with them.
_OF_THE_LOSS = "\0"
#: Scores whose value on a set is not the average of their values on its batches.
_NOT_A_MEAN = re.compile(
    r"\b(f1|fbeta|precision|recall|auc|auroc|rmse|r2|m?iou|jaccard|mcc|kappa|corr|corrcoef|pearsonr?|spearmanr?"
    r"|balanced|median|perplexity)\b"
)


def check_metrics(metrics: Any) -> None:
    if metrics is not None and not isinstance(metrics, Mapping):
        raise TypeError("metrics must be a dict by name, such as {'accuracy': Accuracy()}.")
    for name, count in Counter(name for name, _ in by_path(metrics or {})).items():
        if count > 1:
            raise ValueError(f"Two metrics would both be reported as {name!r}. Give one of them another name.")
    for name, metric in by_path(metrics or {}):
        if name == "loss":
            raise ValueError("The name 'loss' is the loss function's. Give the metric another name.")
        if isinstance(metric, type) or not (keeps_its_own_sums(metric) or callable(metric)):
            raise TypeError(f"The metric {name!r} must be a metric instance or a function, not {metric!r}.")


class Tally:
    """Gives one process's values on any ranks. Make one on every rank for each pass over the data.

    A labelled result, such as one lead time's, counts under its label and in the whole.
    One labelled "a/b" counts under "a/b" and "a", and not in the whole.
    """

    def __init__(self, metrics: Mapping[str, Any], state: State) -> None:
        named = dict(by_path(metrics))
        self._state, self._means, self._has_metrics = state, Means(), bool(named)
        self._functions = {name: metric for name, metric in named.items() if not keeps_its_own_sums(metric)}
        self._sets = {"": MetricSet({name: named[name] for name in named if name not in self._functions}, state)}
        self._batches: Counter[str] = Counter()
        self._failure: Exception | None = None
        self._counts_per_sample: dict[str, set[float]] = {}
        self._doubted: set[str] = set()

    def add(self, label: str, scored: Scored) -> None:
        """Add one result of this rank. It waits for no other rank."""
        prefixes = dict.fromkeys(f"{part}/" if part else "" for part in (label.rpartition("/")[0], label.rstrip("/")))
        for prefix in prefixes:
            self._means.merge(scored.means, _OF_THE_LOSS + prefix)
        if not self._has_metrics:
            return
        output = map_tensors(scored.output, _whole_and_wide)
        batch = self._batches[label]  # each label comes once in a batch
        self._batches[label] += 1
        if self._failure is not None:
            return
        try:
            self._update(prefixes, batch, output, scored.count, self._state.batch)
        except Exception as error:
            if self._state.layout.world_size == 1:
                raise
            self._failure = error  # raised in `results`, where the other ranks learn of it

    def add_output(self, place: int, output: Mapping[str, Any], count: Tensor | float, batch: Any) -> None:
        """Give the metrics an earlier batch's output, and raise at once if one fails. `place` orders the batches."""
        self._update([""], place, map_tensors(output, _whole_and_wide), count, batch)

    def _update(
        self, prefixes: Iterable[str], place: int, output: Mapping[str, Any], count: Tensor | float, batch: Any
    ) -> None:
        means = self._call_functions(output, count, batch)
        for prefix, metrics in [(prefix, self._set_of(prefix)) for prefix in prefixes]:
            self._means.merge(means, prefix)
            metrics.update(place, output)

    def state_dict(self) -> dict[str, Any]:
        """What `add_output` has left on this rank, outside the metrics themselves."""
        return {"means": self._means.totals(), "shares": [share.state_dict() for share in self._sets[""].shares]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._means = Means(state["means"])
        for share, saved in zip(self._sets[""].shares, state["shares"], strict=True):
            share.load_state_dict(saved)

    def results(self) -> dict[str, Any]:
        """Over all ranks, and the same on each. Collective."""
        means = self._means.over_ranks(self._state.layout)
        losses = {name.removeprefix(_OF_THE_LOSS): means[name] for name in means if name.startswith(_OF_THE_LOSS)}
        results: dict[str, Any] = {name: means[name] for name in means if not name.startswith(_OF_THE_LOSS)}
        if self._has_metrics:
            prefixes = Exchange(self._state).run(self._own_prefixes)
            sets = {prefix: self._set_of(prefix) for own in prefixes for prefix in own} or self._sets
            for prefix, metrics in sets.items():
                for name, value in metrics.compute().items():
                    results.update(flattened(prefix + name, value))
        if shared := min(losses.keys() & results.keys(), key=lambda name: (len(name), name), default=None):
            warn(
                f"{shared!r} is the name of a metric and of a term of the loss, so only the metric is reported. "
                "To get both, give the metric another name."
            )
        return losses | results

    def _own_prefixes(self) -> list[str]:
        if self._failure is not None:
            raise self._failure
        return [prefix for prefix in self._sets if prefix or any("/" not in label for label in self._batches)]

    def _set_of(self, prefix: str) -> MetricSet:
        if prefix not in self._sets:
            self._sets[prefix] = self._sets[""].fresh_copy()
        return self._sets[prefix]

    def _call_functions(self, output: Mapping[str, Any], count: Tensor | float, batch: Any) -> Means:
        means = Means()
        for function_name, function in self._functions.items():
            with naming(function_name):
                returned, count_of = call_and_count(function, output["y_pred"], output["y"], batch)
            for name, result in by_path({function_name: returned}):
                value, own_count = (result.value, result.count) if isinstance(result, Loss) else (result, None)
                mean = _checked_mean(name, value)
                if own_count is None and (own_count := count_of(value)) is None:
                    own_count = self._guess(name, float(count), batch)
                means.add({name: mean}, _without_waiting(own_count))
        return means

    def _guess(self, name: str, count: float, batch: Any) -> float:
        """The loss's count serves. Where that follows the number of samples, there is hardly another to choose."""
        is_one_of_several = name in self._counts_per_sample or self._state.layout.data_size > 1
        if is_one_of_several and name not in self._doubted and _NOT_A_MEAN.search(name.lower().replace("_", " ")):
            self._doubted.add(name)
            warn(
                f"The metric {name!r} is a function, so its values on the batches are averaged. For a score such as "
                "F1, AUC or RMSE, that is not its value on the whole set. Use a metric object from torchmetrics or "
                "ignite. If it is a mean over n values, return camshaft.Loss(mean, count=n)."
            )
        per_sample = self._counts_per_sample.setdefault(name, set())
        if len(per_sample) < 2:
            per_sample.add(round(count / (batch_size(batch) or 1), 6))
            if len(per_sample) == 2:
                warn(
                    f"camshaft cannot tell how many values the metric {name!r} is a mean over, so it weights the "
                    "batches as the loss does. To state the number n of values, return camshaft.Loss(mean, count=n)."
                )
        return count


def by_path(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping) and not keeps_its_own_sums(value):
            yield from by_path(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def _checked_mean(name: str, value: Any) -> Tensor | float:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().reshape(())
    if getattr(value, "ndim", 0) or not hasattr(value, "__float__"):
        found = f"an array of shape {tuple(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
        raise ValueError(f"The metric {name!r} must return a mean, or a dict of means, not {found}.")
    return float(value)


def _without_waiting(count: Tensor | float) -> Tensor | float:
    return count.detach().reshape(()) if isinstance(count, Tensor) and not count.is_cpu else float(count)


def _whole_and_wide(tensor: Tensor) -> Tensor:
    if hasattr(tensor, "full_tensor"):  # sharded over tensor-parallel peers
        tensor = tensor.full_tensor()
    # numpy has no bf16, and sums in 16 bits lose digits or overflow.
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor
