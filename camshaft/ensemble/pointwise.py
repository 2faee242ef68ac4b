"""The score and the weight of each point, shared by the loss and the metrics."""

from numbers import Integral

import torch
from torch import Tensor

from camshaft.kit import check_flags, check_positive

from .ranking import net_rank


def point_scores(ensemble: Tensor, target: Tensor, alpha: float, member_dim: int) -> Tensor:
    """The CRPS at each point.

    With M members and errors e, CRPS = mean |e_i| - c * sum_ij |e_i - e_j|. That is piecewise
    linear in e, so it equals sum_i slope_i * e_i, where slope_i = sign(e_i) / M - 2c * sum_j
    sign(e_i - e_j). The slopes are also the gradient, and are all that autograd has to keep.
    """
    check_alpha(alpha)
    members = ensemble.shape[member_dim]
    if members == 1 and alpha > 0:
        raise ValueError(
            f"The fair CRPS needs at least 2 members, but axis {member_dim} of the ensemble "
            f"{list(ensemble.shape)} has 1. Make more members, gather them from other ranks with "
            "EnsembleGather, or pass alpha=0, which is then the mean absolute error."
        )
    # The target goes first: differences of values near 280 K would lose digits in the sum.
    errors = ensemble.movedim(member_dim, 0) - target
    twice_c = alpha / (members * max(members - 1, 1)) + (1 - alpha) / members**2
    fixed = errors.detach()
    slopes = net_rank(fixed).mul_(-twice_c).add_(fixed.sign(), alpha=1 / members)
    return (slopes * errors).sum(0)


def point_weights(
    target: Tensor, weights: Tensor | None, mask: Tensor | None, ignore_nan: bool, dtype: torch.dtype
) -> Tensor | None:
    """The weight of each point of `target`, or None if all count the same."""
    product = (~target.isnan()).to(dtype) if ignore_nan else None
    for option, given in ("weights", weights), ("mask", mask):
        if given is None:
            continue
        factor = torch.as_tensor(given, dtype=dtype, device=target.device)
        check_broadcast(option, factor, target)
        product = factor if product is None else product * factor
    # Contiguous, since torch sums a broadcast view with less accuracy.
    return None if product is None else product.expand(target.shape).contiguous()


def fixed_weights(weights: Tensor | None, mask: Tensor | None) -> Tensor | None:
    """Check weights and a mask that serve every batch, and join them in one tensor."""
    product = None
    for option, given in ("weights", weights), ("mask", mask):
        if given is None:
            continue
        factor = torch.as_tensor(given).detach().clone()
        if not bool((factor.isfinite() & (factor >= 0)).all()):
            raise ValueError(f"{option} must be finite and not negative. Use 0 to leave a point out.")
        product = factor if product is None else product * factor
    return product


def weigh(values: Tensor, weight: Tensor) -> Tensor:
    """Multiply, such that a weight of 0 also removes a NaN, in the result and in the gradient."""
    return torch.where(weight == 0, 0, values) * weight


def check_options(member_dim: int, ignore_nan: bool) -> None:
    if not isinstance(member_dim, Integral):
        raise TypeError(f"member_dim must be the number of an axis, not {member_dim!r}.")
    check_flags(ignore_nan=ignore_nan)


def check_alpha(alpha: float) -> None:
    check_positive("alpha", alpha, zero=True)
    if alpha > 1:
        raise ValueError(f"alpha must be between 0 (the kernel score) and 1 (the fair score), not {alpha!r}.")


def check_shapes(ensemble: Tensor, target: Tensor, member_dim: int) -> None:
    """Refuse what would broadcast, since that scores samples against each other's targets."""
    if not isinstance(ensemble, Tensor) or not isinstance(target, Tensor):
        raise TypeError(
            f"The ensemble and the target must be tensors, not {type(ensemble).__name__} and "
            f"{type(target).__name__}. Pick them out in `forward` or `output_transform`."
        )
    shape = list(ensemble.shape)
    members = shape.pop(member_dim) if -len(shape) <= member_dim < len(shape) else 0
    if not members or shape != list(target.shape):
        raise ValueError(
            f"The ensemble must have the target's shape {list(target.shape)} with the members added as "
            f"axis {member_dim}, but it is {list(ensemble.shape)}. "
            "Stack the members there, or set member_dim."
        )


def check_broadcast(option: str, factor: Tensor, target: Tensor) -> None:
    sizes = zip(reversed(factor.shape), reversed(target.shape), strict=False)
    if factor.ndim > target.ndim or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(
            f"{option} of shape {list(factor.shape)} cannot be broadcast against the target "
            f"{list(target.shape)}. Axes are matched from the last, with no member axis: "
            "add axes of size 1, as in per_variable[:, None, None]."
        )
