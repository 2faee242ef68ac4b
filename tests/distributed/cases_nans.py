"""A NaN on one rank is traced to that rank, and the layers' statistics are those of one process."""

import math
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from camshaft import Engine, Every, Loader, TrainStep
from camshaft.ensemble import member_noise
from camshaft.handlers import (
    Accumulate,
    ClipGradients,
    EnsembleGather,
    GradientStats,
    GradientSync,
    GuardNonFinite,
    MixedPrecision,
    Recompute,
    Seed,
    Shard,
    TensorParallel,
)
from camshaft.kit import local_part
from tests.distributed.cases_updates import FLAT, GRIDS, data_ranks, split_layers
from tests.distributed.harness import case, rank, world
from tests.handlers.planting import PLACES, Published, Trap, Trapped, engine_of, samples
from tests.handlers.test_gradient_stats import plain_stats
from tests.handlers.test_nan_causes import adopted, alternating, failure
from tests.support import assert_same, batched, from_the_docs, token_engine, token_model, token_samples

SYNCS = {
    "ddp": lambda: [GradientSync()],
    "ddp_unused": lambda: [GradientSync(find_unused_parameters=True, check=True)],
    "shard": lambda: [Shard(nn.Linear)],
    "shard_once": lambda: [Shard(nn.Linear, reduce_every_batch=False), MixedPrecision("bf16"), Recompute(Trap)],
    "own": lambda: [from_the_docs("AllReduce")()],
}


def skipping(make, data, **limits):
    """Return the incident of a run that goes on, once its weights have equalled those of one without a replay."""
    models = []
    for replay_mb in (0, 1):
        engine, published = make(), Published()
        for handler in (Seed(0), published, GuardNonFinite(1, replay_mb=replay_mb)):
            handler.attach(engine)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The gradients of step")
            state = engine.run(data(), **limits)
        assert state.skipped_steps == 1 and state.step > 1
        models.append(state.model)
    assert_same(*models)
    (incident,) = published.messages
    return incident


@case(2, **SYNCS)
@case(4, hybrid=GRIDS["hybrid"])
def a_planted_nan_is_traced_to_its_rank(sync):
    for owner, place in zip((1, 0, world() - 1), PLACES, strict=True):
        index = 4 * world() + 2 * owner + 1  # in the third round, which opens the second window
        data = samples(12 * world() - 3, **{place: index})
        incident = skipping(lambda: engine_of(Trapped(), *sync(), Accumulate(2)), lambda data=data: Loader(data, 2))
        assert (incident["place"], incident["rank"], incident["batch"]) == (place, owner, 3)
        assert f"was in {PLACES[place]}" in incident["text"] and "also reached" not in incident["text"]
        assert (
            f"on rank {owner}, in batch 3. That batch has the dataset's samples {index - 1}, {index}."
            in incident["text"]
        )


@case(2, ddp=GradientSync, shard=Shard)
def all_ranks_raise_the_same_error_beside_a_filler(sync):
    """Rank 1 repeats its first batch, whose NaN reaches no weight."""
    data = [batched(samples(4, backward=3), 2), batched(samples(2, input=0), 2)][rank()]
    engine, published = engine_of(Trapped(), sync(), GuardNonFinite(1)), Published()
    with (
        pytest.warns(UserWarning, match="the input batch.*on rank 1, in batch 1"),
        pytest.raises(FloatingPointError) as raised,
    ):
        engine.attach(published).run(data)
    assert f"{PLACES['backward']}, on rank 0, in batch 2. The weights are unharmed" in str(raised.value)


class SharedNorm(nn.Module):
    """Takes its mean over all ranks in both passes, as SyncBatchNorm does, which torch has only for a GPU."""

    def forward(self, x):
        with warnings.catch_warnings(action="ignore"):
            return x - all_reduce(x.mean(0)) / world()


@case(2, ddp=GradientSync, shard=Shard)
def a_nan_that_spreads_within_the_pass_is_traced_to_where_it_began(sync):
    for place in PLACES:
        data = samples(13, **{place: 7})
        incident = skipping(lambda: engine_of(Trapped(SharedNorm()), sync()), lambda data=data: Loader(data, 2))
        assert (incident["place"], incident["rank"], incident["batch"]) == (place, 1, 2)
        assert ("also reached the gradients on rank 0" in incident["text"]) == (place != "backward")


class OnOneRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.trap = Trap()

    def forward(self, hidden, key):
        return self.trap(hidden, key if rank() == world() - 1 else torch.zeros_like(key))


def split():
    return TensorParallel({"first": ColwiseParallel(), "last": RowwiseParallel()}, 2)


@case(2, alone=lambda: [])
@case(4, ddp=SYNCS["ddp"], shard=SYNCS["shard"])
def tensor_parallel_peers(sync):
    def make():
        model = Trapped()
        model.trap = OnOneRank()
        return engine_of(model, split(), *sync())

    for place in PLACES:
        data = samples(12, **{place: 2 * world() - 1})
        incident = skipping(make, lambda data=data: Loader(data, 2))
        ranks = f"ranks {world() - 2}, {world() - 1}" if place == "input" else f"rank {world() - 1}"
        assert PLACES[place].replace("'trap'", "'trap.trap'") in incident["text"]
        assert f"on {ranks}, in batch 2" in incident["text"]


@case(2, tensor=split, shard=lambda: Shard(nn.Linear))
def a_nan_in_one_ranks_part_of_a_weight(handler):
    engine = engine_of(model := Trapped(), handler())
    engine.run(Loader(samples(4), 2))
    if rank() == 1:
        local_part(model.last.weight).detach().view(-1)[0] = math.nan
    assert "The first NaN was in the weight 'last.weight', on rank 1, in batch 1" in failure(
        engine, Loader(samples(4), 2)
    )


@case(2)
def the_owner_of_a_bad_part_is_named_though_it_has_run_out_of_data():
    engine = engine_of(model := Trapped(), Shard(nn.Linear))
    engine.run(Loader(samples(4), 2))
    if rank() == 1:
        local_part(model.last.weight).detach().view(-1)[0] = math.nan
    assert "the weight 'last.weight', on rank 1, in batch 1" in failure(engine, Loader(samples(1), 2))


class Member(Trapped):
    def forward(self, x):
        return super().forward(x)[:, None] + member_noise((len(x), 1, 2))


@case(2, ddp=GradientSync, shard=Shard)
def one_member_of_an_ensemble(sync):
    def make():
        model = Member()
        model.trap = OnOneRank()
        return engine_of(model, sync(), EnsembleGather(), loss_fn=lambda p, y: (p.mean(1) - y).square().mean())

    for place in ("forward", "backward"):
        data = samples(8, **{place: 3})
        incident = skipping(make, lambda data=data: Loader(data, 2))
        assert (incident["place"], incident["rank"], incident["batch"]) == (place, 1, 2)


@case(2, ddp=GradientSync, shard=Shard)
def steps_that_take_turns_and_fp16(sync):
    data = samples(20, forward=7)
    incident = skipping(lambda: alternating(Trapped()).attach(sync(), MixedPrecision("fp16")), lambda: Loader(data, 2))
    assert (incident["place"], incident["rank"], incident["batch"]) == ("forward", 1, 2)


@case(2)
def an_adopted_step_on_two_ranks():
    data = samples(13, backward=7)
    incident = skipping(
        lambda: adopted(Trapped(), loss_fn=nn.MSELoss()).attach(GradientSync()), lambda: Loader(data, 2)
    )
    assert (incident["place"], incident["rank"], incident["batch"]) == ("backward", 1, 2)


@case(2)
def no_rank_replays_if_one_could_not_hold_its_batch():
    data = batched(samples(2 + 20 * rank(), input=0), 22)
    text = failure(engine_of(Trapped(), Shard()), data, GuardNonFinite(replay_mb=100 / 2**20))
    assert "too large to hold" in text and "the input batch[0] (row 0) of batch 1 on rank 0" in text


@case(2, 3, **FLAT)
@case(2, tensor=lambda: [split_layers()])
@case(4, **GRIDS)
def gradient_stats_equal_those_of_one_process(strategy):
    handlers, published, data = strategy(), Published("gradient_stats"), token_samples(25)
    engine, _ = token_engine(*handlers, optimizer=torch.optim.AdamW, lr=0.05)
    engine.attach(Accumulate(2), ClipGradients(0.1), GradientStats(Every(steps=1)), published).run(Loader(data, 2))
    plain = token_model()
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.05)
    expected = plain_stats(plain, optimizer, batched(data, 4 * data_ranks(handlers)), clip=0.1)
    assert published.messages == [pytest.approx(each, rel=1e-9) for each in expected]


@case(2)
def gradient_stats_make_one_collective_a_report():
    def collectives(*handlers):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(5)), nn.Linear(4, 2))
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), nn.MSELoss())).attach(Shard(), *handlers)
        with torch.profiler.profile() as profiler:
            engine.run(Loader(samples(16), 2))
        return sum(event.name.startswith("c10d::") for event in profiler.events())

    collectives()  # which makes the groups
    assert collectives(GradientStats(Every(steps=2))) - collectives() == 2
