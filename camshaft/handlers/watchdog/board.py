"""What the ranks' watchdogs tell each other through the store.

Each rank that has made progress adds to one shared count at each tick. When the count has stood still for long
enough, any rank calls for reports, and one turns them into a verdict. No rank leads, since any may be the frozen one.

The count only grows, also across restarts, so its value names a hang. Old keys are therefore never read again.
"""

import json
import os
from typing import Any, NamedTuple

from . import verdict
from .pulse import Pulse
from .verdict import LEFT, UNHEARD, Incident, Report


def first_rank_hosts(store: Any) -> bool:
    """Under torchrun, the agent process hosts the store, and the first rank does not."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return type(store).__name__ == "TCPStore" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


class Alarm(NamedTuple):
    incident: Incident
    #: Whether this rank is the one to print it.
    prints: bool
    #: On this rank's clock. Any later progress has ended the hang.
    moved_at: float


class Board:
    """Any of its methods may block for ever, so it has a thread and a client of its own."""

    def __init__(self, store: Any, rank: int, world_size: int, pulse: Pulse) -> None:
        self._store, self._rank, self._world_size, self._pulse = store, rank, world_size, pulse
        #: When any rank last made progress, on this rank's clock.
        self.moved_at = pulse.clock
        self._count, self._counted = store.add("progress", 1), pulse.alive_at
        #: The last call that needs no more from this rank, and the last that it has reported to.
        self._settled = self._reported = int(store.compare_set("call", "", "0"))
        self._reported_at = 0.0

    def exchange(self, step: int) -> Alarm | None:
        """Do one tick's work. Each verdict is returned once on each rank."""
        store, pulse = self._store, self._pulse
        alive_at = pulse.alive_at
        count, self._counted = store.add("progress", int(alive_at != self._counted)), alive_at
        store.set(f"last word/{self._rank}", str(step))
        if count != self._count:
            self._count, self.moved_at = count, pulse.clock
        call = int(store.get("call"))
        if call < count and pulse.clock - self.moved_at >= pulse.seconds:
            store.compare_set("call", str(call), str(call := count))
        if call == self._settled:
            return None
        has_judged = False
        if not store.check([f"{call}/verdict"]):
            has_judged = call == count and self._attend(call)  # otherwise the hang has ended by itself
            if not has_judged:
                return None
        self._settled = call
        incident, first_rank_has_reported = json.loads(store.get(f"{call}/verdict"))
        prints = self._rank == 0 or (has_judged and not first_rank_has_reported)
        return Alarm(incident, prints, self.moved_at if call == count else -1.0)

    def _attend(self, call: int) -> bool:
        """Report, and judge if it is time. Returns whether this rank has written the verdict."""
        store, pulse = self._store, self._pulse
        if self._reported != call:
            store.set(f"{call}/report/{self._rank}", json.dumps(pulse.report()))
            store.append(f"{call}/names", f"{self._rank} ")
            store.add(f"{call}/reports", 1)
            self._reported, self._reported_at = call, pulse.clock
        # Each period has one judge, so that one which freezes is replaced.
        period = int((pulse.clock - self._reported_at) / pulse.grace)
        if not period and store.add(f"{call}/reports", 0) < self._world_size:
            return False
        if store.add(f"{call}/judge/{period}", 1) > 1:
            return False
        present = sorted(map(int, store.get(f"{call}/names").split()))
        reports = [Report(*json.loads(each)) for each in store.multi_get([f"{call}/report/{r}" for r in present])]
        absent = {rank: self._last_word(rank) for rank in sorted(set(range(self._world_size)) - set(present))}
        text = json.dumps([verdict.of_ranks(reports, absent), present[0] == 0])
        if store.add("progress", 0) != call:
            return False
        return bool(store.compare_set(f"{call}/verdict", "", text).decode() == text)

    def _last_word(self, rank: int) -> str:
        key = f"last word/{rank}"
        return str(self._store.get(key).decode()) if self._store.check([key]) else UNHEARD

    def say_published(self) -> None:
        self._store.set(f"{self._settled}/published", "")

    def is_published(self) -> bool:
        """Whether the first rank has put the verdict on the bus, or cannot do so."""
        call, store = self._settled, self._store
        return bool(store.check([f"{call}/published"]) or not store.check([f"{call}/report/0"]))

    def leave(self) -> None:
        self._store.set(f"last word/{self._rank}", LEFT)
        self._store.add("progress", int(not self._pulse.has_failed))
