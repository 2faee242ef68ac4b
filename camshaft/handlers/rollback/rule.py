"""The default rule for what is out of range. Only a rise counts."""

import math
from statistics import median
from typing import NamedTuple

_SPREADS = 4 * 1.4826  # four standard deviations, in medians of the absolute deviation
_SHARE_OF_LEVEL = 0.1
_SHARE_OF_FIRST_LOSS = 1e-3  # near zero a loss swings by orders of magnitude, and no harm is done
_NORM_FACTOR = 10.0
_SHARE_OUT = 0.9


class Rise(NamedTuple):
    """What has left its range: "loss" or "gradient norm"."""

    of: str
    usual: float
    ceiling: float
    now: float


def loss_ceiling(earlier: list[float], first_loss: float) -> float:
    level = median(earlier)
    return level + max(_spread(earlier), _SHARE_OF_LEVEL * abs(level), _SHARE_OF_FIRST_LOSS * abs(first_loss))


def ends_high(norms: list[float]) -> bool:
    """Whether the last norm may be out of range."""
    return bool(norms) and norms[-1] > _NORM_FACTOR * median(norms)


def _norm_ceiling(earlier: list[float]) -> float:
    logs = [math.log(norm) for norm in earlier if norm > 0]
    return median(earlier) * max(math.exp(min(_spread(logs), 50)), _NORM_FACTOR) if median(earlier) else math.inf


def _spread(values: list[float]) -> float:
    level = median(values)
    return _SPREADS * median(abs(value - level) for value in values)


def find_rise(losses: list[float], norms: list[float], first_loss: float, *, recent: int, earlier: int) -> Rise | None:
    """Compare the last `recent` values with those before them, of which there must be at least `earlier`."""
    if len(losses) >= earlier + recent:
        before, last = losses[:-recent], losses[-recent:]
        # Norms also grow when a model leaves a plateau, and then its loss falls.
        if median(last) < median(before) + _SHARE_OF_FIRST_LOSS * abs(first_loss):
            return None
        if _stays_above(last, ceiling := loss_ceiling(before, first_loss)):
            return Rise("loss", median(before), ceiling, median(last))
    if len(norms) >= earlier + recent:
        before, last = norms[:-recent], norms[-recent:]
        if _stays_above(last, ceiling := _norm_ceiling(before)):
            return Rise("gradient norm", median(before), ceiling, median(last))
    return None


def _stays_above(recent: list[float], ceiling: float) -> bool:
    return sum(value > ceiling for value in recent) >= _SHARE_OUT * len(recent) and max(recent[-2:]) > ceiling
