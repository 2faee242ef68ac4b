"""A checksum of a tensor's values that adds up over its pieces.

It is part of the checkpoint format. It is also copied into logged models, so it must not import camshaft.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_ELEMENTS_AT_ONCE = 2**20


def checksum(piece: Tensor, offset: Sequence[int] = (), rounded_to: torch.dtype | None = None) -> Tensor:
    """Return the sum, modulo 2**64, of each value's bits times an odd factor for its index along each axis.

    `offset` is where the piece begins in the whole tensor. A float has the same bits in every type up to float32.
    """
    piece = torch.atleast_1d(piece.detach())
    total = piece.new_zeros((), dtype=torch.int64)
    if not piece.numel():
        return total
    rows = max(_ELEMENTS_AT_ONCE // piece[0].numel(), 1)
    for first in range(0, len(piece), rows):
        bits = _bits(piece[first : first + rows].to(rounded_to or piece.dtype))
        starts = [*offset, *[0] * bits.ndim]
        starts[0] += first
        for axis in reversed(range(bits.ndim)):
            bits = (bits * _factors(axis, starts[axis], bits.shape[axis]).to(bits.device)).sum(-1)
        total += bits
    return total


def _bits(values: Tensor) -> Tensor:
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    if not values.is_floating_point():
        return values.to(torch.int64)
    # Adding zero turns -0.0 into 0.0, as averaging a weight with itself does.
    if values.itemsize == 8:  # in halves, or two changes of sign would cancel out
        return (values + 0.0).reshape(-1).view(torch.int32).view(*values.shape, 2)
    return (values.float() + 0.0).view(torch.int32)


def _factors(axis: int, start: int, length: int) -> Tensor:
    mixed = np.arange(start, start + length, dtype=np.uint64) + np.uint64((axis + 1) << 48)
    for _ in range(3):
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(32)
    return torch.from_numpy((mixed | np.uint64(1)).view(np.int64))
