"""Waiting for all ranks to make the same call, and saying so when some do not."""

import threading
import time
from collections import Counter
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from camshaft.distributed.launch import join
from camshaft.kit import launch, notify

_SECONDS_BEFORE_NOTICE = 15.0
_LONGEST_PAUSE = 0.05
_meetings: Counter[str] = Counter()


def meet(caller: str, device: torch.device, timeout: float) -> None:
    """Join the other ranks, and return once all have called `caller`."""
    remedy = f"Every rank must call {caller}. To use one rank only, pass alone=True."
    waiting = f"Rank {launch().rank} is waiting for the other ranks. {remedy}"
    notice = threading.Timer(_SECONDS_BEFORE_NOTICE, notify, [waiting])
    notice.daemon = True
    notice.start()
    try:
        join(device, timedelta(seconds=timeout))
        if absent := _roll_call(f"camshaft/{caller}/{_meetings[caller]}", timeout):
            raise RuntimeError(f"The ranks {absent} did not call {caller} within {timeout:g} seconds. {remedy}")
        _meetings[caller] += 1
    finally:
        notice.cancel()


def _roll_call(key: str, timeout: float) -> list[int]:
    """Return the ranks that have not come. It uses the store, since a collective could pair up with another one."""
    group: Any = dist.group.WORLD
    store, ranks, own = group.get_group_store(), group.size(), f"{key}/{group.rank()}"
    deadline, pause = time.monotonic() + timeout, 1e-4
    store.set(own, "")
    present = store.add(key, 1)
    while present < ranks:
        if time.monotonic() > deadline:
            absent = [rank for rank in range(ranks) if not store.check([f"{key}/{rank}"])]
            if absent:  # withdraw, so that a later call of all ranks still works
                store.add(key, -1)
                store.delete_key(own)
                return absent
        time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
        present = store.add(key, 0)
    return []
