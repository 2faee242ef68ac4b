"""The few things that ranks tell each other. Nothing is pickled."""

import json
import threading
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from camshaft.distributed.failures import blaming_the_first_failure
from camshaft.distributed.launch import joined, launch
from camshaft.distributed.layout import DEFAULT_TIMEOUT, Layout

T = TypeVar("T")

_FIRST_ROUND_BYTES = 2048
_BUCKET_BYTES = 32 * 2**20
_BUSY = "busy"


def start_adding_up(layout: Layout, numbers: Sequence[float]) -> Callable[[], list[float]]:
    """Sum over all ranks, in one collective on the host. Returns a function that waits for the sums."""
    wait = layout.host().start_gather(array("d", numbers).tobytes())
    return lambda: _sums(layout, wait())


def add_up(layout: Layout, numbers: Sequence[float]) -> list[float]:
    return _sums(layout, layout.host().gather(array("d", numbers).tobytes()))


def _sums(layout: Layout, rows: bytearray) -> list[float]:
    """Every rank adds the same rows in the same order, and so gets the same bits."""
    return list(np.frombuffer(rows).reshape(layout.world_size, -1).sum(0).tolist())


def gather_json(layout: Layout, value: Any, purpose: str = "control") -> list[Any]:
    """Give every rank a small value from each rank.

    All ranks must call it. The values travel as JSON through the host, so nothing is pickled and nothing waits for
    a GPU. It takes one collective, or two if some rank's value is longer than about 2 kB.

    Args:
        layout: The run's `state.layout`.
        value: Anything that JSON can hold. On several ranks, a tuple comes back as a list and a dict's keys as text.
        purpose: The name of the process group to use. Collectives of different names do not mix, so a background
            thread needs a name of its own. Make the first call with a new name from the main thread, on all ranks.

    Returns:
        The values of all ranks, in rank order.

    Examples:
        >>> from camshaft import State
        >>> from camshaft.kit import gather_json
        >>> layout = State().layout  # in a handler, engine.state.layout
        >>> gather_json(layout, {"rank": layout.rank})
        [{'rank': 0}]
    """
    if layout.world_size == 1:
        return [value]
    text, capacity = json.dumps(value).encode(), _FIRST_ROUND_BYTES
    while True:
        frame = (len(text).to_bytes(8, "little") + text)[:capacity].ljust(capacity)
        rows = layout.host(purpose).gather(frame)
        frames = [rows[start : start + capacity] for start in range(0, len(rows), capacity)]
        needed = max(8 + int.from_bytes(frame[:8], "little") for frame in frames)
        if needed <= capacity:
            return [json.loads(frame[8:]) for frame in frames]
        capacity = needed


def together(layout: Layout, work: Callable[[], T], failure: type[Exception], purpose: str = "control") -> list[T]:
    """Run `work` on every rank and gather the results. If it raises on one, all raise.

    The work may take longer than the layout's timeout, which is meant for a rank that is silent.
    """
    if layout.world_size == 1:
        return [work()]
    own_error: Exception | None = None
    with _reporting_busy(layout, purpose):
        try:
            own: dict[str, Any] = {"result": work()}
        except Exception as error:
            own, own_error = {"error": str(error)}, error
    outcomes: list[Any] = [_BUSY]
    while _BUSY in outcomes:
        outcomes = gather_json(layout, own, purpose)
    if own_error is not None:
        raise own_error
    for rank, outcome in enumerate(outcomes):
        if "error" in outcome:
            raise failure(f"On rank {rank}: {outcome['error']}")
    return [outcome["result"] for outcome in outcomes]


@contextmanager
def _reporting_busy(layout: Layout, purpose: str) -> Iterator[None]:
    """Answer the ranks that wait, often enough that they do not time out."""
    done = threading.Event()
    errors: list[RuntimeError] = []
    # A disk that never answers must not hold the other ranks for ever.
    deadline = time.monotonic() + max(layout.timeout, DEFAULT_TIMEOUT)

    def report() -> None:
        try:
            while not done.wait(layout.timeout / 4) and time.monotonic() < deadline:
                gather_json(layout, _BUSY, purpose)
        except RuntimeError as error:
            errors.append(error)

    thread = threading.Thread(target=report, name="camshaft-busy", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    if errors:
        raise errors[0]


def copy_from_first_rank(layout: Layout, tensors: Iterable[Tensor]) -> None:
    """Overwrite each rank's tensors with those of the first rank, in a few large collectives.

    All ranks must call it, with tensors of the same shapes and types in the same order. In a single process it changes
    nothing, and needs no process group.

    Args:
        layout: The run's `state.layout`.
        tensors: The tensors, which are changed in place.

    Examples:
        >>> import torch
        >>> from camshaft import State
        >>> from camshaft.kit import copy_from_first_rank
        >>> layout = State().layout  # in a handler, engine.state.layout
        >>> ranks = torch.tensor([layout.rank])
        >>> copy_from_first_rank(layout, [ranks])
        >>> ranks
        tensor([0])
    """
    if _is_alone():
        return

    def broadcast(flat: Tensor) -> None:
        if not flat.is_cpu:
            dist.broadcast(flat.view(torch.uint8), src=0)
            return
        with blaming_the_first_failure():  # gloo broadcasts along a tree, over the sockets that a gather uses
            dist.broadcast(flat.view(torch.uint8), src=0, group=layout.host_group())

    _in_buckets(tensors, broadcast)


def average_over_ranks(tensors: Iterable[Tensor], group: dist.ProcessGroup | None = None) -> None:
    """Replace each tensor by its mean over the ranks, in a few large collectives.

    All ranks of the group must call it, with tensors of the same shapes and types in the same order. In a single
    process it changes nothing, and needs no process group.

    Args:
        tensors: Floating-point or complex tensors, which are changed in place.
        group: The ranks to average over. By default they are all ranks.

    Examples:
        >>> import torch
        >>> from camshaft.kit import average_over_ranks
        >>> usage = torch.tensor([0.25, 0.75])
        >>> average_over_ranks([usage])
        >>> usage
        tensor([0.2500, 0.7500])
    """
    if _is_alone():
        return

    def reduce(flat: Tensor) -> None:
        dist.all_reduce(flat.div_(dist.get_world_size(group)), group=group)

    _in_buckets(tensors, reduce)


def _is_alone() -> bool:
    """One of several ranks that has not joined yet must still fail, or its tensors would silently stay unsynced."""
    return not joined() and launch().world_size == 1


@torch.no_grad()
def _in_buckets(tensors: Iterable[Tensor], collective: Callable[[Tensor], None]) -> None:
    """Apply an in-place collective to many tensors, in a few calls of bounded size."""

    def flush(bucket: list[Tensor]) -> None:
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            own, values = tensor, part.view(tensor.shape)
            for axis in (axis for axis, stride in enumerate(tensor.stride()) if not stride):
                own, values = own.narrow(axis, 0, 1), values.narrow(axis, 0, 1)  # an expanded axis is stored once
            own.copy_(values)

    buckets: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    filled: dict[tuple[torch.device, torch.dtype], int] = defaultdict(int)
    for tensor in tensors:
        if not tensor.numel():
            continue
        kind = tensor.device, tensor.dtype
        buckets[kind].append(tensor)
        filled[kind] += tensor.nbytes
        if filled[kind] >= _BUCKET_BYTES:
            flush(buckets.pop(kind))
            del filled[kind]
    for bucket in buckets.values():
        flush(bucket)
