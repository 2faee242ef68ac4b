"""Finding which of a sharded model's weights the ranks have used, since FSDP assumes that all use the same."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from camshaft import State
from camshaft.kit import derive_seed, gather_json


class Usage:
    """A rank that has not used a weight adds zeros to its gradient. A weight that no rank used gets none."""

    def __init__(self, state: State, units: Sequence[Any]) -> None:
        self._state = state
        #: Each weight's module and name. It is a shard between passes, and another tensor while its unit computes.
        self._places: list[tuple[nn.Module, str]] = []
        #: Each unit's number, and the indices of its own weights among those.
        self._units: dict[nn.Module, tuple[int, range]] = {}
        self._hooked: dict[int, Tensor] = {}
        self._used: set[int] = set()
        self._units_run: list[int] = []
        self._fills_in = hasattr(units[-1], "set_reduce_scatter_unused_params")
        for unit in units if self._fills_in else ():
            unit.set_reduce_scatter_unused_params(True)
        seen: set[Tensor] = set()
        for number, unit in enumerate(units):  # inner units first
            first = len(self._places)
            for module in unit.modules():
                for name, weight in module.named_parameters(recurse=False):
                    if weight not in seen and type(weight) is not nn.Parameter:
                        seen.add(weight)
                        self._places.append((module, name))
            self._units[unit] = number, range(first, len(self._places))

    def weights_of(self, unit: nn.Module) -> list[Tensor]:
        """Return the weights that are gathered with this unit, and not with a unit inside it."""
        return [getattr(*self._places[place]) for place in self._units[unit][1]]

    def watch(self, unit: nn.Module) -> None:
        """Call it when a unit has been gathered for a forward pass."""
        number, places = self._units[unit]
        if self._state.window.is_open:
            self._units_run.append(number)
        # Outside an update too: FSDP gives zero gradients to any unit that it has gathered, as for a validation.
        for place in places:
            weight = getattr(*self._places[place])
            if weight.requires_grad and self._hooked.get(place) is not weight:
                self._hooked[place] = weight
                weight.register_hook(partial(self._note, place))

    def _note(self, place: int, gradient: Tensor | None) -> None:
        count = 1 if self._state.loss is None else self._state.loss.count
        if gradient is not None and not self._state.filler and (isinstance(count, Tensor) or count):
            self._used.add(place)

    def start(self) -> None:
        self._used, self._units_run = set(), []

    def settle(self) -> None:
        """Drop the gradients that no rank made. All ranks call it after the last backward pass and resharding."""
        unused = [place for place in self._hooked if place not in self._used]
        orders, lists = zip(*gather_json(self._state.layout, [derive_seed(self._units_run), unused]), strict=True)
        self.start()
        if len(set(orders)) > 1:
            raise RuntimeError(
                "The ranks ran different units of the sharded model, so they gathered the wrong weights. If a block "
                "chooses among its parts, such as experts, make the whole block one unit with Shard(layers=Block). "
                "Otherwise use GradientSync."
            )
        nowhere = set.intersection(*map(set, lists))
        if not self._fills_in and any(set(own) != nowhere and len(own) < len(self._hooked) for own in lists):
            raise RuntimeError(
                "Some weights got a gradient on some ranks only. Shard supports that from torch 2.13 on. "
                "Upgrade torch, or use GradientSync(find_unused_parameters=True)."
            )
        for place in nowhere:
            getattr(*self._places[place]).grad = None  # or weight decay and momentum would move it
