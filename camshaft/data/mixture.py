"""Several datasets as one, in set proportions."""

import heapq
import operator
import sys
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from camshaft.common.options import check_integer
from camshaft.data.checking import check_seed, checked_weights
from camshaft.data.fetching import is_indexed
from camshaft.data.order import Permutation
from camshaft.data.randomness import derive_seed
from camshaft.data.sources import Joined


class Mixture(Joined):
    """A dataset that takes its samples from several datasets, in set proportions.

    Among the first n samples, for any n, the count from each source differs from its share by less than 2. Each source
    is shuffled, and is used up before it is shuffled again. The order is mixed already, so give the mixture to a
    `Loader` without `shuffle`, which would turn the exact proportions into chances. Nothing is stored for a sample,
    so a large `length` costs no memory.

    Args:
        datasets: A list of the sources, each with `__len__` and `__getitem__`.
        weights: Each source's share. The shares need not add up to 1, and a source of weight 0 is left out.
        length: The number of samples. A second epoch has the same samples again, so choose enough for the whole run.
        seed: Decides the order within each source.

    Raises:
        TypeError: `datasets` is not a list of datasets with `__len__` and `__getitem__`.
        ValueError: A source is empty, `length` or `seed` is out of range, or `weights` is not one finite number of
            at least 0 for each source, with one or more above 0.

    Examples:
        >>> from camshaft import Mixture
        >>> "".join(Mixture(["aaa", "b"], [3, 1], length=8))
        'aabaaaba'
    """

    def __init__(self, datasets: Sequence[Any], weights: Any, length: int, *, seed: int = 0) -> None:
        if not isinstance(datasets, list | tuple) or not datasets:
            raise TypeError("datasets must be a list with at least one dataset.")
        for index, dataset in enumerate(datasets):
            if not is_indexed(dataset):
                raise TypeError(f"datasets[{index}] needs __len__ and __getitem__. A stream cannot be mixed in.")
            if not len(dataset):
                raise ValueError(f"datasets[{index}] is empty. Leave it out, with its weight.")
        check_integer("length", length)
        if length > sys.maxsize:
            raise ValueError(f"length must be below 2**63, which is Python's limit for len(), not {length}.")
        check_seed(seed)
        self.datasets = list(datasets)
        self.weights = checked_weights(weights, len(datasets), "dataset")
        self.length = int(length)
        self.seed = seed
        self._tree = _tree_of(self.weights.tolist())
        self._sizes = [len(dataset) for dataset in datasets]
        #: For each source, which of its repeats was read last, and in what order that goes.
        self._orders: dict[int, tuple[int, Permutation]] = {}

    def __len__(self) -> int:
        return self.length

    def _locate(self, index: int) -> tuple[int, int]:
        if not -self.length <= (index := operator.index(index)) < self.length:
            raise IndexError(f"The mixture has {self.length} samples, and none with the index {index}.")
        node, position = self._tree, index % self.length
        while isinstance(node, _Fork):
            before, after = node.lefts_among(position), node.lefts_among(position + 1)
            node, position = (node.left, before) if after > before else (node.right, position - before)
        repeat, offset = divmod(position, self._sizes[node])
        known, order = self._orders.get(node, (None, None))
        if order is None or known != repeat:
            order = Permutation(self._sizes[node], derive_seed("mixture", self.seed, node, repeat))
            self._orders[node] = repeat, order
        return node, order.at(offset)


class _Fork(NamedTuple):
    """Sends `part` of every `whole` samples to the left, as evenly as can be. A leaf is a source's number."""

    part: int
    whole: int
    left: "_Fork | int"
    right: "_Fork | int"

    def lefts_among(self, samples: int) -> int:
        return (2 * samples * self.part + self.whole) // (2 * self.whole)


def _tree_of(weights: list[float]) -> "_Fork | int":
    """Huffman's tree, in exact fractions.

    A fork errs by half a sample at most, and a source bears that in proportion to its share of the branch.
    From a leaf upwards the weights grow at least as Fibonacci's numbers do, so the errors add up to under 1.7.
    """
    heap: list[tuple[Fraction, int, _Fork | int]]
    heap = sorted((Fraction(weight), source, source) for source, weight in enumerate(weights) if weight)
    while len(heap) > 1:
        (light, _, right), (heavy, tie_breaker, left) = heapq.heappop(heap), heapq.heappop(heap)
        share = heavy / (light + heavy)
        heapq.heappush(heap, (light + heavy, tie_breaker, _Fork(share.numerator, share.denominator, left, right)))
    return heap[0][2]
