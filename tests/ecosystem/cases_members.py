"""Nine samples in batches of two, so that the first rank's last batch is short and the second's is missing."""

import pytest
import torch
from torchao.optim import AdamW8bit

from camshaft import CheckpointError, Engine, TrainStep
from camshaft.handlers import Checkpoint, GradientSync, Shard
from tests.distributed.harness import case, rank, world
from tests.ecosystem.comparing import assert_equals_the_plain_loop, assert_resumes
from tests.ecosystem.members import MEMBERS
from tests.ecosystem.private import private
from tests.support import assert_same, batched, token_loss, token_samples, weights


def check(build, handlers):
    place = rank(), world()
    assert_resumes(build, handlers, assert_equals_the_plain_loop(build, handlers, place), place)


@case(2, **MEMBERS)
def under_ddp(build):
    check(build, lambda found: [GradientSync(timeout=60)])


@case(2, **MEMBERS)
def under_shard(build):
    check(build, lambda found: [Shard(found.units, timeout=60)])


@case(2, ddp=GradientSync, shard=Shard)
def a_private_update_is_not_left_unsynced(sync):
    model, optimizer, _ = private()
    first = weights(model)
    with pytest.raises(ValueError, match="per-sample gradients"):
        Engine(TrainStep(model, optimizer, token_loss)).attach(sync()).run(batched(token_samples(4, seed=rank()), 2))
    assert_same(model, first)


@case(2)
def sharded_low_bit_state_is_refused_after_one_step():
    model = torch.nn.Linear(64, 128)
    engine = Engine(TrainStep(model, AdamW8bit(model.parameters()), torch.nn.MSELoss()))
    with torch.compiler.set_stance("force_eager"), pytest.raises(CheckpointError, match="Use GradientSync"):
        engine.attach(Shard(), Checkpoint("run")).run([(torch.randn(2, 64) + rank(), torch.zeros(2, 128))] * 3)
    assert engine.state.step == 1
