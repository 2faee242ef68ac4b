"""Tensors and numpy values as plain Python numbers."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor


def plain_numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the values that are single numbers, as Python numbers."""
    return {
        name: value if type(value) is float or not hasattr(value, "item") else value.item()
        for name, value in values.items()
        if type(value) is float or (value.ndim == 0 if isinstance(value, Tensor) else isinstance(value, Real))
    }
