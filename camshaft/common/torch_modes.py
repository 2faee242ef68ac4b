"""What every TorchFunctionMode must mend, so that watching changes no result."""

import sys
from types import FrameType
from typing import Any

from torch.nn import functional


def with_lost_arguments(func: Any, kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """torch's l1_loss does not hand its `weight` to a mode, so that is fetched from the call that is under way."""
    kwargs = kwargs or {}
    if func is not functional.l1_loss or "weight" in kwargs:
        return kwargs
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not func.__code__:
        frame = frame.f_back
    weight = None if frame is None else frame.f_locals.get("weight")
    return kwargs if weight is None else {**kwargs, "weight": weight}
