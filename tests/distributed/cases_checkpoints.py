"""Resuming on the same ranks, and on others."""

import warnings
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.tensor import DTensor

from camshaft import Engine, Events, Loader, TrainStep, load_model
from camshaft.handlers import EMA, Accumulate, Checkpoint, GradientSync, Seed, Shard
from tests.distributed.cases_updates import FLAT, GRIDS, SAMPLES, data_ranks
from tests.distributed.harness import case, rank
from tests.support import Augmented, assert_same, batched, plain_tokens, token_engine, token_loss, token_model, weights


@case(2, 3, ddp=lambda: [GradientSync(bucket_cap_mb=1e-4)], shard=FLAT["shard"])
@case(2, own_buffers=lambda: [GradientSync(broadcast_buffers=False)])
@case(4, tensor_shard=GRIDS["tensor_shard"])
def a_resume_is_bit_identical(strategy):
    def run(folder, stop):
        torch.manual_seed(0)
        model = nn.Sequential(*token_model(torch.float32, dropout=0.2), nn.BatchNorm1d(6), nn.Linear(5, 5))
        engine = Engine(TrainStep(model, torch.optim.AdamW(model.parameters()), token_loss))
        ema = EMA(0.5)
        engine.attach(*strategy(), Seed(0), Accumulate(2), ema, Checkpoint(folder))
        engine.add_event_handler(Events.STEP_STARTED(once=stop), lambda: engine.request_stop())
        engine.run(Loader(Augmented([(x.float(), y) for x, y in SAMPLES[:13]]), 2, shuffle=True), max_epochs=2)
        with ema.applied():
            averaged = weights(model)
        return weights(model), averaged

    for stop in (1, 2, 3):
        run("stopped", stop)
    assert_same(run("stopped", 99), run("straight", 99))


def train_part(folder, handlers, stop):
    """12 samples a step, whatever the ranks."""
    engine, model = token_engine(*handlers, EMA(0.5), Checkpoint(folder), optimizer=torch.optim.AdamW)
    size = 12 // (data_ranks(handlers) if dist.is_initialized() else 1)
    engine.add_event_handler(Events.STEP_STARTED(once=stop), lambda: engine.request_stop())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*another layout|The program differs")
        engine.run(Loader(SAMPLES, size), max_epochs=2)
    return model


def expected():
    return plain_tokens(batched(SAMPLES, 12), epochs=2, optimizer=torch.optim.AdamW)


@case(2, there=("shard", "ddp"), back=("ddp", "shard"))
@case(4, there=("tensor_shard", "hybrid", "tensor_ddp", "ddp"), back=("hybrid", "tensor_ddp", "shard", "tensor_shard"))
def another_strategy_takes_over(names):
    strategies = {**FLAT, **GRIDS}
    with patch.object(DTensor, "full_tensor", side_effect=AssertionError("a rank gathered a whole tensor")):
        for stop, name in enumerate(names, 1):
            model = train_part("run", strategies[name](), stop if stop < len(names) else 99)
    assert_same(model, expected(), 1e-11)
    for target in (token_model(seed=9), model):
        load_model(target, "run", weights="raw")
        assert_same(target, expected(), 1e-11)


@case(2, 3)
def each_piece_is_written_once():
    train_part("run", [Shard(nn.Linear)], 1)
    files = sorted(Path("run/step_00000001").glob("model.*"))
    assert len(files) == dist.get_world_size()
    assert sum(t.numel() for file in files for t in load_file(file).values()) == sum(
        p.numel() for p in token_model().parameters()
    )


@case(2)
def state_that_differs_between_ranks_comes_back_to_each():
    def run(steps):
        queue = nn.Linear(2, 2)
        engine, model = token_engine(GradientSync(), Checkpoint("run", extra={"queue": queue}))
        engine.add_event_handler(
            Events.STEP_STARTED,
            lambda: engine.state.optimizers[0].state[model[0].bias].update(own=torch.tensor(rank())),
        )
        engine.run(Loader(SAMPLES, 2), max_steps=steps)
        return weights(queue), engine.state.optimizers[0].state[model[0].bias]["own"]

    torch.manual_seed(rank())
    assert_same(run(1), run(1))
