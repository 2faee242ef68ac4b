"""torchmetrics metrics whose states can be merged. Their own sync needs equal shares, and may pickle."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from camshaft import State

from .isolation import REDUCTIONS, torchmetrics_in
from .share import NO_PART, Share

# What each kind of `dist_reduce_fx` makes of the states [2] and [6].
_REDUCTION_BY_OUTCOME = {"[8.0]": "SUM", "[6.0]": "MAX", "[2.0]": "MIN", "[4.0]": "MEAN", "[[2.0], [6.0]]": "STACK"}


class MergedStates(Share):
    """Tensors are reduced as the metric declares, and lists are joined in the data's order."""

    def __init__(self, metric: Any, update: Callable[..., Any], state: State) -> None:
        super().__init__(metric, update, state)
        self.must_agree = not all(map(is_stock, self.torchmetrics))  # some stock ones draw random numbers
        # By metric and list: the batch that each item came from.
        self._origins: dict[tuple[int, str], list[int]] = defaultdict(list)

    def update(self, batch: int, *arguments: Any) -> None:
        super().update(batch, *arguments)
        for index, metric in enumerate(self.torchmetrics):
            for name, value in metric.metric_state.items():
                if isinstance(value, list):
                    origins = self._origins[index, name]
                    del origins[len(value) :]
                    origins += [batch] * (len(value) - len(origins))

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "origins": dict(self._origins)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._origins.update(state["origins"])

    def compute(self) -> Any:
        if self.ranks.layout.rank not in self.ranks_with_data():
            return NO_PART
        shares = self.ranks.gather(([metric.metric_state for metric in self.torchmetrics], self._origins))
        if len(shares) == 1:
            return self.compute_alone()
        with ExitStack() as stack:
            for index, metric in enumerate(self.torchmetrics):
                merged, reductions = {}, _reductions(metric)
                for name in metric.metric_state:
                    values = [states[index][name] for states, _ in shares]
                    if name in reductions:
                        merged[name] = _reduced(values, reductions[name], f"{type(metric).__name__}.{name}")
                    else:
                        merged[name] = _interleaved(values, [origins.get((index, name), []) for _, origins in shares])
                stack.enter_context(_holding(metric, merged))
            return self.compute_alone()


def is_stock(metric: Any, method: str = "compute") -> bool:
    """Whether the metric has this method from torchmetrics itself."""
    return str(getattr(getattr(type(metric), method, None), "__module__", "")).startswith("torchmetrics.")


def is_collection(metric: Any) -> bool:
    return isinstance(metric, nn.ModuleDict) and hasattr(metric, "compute_groups")


def has_mergeable_states(metric: Any) -> bool:
    """Whether merging gives what one process would hold. Call it on a metric that has just been reset."""
    parts = torchmetrics_in(metric)
    if not (any(part is metric for part in parts) or is_stock(metric)) or not any(part.metric_state for part in parts):
        return False
    # A collection within a wrapper groups its members by its first batch, which differs from rank to rank.
    return not any(map(is_collection, metric.modules())) and all(map(_is_mergeable, parts))


def _is_mergeable(metric: Any) -> bool:
    if is_stock(metric) and any(base.__name__ == "Running" for base in type(metric).__mro__):
        return False  # its window is over the last batches of all ranks
    for name, reduction in _reductions(metric).items():
        starts_at_zero = not getattr(metric, name).any()
        exact = {
            "MAX": True,
            "MIN": True,
            "SUM": starts_at_zero,
            "MEAN": is_stock(metric) and not starts_at_zero,  # a constant, such as PSNR's data range
            "STACK": is_stock(metric),  # in a user's metric, this most often means a forgotten dist_reduce_fx
        }
        if not exact.get(reduction):
            return False
    return True


def _reductions(metric: Any) -> dict[str, str]:
    """How each tensor state is reduced. Only `sync` tells, so it is called with two made-up ranks."""
    states = metric.metric_state
    names = [name for name, value in states.items() if isinstance(value, Tensor)]
    unknown = dict.fromkeys(names, "UNKNOWN")
    if not names or sum("_sync_dist" in vars(base) for base in type(metric).__mro__) > 1:
        return unknown  # a sync of its own might call the real ranks
    with _holding(metric, {name: torch.zeros(1) if name in names else [] for name in states}):
        try:
            metric.sync(lambda *_, **__: [torch.tensor([2.0]), torch.tensor([6.0])], distributed_available=lambda: True)
        except Exception:  # a function of the user's that needs the real shapes
            return unknown
        outcomes = {name: getattr(metric, name) for name in names}
        metric.unsync()
    return unknown | {
        name: _REDUCTION_BY_OUTCOME.get(str(outcome.tolist()), "UNKNOWN")
        for name, outcome in outcomes.items()
        if isinstance(outcome, Tensor)
    }


def _reduced(values: list[Tensor], reduction: str, name: str) -> Any:
    if reduction in REDUCTIONS:
        return reduce(REDUCTIONS[reduction], values)
    if reduction == "STACK":
        return torch.stack(values)
    if not all(torch.equal(values[0], value) for value in values):
        raise ValueError(
            f"{name} cannot be merged over ranks. "
            "Register it in the metric's __init__, with add_state(..., dist_reduce_fx='sum')."
        )
    return values[0]


def _interleaved(lists: list[list[Any]], origins: list[list[int]]) -> list[Any]:
    pairs = [pair for batches, items in zip(origins, lists, strict=True) for pair in zip(batches, items, strict=True)]
    return [item for _, item in sorted(pairs, key=lambda pair: pair[0])]


@contextmanager
def _holding(metric: Any, states: Mapping[str, Any]) -> Iterator[None]:
    own = metric.metric_state
    for name, value in states.items():
        setattr(metric, name, value)
    try:
        yield
    finally:
        for name, value in own.items():
            setattr(metric, name, value)
