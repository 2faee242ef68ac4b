"""Peak memory while a 1 GB model starts on four ranks, and while it is exported. The ranks run this file too."""

import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn

from camshaft import Engine, Events, TrainStep
from camshaft.distributed.launch import launch
from camshaft.handlers import Checkpoint, Materialize, Shard
from camshaft.kit import gather_json
from camshaft.storage.weights import export
from tests.benchmarks.ranks import mlp
from tests.benchmarks.resident import peak_megabytes, reset_peak
from tests.benchmarks.timing import Row
from tests.distributed.harness import torchrun

WIDTH, LAYERS = 2048, 60
MEGABYTES = 4 * LAYERS * WIDTH * (WIDTH + 1) / 1e6


def start_memory(device):
    """Always on the host, since four ranks would need four GPUs."""

    def launched(task, ranks):
        with patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"):  # so that freed tensors leave the process
            result = torchrun("-m", __name__, task, ranks=ranks, timeout=900)
        assert result.returncode == 0, result.stdout
        return [json.loads(Path("result.json").read_text()) / MEGABYTES]

    note = f"{MEGABYTES:.0f} MB of weights; the rank with the highest peak"
    yield Row("Peak memory / model, starting on 4 ranks: Materialize()", launched("initialize", 4), "<= 0.4", note)
    yield Row("Peak memory / model, exporting that run as shards", launched("export", 1))
    yield Row("Peak memory / model, starting on 4 ranks: Materialize(weights=)", launched("load", 4), "<= 0.4", note)
    yield Row("Peak memory / model, starting on 4 ranks: built whole", launched("whole", 4), "", note)


def measure(task):
    """The resident memory above that before the model was built, up to the first batch."""
    before, peaks = reset_peak(), []
    if task == "export":
        export(Path("run"), Path("shards"), max_shard_size="300MB")
        return peak_megabytes() - before
    with torch.device("cpu" if task == "whole" else "meta"):
        model = mlp(WIDTH, LAYERS)
    engine = Engine(TrainStep(model, torch.optim.AdamW(model.parameters()), nn.MSELoss())).attach(Shard(nn.Linear))
    if task != "whole":
        engine.attach(Materialize(weights="shards" if task == "load" else None))
    checkpoint = Checkpoint("run")
    engine.attach(*[checkpoint] * (task == "initialize"))
    engine.add_event_handler(Events.STARTED, lambda: (peaks.append(peak_megabytes() - before), engine.request_stop()))
    state = engine.run([tuple(torch.randn(2, 1, WIDTH))])
    if task == "initialize":
        checkpoint.save()
    return max(gather_json(state.layout, peaks[0]))


if __name__ == "__main__":
    peak = measure(sys.argv[1])
    if launch().rank == 0:
        Path("result.json").write_text(json.dumps(peak))
