"""The language example's step, with all its handlers."""

import contextlib
import copy
import io
import itertools
import math
from pathlib import Path

import language_model as example
import torch
from torch import nn

from camshaft import Engine, TrainStep
from tests.benchmarks.timing import Alternating, Row
from tests.support import assert_same


def language_step(device, rounds=3, steps=240):
    """A block has one report. A round ends before the first validation and save, which a bare loop has not."""
    torch.set_num_threads(1)
    tokens, ratios = torch.randint(65, (20_000,)), []
    batches = [(rows[:, :-1].clone(), rows[:, 1:].clone()) for rows in tokens[: 20 * 12 * 65].view(20, 12, 65)]
    for index in range(rounds):
        model = example.Transformer(65).to(device)
        plain = copy.deepcopy(model)
        data = Alternating(batches, bare_steps(plain, device, steps), device, block=10, blocks=steps // 10)
        engine = Engine(TrainStep(model, example.make_optimizer(model), example.token_loss))
        with contextlib.redirect_stdout(io.StringIO()):
            engine.attach(*example.make_handlers(tokens[:200], steps, Path(f"run_{index}"), device)).run(data)
        assert_same(model, plain, 1e-3)
        ratios += data.ratios()
    yield Row("Language example / bare loop", ratios, "<= 1.02", data.note())


def bare_steps(model, device, steps):
    optimizer, counter, warmup = example.make_optimizer(model), itertools.count(1), steps // 10

    def train(batch):
        step = next(counter)
        cosine = 1e-4 + 9e-4 * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 * step / warmup if step <= warmup else cosine
        optimizer.zero_grad()
        example.token_loss(model(batch[0].to(device)), batch[1].to(device)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return train
