"""Ranking the members at each point, which is most of what the CRPS costs."""

import numpy as np
import torch
from torch import Tensor

# Counting comparisons is quadratic in the members, yet beats sorting up to about here on a CPU. A count fits an int8.
_MOST_MEMBERS_COUNTED = 128
# Each value is read once for every member, so the points are taken in blocks that a core's cache holds.
_VALUES_IN_CACHE = 2**17


def net_rank(values: Tensor) -> Tensor:
    """Along the first axis, how many values lie below each one, less how many lie above."""
    members = len(values)
    if members > _MOST_MEMBERS_COUNTED:
        return _by_sorting(values)
    if not values.is_cpu or torch.compiler.is_compiling():
        return _by_signs(values)
    width = _VALUES_IN_CACHE * torch.get_num_threads() // members
    if members * width >= values.numel():
        return _by_signs(values)
    count = _by_comparing if _suits_numpy(values) else _by_signs
    net = torch.cat([count(block) for block in values.flatten(1).split(width, 1)], 1)
    return net.to(values.dtype).view(values.shape)


def _suits_numpy(values: Tensor) -> bool:
    """NumPy compares twice as fast as torch. But it has one thread, and torch can trace and transform none of it."""
    is_plain = type(values) is Tensor and values.dtype in (torch.float32, torch.float64)
    is_watched = torch._C._is_tracing() or torch._C._are_functorch_transforms_active()
    return is_plain and torch.get_num_threads() == 1 and not is_watched and not torch._C._len_torch_dispatch_stack()


def _by_sorting(values: Tensor) -> Tensor:
    rows = values.movedim(0, -1).contiguous()
    ordered = rows.sort().values
    below = torch.searchsorted(ordered, rows)
    above = len(values) - torch.searchsorted(ordered, rows, right=True)
    return (below - above).to(values.dtype).movedim(-1, 0)


def _by_signs(values: Tensor) -> Tensor:
    values = values.contiguous()
    net, scratch = torch.zeros_like(values), torch.empty_like(values)
    for member in range(1, len(values)):
        signs = torch.sub(values[member], values[:member], out=scratch[:member]).sign_()
        torch.sum(signs, 0, out=net[member])
        net[:member].sub_(signs)
    return net


def _by_comparing(values: Tensor) -> Tensor:
    rows = values.contiguous().numpy()
    net = np.zeros(rows.shape, np.int8)
    for gap in range(1, len(rows)):
        later, earlier = rows[gap:], rows[:-gap]
        signs = (later > earlier).view(np.int8)
        signs -= (later < earlier).view(np.int8)
        net[gap:] += signs
        net[:-gap] -= signs
    return torch.from_numpy(net)
