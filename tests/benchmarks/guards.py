"""What GuardNonFinite and GradientStats cost while nothing is wrong. This file is also what the ranks run.

The baseline is a step of about 20 ms of the same engine, with AdamW, without the handler. Two runs differ by more
than 1% for no reason, so one run has the handler's listeners in some steps and not in others.
"""

import json
import random
import statistics
import sys
import time
from pathlib import Path

import language_model as example
import torch
from torch import nn

from camshaft import Engine, Events, Every, Handler, Loader, Phase, State, TrainStep, on
from camshaft.compat.ignite_internals import entries_by_event
from camshaft.distributed.launch import launch
from camshaft.handlers import ClipGradients, GradientStats, GradientSync, GuardNonFinite, Shard, ToDevice
from camshaft.kit import copy_from_first_rank
from tests.benchmarks.timing import Row, milliseconds, now
from tests.distributed.harness import torchrun

TARGET, ROUNDS, GROUP = "<= 1.01", 600, 100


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


class ReadGradients(Handler):
    """The least that a guard can do. A sum is the quickest of torch's operations that only read a tensor."""

    @on(Events.GRADIENTS_READY, phase=Phase.GUARD)
    def read(self, engine):
        for gradient in engine.state.window.gradients():
            gradient.sum()


MODELS = {"transformer": transformer, "convolutions": convolutions, "language example": language_example}


def guard_cost(device):
    torch.set_num_threads(1)
    for name, build in MODELS.items():
        none, guard = in_turns(build, device, [GuardNonFinite()], lambda: [ClipGradients(1.0)])
        yield row(f"GuardNonFinite / none, {name}, with clipping", guard, none, build)
        none, guard, read = in_turns(build, device, [GuardNonFinite(), ReadGradients()], list)
        yield row(f"GuardNonFinite / none, {name}, no clipping", guard, none, build)
        yield row(f"Only summing each gradient / none, {name}", read, none, build, target="")
    none, idle = in_turns(transformer, device, [Handler()], list)
    yield row("The method's noise: a handler with no listeners / none", idle, none, transformer, target="")


def guard_on_ranks(device):
    result = torchrun("-m", __name__, device, timeout=1800)
    assert result.returncode == 0, result.stdout
    yield from (Row(*each) for each in json.loads(Path("result.json").read_text()))


def rows_of_a_rank(device):
    for sync in (GradientSync, Shard):
        for name, more in (("with clipping", lambda: [ClipGradients(1.0)]), ("no clipping", list)):
            none, guard = in_turns(transformer, device, [GuardNonFinite()], lambda s=sync, m=more: [s(), *m()])
            yield row(f"GuardNonFinite / none, 2 ranks, {sync.__name__}, {name}", guard, none, transformer)
    none, idle = in_turns(transformer, device, [Handler()], lambda: [GradientSync()])
    yield row("The method's noise on 2 ranks: a handler with no listeners / none", idle, none, transformer, target="")


def gradient_stats_cost(device):
    torch.set_num_threads(1)
    for name, build in MODELS.items():
        handlers = [GradientStats(Every(steps=steps)) for steps in (10**9, 1)]
        handlers[0].claims, handlers[0].name = (), "GradientStats, idle"  # so that there can be two
        none, idle, due = in_turns(build, device, handlers, lambda: [ClipGradients(1.0)])
        # A median would leave out the one step in a hundred.
        extra = (statistics.median(due) - statistics.median(idle)) / 100
        yield row(f"GradientStats every 100 steps / none, {name}", [each + extra for each in idle], none, build)
        yield row(f"A step that GradientStats measures / one without, {name}", due, none, build, target="")


def row(work, side, baseline, build, target=TARGET):
    ratios = [one / other for one, other in zip(side, baseline, strict=True)]
    medians = [statistics.median(ratios[at : at + GROUP]) for at in range(0, len(ratios), GROUP)]
    weights = sum(each.numel() for each in build()[0].parameters())
    added = statistics.median(one - other for one, other in zip(side, baseline, strict=True))
    return Row(work, medians, target, f"{weights:,} weights, {added * 1e3:+.2f} ms on {milliseconds(baseline)}")


def in_turns(build, device, handlers, make_others):
    """Return the times of the steps with none of `handlers`, and then of those with each.

    Each round has another order, since a step may slow the next one.
    """
    sides, order = [None, *handlers], random.Random(0)
    turns = [side for _ in range(ROUNDS) for side in order.sample(sides, len(sides))]
    seconds = timed_steps(build, device, batch_size_for(build, device, make_others), turns, make_others())
    return [[t for t, turn in zip(seconds, turns, strict=True) if turn is side] for side in sides]


def batch_size_for(build, device, make_others):
    """Return the size whose step is closest to 20 ms, on the first rank."""
    tried, size = {}, 4
    for _ in range(5):
        seconds = statistics.median(timed_steps(build, device, size, [None] * 40, make_others()))
        tried[size] = seconds = from_first_rank(seconds)
        size = max(round(size * 0.02 / seconds), 1)
    return min(tried, key=lambda size: abs(tried[size] - 0.02))


def from_first_rank(seconds):
    value = torch.tensor(seconds)
    copy_from_first_rank(State().layout, [value])
    return value.item()


def timed_steps(build, device, size, turns, others):
    """Each step has the listeners of `others`, and of the one handler that `turns` gives it."""
    torch.manual_seed(0)
    (model, loss_fn, samples), seconds, handlers = build(), [], [each for each in dict.fromkeys(turns) if each]
    engine = Engine(TrainStep(model, torch.optim.AdamW(model.parameters(), 1e-4), loss_fn))
    engine.attach(ToDevice(device), *others, *handlers)
    # In one process on a CPU, the time that other programs take does not count.
    clock = time.thread_time if device == "cpu" and launch().world_size == 1 else lambda: now(device)

    @engine.on(Events.GET_BATCH_COMPLETED)
    def begin():
        entries.update(entries_with[turns[len(seconds)]])
        seconds.append(clock())

    @engine.on(Events.ITERATION_COMPLETED)
    def end():
        seconds[-1] = clock() - seconds[-1]

    entries = entries_by_event(engine)
    entries_with = {kept: without(entries, set(handlers) - {kept}) for kept in (None, *handlers)}
    engine.run(Loader(torch.utils.data.TensorDataset(*samples(size * 20)), size, shuffle=True), max_steps=len(turns))
    return seconds


def without(entries, handlers):
    def is_kept(function):
        return not hasattr(function, "camshaft_mark") or function.camshaft_mark.listener.handler not in handlers

    return {event: [entry for entry in listed if is_kept(entry[0])] for event, listed in entries.items()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    rows = list(rows_of_a_rank(sys.argv[1]))
    if launch().rank == 0:
        Path("result.json").write_text(json.dumps(rows))
