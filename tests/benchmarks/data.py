"""Reading data: Loader against DataLoader, a billion samples, and padding."""

import contextlib
import io
import os
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

from camshaft import Events, Loader, Mixture
from camshaft.handlers import Accumulate, Checkpoint
from tests.benchmarks import resident
from tests.benchmarks.timing import Row, interleave, milliseconds, ratios
from tests.support import record, weight_engine

SIZE, BATCH, LONGEST = 6400, 64, 1024


def paragraphs():
    text = Path(os.environ["BENCH_TEXT"]).read_text(encoding="utf-8")
    return [each.strip() for each in text.split("\n\n") if each.strip()]


class Plain:
    def __init__(self, inputs, targets):
        self.inputs, self.targets = inputs, targets

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index], self.targets[index]


class Noisy(Plain):
    def __getitem__(self, index):
        return self.inputs[index] + torch.randn(64), self.targets[index]


def loader_speed(device):
    import datasets

    torch.set_num_threads(1)
    inputs, targets = torch.randn(SIZE, 64), torch.randint(10, (SIZE,))
    table = datasets.Dataset.from_dict({"x": inputs.numpy(), "y": targets.numpy()})
    for name, dataset, target in (
        ("a TensorDataset", TensorDataset(inputs, targets), "<= 0.3"),
        ("a Hugging Face dataset", table.with_format("torch"), "<= 1.15"),
        ("a plain dataset that draws nothing", Plain(inputs, targets), "<= 1.15"),
        ("a list of samples", list(zip(inputs, targets, strict=True)), "<= 1.15"),
        ("a dataset that draws for each sample", Noisy(inputs, targets), ""),
    ):
        loaders = {kind: kind(dataset, BATCH, shuffle=True) for kind in (Loader, DataLoader)}
        seconds = interleave({kind: lambda data=data: _epoch(data) for kind, data in loaders.items()}, 21)
        note = f"DataLoader {milliseconds([each * BATCH / SIZE for each in seconds[DataLoader]])} a batch"
        yield Row(f"Loader / DataLoader on {name}", ratios(seconds, Loader, DataLoader), target, note)


def _epoch(loader):
    started = time.process_time()
    assert sum(1 for _ in loader) == SIZE // BATCH
    return time.process_time() - started


def _as_inputs(numbers):
    return torch.tensor(numbers, dtype=torch.float64), torch.zeros(len(numbers))


def billion_samples(device):
    """From making the loader to the end of a run of one more step, which saves."""
    weight_engine(Checkpoint("warm_up"))[0].run([_as_inputs([1])])
    sources = [range(6 * 10**8), range(4 * 10**8)]
    for name, make in (
        ("shuffled", lambda: Loader(range(10**9), BATCH, shuffle=True, collate_fn=_as_inputs)),
        ("mixed", lambda: Loader(Mixture(sources, [0.7, 0.3], 10**9), BATCH, collate_fn=_as_inputs)),
    ):
        seconds, megabytes = {1: [], 2: []}, {1: [], 2: []}
        for repeat in range(5):
            for steps in (1, 2):
                engine, _ = weight_engine(Accumulate(samples=512), Checkpoint(f"{name}{repeat}"))
                before, started = resident.reset_peak(), time.perf_counter()
                with contextlib.redirect_stderr(io.StringIO()):
                    state = engine.run(make(), max_epochs=1, max_steps=steps)
                seconds[steps].append(time.perf_counter() - started)
                megabytes[steps].append(resident.peak_megabytes() - before)
                assert (state.step, state.resumed) == (steps, steps == 2)
        for steps, verb in ((1, "Starting"), (2, "Resuming")):
            yield Row(f"{verb} a billion {name} samples, in seconds", seconds[steps], "< 1")
            yield Row(f"{verb} them, in MB", megabytes[steps], "< 50", f"at most {max(megabytes[steps]):.1f}")


def padded_tokens(device):
    """An epoch of updates of 64 paragraphs, in batches of 8, with a token for each of the first 1,024 characters."""
    lengths = [min(len(each), LONGEST) for each in paragraphs()]

    def tokens(seed, **options):
        engine, _ = weight_engine(Accumulate(samples=64), lr=0.0)
        padded = record(engine, Events.FORWARD_STARTED, lambda state: len(state.batch[0]) * state.batch[0].max().item())
        engine.run(Loader(lengths, 8, shuffle=True, seed=seed, collate_fn=_as_inputs, **options))
        return sum(padded)

    shares = [tokens(seed, lengths=lengths) / tokens(seed) for seed in range(5)]
    yield Row("Padded tokens with lengths= / without", shares, "0.46 on Shakespeare", f"{len(lengths)} paragraphs")
