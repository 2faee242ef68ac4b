"""What the checks of the promises share."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from ignite.engine import Engine as IgniteEngine
from torch import Tensor

from camshaft.handlers import Checkpoint, EventBus, Profile
from camshaft.kit import Run, launch, printable, run_of, seed_all

Build = Callable[[], tuple[IgniteEngine, Iterable[Any]]]


@dataclass(frozen=True)
class PromiseReport:
    promise: str
    largest_difference: float
    #: The first tensor that differs, in the model's own order, and the likely cause. None if all is well.
    first_tensor: str | None = None
    cause: str | None = None

    @property
    def ok(self) -> bool:
        return self.first_tensor is None

    def __str__(self) -> str:
        lines = [
            f"{self.promise}: {'holds' if self.ok else 'FAILS'}",
            f"largest difference: {self.largest_difference:.3g}",
        ]
        return printable(
            "\n  ".join(lines if self.ok else [*lines, f"first in: {self.first_tensor}", f"likely cause: {self.cause}"])
        )


class Built(NamedTuple):
    run: Run
    data: Any
    #: The user's own, which is no longer attached.
    checkpoint: Checkpoint | None


def built(build: Build) -> Built:
    """A fresh engine from a fixed seed, with nothing left on it that writes to the user's files or servers."""
    if launch().world_size > 1:
        raise RuntimeError("The checks run in one process. Start them with python, not torchrun.")
    seed_all(0)
    made = build()
    if not isinstance(made, tuple) or len(made) != 2 or not isinstance(made[0], IgniteEngine):
        raise TypeError("build() must make a new model and engine each time, and return (engine, data).")
    run = run_of(made[0])
    if run.id or not run.state.optimizers:
        raise ValueError("build() must return a new engine that trains: one with a TrainStep, or an adopted one.")
    checkpoint = next((each for each in run.handlers if isinstance(each, Checkpoint)), None)
    for handler in [each for each in run.handlers if isinstance(each, Checkpoint | EventBus | Profile)]:
        run.detach(handler)
    return Built(run, made[1], checkpoint)


def difference(one: Tensor, other: Tensor) -> float:
    if not one.numel():
        return 0.0
    wide = torch.complex128 if one.is_complex() else torch.float64
    gaps = (one.to(wide) - other.to(wide)).abs().nan_to_num(math.inf, math.inf)
    return float(gaps.masked_fill((one == other) | (one.isnan() & other.isnan()), 0).max())
