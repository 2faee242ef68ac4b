"""Which part of a distributed tensor this rank holds."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

#: A start and a stop along each dimension.
Box = list[tuple[int, int]]


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's part of a tensor that may be sharded.

    Args:
        tensor: A plain tensor, or a `DTensor` such as a parameter under `Shard` or `TensorParallel`.

    Returns:
        A plain tensor as it is. For a `DTensor`, this rank's part, which shares its memory and records no gradient.

    Examples:
        >>> import torch
        >>> from camshaft.kit import local_part
        >>> sum(local_part(parameter).numel() for parameter in torch.nn.Linear(4, 2).parameters())
        10
    """
    if not isinstance(tensor, DTensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def _cuts(tensor: DTensor) -> list[tuple[int, Any]]:
    """The mesh dimensions that cut the tensor, in the order in which they were applied."""
    cuts = [(axis, place) for axis, place in enumerate(tensor.placements) if hasattr(place, "dim")]
    # Under both, FSDP cuts what tensor parallelism has cut already, and marks that with a split factor.
    return sorted(cuts, key=lambda cut: hasattr(cut[1], "split_factor"))


def parts(tensor: Tensor) -> int:
    """Into how many different parts the tensor is cut."""
    if not isinstance(tensor, DTensor):
        return 1
    return math.prod(tensor.device_mesh.size(axis) for axis, _ in _cuts(tensor))


def cutting_groups(tensor: Tensor) -> tuple[Any, ...]:
    """The process groups over which a sum of the ranks' parts covers the whole tensor once."""
    return tuple(tensor.device_mesh.get_group(axis) for axis, _ in _cuts(tensor)) if isinstance(tensor, DTensor) else ()


def local_box(tensor: DTensor) -> Box:
    box = [(0, size) for size in tensor.shape]
    for axis, place in _cuts(tensor):
        start, stop = box[place.dim]
        chunk = math.ceil((stop - start) / tensor.device_mesh.size(axis))
        first = start + chunk * tensor.device_mesh.get_local_rank(axis)
        box[place.dim] = min(first, stop), min(first + chunk, stop)
    if math.prod(stop - start for start, stop in box) != local_part(tensor).numel():
        raise NotImplementedError(f"The placements {tensor.placements} are not supported in checkpoints.")
    return box


def is_first_copy(tensor: DTensor, rank: int) -> bool:
    """True on exactly one of the ranks that hold this part."""
    mesh, cut = tensor.device_mesh, {axis for axis, _ in _cuts(tensor)}
    grid = mesh.mesh
    copies = any(mesh.get_local_rank(axis) for axis in range(mesh.ndim) if axis not in cut)
    # A slice of the whole mesh has siblings that hold the same tensor; rank 0's speaks for them.
    return not copies and 0 in grid and rank in grid


def like(part: Tensor, template: DTensor) -> DTensor:
    """Wrap this rank's part in the template's placements."""
    whole = DTensor.from_local(
        part.reshape(local_part(template).shape).to(template.device_mesh.device_type),
        template.device_mesh,
        template.placements,
        shape=template.shape,
        stride=template.stride(),
    )
    return whole.to(template.device)  # type: ignore[return-value]


def shard_like(whole: Tensor, template: DTensor) -> DTensor:
    """Cut a whole tensor in the way that a sharded one is cut, with no communication.

    Args:
        whole: A plain tensor of the template's full shape, with the same values on all ranks.
        template: A `DTensor`, such as a parameter under `Shard` or `TensorParallel`.

    Returns:
        A `DTensor` with the template's placements and device, which holds a copy of this rank's part of `whole`.

    Examples:
        >>> import torch
        >>> from torch.distributed.tensor import DTensor
        >>> from camshaft.kit import shard_like
        >>> def assign(weight, whole):
        ...     weight.detach().copy_(shard_like(whole, weight) if isinstance(weight, DTensor) else whole)
        >>> assign(weight := torch.zeros(2), torch.ones(2))
        >>> weight
        tensor([1., 1.])
    """
    return like(whole[tuple(slice(*span) for span in local_box(template))].clone(), template)
