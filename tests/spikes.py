"""A small noisy regression, and ways to ruin it."""

import torch
from torch import nn

from camshaft import Engine, Events, Every, TrainStep
from camshaft.handlers import EventBus, Rollback
from camshaft.kit import local_part
from tests.support import Recorder


def batches(n, size=64, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(n, size, 4, generator=generator, dtype=dtype)
    targets = inputs.sum(2, keepdim=True) / 4 + torch.randn(n, size, 1, generator=generator, dtype=dtype)
    return list(zip(inputs, targets, strict=True))


def network(*middle, dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 1)).to(dtype)


def quick_rollback(**options):
    """It reads every 2 windows, sees a spike after 4, and trusts a copy after 8."""
    return Rollback(Every(steps=10), patience=4, **options)


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


def build(*handlers, model=None, optimizer=adam, kind=Engine):
    model, sink = model or network(), Recorder()
    engine = kind(TrainStep(model, optimizer(model.parameters()), nn.MSELoss()))
    for handler in (*handlers, EventBus(sink)):
        handler.attach(engine)
    return engine, model, sink


def blow_up(engine, model, *steps, by=30.0):
    """After these steps' updates, `by` is added to every trained weight."""

    def ruin():
        if engine.state.step in steps:
            for parameter in model.parameters():
                if parameter.requires_grad:
                    local_part(parameter).data.add_(by)

    engine.add_event_handler(Events.OPTIMIZER_STEPPED, ruin)


def rollbacks(sink):
    """From which step, and to which."""
    return [(each.step, each.values["to_step"]) for each in sink.of("incident") if each.values["kind"] == "rollback"]
