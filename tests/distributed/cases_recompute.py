"""Recomputing changes no bit on several ranks."""

import torch
from torch import nn

from camshaft import Loader
from camshaft.handlers import Accumulate, GradientSync, MixedPrecision, Recompute, Seed, Shard
from tests.distributed.harness import case
from tests.handlers.test_recompute import Block, trained
from tests.support import assert_same, token_samples

DATA = token_samples(13, torch.float32)  # the last round leaves a rank with nothing


@case(
    2,
    ddp=lambda: [GradientSync()],
    same_units=lambda: [Shard(Block), MixedPrecision("bf16")],
    smaller_units=lambda: [Shard(nn.Linear, reduce_every_batch=False), MixedPrecision("bf16")],
    one_unit=lambda: [Shard()],
)
def recomputing_changes_no_bit(handlers):
    def run(*more):
        return trained(*handlers(), Accumulate(2), Seed(1), *more, data=Loader(DATA, 2))

    assert_same(run(Recompute(Block)), run())
