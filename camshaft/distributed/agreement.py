"""One small collective in which the ranks add up some numbers, and settle what any of them asked for."""

import zlib
from collections.abc import Callable, Sequence

from camshaft.distributed.collectives import gather_json, start_adding_up
from camshaft.distributed.layout import Layout


class Agreement:
    """Any rank may `ask`. Only `agreed`, which is the same on all ranks, is acted on.

    Requests are rare, so the usual message says only whether there is one. If so, a second
    collective carries their names and reasons.
    """

    def __init__(self) -> None:
        #: The reason for each request that the ranks have agreed on, and that nobody has taken yet.
        self.agreed: dict[str, str] = {}
        self._asked: dict[str, str] = {}
        self._layout = Layout()
        self._under_way: tuple[Callable[[], list[float]], dict[str, str], list[int]] | None = None

    def join(self, layout: Layout) -> None:
        self._layout = layout
        if layout.world_size == 1:  # there is nobody to wait for, so a request counts at once
            self.agreed.update(self._asked)
            self._asked = self.agreed

    def ask(self, request: str, reason: str) -> None:
        self._asked.setdefault(request, reason)

    @property
    def is_under_way(self) -> bool:
        return self._under_way is not None

    def start(self, numbers: Sequence[float], place: object, plan: object) -> None:
        """Send this rank's side. `place` (in the run) and `plan` (rates and limits) must be the same on all ranks."""
        sent, self._asked = self._asked, {}
        checksums = [zlib.crc32(repr(each).encode()) for each in (place, plan)]
        self._under_way = start_adding_up(self._layout, [*numbers, *checksums, bool(sent)]), sent, checksums

    def finish(self) -> list[float]:
        """Wait for the other ranks, and return the sums of the numbers."""
        assert self._under_way is not None
        (wait, sent, (place, plan)), self._under_way = self._under_way, None
        *sums, places, plans, ranks_that_ask = wait()
        if places != place * self._layout.world_size:
            raise RuntimeError(
                "The ranks are out of step: an optimizer stepped on some and not on others. If your step function "
                "has a GradScaler, use TrainStep with MixedPrecision('fp16') instead. If a listener that is marked "
                "same_on_all_ranks can skip an update on one rank alone, remove the mark."
            )
        if plans != plan * self._layout.world_size:
            raise RuntimeError(
                "The ranks have different learning rates or limits, so their models would drift apart. "
                "Look for a schedule or a limit that is made from a length that differs between ranks."
            )
        for requests in gather_json(self._layout, sent) if ranks_that_ask else ():
            for request, reason in requests.items():
                self.agreed.setdefault(request, reason)
        return sums
