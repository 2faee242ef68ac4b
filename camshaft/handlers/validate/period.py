"""The training batches between two reports, added up in a form that can be saved."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from camshaft import CheckpointError, State
from camshaft.kit import preserved_randomness, tensors_in

from .changes import Change, apply_changes, changes_in
from .copying import keeps_its_own_sums, own_copy
from .held import Output
from .metric_set import leaves_of
from .tally import Tally


class Period:
    """Works on a copy of `unused`, which are metrics that have been reset and are never updated."""

    def __init__(self, unused: Mapping[str, Any], state: State) -> None:
        self._unused, self._state = dict(unused), state
        self._metrics = own_copy(unused)
        with preserved_randomness(state.device):
            self._start()

    def _start(self) -> None:
        self._tally = Tally(self._metrics, self._state)
        #: The updates whose batches have been added. It is the same on all ranks.
        self.steps = 0

    def add(self, outputs: list[Output]) -> None:
        with torch.no_grad(), preserved_randomness(self._state.device):
            for each in outputs:
                self._tally.add_output(each.iteration, each.values, each.count, each.batch)

    def finish(self) -> dict[str, Any]:
        """Return the values over all ranks, and start the next period. Collective."""
        with torch.no_grad(), preserved_randomness(self._state.device):
            try:
                return self._tally.results()
            finally:
                self._start()

    def kept_bytes(self) -> int:
        kept = [change.value for change in self._changes()], self._tally.state_dict()
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(kept))

    def state_dict(self) -> dict[str, Any]:
        changes = self._changes()
        lost = [change for change in changes if change.action == "lost"]
        if lost and self.steps:  # just after a report the metrics are empty, so nothing is lost
            _, (name, *way), value = lost[0]
            raise CheckpointError(
                f"The training metric {name!r} has a {type(value).__name__} in {'.'.join(map(str, way)) or 'itself'}, "
                "which cannot be saved without pickle. Give the metric state_dict() and load_state_dict(), or keep "
                "only tensors, arrays, numbers and text, in lists, tuples, sets and dicts."
            )
        return {
            "steps": self.steps,
            "ranks": self._ranks(),
            "metrics": self._description(),
            "changes": [] if lost else [tuple(each) for each in changes],
            "tally": self._tally.state_dict(),
        }

    def misfit(self, saved: Mapping[str, Any]) -> str | None:
        """Why a saved period cannot be carried on, or None."""
        if saved["ranks"] != self._ranks():
            return "the ranks have changed"
        return None if saved["metrics"] == self._description() else "the metrics have changed"

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Call it on a new period."""
        self.steps = saved["steps"]
        self._tally.load_state_dict(saved["tally"])
        apply_changes(self._metrics, saved["changes"])
        for metric in self._metrics.values():
            if isinstance(metric, nn.Module) and keeps_its_own_sums(metric):
                metric.to(self._state.device)

    def _changes(self) -> list[Change]:
        return changes_in(self._metrics, self._unused)

    def _ranks(self) -> list[int]:
        layout = self._state.layout
        return [layout.world_size, layout.ensemble_size, layout.tensor_size]

    def _description(self) -> list[Any]:
        return [[name, *map(_described, leaves_of([metric]).values())] for name, metric in self._unused.items()]


def _described(metric: Any) -> str:
    """The class, with those of its constructor's arguments that it keeps as numbers or text."""
    if not keeps_its_own_sums(metric):
        return "a function"
    kept = {name.lstrip("_"): value for name, value in getattr(metric, "__dict__", {}).items()}
    names = inspect.signature(type(metric).__init__).parameters
    options = {name: kept[name] for name in names if type(kept.get(name)) in (bool, int, float, str)}
    return f"{type(metric).__name__}{options}"
