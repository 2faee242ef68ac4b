"""The way that is exact for any metric: every rank updates it with all ranks' batches, in the data's order."""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from camshaft import State

from .packing import Packed, unpack
from .share import Share


class Replayed(Share):
    """Keeps the arguments of `update` on the host until the end. With one share of data, it updates at once."""

    must_agree = False  # every rank gets the same batches, so results differ only if the metric is random

    def __init__(self, metric: Any, update: Callable[..., Any], state: State) -> None:
        super().__init__(metric, update, state)
        self._is_split = state.layout.data_size > 1
        self._kept: dict[int, list[Packed]] = defaultdict(list)

    def update(self, batch: int, *arguments: Any) -> None:
        if not self._is_split:
            super().update(batch, *arguments)
        elif self.counts:
            self._kept[batch].append(Packed(arguments))

    def state_dict(self) -> dict[str, Any]:
        kept = [(batch, json.dumps(each.structure), each.blocks) for batch in self._kept for each in self._kept[batch]]
        return {**super().state_dict(), "kept": kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        for batch, structure, blocks in state["kept"]:
            packed = Packed(None)
            packed.structure, packed.blocks = json.loads(structure), blocks
            self._kept[batch].append(packed)

    def compute(self) -> Any:
        if self._is_split:
            self.metric.reset()
            for batch in sorted({batch for own in self.ranks.gather(list(self._kept)) for batch in own}):
                for updates in self.ranks.gather(self._kept[batch]):
                    for arguments in updates:
                        super().update(batch, *arguments)
        before = _collectives_so_far()
        value = self.compute_alone()
        return value if _collectives_so_far() == before else self._compute_from_own_share()

    def _compute_from_own_share(self) -> Any:
        """A metric that calls torch.distributed itself would otherwise count each sample once per rank."""
        if self._is_split or not self.counts:
            self.metric.reset()
        for batch, updates in sorted(self._kept.items()):
            for packed in updates:
                super().update(batch, *unpack(packed.structure, packed.data(), self.ranks.device))
        return self.compute_alone()


def _collectives_so_far() -> int:
    world: Any = dist.group.WORLD
    return int(world._get_sequence_number_for_group())
