"""One metric's share of the data on this rank, and its value over all ranks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import Tensor

from camshaft import State
from camshaft.kit import map_leaves, warn

from .exchange import Exchange
from .isolation import alone, torchmetrics_in
from .packing import Packed, Unsendable

#: What `Share.compute` returns on a rank that leaves the computing to others.
NO_PART = object()


class Share(ABC):
    """Drives a metric that is not composed of others. Subclasses differ in how the ranks' shares come together."""

    #: Whether ranks that get different values show that the metric keeps undeclared state.
    must_agree = True

    def __init__(self, metric: Any, update: Callable[..., Any], state: State) -> None:
        layout = state.layout
        self.metric, self.ranks, self.has_data = metric, Exchange(state), False
        self.torchmetrics = torchmetrics_in(metric)
        # Ensemble and tensor peers see the same batches, so only the first of each group counts.
        self.counts = layout.rank % (layout.ensemble_size * layout.tensor_size) == 0
        self._update = update

    def update(self, batch: int, *arguments: Any) -> None:
        """Add what came of this rank's batch number `batch`."""
        self.has_data = True
        with alone(self.torchmetrics):
            self._update(*arguments)

    def state_dict(self) -> dict[str, Any]:
        """What this rank has gathered so far, outside the metric itself."""
        return {"has_data": self.has_data}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.has_data = state["has_data"]

    @abstractmethod
    def compute(self) -> Any:
        """The value over all ranks, or `NO_PART`. It runs on every rank, and may gather."""

    def compute_alone(self) -> Any:
        with alone(self.torchmetrics):
            return self.metric.compute()

    def ranks_with_data(self) -> list[int]:
        """Collective. If no rank has data it is the first, so that the metric says what that means."""
        return [rank for rank, has in enumerate(self.ranks.gather(self.counts and self.has_data)) if has] or [0]

    def value(self) -> Any:
        """The same value on every rank. Collective."""
        if self.ranks.layout.world_size == 1:
            return self.compute_alone()
        own = None

        def work() -> Any:
            nonlocal own
            if (value := self.compute()) is NO_PART:
                return None
            own, first = value, self.ranks.gather(self.ranks.layout.rank)[0]
            try:
                return _totals(value), [Packed(value)] if first == self.ranks.layout.rank else []
            except Unsendable:  # such as a figure, which each rank that made one keeps
                return _totals(value), []

        (totals, sent), *others = [outcome for outcome in self.ranks.run(work) if outcome]
        if self.must_agree and not all(_close(totals, other) for other, _ in others):
            warn(
                f"{type(self.metric).__name__} computed different values on different ranks, so its value may cover "
                "only a part of the data. Declare all that its update() changes: name each attribute in "
                "@sync_all_reduce for ignite, or register it with add_state for torchmetrics."
            )
        return sent[0] if sent else own


def _totals(value: Any) -> list[float]:
    totals: list[float] = []

    def add(leaf: Any) -> Any:
        if isinstance(leaf, int | float) or (isinstance(leaf, Tensor) and not leaf.is_complex()):
            totals.append(float(leaf.sum() if isinstance(leaf, Tensor) else leaf))
        return leaf

    map_leaves(value, add)
    return [total for total in totals if not math.isnan(total)]


def _close(some: list[float], others: list[float]) -> bool:
    pairs = zip(some, others, strict=False)
    return len(some) == len(others) and all(math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-9) for a, b in pairs)
