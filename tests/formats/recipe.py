"""The program that wrote `plain_v1` and `sharded_v1` by stopping at step 4. It must keep working as it is."""

import os

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from camshaft import Engine, Every, Loader, TrainStep
from camshaft import handlers as h


def build(folder, *, sharded):
    """Five steps an epoch. The sharded run had two ranks, each with half of the batch."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(3, 3), nn.Dropout(0.0 if sharded else 0.2), nn.Linear(3, 3), nn.Linear(3, 1)
    ).double()
    model[2].weight = model[0].weight
    values = torch.arange(80, dtype=torch.float64).sin().view(20, 4)
    samples, optimizer = TensorDataset(values[:, :3], values[:, 3:]), torch.optim.AdamW(model.parameters(), lr=0.05)
    engine = Engine(TrainStep(model, optimizer, nn.MSELoss())).attach(
        h.Seed(0),
        h.Shard(nn.Linear),
        h.Accumulate(2),
        h.MixedPrecision("fp16", growth_interval=3),
        h.GuardNonFinite(1),
        h.EMA(0.5),
        h.Schedule(torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 6], 0.5)),
        h.Validate(Loader(samples, 10), Every(steps=2)),
        h.EarlyStopping("valid/loss", 9),
        h.Throughput(),
        h.EventBus(when=Every(steps=3)),
        h.Checkpoint(folder, Every(steps=2), keep_last=1, keep_last_models=2, score="valid/loss"),
    )
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    return engine, model, Loader(samples, 2 // ranks, shuffle=True) if sharded else DataLoader(samples, 2, shuffle=True)
