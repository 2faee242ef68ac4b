"""Arithmetic on all gradients at once, whether they are whole or sharded."""

from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from camshaft.distributed import shards
from camshaft.distributed.layout import Layout


def _by_kind(gradients: Iterable[Tensor]) -> dict[tuple[torch.device, torch.dtype, int], list[Tensor]]:
    """Dense local parts, grouped so that one fused operation serves each group."""
    kinds = defaultdict(list)
    for gradient in gradients:
        parts = 1
        if type(gradient) is not Tensor:
            gradient, parts = shards.local_part(gradient), shards.parts(gradient)
        if gradient.is_sparse:
            gradient = gradient.copy_(gradient.coalesce())._values()
        kinds[gradient.device, gradient.dtype, parts].append(gradient)
    return kinds


def scale(gradients: list[Tensor], factor: Tensor | float) -> None:
    for (device, _, _), group in _by_kind(gradients).items():
        torch._foreach_mul_(
            group, factor.to(device) if isinstance(factor, Tensor) and factor.device != device else factor
        )


def are_sharded(gradients: list[Tensor], layout: Layout) -> bool:
    return layout.world_size > 1 and any(isinstance(gradient, DTensor) for gradient in gradients)


def norm(gradients: list[Tensor], layout: Layout) -> Tensor:
    """The 2-norm of all gradients as one vector, the same on every rank."""
    if not gradients:
        return torch.zeros(())
    kinds = _by_kind(gradients)
    sharded = are_sharded(gradients, layout)
    device = torch.device(layout.device_type) if sharded else next(iter(kinds))[0]
    norms, several = [], len(kinds) > 1 or sharded
    for (_, dtype, parts), group in kinds.items():
        # In 16 bits the squares would overflow.
        each = torch._foreach_norm(group, 2, torch.float32 if dtype.itemsize < 4 else None)
        stacked = torch.stack(each).to(device) if several else torch.stack(each)
        # A part is held by world_size / parts ranks, and the sum below must count it once.
        norms.append(stacked.square() * (parts / layout.world_size) if sharded else stacked)
    joined = norms[0] if len(norms) == 1 else torch.cat(norms)
    if not sharded:
        return torch.linalg.vector_norm(joined)  # type: ignore[no-any-return]
    squares = joined.sum()
    dist.all_reduce(squares)
    return squares.sqrt()
