"""How the cost grows with the number of loss terms and of tensors. The ranks run this file too."""

import json
import time
from datetime import timedelta
from pathlib import Path

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from camshaft import Engine, Events, Every, Loss, TrainStep
from camshaft.distributed.launch import join, launch
from camshaft.handlers import Accumulate, Checkpoint, ClipGradients, EventBus, Shard
from camshaft.sinks import MemorySink
from tests.benchmarks.timing import Row, interleave, milliseconds, ratios
from tests.distributed.harness import torchrun


def cpu_seconds(work):
    def timed():
        started = time.process_time()
        work()
        return time.process_time() - started

    return timed


def many_terms(device):
    """In CPU time, with two batches an update and a report on every step."""
    torch.set_num_threads(1)

    def as_a_dict(prediction, target):
        return {f"term{index}": each.mean() for index, each in enumerate((prediction - target).square().unbind(1))}

    def beside_the_loss(prediction, target):
        errors = (prediction - target).square()
        return Loss(errors.mean(), **{f"term{index}": each for index, each in enumerate(errors.detach().mean(0))})

    def side(loss_fn, terms):
        model = nn.Linear(16, terms).to(device)
        data = [(torch.randn(8, 16, device=device), torch.randn(8, terms, device=device))] * 20
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), loss_fn))
        engine.attach(Accumulate(2), EventBus(MemorySink(), when=Every(steps=1)))
        return cpu_seconds(lambda: engine.run(data))

    for label, loss_fn in (("a dict of means", as_a_dict), ("terms of a `Loss`", beside_the_loss)):
        seconds = interleave({terms: side(loss_fn, terms) for terms in (50, 500)}, 9)
        note = f"baseline {milliseconds([each / 10 for each in seconds[50]])}"
        yield Row(f"A step with 500 loss terms / with 50: {label}", ratios(seconds, 500, 50), "<= 12", note)


class Small(nn.Module):
    def __init__(self, tensors):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(8, 8) for _ in range(tensors))

    def forward(self, x):
        return x @ torch.stack(list(self.weights)).mean(0)


BATCH = torch.ones(4, 8), torch.zeros(4, 8)


def many_tensors_saved(device):
    """In CPU time of all threads, from the call to the end of the write."""
    torch.set_num_threads(1)
    model = Small(5000).to(device)
    optimizer, checkpoint = torch.optim.AdamW(model.parameters()), Checkpoint("many", Every(steps=999), keep_last=1)
    sides = {
        "ours": cpu_seconds(checkpoint.save),
        "torch": cpu_seconds(lambda: torch.save([model.state_dict(), optimizer.state_dict()], "many.pt")),
    }
    engine, seconds = Engine(TrainStep(model, optimizer, nn.MSELoss())).attach(checkpoint), {}
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: seconds.update(interleave(sides, 9)))
    engine.run([tuple(each.to(device) for each in BATCH)])
    note = f"baseline {milliseconds(seconds['torch'])}"
    yield Row(
        "A whole save of 5,000 small tensors with AdamW / `torch.save`",
        ratios(seconds, "ours", "torch"),
        "<= 1.5",
        note,
    )


def many_tensors_sharded(device):
    """Always on the host."""
    result = torchrun("-m", __name__, timeout=900)
    assert result.returncode == 0, result.stdout
    seconds = json.loads(Path("result.json").read_text())
    for side, target in (("Shard", "<= 12"), ("fully_shard", "")):
        note = f"baseline {milliseconds(seconds[f'{side} 500'])}"
        yield Row(
            f"A step under `{side}` with 5,000 tensors / 500",
            ratios(seconds, f"{side} 5000", f"{side} 500"),
            target,
            note,
        )
    yield Row("A step with 5,000 tensors: `Shard` / `fully_shard`", ratios(seconds, "Shard 5000", "fully_shard 5000"))


def sharded_steps():
    join(torch.device("cpu"), timedelta(minutes=5))

    def ours(tensors):
        model, moments = Small(tensors), []
        engine = Engine(TrainStep(model, torch.optim.AdamW(model.parameters()), nn.MSELoss()))
        engine.attach(Shard(), ClipGradients(1.0))
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: moments.append(time.process_time()))
        return lambda: (
            engine.run([BATCH if launch().rank else tuple(2 * each for each in BATCH)] * 2),
            moments[-1] - moments[-2],
        )[1]

    def torchs(tensors):
        model = fully_shard(Small(tensors))
        optimizer = torch.optim.AdamW(model.parameters())

        def step():
            optimizer.zero_grad()
            nn.functional.mse_loss(model(BATCH[0]), BATCH[1]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

        step()
        return cpu_seconds(step)

    sides = {
        f"{name} {size}": side(size)
        for name, side in (("Shard", ours), ("fully_shard", torchs))
        for size in (500, 5000)
    }
    return interleave(sides, 3)


if __name__ == "__main__":
    seconds = sharded_steps()
    if launch().rank == 0:
        Path("result.json").write_text(json.dumps(seconds))
