"""Choosing the way back to a place in a pass."""

from typing import Any

from camshaft.data.loader import Loader
from camshaft.data.loader_reader import LoaderReader
from camshaft.data.reader import BatchReader
from camshaft.data.replay import ReplayReader
from camshaft.data.stateful import StatefulReader
from camshaft.data.windows import Samples


def reader_for(data: Any, *, ahead: bool, tracked: bool, samples: Samples | None, windows_before: int) -> BatchReader:
    if isinstance(data, Loader):
        return LoaderReader(data, ahead=ahead, tracked=tracked, samples=samples, windows_before=windows_before)
    if samples is not None:
        raise TypeError(
            f"Accumulate(samples=...) cuts the batches itself, so the data must be a camshaft.Loader, not a "
            f"{type(data).__name__}. Pass Loader(dataset, batch_size), or count batches with Accumulate(n)."
        )
    if hasattr(data, "state_dict") and hasattr(data, "load_state_dict"):
        return StatefulReader(data, ahead=ahead, tracked=tracked)
    return ReplayReader(data, ahead=ahead, tracked=tracked)
