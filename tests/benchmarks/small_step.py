"""A small step, where a trainer's own cost shows most."""

import logging
import warnings
from functools import partial

import torch
from ignite.engine import Engine as StockEngine
from torch import nn

from camshaft import AutoTrainer, Engine, Events, Every, Handler, Loss, Phase, TrainStep, on
from camshaft.handlers import ClipGradients, EventBus
from camshaft.sinks import MLflowSink
from tests.benchmarks.timing import Alternating, Row, interleave, now
from tests.support import assert_same

LOSS = nn.MSELoss()


def setup(device, steps=256):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1)).to(device)
    batches = [(torch.randn(64, 64, device=device), torch.randn(64, 1, device=device)) for _ in range(256)]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0)
    return model, optimizer, [batches[index % 256] for index in range(steps)]


def one_step(model, optimizer, batch, foreach=None):
    optimizer.zero_grad()
    LOSS(model(batch[0]), batch[1]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=foreach)
    optimizer.step()


def bare(model, optimizer, data):
    for batch in data:
        one_step(model, optimizer, batch)


def tuned(model, _, data):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0, fused=True)
    for batch in data:
        one_step(model, optimizer, batch, foreach=True)


def engine_for(model, optimizer, *handlers):
    return Engine(TrainStep(model, optimizer, LOSS)).attach(ClipGradients(1.0), *handlers)


def logging_bus(**options):
    return EventBus(MLflowSink("benchmark", **options), when=Every(steps=1))


def auto(model, _, data):
    options = {"loss": LOSS, "grad_clip_norm": 1.0, "learning_rate": 1e-4, "use_warmup_cosine": False, "use_amp": False}
    AutoTrainer(model, torch.optim.AdamW, data, data.device, verbose=False, **options).train()


def ignite(model, optimizer, data):
    StockEngine(lambda engine, batch: one_step(model, optimizer, batch)).run(data)


def accelerate(model, optimizer, data):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=data.device == "cpu")
    model, optimizer = accelerator.prepare(model, optimizer)
    for inputs, targets in data:
        optimizer.zero_grad()
        accelerator.backward(LOSS(model(inputs), targets))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def lightning(model, optimizer, data):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def training_step(self, batch):
            return LOSS(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer

    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    module = Module()
    module.model = model
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with warnings.catch_warnings(action="ignore"):
        pl.Trainer(
            accelerator=torch.device(data.device).type, devices=1, max_epochs=1, gradient_clip_val=1.0, **quiet
        ).fit(module, data)


TRAINERS = {
    "bare loop again": (bare, ""),
    "camshaft, no logging": (lambda model, optimizer, data: engine_for(model, optimizer).run(data), ""),
    "camshaft, MLflow on every step": (
        lambda model, optimizer, data: engine_for(model, optimizer, logging_bus()).run(data),
        "<= 1.05",
    ),
    "AutoTrainer": (auto, "<= 0.85"),
    "bare loop, fused and foreach": (tuned, ""),
    "ignite, no logging": (ignite, ""),
    "accelerate, no logging": (accelerate, ""),
    "Lightning, no logging": (lightning, ""),
}


def small_step(device):
    """Long enough that the MLflow sender is past its start-up, and is sending, in most blocks."""
    torch.set_num_threads(1)
    for name, (train, target) in TRAINERS.items():
        (model, optimizer, batches), (plain, its_optimizer, _) = setup(device), setup(device)
        data = Alternating(
            batches, partial(one_step, plain, its_optimizer), device, block=100, blocks=200 if target else 50
        )
        train(model, optimizer, data)
        # Thousands of steps blow up the rounding differences of a fused kernel.
        assert_same(model.to(device), plain, 0.05 if train in (auto, tuned) else 1e-6)
        yield Row(f"Small step: {name} / bare loop", data.ratios(), target, data.note())


class TimeTheBus(Handler):
    """From before the bus sums up to after its sinks have the message."""

    def __init__(self, device):
        super().__init__(name="A timer")  # by its name it comes first in its phase
        self.device, self.total = device, 0.0

    @on(Events.OPTIMIZER_STEPPED | Events.ITERATION_COMPLETED, phase=Phase.DECIDE)
    def start(self, engine):
        self.total -= now(self.device)

    @on(Events.OPTIMIZER_STEPPED | Events.ITERATION_COMPLETED, phase=Phase.FINISH)
    def stop(self, engine):
        self.total += now(self.device)


def logging_cost(device, steps=5000, rounds=5):
    """Less what the timer shows with no bus attached."""
    torch.set_num_threads(1)

    def timed(*handlers):
        model, optimizer, data = setup(device, steps)
        timer = TimeTheBus(device)
        engine_for(model, optimizer, timer, *handlers).run(data)
        return timer.total / steps * 1e3

    yield Row(
        "Logging five metrics to MLflow, ms a step", [timed(logging_bus()) - timed() for _ in range(rounds)], "< 0.05"
    )


def counting_cost(device):
    """Reading each mean's count from its graph, against being told it. The two engines share a model."""
    torch.set_num_threads(1)
    model, optimizer, batches = setup(device, 100)

    def timed(loss_fn):
        engine = Engine(TrainStep(model, optimizer, loss_fn)).attach(ClipGradients(1.0))

        def run():
            started = now(device)
            engine.run(batches)
            return now(device) - started

        return run

    sides = {"read": timed(lambda p, y: LOSS(p, y)), "told": timed(lambda p, y: Loss(LOSS(p, y), count=64))}
    seconds = interleave(sides, 150)
    ratios = [read / told for read, told in zip(seconds["read"], seconds["told"], strict=True)]
    yield Row("A count that is read from the graph, against one that is given", ratios, "<= 1.02")
