"""Nine samples in batches of two, so that the first rank's last batch is short and the second's is missing."""

import pytest

from camshaft import Engine, TrainStep
from camshaft.handlers import GradientSync, Shard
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
