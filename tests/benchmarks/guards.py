"""What GuardNonFinite and GradientStats cost while nothing is wrong.

The baseline is a step of about 20 ms of the same engine, with clipping and AdamW, without the handler. Two runs
differ by more than 1% for no reason, so one run has the handler's listeners on in some steps and off in others.
"""

import functools
import statistics
import time

import language_model as example
import torch
from torch import nn

from camshaft import Engine, Events, Every, Handler, Loader, Phase, TrainStep, on
from camshaft.handlers import ClipGradients, GradientStats, GuardNonFinite, ToDevice
from tests.benchmarks.timing import Row, milliseconds, now


def transformer():
    layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
    model = nn.Sequential(nn.Embedding(65, 64), nn.TransformerEncoder(layer, 2), nn.Linear(64, 65))
    return model, example.token_loss, lambda n: (torch.randint(65, (n, 64)), torch.randint(65, (n, 64)))


def convolutions():
    blocks = [(nn.Conv2d(inputs, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for inputs in (3, 32, 32)]
    model = nn.Sequential(*sum(blocks, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    return model, nn.CrossEntropyLoss(), lambda n: (torch.randn(n, 3, 32, 32), torch.randint(10, (n,)))


def language_example():
    return example.Transformer(65), example.token_loss, transformer()[2]


class NormAlone(Handler):
    """The part of the guard that notices a failure. The rest is what it takes to find the cause."""

    @on(Events.GRADIENTS_READY, phase=Phase.GUARD)
    def check(self, engine):
        assert engine.state.window.gradient_norm().isfinite()


def switched(kind, *options):
    """Return a handler whose listeners of a step do nothing unless `is_on` is set."""

    def switch(method):
        return functools.wraps(method)(lambda self, *args: method(self, *args) if self.is_on else None)

    listeners = {name: switch(each) for name, each in vars(kind).items() if hasattr(each, "camshaft_events")}
    listeners.pop("_start", None)  # it runs before the first step, when all are off
    return type(kind.__name__, (kind,), {**listeners, "is_on": False})(*options)


def guard_cost(device, rounds=200):
    torch.set_num_threads(1)
    for build in (transformer, convolutions, language_example):
        size = batch_size_for(build, device, seconds=0.02)
        idle, due = (switched(GradientStats, Every(steps=steps)) for steps in (10**9, 1))
        idle.claims, idle.name = (), "GradientStats, idle"  # so that there can be two, both before the guard
        clipped = None, switched(GuardNonFinite), idle, due
        unclipped = None, switched(GuardNonFinite), switched(NormAlone)
        none, guard, idle, due = in_turns(build, device, size, rounds, clipped, ClipGradients(1.0))
        bare, bare_guard, norm = in_turns(build, device, size, rounds, unclipped)
        stats = [0.99 * one + 0.01 * other for one, other in zip(idle, due, strict=True)]
        weights = sum(each.numel() for each in build()[0].parameters())
        for work, side, baseline, target in (
            ("GuardNonFinite / no guard", guard, none, "<= 1.01"),
            ("With no clipping: GuardNonFinite / no guard", bare_guard, bare, "<= 1.01"),
            ("With no clipping: GuardNonFinite / its check of the norm alone", bare_guard, norm, "<= 1.01"),
            ("GradientStats every 100 steps / none", stats, none, "<= 1.01"),
            ("A step that GradientStats measures / one without", due, none, ""),
        ):
            ratios = [one / other for one, other in zip(side, baseline, strict=True)]
            medians = [statistics.median(ratios[at : at + 40]) for at in range(0, rounds, 40)]
            note = f"{weights:,} weights, baseline {milliseconds(baseline)}"
            yield Row(f"{work}, {build.__name__.replace('_', ' ')}", medians, target, note)


def in_turns(build, device, size, rounds, handlers, *always):
    """Return the times of each handler's steps. Each round has another order, since a step may slow the next one."""
    turns = [handlers[index] for _ in range(rounds) for index in torch.randperm(len(handlers)).tolist()]
    seconds = timed_steps(build, device, size, turns, *always)
    return [[t for t, turn in zip(seconds, turns, strict=True) if turn is each] for each in handlers]


def batch_size_for(build, device, seconds):
    size = 4
    for _ in range(3):
        size = max(round(size * seconds / statistics.median(timed_steps(build, device, size, [None] * 9))), 1)
    return size


def timed_steps(build, device, size, turns, *always):
    """Each step has the one handler that `turns` gives it."""
    torch.manual_seed(0)
    (model, loss_fn, samples), seconds, handlers = build(), [], set(turns) - {None}
    engine = Engine(TrainStep(model, torch.optim.AdamW(model.parameters(), 1e-4), loss_fn))
    engine.attach(ToDevice(device), *always, *handlers)
    # On a CPU, the time that other programs take does not count.
    clock = time.thread_time if torch.device(device).type == "cpu" else lambda: now(device)

    @engine.on(Events.GET_BATCH_COMPLETED)
    def begin():
        for handler in handlers:
            handler.is_on = handler is turns[len(seconds)]
        seconds.append(clock())

    @engine.on(Events.ITERATION_COMPLETED)
    def end():
        seconds[-1] = clock() - seconds[-1]

    engine.run(Loader(torch.utils.data.TensorDataset(*samples(size * 20)), size, shuffle=True), max_steps=len(turns))
    return seconds
