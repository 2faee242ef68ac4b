"""Checks on the weights, lengths and seeds that users give for their data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def check_seed(seed: Any) -> None:
    if not isinstance(seed, int) or not 0 <= seed < 2**32:
        raise ValueError(f"seed must be a whole number from 0 to 2**32 - 1, not {seed!r}.")


def one_for_each(option: str, values: Any, count: int, what: str) -> NDArray[np.float64]:
    """Return a copy as an array of `count` finite numbers, none of them negative."""
    wrong_kind = f"{option} must be a list, array or tensor with one number for each {what}"
    if not hasattr(values, "__len__") or isinstance(values, str | bytes | Mapping | set):
        raise TypeError(f"{wrong_kind}, not a {type(values).__name__}.")
    try:
        on_host = values.detach().cpu().double().numpy() if isinstance(values, torch.Tensor) else values
        array = np.array(on_host, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{wrong_kind}: {error}") from None
    if array.shape != (count,):
        found = len(array) if array.ndim == 1 else f"the shape {array.shape}"
        raise ValueError(f"{option} must have one number for each of the {count} {what}s, and has {found}.")
    if (wrong := ~np.isfinite(array) | (array < 0)).any():
        raise ValueError(
            f"{option}[{wrong.argmax()}] is {array[wrong.argmax()]:g}. Each must be finite and at least 0."
        )
    array.flags.writeable = False
    return array


def checked_weights(weights: Any, count: int, what: str) -> NDArray[np.float64]:
    array = one_for_each("weights", weights, count, what)
    if not array.any():
        raise ValueError(f"weights has no number above 0, so no {what} could be drawn.")
    return array
