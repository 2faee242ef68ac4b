"""Counting the targets that a mean is over, and warning where that cannot be done."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from camshaft.common.notices import warn
from camshaft.data.batches import batch_size, listed_samples
from camshaft.losses.loss import IGNORED, RETURN_A_COUNT, on_host
from camshaft.losses.means import Number
from camshaft.losses.recording import Recorder
from camshaft.losses.reductions import Part, Samples, count_classes, count_of_one_mean, parts_of

BATCHES_LOOKED_AT = 16
_COUNTS_LINE = (
    'return a dict of means and pass TrainStep(..., counts=lambda batch: {"name": its number of targets, ...})'
)


def guess_count(loss_fn: Any, target: Any, batch: Any) -> Number:
    """From the target alone, for a loss whose graph is hidden or tells nothing."""
    if hasattr(type(loss_fn), "count_targets"):
        return on_host(loss_fn.count_targets(target))
    if not isinstance(target, Tensor):
        size = listed_samples((target,)) or batch_size(target) or batch_size(batch)
        if size is None and not isinstance(target, list | tuple):
            raise ValueError(f"The batch holds no tensor whose size could be counted, so {RETURN_A_COUNT}.")
        return len(target) if size is None else size
    classes = isinstance(loss_fn, (nn.CrossEntropyLoss, nn.NLLLoss))
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        return target.numel() // target.shape[1] if classes and target.ndim > 1 else target.numel()
    if target.is_nested:
        target = torch.cat([row.flatten() for row in target.unbind()])
    elif target.layout != torch.strided:  # a sparse target is a matrix of values, and not a list of labels
        return target.numel()
    return count_classes(target, *((loss_fn.ignore_index, loss_fn.weight) if classes else (IGNORED, None)))


class Counter:
    """Takes each count from the reduction that the loss ran, and compares the batches that are weighed together."""

    def __init__(self, said: set[str], *, training: bool, from_batch: int) -> None:
        """`said` holds the run's warnings. None comes before batch `from_batch`, as a lone batch needs no weight."""
        #: Whether this loss's batches are weighed against each other, so that a wrong count would matter.
        self.matters = True
        self._said, self._training, self._from_batch, self._batches = said, training, from_batch, 0
        self._first_shares: dict[int, list[float]] = {}
        self._lengths: set[tuple[Number, int | None]] = set()
        self._factors: dict[int, list[list[float]]] = {}

    def count(self, values: Sequence[Tensor], loss_fn: Any, target: Any, batch: Any, *, as_one: bool) -> list[Number]:
        """Return the count of each of a loss's means. With `as_one`, they get one weight, so must be in proportion."""
        if hasattr(type(loss_fn), "count_targets"):
            return [guess_count(loss_fn, target, batch)] * len(values)
        has_looked = not self.matters or (self._batches >= BATCHES_LOOKED_AT and not self._first_shares)
        if has_looked and self._training and len(values) == 1 and (own := count_of_one_mean(values[0])) is not None:
            self._batches += self.matters
            return [own]
        groups = [parts_of(value, lambda: _samples_of(batch)) for value in values]
        counts = list(map(_main_count, groups, values))
        known = next((count for count in counts if count is not None), None)
        if self.matters and not self._said:
            self._batches += 1
            every = [part for parts in groups for part in parts]
            if known is None or any(map(_is_unknown, every)) or self._is_scaled_by_the_batch(every, batch):
                self._warn(
                    "camshaft cannot tell how many targets the loss is a mean over, so it guesses how much weight "
                    f"each batch gets. To give the number yourself, {_ANY}."
                )
            elif len(groups) == 1 and len(groups[0]) == 1 and not self._first_shares:
                self._check_that_it_follows_the_batch(groups[0][0], batch)
            else:
                self._check_proportions([every] if as_one else groups)
        if known is None:
            known = guess_count(loss_fn, target, batch)
        return [known if count is None else count for count in counts]

    def _check_proportions(self, groups: list[list[Part]]) -> None:
        # Reading a count waits for its device, so that is done ever more rarely.
        if self._batches.bit_count() > 1 and any(isinstance(p.count, Tensor) for parts in groups for p in parts):
            return
        for index, parts in enumerate(groups):
            counts = [float(part.count) for part in parts if part.kind not in ("sum", "quotient")]
            counts += dict.fromkeys(
                float(part.count) for part in parts if part.kind == "quotient"
            )  # chunks of a mean count once
            if not any(counts) or any(part.kind == "zero" for part in parts):
                continue
            shares = [count / sum(counts) for count in counts] + [float(p.count) for p in parts if p.kind == "sum"]
            first = self._first_shares.setdefault(index, shares)
            if len(shares) != len(first) or not np.allclose(shares, first, rtol=1e-5, atol=0):
                self._warn(
                    "The loss adds up means whose counts are not in proportion from batch to batch, so one weight "
                    f"for a batch cannot be right for all of them. To give each its own count, {_COUNTS_LINE}. If they "
                    "are pieces of one mean, pass counts=lambda batch: its number of targets."
                )

    def _is_scaled_by_the_batch(self, parts: list[Part], batch: Any) -> bool:
        """As in `errors.mean() / mask.mean()`. It reads values, so only the first few batches are looked at."""
        if self._batches > BATCHES_LOOKED_AT:
            return False
        scalars = [each for part in parts for each in (*part.factors, part.weights) if each is not None]
        factors = [float(each) for each in scalars if not getattr(each, "ndim", 0)]
        seen = self._factors.setdefault(len(factors), [])
        seen.append(factors)
        for values in map(list, zip(*seen, strict=True)):
            may_be_a_schedule = self._training and sorted(values) in (values, values[::-1])
            if len(set(values)) > 1 and not may_be_a_schedule:
                return True
        return any(_is_normalized(part.weights, batch_size(batch)) for part in parts if part.weights is not None)

    def _check_that_it_follows_the_batch(self, part: Part, batch: Any) -> None:
        if part.kind != "classes" and not isinstance(part.count, Tensor) and self._batches <= BATCHES_LOOKED_AT:
            self._lengths.add((part.count, batch_size(batch)))
            if len(self._lengths) > 1 and len({count for count, _ in self._lengths}) == 1 and self._batches > 2:
                self._warn(
                    f"The loss is a mean over {part.count} values however many samples a batch has, so large and "
                    f"small batches get the same weight. If that is wrong, {_ANY}."
                )

    def _warn(self, text: str) -> None:
        if self._batches >= self._from_batch and not self._said:
            self._said.add(text)
            warn(text)


_ANY = f"{RETURN_A_COUNT}, or pass TrainStep(..., counts=lambda batch: that number)"


def _is_unknown(part: Part) -> bool:
    return part.kind == "unknown" or (part.kind == "sum" and bool(part.count == -1))


def _is_normalized(weights: Tensor, samples: int | None) -> bool:
    """Whether each sample has its own weights, and they were divided by their mean over this batch."""
    if not weights.is_floating_point() or not weights.ndim or not 1 < len(weights) == samples or not weights.stride(0):
        return False
    return bool((weights.mean(dtype=torch.float32) - 1).abs() < 1e-5 and (weights != weights[:1]).any())


def call_and_count(
    function: Callable[[Any, Any], Any], prediction: Any, target: Any, batch: Any
) -> tuple[Any, Callable[[Any], Number | None]]:
    """Call a metric's function, and find out how many values each mean in its result is over.

    The function runs under `torch.no_grad()`, but its reductions are recorded, and the counts are read from
    them. With the counts, `Means` can combine batches of any size exactly. A mean in the result may carry the
    record as a small graph, so detach the mean before you keep it.

    Args:
        function: Called as `function(prediction, target)`.
        prediction: The model's output.
        target: The batch's target.
        batch: The whole batch, which tells the number of samples.

    Returns:
        The function's result, and a function `count_of(mean)` for any mean in that result. It returns the count,
        or None if that cannot be told. A count that only the GPU knows stays there, as a tensor.

    Examples:
        >>> import torch
        >>> from camshaft.kit import call_and_count
        >>> prediction, target = torch.zeros(4), torch.tensor([1.0, 3.0, -1.0, -1.0])
        >>> error, count_of = call_and_count(lambda p, y: (p - y)[y > 0].abs().mean(), prediction, target, target)
        >>> float(error.detach()), count_of(error)
        (2.0, 2.0)
    """
    recorder = Recorder()
    recorder.begin(prediction)
    with torch.no_grad(), recorder:
        result = function(prediction, target)

    def count_of(mean: Any) -> Number | None:
        mean = recorder.numbers.get(mean) if isinstance(mean, float) else mean
        parts = parts_of(mean, lambda: _samples_of(batch)) if isinstance(mean, Tensor) else []
        count = None if any(map(_is_unknown, parts)) else _main_count(parts, mean)
        return count if count is None or (isinstance(count, Tensor) and not count.is_cpu) else float(count)

    return result, count_of


def _samples_of(batch: Any) -> Samples:
    return Samples(batch_size(batch), listed_samples(batch) is not None)


def _main_count(parts: list[Part], value: Tensor) -> Number | None:
    """Beside an auxiliary mean, the cross-entropy is the loss that matters most."""
    main = None
    for part in parts:
        if part.kind == "classes":
            return part.count
        if main is None and part.kind in ("mean", "quotient"):
            main = part
    if main is None or main.kind != "quotient" or len(parts) > 1:
        return None if main is None else main.count
    # A sum over nothing is often divided by max(count, 1), or by count + 1e-8.
    if isinstance(main.count, Tensor):
        return main.count * ((main.count > 1) | (value.detach() != 0))
    return 0 if main.count <= 1 and value.is_cpu and not value.item() else main.count
