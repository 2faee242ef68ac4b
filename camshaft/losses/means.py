"""Count-weighted means that stay on the device until they are read."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from camshaft.distributed.collectives import gather_json
from camshaft.distributed.layout import Layout

Number = Tensor | float
#: By name: the sum of value times count, and the sum of counts.
Totals = dict[str, list[float]]

_LONGEST_LIST = 256
_PART = "\x1f"  # between the name of a sum and that of one of its parts


class Means:
    """Running means by name, in which each value is weighted by the number of targets that it is a mean over.

    Values stay on their device until they are read, so adding one does not wait for a GPU. Sums are taken in
    float64, or in float32 on MPS. To save the means, save `totals()`.

    Args:
        totals: What `totals()` returned earlier, to carry on from there.

    Examples:
        >>> from camshaft.kit import Means
        >>> means = Means()
        >>> means.add({"loss": 1.0}, count=3)
        >>> means.add({"loss": 5.0}, count=1)
        >>> means.on_device(), means.totals()
        ({'loss': 2.0}, {'loss': [8.0, 4.0]})
    """

    _longest = _LONGEST_LIST

    def __init__(self, totals: Totals | None = None) -> None:
        # A name, a value, what to multiply it by, and the count that it stands for.
        self._entries: list[tuple[str, Number, Number, Number]] = []
        if totals:
            self._entries = [(name, total, 1, count) for name, (total, count) in totals.items() if count]

    def add(self, values: Mapping[str, Number], count: Number, *, part_of: str | None = None) -> None:
        """Add one batch's values.

        Args:
            values: Numbers or scalar tensors by name. Each is a mean over `count` targets.
            count: The number of targets, as a number or a scalar tensor. With 0, the values are left out.
            part_of: The name of a sum that these values are terms of. That name's mean is the sum of the means of
                its terms, which may have different counts.
        """
        if isinstance(count, Tensor):  # a mean over no targets is NaN, and only the device knows the count
            values = {name: torch.where(count > 0, value, 0) for name, value in values.items()}
        elif not count:
            return
        for name, value in values.items():
            self._entries.append((name, value, count, count))
            if part_of is not None:
                self._entries.append((f"{part_of}{_PART}{name}", value, count, count))
        if len(self._entries) > self._longest:
            self._fold()

    def merge(self, other: Self, prefix: str = "") -> None:
        """Add all that another `Means` holds.

        Args:
            other: The means to add. They stay as they are.
            prefix: Text to put before each of their names.
        """
        self._entries += [(prefix + name, *rest) for name, *rest in other._entries] if prefix else other._entries  # type: ignore[misc]
        if len(self._entries) > self._longest:
            self._fold()

    def scaled(self, factor: float) -> "Means":
        """Return a copy with every value multiplied by a factor.

        Args:
            factor: The factor for the values. The counts stay as they are.

        Returns:
            The new `Means`.
        """
        result = Means()
        result._entries = [(name, value, weight * factor, count) for name, value, weight, count in self._entries]
        return result

    def _fold(self) -> None:
        """Sum up each name's entries, unless the list is long only because there are many names."""
        self._longest = 8 * len({entry[0] for entry in self._entries}) + _LONGEST_LIST
        if len(self._entries) > self._longest:
            self._entries = [(name, total, 1, count) for name, (total, count) in self._sums().items()]

    def _sums(self) -> dict[str, tuple[Number, Number]]:
        sums: dict[str, tuple[Number, Number]] = {}
        read: dict[str, None] = {}
        for name, value, weight, count in self._entries:
            if isinstance(value, Tensor) and value.is_cpu:  # Python's floats give the same sum, ten times as fast
                value, read[name] = value.item(), None
            total, counted = sums.get(name, (0.0, 0.0))
            sums[name] = total + _wide(value) * weight, counted + _wide(count)
        names = [name for name in read if not isinstance(sums[name][0], Tensor)]
        totals = torch.tensor([sums[name][0] for name in names], dtype=torch.float64, device="cpu").unbind()
        return sums | {name: (total, sums[name][1]) for name, total in zip(names, totals, strict=True)}

    def _if_single(self) -> dict[str, Number] | None:
        """The values themselves, if no name has been added twice."""
        means = {}
        for name, value, weight, count in self._entries:
            if weight is count:
                means[name] = value
        return means if len(means) == len(self._entries) else None

    def on_device(self) -> dict[str, Number]:
        """Return this rank's means, without waiting for the device.

        Returns:
            Numbers or scalar tensors by name.
        """
        return _summed(self._if_single() or {name: total / count for name, (total, count) in self._sums().items()})

    def over_ranks(self, layout: Layout) -> dict[str, float]:
        """Return the means over all ranks. Every rank must call it.

        Args:
            layout: The run's `state.layout`.

        Returns:
            Python numbers by name. A name that has no targets on any rank is left out.
        """
        if layout.world_size == 1 and (single := self._if_single()):
            return _summed({name: float(single[name]) for name, *_, count in self._entries if count})
        totals, *others = gather_json(layout, self.totals())
        for name, (total, count) in (pair for other in others for pair in other.items()):
            before = totals.get(name, (0.0, 0.0))
            totals[name] = [before[0] + total, before[1] + count]
        return _summed({name: total / count for name, (total, count) in totals.items() if count})

    def totals(self) -> Totals:
        """Return this rank's sums as Python numbers, which `Means(totals)` takes back. It waits for the device.

        Returns:
            For each name, the sum of value times count, and the sum of the counts.
        """
        totals: Totals = {}
        for name, value, weight, count in self._entries:
            pair = totals.setdefault(name, [0.0, 0.0])
            pair[0] += float(value) * float(weight)
            pair[1] += float(count)
        return totals


def _summed(means: dict[str, Any]) -> dict[str, Any]:
    if _PART not in "".join(means):
        return means
    sums: dict[str, Any] = {}
    for name, mean in means.items():
        whole = name.partition(_PART)[0]
        sums[whole] = sums[whole] + mean if whole in sums else mean
    return sums


def _wide(value: Number) -> Number:
    if not isinstance(value, Tensor):
        return value
    return value.to(torch.float32 if value.is_mps else torch.float64)
