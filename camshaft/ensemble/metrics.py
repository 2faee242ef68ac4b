"""Scores of an ensemble forecast as ignite metrics.

Each keeps float64 sums and returns a ratio of them. So the result does not depend on how the data
is split over batches or ranks, nor on how many ranks of an ensemble group saw the same batch.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

import torch
from ignite.exceptions import NotComputableError
from ignite.metrics import Metric
from ignite.metrics.metric import sync_all_reduce
from torch import Tensor

from camshaft.ensemble.pointwise import (
    check_alpha,
    check_broadcast,
    check_options,
    check_shapes,
    fixed_weights,
    point_scores,
    point_weights,
    weigh,
)
from camshaft.kit import check_integer


class _Options(TypedDict, total=False):
    member_dim: int
    weights: Tensor | None
    mask: Tensor | None
    ignore_nan: bool
    output_transform: Callable[[Any], Any]
    device: str | torch.device


def _unchanged(output: Any) -> Any:
    return output


class _EnsembleMetric(Metric):
    """Weighted means over all points of `(ensemble, target)` pairs."""

    _state_dict_all_req_keys: tuple[str, ...] = ("_sums",)

    def __init__(
        self,
        *,
        member_dim: int = 1,
        weights: Tensor | None = None,
        mask: Tensor | None = None,
        ignore_nan: bool = False,
        output_transform: Callable[[Any], Any] = _unchanged,
        device: str | torch.device = "cpu",
    ) -> None:
        check_options(member_dim, ignore_nan)
        self._member_dim = member_dim
        self._weights = fixed_weights(weights, mask)
        self._ignore_nan = ignore_nan
        # MPS has no float64.
        self._home = torch.device("cpu" if torch.device(device).type == "mps" else device)
        super().__init__(output_transform=output_transform, device=self._home, skip_unrolling=True)

    def reset(self) -> None:
        # The total weight, then a sum for each term; the first batch tells how many terms there are.
        self._sums = torch.zeros(1, dtype=torch.float64, device=self._home)

    @torch.no_grad()
    def update(self, output: Sequence[Tensor]) -> None:
        check_shapes(output[0], output[1], self._member_dim)
        ensemble, target = ((x.cpu() if x.is_mps else x).double() for x in output[:2])
        weight = point_weights(target, self._weights, None, self._ignore_nan, torch.float64)
        if weight is None:
            weight = torch.ones_like(target)
        sums = self._weighted_sums(ensemble.movedim(self._member_dim, 0), target, weight)
        batch = torch.cat([weight.sum()[None], sums]).to(self._home)
        if len(self._sums) not in (1, len(batch)):
            raise ValueError(
                f"The number of members changed between batches of {type(self).__name__}. "
                "Keep it fixed, or call reset() in between."
            )
        self._sums = batch + self._sums.to(self._home)  # a loaded state may be elsewhere

    @abstractmethod
    def _weighted_sums(self, ensemble: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        """One sum for each term, of an ensemble whose first axis is the members."""

    def _means(self) -> Tensor:
        # A rank that saw no batch learns the number of terms from the others.
        self._length = len(self._sums)
        length = self._longest_over_ranks()
        self._padded = torch.nn.functional.pad(self._sums, (0, length - len(self._sums)))
        sums: Tensor = self._sum_over_ranks().cpu()
        if sums[0] == 0:
            raise NotComputableError(
                f"{type(self).__name__} has scored no point: it saw no batch, or all were masked. "
                "Check the data, the weights and the mask."
            )
        return sums[1:] / sums[0]

    @sync_all_reduce("_length:MAX")
    def _longest_over_ranks(self) -> int:
        return self._length

    @sync_all_reduce("_padded")
    def _sum_over_ranks(self) -> Tensor:
        return self._padded


def _sum_each(weight: Tensor, *terms: Tensor) -> Tensor:
    return torch.stack([weigh(term, weight).sum() for term in terms])


class CRPS(_EnsembleMetric):
    """The mean continuous ranked probability score over a data set, as an ignite metric. `crps` has the formula.

    Like the other ensemble metrics, it takes `(ensemble, target)` pairs, keeps float64 sums and returns a ratio of
    them. So the result is the same for any split over batches and ranks. That also holds when a rank gets no batch,
    and when every rank of an ensemble group scores the same gathered batch.

    Every rank must call `compute()`. It raises ignite's `NotComputableError` if no point was scored.

    Args:
        alpha: 1 for the fair score, 0 for the kernel score, or a value between them, as for `crps`.
        **options: `member_dim`, `weights`, `mask`, `ignore_nan`, `output_transform` and `device`, as for `RMSE`.

    Raises:
        ValueError: `alpha` is not between 0 and 1, or a weight is negative or not finite.

    Examples:
        >>> import torch
        >>> from camshaft.ensemble import CRPS
        >>> metric = CRPS()
        >>> metric.update((torch.tensor([[1.0, 3.0]]), torch.tensor([0.0])))
        >>> metric.compute()
        1.0
    """

    def __init__(self, *, alpha: float = 1.0, **options: Unpack[_Options]) -> None:
        check_alpha(alpha)
        self._alpha = alpha
        super().__init__(**options)

    def _weighted_sums(self, ensemble: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        return _sum_each(weight, point_scores(ensemble, target, self._alpha, 0))

    def compute(self) -> float:
        return float(self._means())


class RMSE(_EnsembleMetric):
    """The root mean squared error of the ensemble's mean.

    It is an ignite metric of `(ensemble, target)` pairs, and is exact over batches and ranks as `CRPS` is.

    Args:
        member_dim: The ensemble's axis of members.
        weights: A weight of at least 0 for each point, broadcast against the target. Their scale does not matter.
        mask: True where a point is scored, broadcast against the target.
        ignore_nan: Leave out the points whose target is NaN.
        output_transform: Given the engine's output, returns `(ensemble, target)`, as for any ignite metric.
        device: Where the sums are kept.

    Raises:
        ValueError: A weight is negative or not finite.

    Examples:
        >>> import torch
        >>> from camshaft.ensemble import RMSE
        >>> metric = RMSE()
        >>> metric.update((torch.tensor([[1.0, 3.0]]), torch.tensor([0.0])))
        >>> metric.compute()
        2.0
    """

    def _weighted_sums(self, ensemble: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        return _sum_each(weight, (ensemble.mean(0) - target).square())

    def compute(self) -> float:
        return float(self._means().sqrt())


class MAE(_EnsembleMetric):
    """The mean absolute error of the ensemble's mean.

    It is an ignite metric of `(ensemble, target)` pairs, and is exact over batches and ranks as `CRPS` is.

    Args:
        member_dim: The ensemble's axis of members.
        weights: A weight of at least 0 for each point, broadcast against the target. Their scale does not matter.
        mask: True where a point is scored, broadcast against the target.
        ignore_nan: Leave out the points whose target is NaN.
        output_transform: Given the engine's output, returns `(ensemble, target)`, as for any ignite metric.
        device: Where the sums are kept.

    Raises:
        ValueError: A weight is negative or not finite.

    Examples:
        >>> import torch
        >>> from camshaft.ensemble import MAE
        >>> metric = MAE(ignore_nan=True)
        >>> metric.update((torch.tensor([[1.0, 3.0], [5.0, 5.0]]), torch.tensor([0.0, torch.nan])))
        >>> metric.compute()
        2.0
    """

    def _weighted_sums(self, ensemble: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        return _sum_each(weight, (ensemble.mean(0) - target).abs())

    def compute(self) -> float:
        return float(self._means())


class AnomalyCorrelation(_EnsembleMetric):
    """The correlation between the forecast's and the target's departures from climatology.

    The forecast is the ensemble's mean. The correlation is uncentred, and pools all points of all samples.
    It is an ignite metric of `(ensemble, target)` pairs, and is exact over batches and ranks as `CRPS` is.

    Args:
        climatology: The normal value at each point, broadcast against the target. If it changes from sample to
            sample, subtract it in `output_transform` and pass 0 here.
        **options: `member_dim`, `weights`, `mask`, `ignore_nan`, `output_transform` and `device`, as for `RMSE`.

    Examples:
        >>> import torch
        >>> from camshaft.ensemble import AnomalyCorrelation
        >>> metric = AnomalyCorrelation(10.0)
        >>> metric.update((torch.tensor([[11.0, 13.0], [8.0, 8.0]]), torch.tensor([11.0, 9.0])))
        >>> metric.compute()
        1.0
    """

    def __init__(self, climatology: Tensor | float, **options: Unpack[_Options]) -> None:
        self._climatology = torch.as_tensor(climatology, dtype=torch.float64, device="cpu").detach()
        super().__init__(**options)

    def _weighted_sums(self, ensemble: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        check_broadcast("climatology", self._climatology, target)
        normal = self._climatology.to(target.device)
        forecast, observed = ensemble.mean(0) - normal, target - normal
        return _sum_each(weight, forecast * observed, forecast.square(), observed.square())

    def compute(self) -> float:
        product, forecast, observed = self._means()
        return float(product / (forecast * observed).sqrt())


class SpreadSkill(_EnsembleMetric):
    """The ensemble's spread divided by the RMSE of its mean.

    The ratio is 1 for a calibrated ensemble of any size, and less for an overconfident one. With M members, the
    spread is `sqrt((M + 1) / M * mean unbiased variance)`, so it needs at least two members.
    It is an ignite metric of `(ensemble, target)` pairs, and is exact over batches and ranks as `CRPS` is.

    Args:
        member_dim: The ensemble's axis of members.
        weights: A weight of at least 0 for each point, broadcast against the target. Their scale does not matter.
        mask: True where a point is scored, broadcast against the target.
        ignore_nan: Leave out the points whose target is NaN.
        output_transform: Given the engine's output, returns `(ensemble, target)`, as for any ignite metric.
        device: Where the sums are kept.

    Raises:
        ValueError: A weight is negative or not finite.

    Examples:
        >>> import torch
        >>> from camshaft.ensemble import SpreadSkill
        >>> metric = SpreadSkill()
        >>> metric.update((torch.tensor([[1.0, 3.0]]), torch.tensor([0.0])))
        >>> metric.compute()
        0.866...
    """

    def _weighted_sums(self, ensemble: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        members = len(ensemble)
        if members < 2:
            raise ValueError(
                "SpreadSkill needs at least 2 members, but the ensemble has 1. Make more members, "
                "gather them from other ranks with EnsembleGather, or set member_dim."
            )
        mean = ensemble.mean(0)
        variance = (ensemble - mean).square().sum(0) / (members - 1)
        # The mean of M calibrated members misses by (M + 1) / M times their variance.
        return _sum_each(weight, variance * ((members + 1) / members), (mean - target).square())

    def compute(self) -> float:
        variance, error = self._means()
        return float((variance / error).sqrt())


class RankHistogram(_EnsembleMetric):
    """How often 0, 1, ... M of an ensemble's M members lie below the target.

    The result is a tensor of M + 1 frequencies that sum to 1. It is flat for a calibrated ensemble, and high at
    both ends for an overconfident one. Every batch must have the same number of members.

    A target that ties with members takes one of the tied ranks at random. Apart from those draws, this ignite
    metric is exact over batches and ranks as `CRPS` is.

    Args:
        seed: The seed of the draws for ties. They do not use torch's global generator.
        **options: `member_dim`, `weights`, `mask`, `ignore_nan`, `output_transform` and `device`, as for `RMSE`.

    Raises:
        ValueError: `seed` is not a whole number of at least 0, or a weight is negative or not finite.

    Examples:
        >>> import torch
        >>> from camshaft.ensemble import RankHistogram
        >>> metric = RankHistogram()
        >>> metric.update((torch.tensor([[1.0, 3.0], [1.0, 3.0]]), torch.tensor([0.0, 2.0])))
        >>> metric.compute()
        tensor([0.5000, 0.5000, 0.0000], dtype=torch.float64)
    """

    _state_dict_all_req_keys = ("_sums", "_batches")

    def __init__(self, *, seed: int = 0, **options: Unpack[_Options]) -> None:
        check_integer("seed", seed, minimum=0)
        self._seed = seed
        super().__init__(**options)

    def reset(self) -> None:
        super().reset()
        self._batches = 0

    def _weighted_sums(self, ensemble: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        # Seeding each batch leaves only a counter to save, and gives every device the same draws.
        generator = torch.Generator().manual_seed(hash((self._seed, self._batches)) % 2**32)
        self._batches += 1
        draws = torch.rand(target.shape, generator=generator, dtype=torch.float64, device="cpu")
        ties = (ensemble == target).sum(0)
        ranks = (ensemble < target).sum(0) + (draws.to(target.device) * (ties + 1)).long()
        # A NaN compares false, and would pass for a target below every member.
        invalid = ensemble.isnan().any(0) | target.isnan()
        counted = weigh(torch.where(invalid, math.nan, 1.0), weight)
        return weight.new_zeros(len(ensemble) + 1).index_add_(0, ranks.flatten(), counted.flatten())

    def compute(self) -> Tensor:
        frequencies = self._means()
        return frequencies / frequencies.sum()  # one NaN then shows in every bin
