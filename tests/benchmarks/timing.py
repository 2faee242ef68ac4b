"""Ratios from interleaved runs."""

import statistics
import time
from typing import NamedTuple

import torch


class Row(NamedTuple):
    work: str
    values: list[float]
    target: str = ""
    note: str = ""

    def __str__(self):
        spread = f"{min(self.values):.3g} to {max(self.values):.3g}" if len(self.values) > 1 else ""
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


class Clock:
    """Data that times whoever iterates it, from batch `warmup` to the last, so every trainer is timed alike."""

    def __init__(self, batches, steps, device, warmup):
        self.batches, self.steps, self.device, self.warmup = batches, steps, device, warmup

    def __len__(self):
        return self.steps

    def __iter__(self):
        for index in range(self.steps):
            if index == self.warmup:
                self.started = now(self.device)
            if index == self.steps - 1:
                self.seconds = (now(self.device) - self.started) / (index - self.warmup)
            yield self.batches[index % len(self.batches)]


def milliseconds(seconds):
    return f"{statistics.median(seconds) * 1e3:.3g} ms"
