"""A metric's value under the names that `state.metrics` and the sinks know it by."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from camshaft.kit import Run, warn

_LONGEST_VECTOR = 100


def flattened(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A dict's items as `<name>/<key>`. A short vector stays as it is, and also gives `<name>/<index>`."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from flattened(f"{name}/{key}", item)
    elif _is_array(value):
        # A copy, since a metric may return its own state and later zero that in place.
        value = value.to("cpu", copy=True) if isinstance(value, Tensor) else _copied(value)
        yield name, value
        if _is_short_vector(value):
            yield from ((f"{name}/{index}", float(item)) for index, item in enumerate(value))
    else:
        yield name, float(value) if hasattr(value, "__float__") else value


def lost_on_sinks(results: Mapping[str, Any]) -> list[str]:
    """The names of sequences of arrays, such as a ROC curve. A sink gets a single array as a list."""
    sequences = {name: value for name, value in results.items() if isinstance(value, list | tuple)}
    return [name for name, value in sequences.items() if _holds_arrays(value)]


def warn_of_unlogged(run: Run, results: Mapping[str, Any], said: set[str]) -> None:
    """Warn of what `lost_on_sinks` finds, and add the names to `said`, so that each is named once."""
    names = [name for name in lost_on_sinks(results) if name not in said]
    if names and run.state.layout.rank == 0 and run.handlers_with("on_publish"):
        said.update(names)
        warn(
            f"Sinks cannot log a sequence of arrays, so these results are only in state.metrics: {', '.join(names)}. "
            "To log one of the arrays, add a metric that picks it, such as curve[0] for a metric named curve."
        )


def stale_entries(earlier: Iterable[str], results: Mapping[str, Any]) -> list[str]:
    """The `<name>/<index>` of earlier results that a vector no longer has."""
    gone = [name.rpartition("/") for name in earlier if name not in results]
    return [f"{name}/{index}" for name, _, index in gone if index.isdigit() and _is_array(results.get(name))]


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        return value.clone() if isinstance(value, Tensor) else value.copy()
    if isinstance(value, tuple) and hasattr(value, "_make"):  # a named tuple
        return value._make(map(_copied, value))
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value


def _holds_arrays(items: Iterable[Any]) -> bool:
    return any(_holds_arrays(item) if isinstance(item, list | tuple) else _is_array(item) for item in items)


def _is_array(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)


def _is_short_vector(value: Any) -> bool:
    return len(value) <= _LONGEST_VECTOR and all(
        isinstance(item, Real) or (isinstance(item, Tensor) and not item.ndim and not item.is_complex())
        for item in value
    )
