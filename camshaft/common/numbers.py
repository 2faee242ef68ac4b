"""Tensors and numpy values as plain Python numbers."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor


def plain_numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    """Pick out the values that are single numbers, as Python numbers.

    Reading a tensor waits for its device.

    Args:
        values: Values by name, such as `state.metrics`.

    Returns:
        The Python numbers, numpy scalars and tensors without dimensions. All else is left out.

    Examples:
        >>> import torch
        >>> from camshaft.kit import plain_numbers
        >>> plain_numbers({"loss": torch.tensor(0.5), "histogram": torch.ones(3), "note": "a"})
        {'loss': 0.5}
    """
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
