"""NCCL against one process on the CPU, at any number of GPUs: `torchrun -m tests.distributed.gpu_job ddp|shard`."""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from camshaft import Events, Loader
from camshaft.distributed.collectives import average
from camshaft.distributed.devices import resolve_device
from camshaft.distributed.launch import join, launch
from camshaft.handlers import EMA, Accumulate, Checkpoint, ClipGradients, GradientSync, Shard, ToDevice, Validate
from tests.support import assert_same, batched, plain_tokens, token_engine, token_samples, weights


def main(strategy, device="cuda"):
    place, samples = launch(), token_samples(101)
    for stop in (1, 999):
        sync = Shard(nn.Linear) if strategy == "shard" else GradientSync(check=True)
        engine, model = token_engine(
            ToDevice(device), sync, Accumulate(2), ClipGradients(0.3), EMA(0.5), Checkpoint("run")
        )
        engine.add_event_handler(Events.STEP_STARTED(once=stop), lambda engine: engine.request_stop())
        engine.attach(Validate(Loader(samples[:7], 2))).run(Loader(samples, 2))
    result = {key: value.cpu() for key, value in weights(model).items()}
    assert_same(result, plain_tokens(batched(samples, 4 * place.world_size), clip=0.3), 1e-11)
    join(resolve_device(device), timedelta(seconds=60))  # a lone rank has had no need to
    ranks = torch.tensor([float(place.rank)], device=engine.state.device)
    average([ranks], None)
    assert dist.get_backend() == {"cuda": "nccl", "cpu": "gloo"}[device]
    assert abs(ranks.item() - (place.world_size - 1) / 2) < 1e-5


if __name__ == "__main__":
    main(*sys.argv[1:])
