"""A job that comes back on other hardware each time. Run as a module, it is that job."""

import sys
import warnings

import torch
from torch import nn

from camshaft import Events, Loader, Mixture
from camshaft.handlers import Accumulate, Checkpoint, GradientSync, Shard, WarmupCosine
from tests.data.test_windows import LENGTHS, SAMPLES, plain_windows, ramp, trimmed
from tests.distributed.harness import torchrun
from tests.support import Augmented, assert_same, token_engine, token_loss, token_model

RUNS = {
    "shuffled": (Augmented(SAMPLES), 7, {"shuffle": True}),
    "weighted": (Augmented(SAMPLES), ramp, {"weights": LENGTHS}),
    "mixed": (Augmented(Mixture([SAMPLES[:9], SAMPLES[9:]], [0.7, 0.3], 23)), 11, {}),
}


def train(name, batch_size, workers, stop):
    dataset, samples, options = RUNS[name]
    sync = Shard(nn.Linear) if name == "weighted" else GradientSync()
    handlers = sync, Accumulate(samples=samples), WarmupCosine(0), Checkpoint(name)
    engine, model = token_engine(*handlers, optimizer=torch.optim.AdamW)
    engine.add_event_handler(Events.STEP_STARTED(once=stop), engine.request_stop)
    lengths = None if name == "shuffled" else LENGTHS
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module="camshaft")
        warnings.filterwarnings("ignore", ".*another layout")
        state = engine.run(
            Loader(dataset, batch_size, lengths=lengths, collate_fn=trimmed, num_workers=workers, **options), 3
        )
    return state, model


def in_plain_torch(name):
    dataset, samples, options = RUNS[name]
    model, windows = token_model(), list(plain_windows(dataset, samples, 3, **options))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: (1 + torch.tensor(torch.pi * (step + 1) / len(windows), dtype=torch.float64).cos().item()) / 2,
    )
    for inputs, targets in windows:
        optimizer.zero_grad()
        token_loss(model(inputs), targets).backward()
        optimizer.step()
        schedule.step()
    return model


def test_a_run_on_two_ranks_then_three_then_one_equals_one_process():
    for ranks, batch_size, workers, stop in ((2, 3, 0, 2), (3, 1, 1, 5)):
        job = torchrun("-m", __name__, batch_size, workers, stop, ranks=ranks)
        assert job.returncode == 0, job.stdout
    for name in RUNS:
        state, model = train(name, 4, 2, 99)
        assert state.resumed and state.step == state.total_steps
        assert_same(model, in_plain_torch(name), 1e-11)


if __name__ == "__main__":
    *_, stop = arguments = [int(argument) for argument in sys.argv[1:]]
    for name in RUNS:
        assert train(name, *arguments)[0].step == stop
