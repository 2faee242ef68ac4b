"""`evaluate` and `predict` from call to return, against the loops that a user would write."""

from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from camshaft import evaluate, predict
from camshaft.handlers import ToDevice
from tests.benchmarks.timing import Row, interleave, milliseconds, now, ratios


@torch.no_grad()
def bare_evaluate(model, data, device):
    total, count = 0, 0
    for inputs, labels in data:
        loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        total, count = total + loss * len(labels), count + len(labels)
    return {"loss": float(total / count)}


@torch.no_grad()
def bare_predict(model, data, device):
    return torch.cat([model(inputs.to(device)).cpu() for inputs, _ in data])


def inference_cost(device):
    torch.set_num_threads(1)
    handlers = [] if device == "cpu" else [ToDevice(device)]
    pairs = {
        "evaluate": (partial(evaluate, loss_fn=nn.CrossEntropyLoss(), handlers=handlers), bare_evaluate),
        "predict": (partial(predict, handlers=handlers), bare_predict),
    }
    for width, batches in (512, 100), (1536, 30):
        layers = nn.Linear(256, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
        model = nn.Sequential(*layers).to(device).eval()
        data = DataLoader(TensorDataset(torch.randn(64 * batches, 256), torch.randint(10, (64 * batches,))), 64)

        def timed(work, model=model, data=data):
            started = now(device)
            work(model, data)
            return now(device) - started

        for name, (ours, bare) in pairs.items():
            bare = partial(bare, device=device)
            torch.testing.assert_close(ours(model, data), bare(model, data), rtol=1e-5, atol=1e-5)
            seconds = interleave({"ours": partial(timed, ours), "bare": partial(timed, bare)}, 21)
            note = f"{batches} batches, baseline {milliseconds([each / batches for each in seconds['bare']])} a batch"
            yield Row(f"`{name}` / a bare loop, width {width}", ratios(seconds, "ours", "bare"), "<= 1.05", note)
