"""Finding the ranks that a failed collective was waiting for.

Each rank that sees the failure signs a list in the store, and the ranks that do not sign are the cause.
Nothing happens until a collective fails.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from camshaft.distributed.launch import joined

#: The list is closed when nobody has signed for this long: with one rank missing, and with several.
_LAST_RANK_SECONDS, _SEVERAL_RANKS_SECONDS = 1.0, 5.0
#: How long the store has for one answer.
_STORE_SECONDS = 5.0
_PAUSE_SECONDS = 0.2
_MOST_NAMES = 16
_RUNS = "camshaft/roll call/runs"


def begin_a_new_list() -> None:
    """At a run's start. The store may hold the list of an earlier run, or of the job before its restart."""
    if dist.get_rank() == 0:
        _store().add(_RUNS, 1)


def who_is_missing() -> str:
    """Return a sentence that names the ranks, or says why they cannot be named. It takes a few seconds."""
    if not joined():
        return ""
    store, rank, answers, answered = _store(), dist.get_rank(), list[str](), threading.Event()
    # Beside another thread that has failed, the main thread may be blocked in the store, and hold its client.
    shares_the_client = threading.current_thread() is threading.main_thread()

    def ask() -> None:
        with suppress(RuntimeError):
            answers.append(_sign(store if shares_the_client else store.clone(), rank, answered.set))

    # In a thread, since a call to a frozen store never returns.
    thread = threading.Thread(target=ask, name="camshaft-roll-call", daemon=True)
    thread.start()
    while True:
        thread.join(_STORE_SECONDS)
        if not (thread.is_alive() and answered.is_set()):
            break
        answered.clear()
    if answers:
        return answers[0]
    if rank and _first_rank_hosts(store):
        return "Rank 0 has ended or is frozen: it hosts the ranks' store, which does not answer."
    return "The ranks' store does not answer, so the missing rank cannot be named."


def _store() -> Any:
    assert dist.group.WORLD is not None
    return dist.group.WORLD.get_group_store()


def _first_rank_hosts(store: Any) -> bool:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return type(store).__name__ == "TCPStore" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def _sign(store: Any, rank: int, note_answer: Callable[[], None]) -> str:
    key, world_size = f"camshaft/roll call/{store.add(_RUNS, 0)}", dist.get_world_size()
    is_first_failure = store.add(f"{key}/rank {rank}", 1) == 1  # two threads of one rank may fail
    if is_first_failure:
        store.append(f"{key}/names", f"{rank} ")
        store.add(f"{key}/signed", 1)
    signed, since = 0, 0.0
    while not store.check([f"{key}/outcome"]):
        note_answer()
        if (count := store.add(f"{key}/signed", 0)) != signed:
            signed, since = count, time.monotonic()
        patience = _LAST_RANK_SECONDS if signed == world_size - 1 else _SEVERAL_RANKS_SECONDS
        if signed == world_size or time.monotonic() - since > patience:
            missing = set(range(world_size)) - set(map(int, store.get(f"{key}/names").split()))
            store.compare_set(f"{key}/outcome", "", _outcome(sorted(missing)))  # the first to write it decides
        else:
            time.sleep(_PAUSE_SECONDS)
    outcome: str = store.get(f"{key}/outcome").decode()
    store.add(f"{key}/read", int(is_first_failure))
    # The store may end with the first rank, so that rank lets the others read it.
    deadline = time.monotonic() + _LAST_RANK_SECONDS
    while rank == 0 and store.add(f"{key}/read", 0) < store.add(f"{key}/signed", 0) and time.monotonic() < deadline:
        time.sleep(_PAUSE_SECONDS)
    return outcome


def _outcome(missing: list[int]) -> str:
    if not missing:
        return (
            "No rank is missing now. Either a rank arrived just after the timeout, the ranks were waiting in "
            "different collectives, or a network link is down."
        )
    more = f" and {len(missing) - _MOST_NAMES} more" if len(missing) > _MOST_NAMES else ""
    return f"Rank{'s' * (len(missing) > 1)} {', '.join(map(str, missing[:_MOST_NAMES]))}{more} did not arrive."
