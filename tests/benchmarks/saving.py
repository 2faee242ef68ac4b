"""What a checkpoint costs, and what a resume does."""

import contextlib
import io
import statistics
import tempfile
import threading

import torch
from torch import nn

from camshaft import Engine, Events, Every, Loader, TrainStep
from camshaft.handlers import Checkpoint
from tests.benchmarks.resident import peak_megabytes, reset_peak
from tests.benchmarks.timing import Row, interleave, milliseconds, now, ratios
from tests.support import gradients, mean_loss, weight_engine


def heavy_engine(device, tensors, elements, checkpoint):
    model = nn.ParameterList(
        nn.Parameter(torch.rand(elements, device=device), requires_grad=False) for _ in range(tensors)
    )
    model.append(nn.Parameter(torch.zeros(1, device=device)))
    step = TrainStep(model, torch.optim.SGD([model[-1]]), mean_loss, forward=lambda model, batch: (model[-1], batch[1]))
    return Engine(step).attach(checkpoint), model


def wait_for_writes():
    for thread in threading.enumerate():
        if thread.name == "camshaft-save":
            thread.join()


def save_stall(device, rounds=5):
    torch.set_num_threads(1)
    engine, model = heavy_engine(device, 125, 10**6, Checkpoint("stall", Every(steps=1), keep_last=1))
    marks, ours, theirs = [], [], []
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: marks.append(now(device)))

    @engine.on(Events.GET_BATCH_STARTED(after=0))
    def compare():
        ours.append(now(device) - marks[-1])
        wait_for_writes()
        started = now(device)
        torch.save(model.state_dict(), "plain.pt")
        theirs.append(now(device) - started)

    before = reset_peak()
    engine.run([gradients(1)] * (rounds + 2))
    seconds = {"ours": ours[1:], "theirs": theirs[1:]}
    yield Row(
        "Held up by a 500 MB checkpoint / torch.save",
        ratios(seconds, "ours", "theirs"),
        "<= 0.3",
        f"torch.save: {milliseconds(theirs)}",
    )
    yield Row("Extra memory in those saves / the 500 MB", [(peak_megabytes() - before) / 500], "one copy")


def save_growth(device):
    def seconds_a_save(tensors, kept):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            checkpoint, seconds = Checkpoint(folder, Every(steps=1), keep_last=kept), []
            engine, _ = heavy_engine(device, tensors, 10_000, checkpoint)

            @engine.on(Events.ITERATION_COMPLETED(after=kept))
            def save():
                wait_for_writes()
                started = now(device)
                checkpoint.save()
                seconds.append(now(device) - started)

            engine.run([gradients(1)] * (kept + 9))
        return statistics.median(seconds)

    sides = {"base": (100, 20), "tensors": (1000, 20), "kept": (100, 200)}
    seconds = interleave({name: lambda sizes=sizes: seconds_a_save(*sizes) for name, sizes in sides.items()}, 3)
    yield Row("A whole save with 10 times the tensors and bytes", ratios(seconds, "tensors", "base"), "<= 10")
    yield Row("A whole save with 10 times the kept checkpoints", ratios(seconds, "kept", "base"), "about 1")


def loader_resume(device):
    data = torch.utils.data.TensorDataset(torch.zeros(100_100), torch.zeros(100_100))
    for steps in (100, 100_000):
        weight_engine(Checkpoint(f"at_{steps}"))[0].run(Loader(data, 1, shuffle=True), max_steps=steps)

    class FirstBatch(Exception):
        pass

    def leave():
        raise FirstBatch(now(device))

    def resume(steps):
        engine, _ = weight_engine(Checkpoint(f"at_{steps}"))
        engine.add_event_handler(Events.ITERATION_STARTED, leave)
        started = now(device)
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                engine.run(Loader(data, 1, shuffle=True))
        except FirstBatch as reached:
            assert engine.state.iteration == steps + 1
            return reached.args[0] - started

    seconds = interleave({"early": lambda: resume(100), "late": lambda: resume(100_000)}, 21)
    yield Row(
        "Resuming a Loader at batch 100,000 / at 100",
        ratios(seconds, "late", "early"),
        "<= 1.5",
        f"at 100: {milliseconds(seconds['early'])}",
    )
