"""The continuous ranked probability score (CRPS) of an ensemble, as a function and as a loss."""

from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from camshaft.ensemble.pointwise import (
    check_alpha,
    check_options,
    check_shapes,
    fixed_weights,
    point_scores,
    point_weights,
    weigh,
)
from camshaft.kit import check_choice


def crps(
    ensemble: Tensor,
    target: Tensor,
    *,
    alpha: float = 1.0,
    member_dim: int = 1,
    weights: Tensor | None = None,
    mask: Tensor | None = None,
    ignore_nan: bool = False,
    reduction: Literal["mean", "none"] = "mean",
) -> Tensor:
    """The CRPS of `ensemble` against `target`, in the target's units and at least float32.

    Args:
        ensemble: shaped like `target`, with the members along one more axis, `member_dim`.
        alpha: 1 is the fair score, 0 the kernel score, and 0.95 the usual almost-fair score.
        weights: non-negative and broadcast against `target`. Multiply latitude and
            per-variable weights together; their scale does not matter.
        mask: broadcast against `target`; True where a point is scored.
        ignore_nan: also leave out the points whose target is NaN.
        reduction: "mean" is the weighted mean, which is 0 if every point is left out. "none" is
            each point's score times its weight.

    A point that is left out or has weight 0 gets no gradient, even if it holds NaN.

    >>> crps(torch.tensor([[1.0, 3.0]]), torch.tensor([0.0]), alpha=0)
    tensor(1.5000)
    """
    check_choice("reduction", reduction, ["mean", "none"])
    check_options(member_dim, ignore_nan)
    check_shapes(ensemble, target, member_dim)
    dtype = torch.promote_types(torch.result_type(ensemble, target), torch.float32)
    scores = point_scores(ensemble.to(dtype), target.to(dtype), alpha, member_dim)
    weight = point_weights(target, weights, mask, ignore_nan, dtype)
    if weight is not None:
        scores = weigh(scores, weight)
    if reduction == "none":
        return scores
    total = torch.full((), target.numel(), device=scores.device) if weight is None else weight.sum()
    mean = scores.sum() / torch.where(total == 0, 1, total)
    # The slopes stay finite when a forecast overflows. This factor is 1, or NaN in that case, so
    # that loss scaling and other checks of the gradients see the overflow.
    return mean * (1 + 0 * mean.detach())


class CRPSLoss(nn.Module):
    """`crps` as a loss for `[batch, members, ...]` predictions; see there for the options.

    `weights` and `mask` are the same for every sample. To leave out points that differ from
    sample to sample, set their targets to NaN and pass `ignore_nan=True`.
    """

    weights: Tensor | None

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        member_dim: int = 1,
        weights: Tensor | None = None,
        mask: Tensor | None = None,
        ignore_nan: bool = False,
    ) -> None:
        super().__init__()
        check_alpha(alpha)
        check_options(member_dim, ignore_nan)
        self.alpha = alpha
        self.member_dim = member_dim
        self.ignore_nan = ignore_nan
        fixed = fixed_weights(weights, mask)
        # Not persistent: weights are settings, and a checkpoint should not override new ones.
        self.register_buffer("weights", fixed, persistent=False)
        self._mean_weight = 1.0 if fixed is None else float(fixed.cpu().double().mean())

    def forward(self, ensemble: Tensor, target: Tensor) -> Tensor:
        return crps(
            ensemble,
            target,
            alpha=self.alpha,
            member_dim=self.member_dim,
            weights=self.weights,
            ignore_nan=self.ignore_nan,
        )

    def count_targets(self, target: Tensor) -> float | Tensor:
        """The total weight that the mean is over: a tensor only with `ignore_nan`."""
        if not self.ignore_nan:
            return self._mean_weight * target.numel()
        dtype = torch.float32 if target.is_mps else torch.float64
        weight = point_weights(target, self.weights, None, True, dtype)
        assert weight is not None
        return weight.sum()

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}, member_dim={self.member_dim}, ignore_nan={self.ignore_nan}"


def latitude_weights(latitudes: Tensor | ArrayLike) -> Tensor:
    """The relative area of each row of a regular grid, given in degrees, with a mean of 1.

    The shape is `[latitudes, 1]`, to broadcast against `[..., latitude, longitude]`. The dtype
    is that of a floating-point tensor, and otherwise torch's default.
    """
    # The copy is for numpy views that run backwards, which torch refuses.
    degrees = latitudes if isinstance(latitudes, Tensor) else torch.from_numpy(np.array(latitudes))
    if degrees.ndim != 1 or not len(degrees) or not bool((degrees.abs() <= 90).all()):
        raise ValueError("latitudes must be one value for each row of the grid, in degrees from -90 to 90.")
    area = torch.deg2rad(degrees.cpu().double()).cos()
    keep = isinstance(latitudes, Tensor) and latitudes.is_floating_point()
    return (area / area.mean()).unsqueeze(-1).to(degrees.device, degrees.dtype if keep else torch.get_default_dtype())
