"""A run with every kind of state, for tests that interrupt it. As a script, it is a job to kill."""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.utils.data import DataLoader

from camshaft import Events, Every
from camshaft.handlers import (
    EMA,
    Accumulate,
    Checkpoint,
    ClipGradients,
    EarlyStopping,
    EventBus,
    GracefulStop,
    MixedPrecision,
    Schedule,
    Seed,
    Validate,
)
from camshaft.sinks import JsonlSink
from tests.support import Augmented, Recorder, batched, token_engine, token_samples, weights

SAMPLES = Augmented(token_samples(10, torch.float32))
EVERY_STEP = Every(steps=1)


def data(kind=DataLoader, workers=0, **options):
    return kind(SAMPLES, 2, shuffle=True, num_workers=workers, **options)


def build(folder, *extra, when=EVERY_STEP, **options):
    """Three steps an epoch, the last one short. The loss scale overflows now and then."""
    ema, sink = EMA(0.9), Recorder()
    engine, model = token_engine(dtype=torch.float32, dropout=0.2, optimizer=torch.optim.AdamW, lr=0.05)
    engine.attach(
        Seed(3),
        Accumulate(2),
        ClipGradients(0.5),
        MixedPrecision("fp16", init_scale=2**17, growth_interval=2),
        ema,
        Schedule(torch.optim.lr_scheduler.MultiStepLR(engine.state.optimizers[0], [2, 5], 0.5)),
        Validate(batched(SAMPLES.samples, 5), Every(steps=2)),
        EarlyStopping("valid/loss", 1000),
        EventBus(sink, when=Every(steps=3)),
        Checkpoint(folder, when, **options),
        *extra,
    )
    return engine, lambda: {**weights(model), **{f"ema.{k}": v for k, v in ema.state_dict()["averages"].items()}}, sink


def job(folder, epochs, workers=0, hold_at=None):
    bus = EventBus(JsonlSink(Path(folder) / "metrics.jsonl"), when=EVERY_STEP, name="log")
    engine, result, _ = build(folder, GracefulStop(), bus, keep_last=2)
    engine.add_event_handler(Events.STARTED, lambda: print("started", flush=True))
    if hold_at is not None:  # until the test has sent its signal
        engine.add_event_handler(Events.STEP_STARTED(once=hold_at), lambda: (print("holding", flush=True), input()))
    engine.run(data(workers=workers, prefetch_factor=1 if workers else None), max_epochs=epochs)
    save_file(result(), Path(folder) / "result.safetensors")


if __name__ == "__main__":
    job(sys.argv[1], *map(int, sys.argv[2:]))
