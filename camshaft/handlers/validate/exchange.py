"""Letting the ranks compute a metric together, where some have no part in it and any may fail."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from camshaft import State
from camshaft.kit import gather_json

from .packing import Packed, unpack


class Exchange:
    """Gathers over the host's group. A rank that has finished keeps answering, so no rank waits in vain."""

    def __init__(self, state: State) -> None:
        self.layout, self.device = state.layout, state.device

    def gather(self, value: Any) -> list[Any]:
        """Within `run`: the values of the ranks that are still working, in rank order."""
        return [unpack(structure, data, self.device) for structure, data in self._round(Packed(value))]

    def run(self, work: Callable[[], Any]) -> list[Any]:
        """Call `work`, which may gather, and return each rank's result. If it raises on one rank, all raise."""
        try:
            outcome, failure = Packed((work(), None)), None
        except Exception as error:
            outcome, failure = Packed((None, f"{type(error).__name__}: {error}")), error
        while self._round(None):
            pass
        outcomes = self.gather(outcome)
        if failure is not None:
            raise failure
        for rank, (_, message) in enumerate(outcomes):
            if message is not None:
                raise RuntimeError(f"A metric failed on rank {rank} with {message}")
        return [result for result, _ in outcomes]

    def _round(self, packed: Packed | None) -> list[tuple[Any, Tensor]]:
        data = (packed or Packed(None)).data()
        headers = gather_json(self.layout, packed and [packed.structure, len(data)])
        longest = max((header[1] for header in headers if header), default=0)
        rows = [data] * len(headers)
        if longest and len(headers) > 1:
            padded = torch.nn.functional.pad(data, (0, longest - len(data)))
            gathered = torch.frombuffer(self.layout.host().gather(padded.numpy().data), dtype=torch.uint8)
            rows = list(gathered.split(longest))
        return [(header[0], row) for header, row in zip(headers, rows, strict=True) if header]
