"""Tensors and numpy values as plain Python numbers."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor


def plain_numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the values that are single numbers, as Python numbers."""
    numbers: dict[str, Any] = {}
    for name, value in values.items():
        if type(value) is float:
            numbers[name] = value
        elif isinstance(value, Tensor):
            if value.ndim == 0:
                numbers[name] = value.item()
        elif isinstance(value, Real):
            numbers[name] = value.item() if hasattr(value, "item") else value
    return numbers
