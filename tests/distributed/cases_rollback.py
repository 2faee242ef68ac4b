"""Going back to a good state on several ranks."""

import math
import warnings

import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor

from camshaft import Engine, Events, Every, Loader, TrainStep
from camshaft.handlers import EMA, Checkpoint, GradientSync, GuardNonFinite, Shard
from camshaft.kit import tensors_in
from tests.distributed.harness import case, rank, world
from tests.spikes import adam, batches, blow_up, build, network, quick_rollback, rollbacks
from tests.support import assert_same, plain_training, record, stop_at, weights

DATA = batches(32, size=24)
STRATEGIES = {"ddp": lambda: GradientSync(), "shard": lambda: Shard(min_params=1)}


def own(data):
    return [(x[rank() :: world()], y[rank() :: world()]) for x, y in data]


def plain(data):
    model = network()
    return plain_training(model, adam(model.parameters()), data, loss_fn=nn.MSELoss())


@case(2, **STRATEGIES)
def a_batch_that_harms_one_rank_takes_all_back(strategy):
    data = own(DATA)
    if rank() == 1:
        data[22] = data[22][0], data[22][1] * math.nan
    engine, model, sink = build(strategy(), quick_rollback())
    engine.run(data)
    assert rollbacks(sink) == ([(24, 10)] if rank() == 0 else [])
    assert_same(model, plain(DATA[:10] + DATA[24:]), 1e-11)


@case(2, **STRATEGIES)
def beside_a_guard_one_ranks_bad_batches_are_skipped_and_bad_weights_go_back(strategy):
    data = own(DATA[:14])
    if rank() == 1:
        data[2:5] = [(x, y * math.nan) for x, y in data[2:5]]
    engine, model, sink = build(strategy(), quick_rollback(), GuardNonFinite(3))
    blow_up(engine, model, 5, by=math.nan)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The gradients of step")
        engine.run(data)
    assert rollbacks(sink) == ([(5, 0)] if rank() == 0 else [])
    assert_same(model, plain(DATA[11:14]), 1e-11)


@case(2, shard=STRATEGIES["shard"], own_buffers=lambda: GradientSync(broadcast_buffers=False))
def a_resume_within_a_spike_is_bit_identical(strategy):
    def train(folder, stop):
        ema, model = EMA(0.9), network(nn.BatchNorm1d(8))
        engine, _, sink = build(strategy(), quick_rollback(), ema, Checkpoint(folder), model=model)
        blow_up(engine, model, 22)
        stop_at(engine, stop)
        engine.run(own(DATA[:28]))
        with ema.applied():
            averaged = weights(model)
        return weights(model), averaged, rollbacks(sink)

    train("stopped", 23)
    resumed, straight = train("stopped", 99), train("straight", 99)
    assert_same(resumed, straight)
    assert resumed[2] == ([(26, 10)] if rank() == 0 else [])


@case(2, there=("shard", "ddp"), back=("ddp", "shard"))
def the_good_state_is_resharded_with_the_rest(names):
    samples = [sample for x, y in DATA for sample in zip(x, y, strict=True)]
    for name, stop in zip(names, (23, 99), strict=True):
        rollback = quick_rollback()
        engine, model, _ = build(STRATEGIES[name](), rollback, Checkpoint("run", Every(steps=99), keep_last=1))
        blow_up(engine, model, 22)
        stop_at(engine, stop)
        loaded = record(engine, Events.STARTED, lambda _, rollback=rollback: rollback.state_dict())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*another layout|The program differs")
            engine.run(Loader(samples, 24 // world()))
    large = [tensor for tensor in tensors_in(loaded[0]["copies"]) if tensor.ndim]
    assert len(large) == 24 and all(isinstance(tensor, DTensor) == (name == "shard") for tensor in large)
    assert_same(model, plain(DATA[:10] + DATA[26:]), 1e-11)


@case(2)
def a_split_optimizer_goes_back():
    def train(ruined, stop):
        model = network()
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
        engine = Engine(TrainStep(model, optimizer, nn.MSELoss()))
        blow_up(engine.attach(GradientSync(), quick_rollback(), Checkpoint("run")), model, *ruined, by=math.nan)
        stop_at(engine, stop)
        engine.run(own(DATA))
        return model

    train([3], 21)
    assert_same(train([23], 99), plain(DATA[4:10] + DATA[24:]), 1e-11)
