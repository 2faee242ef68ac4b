"""A small GAN, as an `Alternate` and as a plain loop. The noise is in the samples, so no split changes it."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from camshaft import Alternate, Engine, TrainStep
from tests.support import batched


def players(dtype=torch.float64, dropout=0.0):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        critic = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Dropout(dropout), nn.Linear(6, 1))
        generator = nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 3))
    return {"critic": critic.to(dtype), "generator": generator.to(dtype)}


def samples(n, dtype=torch.float64):
    drawn = torch.randn(n, 5, generator=torch.Generator().manual_seed(1)).to(dtype)
    return [(row[:3], row[3:]) for row in drawn]


def losses(models, penalty=0.0):
    """Neither detaches the other's model. `penalty` adds a gradient penalty, which needs a double backward pass."""

    def of_critic(batch):
        real, noise = batch
        real = real.detach().requires_grad_(bool(penalty))
        scores = models["critic"](real)
        loss = F.softplus(-scores).mean() + F.softplus(models["critic"](models["generator"](noise))).mean()
        if penalty:
            (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
            loss = loss + penalty * slope.square().sum(1).mean()
        return loss

    def of_generator(batch):
        return F.softplus(-models["critic"](models["generator"](batch[1]))).mean()

    return {"critic": of_critic, "generator": of_generator}


def optimizers(models):
    return {name: torch.optim.AdamW(model.parameters(), lr=0.05) for name, model in models.items()}


def gan(*handlers, turns=None, kind=Engine, penalty=0.0, **options):
    models = players(**options)
    own, loss_of = optimizers(models), losses(models, penalty)
    steps = {
        name: TrainStep(model, own[name], lambda loss, _: loss, forward=lambda _, batch, f=loss_of[name]: (f(batch), 0))
        for name, model in models.items()
    }
    engine = kind(Alternate(steps, turns))
    for handler in handlers:
        handler.attach(engine)
    return engine, nn.ModuleDict(models)


def plain_gan(data, size, order, *, epochs=1, clip=None, rate=None, decay=None, skip=(), penalty=0.0):
    """`clip` and `decay` are by name, and `rate(name, n)` gives the rate of a model's n-th update.

    Returns the models, their averages, and each update's name and loss.
    """
    models = players()
    own, loss_of, averages, history = optimizers(models), losses(models, penalty), copy.deepcopy(models), []
    for index, batch in enumerate(batched(data, size) * epochs):
        name = order[index % len(order)]
        if index in skip:
            continue
        n = 1 + sum(earlier == name for earlier, _ in history)
        own[name].param_groups[0]["lr"] = 0.05 if rate is None else rate(name, n)
        own[name].zero_grad()
        loss = loss_of[name](batch)
        loss.backward()
        if name in (clip or {}):
            nn.utils.clip_grad_norm_(models[name].parameters(), clip[name])
        own[name].step()
        history.append((name, loss.item()))
        kept = min(decay[name], (1 + n) / (10 + n)) if name in (decay or {}) else 0.0
        for average, weight in zip(averages[name].parameters(), models[name].parameters(), strict=True):
            average.data.lerp_(weight.data, 1 - kept)
    return nn.ModuleDict(models), nn.ModuleDict(averages), history
