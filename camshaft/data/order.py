"""Which sample stands at each position of a pass. Checkpoints rely on these orders, so none may ever change."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from camshaft.data.randomness import derive_seed

#: Up to this many samples, a pass is shuffled in memory.
LARGEST_TABLE = 2**22

_BITS = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
_ROUNDS = 8
_BLOCK = 2048

#: Gives the samples' indices at the positions from one number up to another.
Order = Callable[[int, int], list[int]]


def _scrambled(value: Any) -> Any:
    """SplitMix64's hash, of a Python integer or of an array of uint64."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _BITS
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _BITS
    return value ^ value >> 31


class Permutation:
    """A shuffle of `range(size)` that follows from a key, and can be read anywhere with no table.

    A number is taken as a cell of a nearly square grid. Each round shifts its row by a hash of its column,
    or the other way round, which can be undone, and so is a permutation: a Feistel network. The grid
    has a few cells too many, and a number that lands on one of those goes through the network again.
    """

    def __init__(self, size: int, key: int) -> None:
        self._size, self._rows = size, math.isqrt(max(size - 1, 0)) + 1
        self._columns = -(-size // self._rows)
        self._keys = [_scrambled((key + _GOLDEN * index) & _BITS) for index in range(1, _ROUNDS + 1)]

    def _network(self, cell: Any) -> Any:
        rows, columns = self._rows, self._columns
        row, column = divmod(cell, columns)
        for row_key, column_key in zip(self._keys[::2], self._keys[1::2], strict=True):
            row = (row + _scrambled(column ^ row_key) % rows) % rows
            column = (column + _scrambled(row ^ column_key) % columns) % columns
        return row * columns + column

    def at(self, position: int) -> int:
        index: int = self._network(position)
        while index >= self._size:
            index = self._network(index)
        return index

    def at_each(self, positions: NDArray[np.uint64]) -> NDArray[np.uint64]:
        indices: NDArray[np.uint64] = self._network(positions)
        while (outside := indices >= self._size).any():
            indices[outside] = self._network(indices[outside])
        return indices


def in_sequence(start: int, stop: int) -> list[int]:
    return list(range(start, stop))


def shuffled_table(size: int, seed: int, epoch: int) -> Order:
    """The order of `RandomState.permutation`, whose stream is frozen, in half of its memory."""
    table = np.arange(size, dtype=np.uint32 if size <= 2**32 else np.int64)
    np.random.RandomState([seed, epoch]).shuffle(table)
    return lambda start, stop: table[start:stop].tolist()


def shuffled_by_key(size: int, seed: int, epoch: int) -> Order:
    return _InBlocks(size, Permutation(size, derive_seed("order", seed, epoch)).at_each)


def drawn(cumulative_weights: NDArray[np.float64], seed: int, epoch: int) -> Order:
    """Draws with replacement, each from a hash of its position."""
    key, total = derive_seed("draws", seed, epoch), cumulative_weights[-1]

    def draw(positions: NDArray[np.uint64]) -> Any:
        uniform = (_scrambled(positions * _GOLDEN + key) >> 11) * 2.0**-53
        return np.searchsorted(cumulative_weights, uniform * total, side="right")

    return _InBlocks(len(cumulative_weights), draw)


class _InBlocks:
    """Works an order out some way ahead, since numpy takes as long for one batch as for many."""

    def __init__(self, size: int, at_each: Callable[[NDArray[np.uint64]], Any]) -> None:
        self._size, self._at_each = size, at_each
        self._start, self._block = 0, list[int]()

    def __call__(self, start: int, stop: int) -> list[int]:
        if not self._start <= start <= stop <= self._start + len(self._block):
            positions = np.arange(start, min(max(stop, start + _BLOCK), self._size), dtype=np.uint64)
            self._start, self._block = start, self._at_each(positions).tolist()
        return self._block[start - self._start : stop - self._start]
