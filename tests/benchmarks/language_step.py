"""The language example's step, with all its handlers."""

import contextlib
import io
import math
import tempfile
from pathlib import Path

import language_model as example
import torch
from torch import nn

from camshaft import Engine, TrainStep
from tests.benchmarks.timing import Clock, Row, interleave, milliseconds, ratios
from tests.support import assert_same


def language_step(device, steps=240, rounds=7):
    """It ends before the first validation and save are due, which a bare loop would not do either."""
    torch.set_num_threads(1)
    tokens = torch.randint(65, (20_000,))
    batches = [(rows[:, :-1].clone(), rows[:, 1:].clone()) for rows in tokens[: 20 * 12 * 65].view(20, 12, 65)]
    models = {}

    def bare(model, optimizer, data):
        warmup = steps // 10
        for step, (inputs, targets) in enumerate(data, 1):
            cosine = 1e-4 + 9e-4 * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
            for group in optimizer.param_groups:
                group["lr"] = 1e-3 * step / warmup if step <= warmup else cosine
            optimizer.zero_grad()
            example.token_loss(model(inputs.to(device)), targets.to(device)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    def ours(model, optimizer, data):
        with (
            tempfile.TemporaryDirectory() as out,
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            handlers = example.make_handlers(tokens[:200], steps, Path(out), device)
            Engine(TrainStep(model, optimizer, example.token_loss)).attach(*handlers).run(data)

    def side(train):
        torch.manual_seed(0)
        model, data = example.Transformer(65).to(device), Clock(batches, steps, device, warmup=10)
        train(model, example.make_optimizer(model), data)
        models[train] = model
        return data.seconds

    seconds = interleave({"bare": lambda: side(bare), "ours": lambda: side(ours)}, rounds)
    assert_same(models[ours], models[bare], 1e-3)
    yield Row(
        "Language example / bare loop",
        ratios(seconds, "ours", "bare"),
        "<= 1.02",
        f"bare: {milliseconds(seconds['bare'])}",
    )
