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
    """Return the continuous ranked probability score (CRPS) of an ensemble. Lower is better.

    For M members `x` and a target `y`, the score at one point is

        mean |x_i - y| - (alpha / (2 M (M - 1)) + (1 - alpha) / (2 M^2)) * sum_ij |x_i - x_j|

    A point that is left out or has weight 0 gets no gradient, even if it holds NaN. Any other NaN or infinity makes
    both the mean and its gradient NaN, so that loss scaling sees an overflow. Tied members get equal gradients.

    The score is computed in at least float32, after subtracting the target. So it adds no error to bf16 or fp16
    values near 280 K. But bf16 itself stores such values in steps of 2 K, so let the model predict anomalies.

    The backward pass keeps one tensor of the ensemble's size. Up to 128 members are ranked by counting comparisons,
    and more by sorting. That threshold suits a CPU, and has not been tuned on a GPU.

    Args:
        ensemble: The members. It has the target's shape with one more axis, by default `[batch, members, ...]`.
        target: What was observed, as `[batch, ...]`. It is never broadcast against the ensemble.
        alpha: 1 gives the fair score, whose expectation does not depend on the number of members. 0 gives the
            kernel score, which rewards too little spread in a small ensemble. 0.95 is the usual almost-fair score.
            Only 0 accepts a single member.
        member_dim: The ensemble's axis of members.
        weights: A weight of at least 0 for each point, broadcast against the target. Their scale does not change
            the mean. To weight by latitude and by variable, multiply the two tensors.
        mask: True where a point is scored, broadcast against the target.
        ignore_nan: Leave out the points whose target is NaN.
        reduction: "mean" for the weighted mean over the points, or "none" for each point's score times its weight.

    Returns:
        The score in the target's units. If every point is left out, the mean is 0 and has a zero gradient.

    Raises:
        ValueError: The shapes do not fit, an option is out of range, or there is one member and `alpha` is not 0.
        TypeError: The ensemble or the target is not a tensor.

    Examples:
        >>> import torch
        >>> from camshaft.ensemble import crps
        >>> ensemble, target = torch.tensor([[1.0, 3.0]]), torch.tensor([0.0])
        >>> crps(ensemble, target), crps(ensemble, target, alpha=0)
        (tensor(1.), tensor(1.5000))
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
    """The mean CRPS as a loss module, called as `loss_fn(ensemble, target)`. `crps` has the formula.

    The weights and the mask are the same for every sample. They are a buffer, which moves with the module and is
    not saved in checkpoints. To leave out points that differ from sample to sample, set their targets to NaN and
    pass `ignore_nan=True`.

    Args:
        alpha: 1 for the fair score, 0 for the kernel score, or a value between them, as for `crps`.
        member_dim: The ensemble's axis of members.
        weights: A weight of at least 0 for each point, broadcast against the target. Their scale does not matter.
        mask: True where a point is scored, broadcast against the target.
        ignore_nan: Leave out the points whose target is NaN.

    Raises:
        ValueError: `alpha` is not between 0 and 1, or a weight is negative or not finite.

    Examples:
        >>> import torch
        >>> from camshaft.ensemble import CRPSLoss
        >>> loss_fn = CRPSLoss(ignore_nan=True)
        >>> ensemble, target = torch.tensor([[1.0, 3.0], [5.0, 7.0]]), torch.tensor([0.0, torch.nan])
        >>> float(loss_fn(ensemble, target)), float(loss_fn.count_targets(target))
        (1.0, 1.0)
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
        """Return the total weight that the loss is a mean over.

        The engine weights accumulated batches and ranks by it, so splitting a batch does not change the update.

        Args:
            target: A batch's target.

        Returns:
            A Python number, or with `ignore_nan` a tensor.
        """
        if not self.ignore_nan:
            return self._mean_weight * target.numel()
        dtype = torch.float32 if target.is_mps else torch.float64
        weight = point_weights(target, self.weights, None, True, dtype)
        assert weight is not None
        return weight.sum()

    def extra_repr(self) -> str:
        return f"alpha={self.alpha}, member_dim={self.member_dim}, ignore_nan={self.ignore_nan}"


def latitude_weights(latitudes: Tensor | ArrayLike) -> Tensor:
    """Return the relative area of each row of a regular latitude-longitude grid.

    Args:
        latitudes: The latitude of each row, in degrees.

    Returns:
        The cosines of the latitudes, scaled to a mean of 1. The shape is `[latitudes, 1]`, which broadcasts against
        `[..., latitude, longitude]`. Squeeze it for a flat list of points. The dtype is that of `latitudes` if that
        is a floating-point tensor, and otherwise torch's default.

    Raises:
        ValueError: `latitudes` is empty, has more than one axis, or has a value outside -90 to 90.

    Examples:
        >>> from camshaft.ensemble import latitude_weights
        >>> latitude_weights([60, 0, -60])
        tensor([[0.7500], [1.5000], [0.7500]])
    """
    # The copy is for numpy views that run backwards, which torch refuses.
    degrees = latitudes if isinstance(latitudes, Tensor) else torch.from_numpy(np.array(latitudes))
    if degrees.ndim != 1 or not len(degrees) or not bool((degrees.abs() <= 90).all()):
        raise ValueError("latitudes must be one value for each row of the grid, in degrees from -90 to 90.")
    area = torch.deg2rad(degrees.cpu().double()).cos()
    keep = isinstance(latitudes, Tensor) and latitudes.is_floating_point()
    return (area / area.mean()).unsqueeze(-1).to(degrees.device, degrees.dtype if keep else torch.get_default_dtype())
