"""A dataset that hangs, and a training script that does so once: `python -m tests.ecosystem.stuck_samples`."""

import os
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from camshaft import Every, Loader
from camshaft.handlers import Checkpoint, GracefulStop, GradientSync, Seed, Watchdog
from tests.support import token_engine, token_samples, weights


class StuckSamples:
    def __init__(self, samples, stuck_at):
        self.samples, self.stuck_at = samples, stuck_at

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        if index == self.stuck_at:
            read_from_a_dead_disk()
        return self.samples[index]


def read_from_a_dead_disk():
    Path("stuck").write_text(str(os.getpid()))
    time.sleep(600)


def train(name, stuck_at, *handlers):
    checkpoint = Checkpoint(name, Every(steps=2))
    engine, model = token_engine(
        GradientSync(), Seed(0), checkpoint, *handlers, optimizer=torch.optim.AdamW, dropout=0.3
    )
    engine.run(Loader(StuckSamples(token_samples(48), stuck_at), 4), max_epochs=2)
    if engine.state.layout.rank == 0:
        save_file(weights(model), f"{name}.safetensors")


if __name__ == "__main__":
    # The sample is rank 1's, in the fourth step.
    train("restarted", None if Path("stuck").exists() else 28, Watchdog(3, abort=True), GracefulStop())
    train("uninterrupted", None)
