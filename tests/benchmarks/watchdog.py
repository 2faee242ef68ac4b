"""What a Watchdog adds to a step while nothing is wrong. This file is also what the ranks run."""

import json
import statistics
import sys
from pathlib import Path

import torch
from torch import nn

from camshaft import Engine, Events, TrainStep
from camshaft.distributed.devices import resolve_device
from camshaft.distributed.launch import launch
from camshaft.handlers import ClipGradients, EventBus, GradientSync, GuardNonFinite, Throughput, Watchdog
from tests.benchmarks.ranks import mlp
from tests.benchmarks.timing import Row, interleave, milliseconds, now, ratios
from tests.distributed.harness import torchrun

ROUNDS = 30


def watchdog_cost(device):
    yield Row("A 20 ms step with Watchdog / without", *compare(device))
    seconds = both_sides(device, width=2, rows=1, steps=300)
    added = [(one - other) / 0.02 for one, other in zip(seconds["watched"], seconds["plain"], strict=True)]
    note = f"{statistics.median(added) * 2e4:.0f} us"
    yield Row("What Watchdog adds to a step with no work / 20 ms", added, "<= 0.01", note)
    result = torchrun("-m", __name__, device, timeout=900)
    assert result.returncode == 0, result.stdout
    yield Row("2 ranks, a 20 ms step with Watchdog / without", *json.loads(Path("result.json").read_text()))


def compare(device):
    seconds = both_sides(device, width=512, rows=256, steps=30)
    return ratios(seconds, "watched", "plain"), "<= 1.01", f"baseline {milliseconds(seconds['plain'])}"


def both_sides(device, width, rows, steps):
    """Seconds a step. The Watchdog ticks ten times as often as by default, so that short runs have ticks too."""
    model, batch = mlp(width, 3).to(device), tuple(torch.randn(2, rows, width, device=device))
    step = TrainStep(model, torch.optim.AdamW(model.parameters(), 1e-6), nn.MSELoss())

    def side(*more):
        engine, times = Engine(step), []
        engine.attach(GradientSync(), ClipGradients(1.0), GuardNonFinite(), Throughput(), EventBus(), *more)
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: times.append(now(device)))
        engine.run([batch] * (steps + 5))  # the first steps overlap with the start of the Watchdog's process
        return (times[-1] - times[-1 - steps]) / steps

    return interleave({"plain": side, "watched": lambda: side(Watchdog(5))}, ROUNDS)


if __name__ == "__main__":
    torch.set_num_threads(1)
    row = compare(resolve_device(sys.argv[1]))
    if launch().rank == 0:
        Path("result.json").write_text(json.dumps(row))
