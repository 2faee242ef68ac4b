"""Find what would break on a GPU while working on a laptop, fix it, and train anywhere.

    python examples/device_agnostic.py [--steps N]

The task is to forecast sensor readings. The first draft runs on a CPU and has five faults that
only a GPU would show; `check_devices` finds them all in one pass.

Why collation stays on the CPU: `collate` runs in the DataLoader's worker processes, where a forked
process cannot use CUDA, and its normaliser is numpy, which cannot read a GPU's memory. Workers
also prepare the next batch while the GPU computes, and one copy of a stacked, pinned tensor costs
less than a copy for each sample. So `collate` names no device, and `ToDevice` moves its result.
"""

import argparse
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import DataLoader

from camshaft import Engine, TrainStep
from camshaft.checks import check_devices, locate_tensors
from camshaft.handlers import ToDevice

PAST, FUTURE, WIDTH = 48, 12, 32

Array = NDArray[np.float32]
Batch = dict[str, Any]


@dataclass
class Sample:
    sensor: str
    start: int
    readings: Array


def make_samples(count: int, seed: int) -> list[Sample]:
    """Daily cycles, from sensors whose level and amplitude differ."""
    rng = np.random.default_rng(seed)
    samples = []
    for _ in range(count):
        sensor, start = int(rng.integers(1, 9)), int(rng.integers(1000))
        cycle = np.sin(2 * math.pi * (start + np.arange(PAST + FUTURE)) / 24)
        readings = 10 * sensor + sensor / 2 * (cycle + 0.1 * rng.standard_normal(len(cycle)))
        samples.append(Sample(f"sensor-{sensor}", start, readings.astype(np.float32)))
    return samples


class Normaliser:
    """Scales each row by its own mean and deviation. Plain numpy, as such code often is."""

    def __init__(self, rows: Array) -> None:
        self.mean = rows.mean(axis=1, keepdims=True)
        self.std = rows.std(axis=1, keepdims=True)

    def __call__(self, rows: Array) -> Array:
        return (rows - self.mean) / self.std


# The first draft.


def draft_collate(samples: list[Sample]) -> Batch:
    readings = np.stack([sample.readings for sample in samples])
    normaliser = Normaliser(readings[:, :PAST])
    return {
        "past": torch.from_numpy(normaliser(readings[:, :PAST])),
        "future": torch.from_numpy(readings[:, PAST:]),
        "normaliser": normaliser,
        "meta": [{"sensor": sample.sensor, "start": sample.start} for sample in samples],
    }


class Draft(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.recency = torch.linspace(0.5, 1, PAST)
        self.gru = nn.GRU(1, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, FUTURE)

    def forward(self, batch: Batch) -> Tensor:
        past = torch.from_numpy(np.clip(batch["past"].numpy(), -3, 3)).to(batch["past"])
        past = past * self.recency
        _, state = self.gru(past[..., None], torch.zeros(1, len(past), WIDTH))
        forecast: Tensor = self.head(state[0]) * torch.from_numpy(batch["normaliser"].std)
        return forecast + torch.from_numpy(batch["normaliser"].mean)


# The same, fixed.


def collate(samples: list[Sample]) -> Batch:
    readings = np.stack([sample.readings for sample in samples])
    normaliser = Normaliser(readings[:, :PAST])
    return {
        # Fix 1: numpy's work is done here, before the batch moves.
        "past": torch.from_numpy(np.clip(normaliser(readings[:, :PAST]), -3, 3)),
        "future": torch.from_numpy(readings[:, PAST:]),
        # Fixes 4 and 5: what the model needs is a tensor in the dict, where ToDevice finds it.
        "mean": torch.from_numpy(normaliser.mean),
        "std": torch.from_numpy(normaliser.std),
        # Strings and numbers pass through ToDevice as they are.
        "meta": [{"sensor": sample.sensor, "start": sample.start} for sample in samples],
    }


class Forecaster(nn.Module):
    recency: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("recency", torch.linspace(0.5, 1, PAST))  # Fix 2: buffers move.
        self.gru = nn.GRU(1, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, FUTURE)

    def forward(self, batch: Batch) -> Tensor:
        past = batch["past"] * self.recency
        # Fix 3: a new tensor takes its device from one that is already there.
        _, state = self.gru(past[..., None], past.new_zeros(1, len(past), WIDTH))
        forecast: Tensor = self.head(state[0]) * batch["std"] + batch["mean"]
        return forecast


def forward(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    return model(batch), batch["future"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=150, help="updates to train for")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    samples, loss_fn = make_samples(1024, seed=0), nn.L1Loss()

    print("The first draft runs on this CPU. On a GPU:\n")
    print(check_devices(Draft(), draft_collate(samples[:4]), forward=forward, loss_fn=loss_fn))

    model, batch = Forecaster(), collate(samples[:4])
    print("\nAfter the fixes:\n")
    print(check_devices(model, batch, forward=forward, loss_fn=loss_fn))
    print(f"\n{locate_tensors(model, batch)}")

    engine = Engine(TrainStep(model, torch.optim.AdamW(model.parameters(), 1e-2), loss_fn, forward=forward))
    engine.attach(ToDevice("auto"))
    loader = DataLoader(samples, batch_size=32, shuffle=True, collate_fn=collate)
    state = engine.run(loader, max_steps=args.steps)
    error = float(state.output["loss"])
    print(f"\nTrained on {model.recency.device} for {state.step} steps. Mean absolute error: {error:.3f}")


if __name__ == "__main__":
    main()
