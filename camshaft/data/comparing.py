"""Checking that all ranks have the same `Loader`, since each works out its own share without asking the others."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch.utils.data import ConcatDataset, StackDataset, Subset

from camshaft.common.notices import warn
from camshaft.data.loader import Loader
from camshaft.data.mixture import Mixture
from camshaft.data.windows import Samples
from camshaft.distributed.collectives import gather_json
from camshaft.distributed.layout import Layout

_STEPS_OF_A_RAMP = 4096
_KIND = "the data"


def check_alike(data: Any, samples: Samples | None, layout: Layout) -> None:
    """Raise on every rank if their `Loader`s differ in what decides the order or the shares. Collective.

    Plain `Loader`s only draw a warning, since they cannot hang the ranks and released programs must keep running.
    """
    if layout.world_size == 1:
        return
    first, *others = gather_json(layout, _described(data, samples))
    for rank, other in enumerate(others, 1):
        if other != first:
            names = [_KIND] if first[_KIND] != other[_KIND] else first | other
            differences = "; ".join(
                f"{name} is {first.get(name)} on rank 0 and {other.get(name)} on rank {rank}"
                for name in names
                if first.get(name) != other.get(name)
            )
            message = (
                f"The ranks' Loaders differ, so samples are lost or repeated: {differences}. "
                "Make the same Loader, over the whole dataset, on every rank. It gives each rank its share by itself."
            )
            if not all(map(_is_plain, (first, *others))):
                raise ValueError(message)
            warn(message)
            return


def _is_plain(description: dict[str, Any]) -> bool:
    special = [description.get(name) for name in ("samples", "lengths", "weights")]
    return not any(special) and not any(name.endswith(".weights") for name in description)


def _described(data: Any, samples: Samples | None) -> dict[str, Any]:
    if not isinstance(data, Loader):
        return {_KIND: "no Loader"}
    is_drawn, size = data.weights is not None, len(data.dataset)
    description = {
        _KIND: "a Loader",
        "len(dataset)": size,
        "batch_size": data.batch_size,
        "drop_last": bool(data.drop_last),
        "shuffle": bool(data.shuffle) and not is_drawn,
        "seed": data.seed if data.shuffle or is_drawn else None,  # otherwise it decides only the augmentation
        "lengths": _summary(data.lengths),
        "weights": _summary(data.weights),
        "samples": _ramp(samples, size) if callable(samples) else samples and int(samples),
    }
    for path, mixture in _mixtures(data.dataset, "dataset"):
        description[f"{path}.seed"] = mixture.seed
        description[f"{path}.weights"] = _summary(mixture.weights)
        description[f"the list of lengths of {path}.datasets"] = [len(source) for source in mixture.datasets]
    return description


def _summary(numbers: Any) -> str | None:
    return None if numbers is None else f"{len(numbers)} numbers with the checksum {zlib.crc32(numbers.data):08x}"


def _ramp(samples: Any, size: int) -> str:
    answers = []
    with suppress(Exception):  # a faulty function is reported later, when the run's length is worked out
        for step in range(_STEPS_OF_A_RAMP):
            answers.append(min(int(samples(step)), size + 1))
    return f"a function whose first answers have the checksum {zlib.crc32(str(answers).encode()):08x}"


def _mixtures(dataset: Any, path: str) -> Iterator[tuple[str, Mixture]]:
    if isinstance(dataset, Mixture):
        yield path, dataset
    if isinstance(dataset, Subset):
        yield from _mixtures(dataset.dataset, f"{path}.dataset")
    elif isinstance(dataset, Mixture | ConcatDataset | StackDataset):
        parts = dataset.datasets
        for key, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
            yield from _mixtures(part, f"{path}.datasets[{key!r}]")
