"""Ratios from interleaved runs."""

import contextlib
import statistics
import time
from typing import NamedTuple

import psutil
import torch


class Row(NamedTuple):
    work: str
    values: list[float]
    target: str = ""
    note: str = ""

    def __str__(self):
        quartiles = statistics.quantiles(self.values, method="inclusive") if len(self.values) > 1 else None
        spread = f"{quartiles[0]:.4g} to {quartiles[2]:.4g}" if quartiles else ""
        return f"| {self.work} | {statistics.median(self.values):.4g} | {spread} | {self.target} | {self.note} |"


def now(device):
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def interleave(sides, rounds):
    """Each round runs every side once, and every other round in reverse. A side returns its own seconds."""
    seconds = {name: [] for name in sides}
    for index in range(rounds):
        for name in list(sides)[:: -1 if index % 2 else 1]:
            seconds[name].append(sides[name]())
    return seconds


def ratios(seconds, side, baseline):
    return [one / other for one, other in zip(seconds[side], seconds[baseline], strict=True)]


class Alternating:
    """Data that times whoever iterates it, and between blocks times `baseline` on the same batches.

    A shared machine's speed drifts by far more than the costs of interest, so the two sides must be
    close in time. Child processes, such as MLflow's sender, are paused while the baseline runs.
    """

    def __init__(self, batches, baseline, device, *, block, blocks):
        self.batches, self.baseline, self.device, self.block, self.blocks = batches, baseline, device, block, blocks
        self.own, self.base = [], []

    def __len__(self):
        return self.block * self.blocks

    def __iter__(self):
        for first in range(0, len(self), self.block):
            batches = [self.batches[index % len(self.batches)] for index in range(first, first + self.block)]
            with _children_paused():
                started = now(self.device)
                for batch in batches:
                    self.baseline(batch)
                self.base.append(now(self.device) - started)
            started = now(self.device)
            yield from batches
            self.own.append(now(self.device) - started)

    def ratios(self):
        """Without the first block, which warms up, and the last, which may hold the run's end."""
        return [own / base for own, base in zip(self.own[1 : self.blocks - 1], self.base[1:], strict=False)]

    def note(self, batches_a_step=1):
        return f"baseline {milliseconds([seconds / self.block * batches_a_step for seconds in self.base])}"


@contextlib.contextmanager
def _children_paused():
    children = psutil.Process().children()
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.suspend()
    try:
        yield
    finally:
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.resume()


def milliseconds(seconds):
    return f"{statistics.median(seconds) * 1e3:.3g} ms"
