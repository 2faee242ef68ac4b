"""Two ranks: the step against hand-written DDP, and peak memory. This file is also what the ranks run."""

import contextlib
import itertools
import json
import os
import sys
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn

from camshaft import Engine, Events, Every, TrainStep
from camshaft.distributed.devices import resolve_device
from camshaft.distributed.launch import join, launch
from camshaft.handlers import Accumulate, Checkpoint, GradientSync, Shard, ToDevice
from tests.benchmarks.resident import peak_megabytes, reset_peak
from tests.benchmarks.timing import Alternating, Row
from tests.distributed.harness import torchrun
from tests.support import assert_same


def on_two_ranks(*arguments):
    result = torchrun("-m", __name__, *arguments, timeout=900)
    assert result.returncode == 0, result.stdout
    return json.loads(Path("result.json").read_text())


def two_ranks(device):
    for work, accumulated in (("2 ranks / DDP", 1), ("2 ranks, Accumulate(4) / DDP with no_sync", 4)):
        ratios, note = on_two_ranks("time_steps", device, accumulated)
        yield Row(work, ratios, "<= 1.03", note)


def rank_memory(device):
    for strategy in ("GradientSync", "Shard"):
        with patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"):  # so that freed tensors leave the process
            peaks = on_two_ranks("measure_memory", device, strategy)
        for when, peak in peaks.items():
            yield Row(f"Peak MB on rank 0 of 2, {strategy}, {when}", [peak], "", "201 MB of weights, AdamW")


def mlp(width, layers):
    torch.manual_seed(0)
    return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.ReLU())))


def time_steps(device, accumulated):
    accumulated = int(accumulated)
    join(device, timedelta(minutes=5))
    model, plain, loss_fn, counter = mlp(512, 3).to(device), mlp(512, 3).to(device), nn.MSELoss(), itertools.count(1)
    ddp = nn.parallel.DistributedDataParallel(plain, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(plain.parameters())

    def by_hand(batch):
        closes = next(counter) % accumulated == 0
        with contextlib.nullcontext() if closes else ddp.no_sync():
            loss = loss_fn(ddp(batch[0]), batch[1])
            (loss / accumulated if accumulated > 1 else loss).backward()
        if closes:
            optimizer.step()
            optimizer.zero_grad()

    torch.manual_seed(launch().rank)
    batches = [tuple(torch.randn(2, 128, 512, device=device)) for _ in range(8)]
    data = Alternating(batches, by_hand, device, block=20, blocks=120)
    engine = Engine(TrainStep(model, torch.optim.AdamW(model.parameters()), loss_fn))
    engine.attach(GradientSync(), Accumulate(accumulated)).run(data)
    assert_same(model, plain)
    return data.ratios(), data.note(accumulated)


def measure_memory(device, strategy):
    """Host memory above that before the model was built; on CUDA, the device's."""
    before, peaks = reset_peak(device), {}
    model = mlp(2048, 12)
    checkpoint = Checkpoint(f"memory_{strategy}", Every(steps=99))
    engine = Engine(TrainStep(model, torch.optim.AdamW(model.parameters()), nn.MSELoss()))
    engine.attach(ToDevice(device), Shard(nn.Linear) if strategy == "Shard" else GradientSync(), checkpoint)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: reset_peak(device))
    engine.add_event_handler(
        Events.ITERATION_COMPLETED(once=4), lambda: peaks.update(training=peak_megabytes(device) - before)
    )
    engine.run([tuple(torch.randn(2, 8 + launch().rank, 2048))], max_steps=4)
    return {**peaks, "saving": peak_megabytes(device) - before}


if __name__ == "__main__":
    torch.set_num_threads(1)
    result = globals()[sys.argv[1]](resolve_device(sys.argv[2]), *sys.argv[3:])
    if launch().rank == 0:
        Path("result.json").write_text(json.dumps(result))
