"""Checkpoints without the frozen weights, on several ranks."""

import warnings

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from camshaft import CheckpointError, Events, load_model
from camshaft.handlers import GradientSync, Materialize, Shard, TensorParallel
from tests.distributed.harness import case
from tests.storage.test_frozen import adapted, has, on_meta, train
from tests.support import assert_same, weights


@case(2, 3, ddp=lambda: [GradientSync()], shard=lambda: [Shard(nn.Linear)])
@case(4, hybrid=lambda: [Shard(nn.Linear, hybrid=2)])
def the_frozen_weights_are_left_out_and_checked(strategy):
    train(adapted(), *strategy(), stop=2)
    assert not has(2, "0.weight")
    with pytest.raises(CheckpointError, match="is not the one"):
        train(adapted(seed=1), *strategy())
    resumed = train(model := adapted(), *strategy())
    assert_same(resumed, train(adapted(), *strategy(), folder="straight", save_frozen=True))
    for loading in (model, adapted()):
        assert not any(load_model(loading, "run", weights="raw"))
        assert_same(weights(loading), {key: value for key, value in resumed.items() if not key.startswith("ema.")})


@case(2)
def the_fingerprints_hold_under_another_strategy():
    def plan():
        return TensorParallel({"0": ColwiseParallel(), "1": RowwiseParallel()}, 2)

    def model():
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Linear(6, 8).requires_grad_(False), nn.Linear(8, 4).requires_grad_(False), nn.Linear(4, 2)
        )

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*another layout|The program differs")
        for stop, strategy in ((1, plan()), (2, Shard(nn.Linear)), (3, GradientSync()), (4, plan())):
            train(model(), strategy, stop=stop)
            assert has(stop, "2.weight")
            assert not has(stop, "1.weight")


@case(2)
def a_change_in_one_ranks_share_is_saved():
    def listen(engine):
        def change():
            if engine.state.layout.rank == 1:
                engine.state.model[0].bias.to_local().data.add_(1)

        engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=2), change)

    def run(**options):
        return train(on_meta(), Shard(nn.Linear), Materialize(), listen=listen, **options)

    run(stop=3)
    assert (has(3, "0.bias"), has(3, "0.weight")) == (True, False)
    assert_same(run(), run(folder="straight", save_frozen=True))
