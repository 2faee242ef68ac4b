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
    """Weighted means over all points of `(ensemble, target)` pairs.

    `member_dim`, `weights`, `mask` and `ignore_nan` are as for `crps`. `output_transform` is
    ignite's, and `device` is where the sums are kept.
    """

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
    """The mean CRPS: fair at `alpha=1`, the kernel score at 0."""

    def __init__(self, *, alpha: float = 1.0, **options: Unpack[_Options]) -> None:
        check_alpha(alpha)
        self._alpha = alpha
        super().__init__(**options)

    def _weighted_sums(self, ensemble: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        return _sum_each(weight, point_scores(ensemble, target, self._alpha, 0))

    def compute(self) -> float:
        return float(self._means())


class RMSE(_EnsembleMetric):
    """The root mean squared error of the ensemble mean."""

    def _weighted_sums(self, ensemble: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        return _sum_each(weight, (ensemble.mean(0) - target).square())

    def compute(self) -> float:
        return float(self._means().sqrt())


class MAE(_EnsembleMetric):
    """The mean absolute error of the ensemble mean."""

    def _weighted_sums(self, ensemble: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        return _sum_each(weight, (ensemble.mean(0) - target).abs())

    def compute(self) -> float:
        return float(self._means())


class AnomalyCorrelation(_EnsembleMetric):
    """The uncentred correlation of the ensemble mean's and the target's departures from climatology.

    `climatology` is broadcast against the target. Where it changes from sample to sample, subtract
    it in `output_transform` and pass 0. All points of all samples are pooled.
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
    """The ensemble's spread over the RMSE of its mean: 1 if calibrated, less if overconfident."""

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
    """How often the target has 0, 1, ... M members below it: M + 1 frequencies that sum to 1.

    A target that ties with members takes a random one of the tied ranks. The draws come from
    `seed`, and leave torch's global generator alone.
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
