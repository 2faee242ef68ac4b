"""ignite metrics that declare their sums with `sync_all_reduce`."""

import inspect
from typing import Any

from ignite.metrics import Metric
from ignite.metrics.metric import sync_all_reduce

from .isolation import IgniteRanks, with_ignite_ranks
from .share import NO_PART, Share

_REDUCING_CODE = sync_all_reduce()(lambda self: None).__code__


class IgniteSums(Share):
    """The metric's own `compute` reduces its sums, but only over the ranks that have data."""

    def compute(self) -> Any:
        ranks, rank = self.ranks_with_data(), self.ranks.layout.rank
        if rank not in ranks:
            return NO_PART
        with with_ignite_ranks(IgniteRanks(ranks.index(rank), len(ranks), self.ranks.gather)):
            return self.metric.compute()


def declares_its_sums(metric: Metric) -> bool:
    """Call it on a metric that has just been reset."""
    kind = type(metric)
    if any(isinstance(value, list) and not value for value in vars(metric).values()):
        return False  # the metric keeps a list of predictions too, whose order may matter
    if _reduces(kind.compute):
        return True
    # These reduce in a method that `compute` calls. Of other people's classes we cannot know that.
    updating = next(base for base in kind.__mro__ if "update" in vars(base))
    return kind.compute.__module__.startswith(("ignite.", "camshaft.")) and any(map(_reduces, vars(updating).values()))


def _reduces(method: Any) -> bool:
    def is_the_decorator(function: Any) -> bool:
        return getattr(function, "__code__", None) is _REDUCING_CODE

    return inspect.isfunction(method) and is_the_decorator(inspect.unwrap(method, stop=is_the_decorator))
