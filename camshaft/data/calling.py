"""The default ways to call a model on a batch. Each returns the prediction and the target."""

from collections.abc import Mapping
from typing import Any

from torch import nn

_SEQUENCES = (tuple, list)


def unpack_and_call(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, _SEQUENCES) or len(batch) != 2:
        found = type(batch).__name__
        if isinstance(batch, Mapping | tuple | list):
            found += f" with keys {list(batch)}" if isinstance(batch, Mapping) else f" of {len(batch)}"
        raise TypeError(
            f"The default forward unpacks a batch as (x, y), but this one is a {found}. "
            "Pass forward=lambda model, batch: (prediction, target)."
        )
    return model(batch[0]), batch[1]


def call_with_labels(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    """Call a model that computes its own loss from the labels in the batch."""
    if isinstance(batch, Mapping):
        return model(**batch), _labels(batch)
    return model(*batch) if isinstance(batch, _SEQUENCES) else model(batch), _labels(batch)


def as_pair(result: Any, batch: Any, *, own_loss: bool) -> Any:
    """Check what a forward function has returned. For a model's own loss it need not return a target."""
    if isinstance(result, _SEQUENCES) and len(result) == 2:
        return result
    if not own_loss:
        raise TypeError(f"forward must return (prediction, target), not a {type(result).__name__}.")
    return result, _labels(batch)


def _labels(batch: Any) -> Any:
    """What metrics get as the target."""
    if isinstance(batch, Mapping):
        return batch.get("labels", batch)
    return batch[-1] if isinstance(batch, _SEQUENCES) and batch else batch
