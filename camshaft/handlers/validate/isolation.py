"""Keeping ignite and torchmetrics from their own collectives, which need equal shares on all ranks."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

import ignite.distributed as idist
import torch
from torch import Tensor, nn


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give one object another attribute for the length of a block."""
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def _extreme(of_tensors: Callable[..., Any], of_numbers: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    def pick(a: Any, b: Any) -> Any:
        if isinstance(a, Tensor) or isinstance(b, Tensor):
            return of_tensors(torch.as_tensor(a), torch.as_tensor(b))
        return of_numbers(a, b)

    return pick


REDUCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "SUM": operator.add,
    "PRODUCT": operator.mul,
    "MAX": _extreme(torch.maximum, max),
    "MIN": _extreme(torch.minimum, min),
}


class IgniteRanks:
    """What `ignite.distributed` sees within `with_ignite_ranks`. By default that is a single process."""

    def __init__(self, rank: int = 0, size: int = 1, gather: Callable[[Any], list[Any]] = lambda own: [own]) -> None:
        self._rank, self._size, self._gather = rank, size, gather
        self._real = idist.utils._model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def get_rank(self) -> int:
        return self._rank

    def get_world_size(self) -> int:
        return self._size

    def all_reduce(self, tensor: Any, op: str = "SUM", group: Any = None) -> Any:
        return reduce(REDUCTIONS[op], self._gather(tensor))

    def all_gather(self, tensor: Any, group: Any = None) -> Any:
        rows = self._gather(tensor)
        if not isinstance(tensor, Tensor):
            return rows
        return tensor if self._size == 1 else torch.cat([torch.atleast_1d(row) for row in rows])

    def broadcast(self, tensor: Any, src: int = 0, safe_mode: bool = False) -> Any:
        return self._gather(tensor if self._rank == src else None)[src]

    def barrier(self) -> None:
        self._gather(None)


@contextmanager
def with_ignite_ranks(ranks: IgniteRanks) -> Iterator[None]:
    # ignite has no public way to choose the ranks that a metric reduces over.
    with replaced(idist.utils, "_model", ranks):
        if (idist.get_rank(), idist.get_world_size()) != (ranks.get_rank(), ranks.get_world_size()):
            raise RuntimeError(
                "camshaft relies on the private ignite.distributed.utils._model, which this release of ignite "
                'does not use. Run: pip install "pytorch-ignite==0.5.5"'
            )
        yield


def torchmetrics_in(metric: Any) -> list[Any]:
    """The torchmetrics metrics that an object is, contains as modules, or holds as attributes."""
    held = [metric] if isinstance(metric, nn.Module) else getattr(metric, "__dict__", {}).values()
    modules = [module for each in held if isinstance(each, nn.Module) for module in each.modules()]
    return [module for module in modules if "distributed_available_fn" in vars(module)]


@contextmanager
def alone(torchmetrics: Iterable[Any] = ()) -> Iterator[None]:
    """Within the block, every ignite metric and these torchmetrics ones act as in a single process."""
    with with_ignite_ranks(IgniteRanks()), ExitStack() as stack:
        for metric in torchmetrics:
            stack.enter_context(replaced(metric, "distributed_available_fn", lambda: False))
        yield
