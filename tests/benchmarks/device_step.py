"""A transformer's step with batches from the host, bf16 and clipping, against a loop that is tuned by hand."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from camshaft import Engine, Every, TrainStep
from camshaft.handlers import ClipGradients, EventBus, MixedPrecision, Throughput, ToDevice
from camshaft.sinks import MemorySink
from tests.benchmarks.timing import Alternating, Row
from tests.support import assert_same

#: Width, layers and tokens in a row. On a GPU, the small model waits for the host and the large one for the device.
SIZES = {"cuda": [(128, 2, 64), (1024, 12, 1024)], "cpu": [(32, 1, 16)]}
VOCABULARY, ROWS = 1024, 8


def token_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def optimizer_for(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)


def bare_steps(model, device):
    optimizer = optimizer_for(model)

    def train(batch):
        inputs, targets = (each.pin_memory() if device.type == "cuda" else each for each in batch)
        with torch.autocast(device.type, torch.bfloat16):
            logits = model(inputs.to(device, non_blocking=True))
            loss = token_loss(logits, targets.to(device, non_blocking=True))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return train


def device_step(device):
    device = torch.device(device)
    for width, layers, tokens in SIZES[device.type]:
        blocks = [
            nn.TransformerEncoderLayer(width, max(width // 64, 1), 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        ]
        model = nn.Sequential(nn.Embedding(VOCABULARY, width), *blocks, nn.Linear(width, VOCABULARY)).to(device)
        plain = copy.deepcopy(model)
        batches = [tuple(torch.randint(VOCABULARY, (2, ROWS, tokens))) for _ in range(8)]
        data = Alternating(batches, bare_steps(plain, device), device, block=10, blocks=22)
        bus = EventBus(MemorySink(), when=Every(steps=10))
        engine = Engine(TrainStep(model, optimizer_for(model), token_loss))
        engine.attach(ToDevice(device), MixedPrecision("bf16"), ClipGradients(1.0), Throughput(), bus).run(data)
        yield Row(f"A transformer of width {width} in bf16 / a bare loop", data.ratios(), "", data.note())
        assert_same(model, plain, 2e-3)
