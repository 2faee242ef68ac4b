"""Joining the ranks' tensors, with the right gradient."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable


class Gather(torch.autograd.Function):
    """The autograd function behind `gather_tensor`, called as `Gather.apply(tensor, dim, group, sizes)`.

    Every rank's loss depends on this rank's part of the result, so the part's gradient is the sum over the ranks.
    A backward pass that only sliced this rank's gradient would lose the other ranks' terms. The function can be
    differentiated once.

    Examples:
        >>> import torch
        >>> from camshaft.ensemble import Gather
        >>> Gather.apply(torch.ones(2, 3), 1).shape  # on two ranks it would be [2, 6]
        torch.Size([2, 3])
    """

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, dim: int = 0, group: Any = None, sizes: Sequence[int] | None = None
    ) -> Tensor:
        ctx.alone = _is_alone(group)
        if ctx.alone:
            return tensor.view_as(tensor)
        ctx.dim, ctx.group = dim, group
        ctx.sizes = sizes = _sizes(tensor, dim, group) if sizes is None else list(sizes)
        if len(sizes) != dist.get_world_size(group) or sizes[dist.get_rank(group)] != tensor.shape[dim]:
            raise ValueError(
                f"sizes must list the size along dim {dim} of each of the {dist.get_world_size(group)} ranks. "
                f"It is {sizes}, and the size on rank {dist.get_rank(group)} is {tensor.shape[dim]}."
            )
        mine = _padded(tensor, dim, max(sizes))
        parts = [torch.empty_like(mine) for _ in sizes]
        dist.all_gather(parts, mine, group=group)
        return torch.cat([part.narrow(dim, 0, size) for part, size in zip(parts, sizes, strict=True)], dim)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        if ctx.alone:
            return gradient, None, None, None
        parts = [_padded(part, ctx.dim, max(ctx.sizes)) for part in gradient.split(ctx.sizes, ctx.dim)]
        mine = torch.empty_like(parts[0])
        dist.reduce_scatter(mine, parts, group=ctx.group)
        return mine.narrow(ctx.dim, 0, ctx.sizes[dist.get_rank(ctx.group)]), None, None, None


def gather_tensor(
    tensor: Tensor,
    dim: int = 0,
    group: dist.ProcessGroup | None = None,
    *,
    sizes: Sequence[int] | None = None,
) -> Tensor:
    """Join the tensors of all ranks in rank order, so that gradients flow back to each rank.

    Use it for a loss that needs the outputs of all ranks, such as a contrastive loss. All ranks of the group must
    call it. The backward pass sums the gradients over the ranks. The data travels in one collective each way.

    Args:
        tensor: This rank's part. The ranks' parts may differ in size along `dim`, and only there.
        dim: The axis along which the parts are joined.
        group: The ranks whose parts are joined. By default they are all ranks.
        sizes: Each rank's size along `dim`. Without them, a further small collective exchanges the sizes first.

    Returns:
        The joined tensor. In one process it is `tensor` itself.

    Raises:
        ValueError: The parts differ along another axis, or `sizes` does not match them.

    Examples:
        >>> import torch
        >>> from camshaft.ensemble import gather_tensor
        >>> embeddings = torch.ones(8, 16, requires_grad=True)
        >>> (embeddings @ gather_tensor(embeddings).T).shape  # on two ranks it would be [8, 16]
        torch.Size([8, 8])
    """
    if _is_alone(group):
        return tensor
    gathered: Tensor = Gather.apply(tensor, dim, group, sizes)  # type: ignore[no-untyped-call]
    return gathered


def _is_alone(group: Any) -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_world_size(group) == 1


def _sizes(tensor: Tensor, dim: int, group: Any) -> list[int]:
    others = hash(tuple(size for axis, size in enumerate(tensor.shape) if axis != dim % tensor.ndim))
    mine = torch.tensor([tensor.shape[dim], others], device=tensor.device)
    rows = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(rows, mine, group=group)
    sizes, shapes = torch.stack(rows).T.tolist()
    if len(set(shapes)) > 1:
        raise ValueError(
            f"The ranks' tensors may differ in size only along dim {dim}, but they differ elsewhere. "
            f"This rank's has the shape {tuple(tensor.shape)}."
        )
    return list(sizes)


def _padded(tensor: Tensor, dim: int, size: int) -> Tensor:
    if tensor.shape[dim] == size:
        return tensor.contiguous()
    shape = list(tensor.shape)
    shape[dim] = size
    padded = tensor.new_zeros(shape)
    padded.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
    return padded
