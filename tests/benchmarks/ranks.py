"""Two ranks: the step against hand-written DDP, and peak memory. This file is also what the ranks run."""

import contextlib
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
from tests.benchmarks.timing import Clock, Row, interleave, milliseconds, ratios
from tests.distributed.harness import torchrun
from tests.support import assert_same


def on_two_ranks(*arguments):
    result = torchrun("-m", __name__, *arguments, timeout=900)
    assert result.returncode == 0, result.stdout
    return json.loads(Path("result.json").read_text())


def two_ranks(device):
    seconds = on_two_ranks("time_steps", device)
    note = f"DDP: {milliseconds([4 * each for each in seconds['ddp']])}"
    yield Row("2 ranks, Accumulate(4) / DDP with no_sync", ratios(seconds, "ours", "ddp"), "<= 1.03", note)


def rank_memory(device):
    for strategy in ("GradientSync", "Shard"):
        with patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"):  # so that freed tensors leave the process
            peaks = on_two_ranks("measure_memory", device, strategy)
        for when, peak in peaks.items():
            yield Row(f"Peak MB on rank 0 of 2, {strategy}, {when}", [peak], "", "201 MB of weights, AdamW")


def mlp(width, layers):
    torch.manual_seed(0)
    return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(width, width), nn.ReLU())))


def time_steps(device):
    join(device, timedelta(minutes=5))
    torch.manual_seed(launch().rank)
    batches, loss_fn, models = [tuple(torch.randn(2, 128, 512, device=device)) for _ in range(8)], nn.MSELoss(), {}

    def by_hand(model, optimizer, data):
        ddp = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        for index, (inputs, targets) in enumerate(data, 1):
            with ddp.no_sync() if index % 4 else contextlib.nullcontext():
                (loss_fn(ddp(inputs), targets) / 4).backward()
            if index % 4 == 0:
                optimizer.step()
                optimizer.zero_grad()

    def ours(model, optimizer, data):
        Engine(TrainStep(model, optimizer, loss_fn)).attach(GradientSync(), Accumulate(4)).run(data)

    def side(train):
        model, data = mlp(512, 3).to(device), Clock(batches, 160, device, warmup=15)
        train(model, torch.optim.AdamW(model.parameters()), data)
        models[train] = model
        return data.seconds

    seconds = interleave({"ddp": lambda: side(by_hand), "ours": lambda: side(ours)}, 21)
    assert_same(models[ours], models[by_hand])
    return seconds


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
