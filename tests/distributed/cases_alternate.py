"""Steps that take turns on many ranks make the updates of one process."""

import math

import pytest
import torch
from torch import nn

from camshaft import Alternate, Engine, Every, Loader, TrainStep, load_model
from camshaft.handlers import (
    EMA,
    Accumulate,
    Checkpoint,
    ClipGradients,
    GradientSync,
    MixedPrecision,
    Seed,
    Shard,
    Validate,
    WarmupCosine,
)
from tests.distributed.harness import case, rank, world
from tests.steps.test_alternate import ORDER, TURNS, weight_steps
from tests.support import Weight, assert_same, batched, gradients, stop_at, token_loss, token_model, token_samples
from tests.two_players import gan, losses, plain_gan, players, samples

DATA = samples(37)  # the last round leaves a rank with nothing
STRATEGIES = {
    "ddp": lambda: GradientSync(check=True),
    "ddp finding unused": lambda: GradientSync(find_unused_parameters=True),
    "shard whole models": Shard,
    "shard layers": lambda: Shard(nn.Linear, prefetch=1),
    "shard reducing once": lambda: Shard(nn.Linear, reduce_every_batch=False),
}


@case(2, 3, **STRATEGIES)
def a_gan_equals_one_process(strategy):
    size, ema = 3 // (world() - 1), EMA(0.5, step="generator")
    handlers = strategy(), Accumulate(2), ClipGradients(0.05, step="critic"), ema, Validate(Loader(DATA, 5))
    engine, models = gan(*handlers, Checkpoint("run"), turns=TURNS)
    state = engine.run(Loader(DATA, size), max_epochs=2)
    expected, averages, _ = plain_gan(
        DATA, 2 * size * world(), ORDER, epochs=2, clip={"critic": 0.05}, decay={"generator": 0.5}
    )
    assert_same(models, expected, 1e-11)
    for name, loss_of in losses(averages).items():
        assert state.metrics[f"valid/{name}/loss"] == pytest.approx(loss_of(batched(DATA, 37)[0]).item(), abs=1e-11)
    load_model({"generator": (generator := players()["generator"])}, "run")
    assert_same(generator, averages["generator"], 1e-11)


@case(2)
def a_gradient_penalty_needs_whole_replicas():
    with pytest.raises(RuntimeError, match=r"gradient penalty.*Use GradientSync"):
        gan(Shard(nn.Linear), penalty=0.5)[0].run(Loader(DATA, 3))
    engine, models = gan(GradientSync(), turns=TURNS, penalty=0.5)
    engine.run(Loader(DATA, 3))
    assert_same(models, plain_gan(DATA, 6, ORDER, penalty=0.5)[0], 1e-11)


@case(2, ddp=GradientSync, shard=lambda: Shard(nn.Linear))
def a_gan_resumes_in_the_middle_of_a_turn(strategy):
    def train(folder, stop=None):
        handlers = strategy(), Seed(1), Accumulate(2), WarmupCosine(), EMA(0.9), Checkpoint(folder, Every(steps=100))
        fp16 = MixedPrecision("fp16", init_scale=2.0**18, growth_interval=2)
        engine, models = gan(*handlers, fp16, turns={"critic": 3}, dtype=torch.float32, dropout=0.2)
        if stop:
            stop_at(engine, stop)
        assert engine.run(Loader(samples(21, torch.float32), 2, shuffle=True), max_steps=10).skipped_steps
        return models

    expected = train("straight")
    train("stopped", 2)
    train("stopped", 5)
    assert_same(train("stopped"), expected)


@case(2, ddp=GradientSync, shard=Shard)
def one_ranks_overflow_halves_only_that_steps_scale(strategy):
    steps = weight_steps("a", "b")
    engine = Engine(Alternate(steps)).attach(strategy(), MixedPrecision("fp16"))
    state = engine.run([gradients(value + 2 * rank()) for value in (math.inf if rank() else 0, 0, 0, 0)])
    assert (state.metrics["train/a/loss_scale"], state.metrics["train/b/loss_scale"]) == (64, 128)
    assert_same(state.model, nn.ModuleDict({"a": Weight(-1.0), "b": Weight(-2.0)}))


@case(2, ddp=GradientSync, shard=lambda: Shard(nn.Linear))
def two_steps_train_their_parts_of_one_model(strategy):
    def train(data, *handlers):
        model = token_model()
        parts = {"body": model[0], "head": model[3]}
        optimizers = {name: torch.optim.AdamW(part.parameters(), lr=0.05) for name, part in parts.items()}
        if handlers:
            steps = {name: TrainStep(model, optimizer, token_loss) for name, optimizer in optimizers.items()}
            Engine(Alternate(steps)).attach(*handlers).run(data)
        for (inputs, targets), name in zip(() if handlers else data, [*parts] * 9, strict=False):
            model.zero_grad()
            token_loss(model(inputs), targets).backward()
            optimizers[name].step()
        return model

    tokens = token_samples(25)
    assert_same(train(Loader(tokens, 2), strategy()), train(batched(tokens, 4)), 1e-11)


@case(2)
def lbfgs_is_refused():
    model = token_model()
    engine = Engine(TrainStep(model, torch.optim.LBFGS(model.parameters()), token_loss)).attach(GradientSync())
    with pytest.raises(ValueError, match=r"LBFGS.*several ranks"):
        engine.run(Loader(token_samples(4), 2))
    assert_same(model, token_model())
