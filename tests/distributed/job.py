"""A training script for tests that need a whole job: `python -m tests.distributed.job FAULT [STOP]`."""

import os
import signal
import sys
import warnings

import torch
from safetensors.torch import save_file
from torch import nn

from camshaft import Events, Every, Loader
from camshaft.distributed.launch import launch
from camshaft.handlers import Checkpoint, GracefulStop, GradientSync, Shard
from tests.support import token_engine, token_samples, weights

SAMPLES = token_samples(41)


def train(mode="plain", stop=99):
    """Six samples a step, on any number of ranks."""
    place, sync = launch(), Shard(nn.Linear) if mode == "shard" else GradientSync()
    checkpoint = Checkpoint("run", Every(steps=2))
    engine, model = token_engine(sync, checkpoint, GracefulStop(), optimizer=torch.optim.AdamW)
    engine.add_event_handler(Events.STEP_STARTED(once=int(stop)), lambda: engine.request_stop())
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=3), lambda: checkpoint.save())

    @engine.on(Events.FORWARD_STARTED(once=4))
    def fail():
        if place.rank == 1 and mode == "raise":
            raise ValueError("the first cause")
        if place.rank == 1 and mode == "die" and not engine.state.resumed:
            os.kill(os.getpid(), signal.SIGKILL)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*another layout")
        engine.run(Loader(SAMPLES, 6 // place.world_size, shuffle=True))
    result = weights(model)
    if place.rank == 0:
        save_file(result, "result.safetensors")


if __name__ == "__main__":
    train(*sys.argv[1:])
