"""torchao's tensors are wrappers around several others."""

import pytest
import torch
from torch import nn
from torchao import optim, quantization

from camshaft import CheckpointError, Engine, TrainStep, load_model
from camshaft.handlers import EMA, Checkpoint
from camshaft.storage import subclasses
from tests.support import assert_same, plain_training

DATA = [tuple(pair) for pair in torch.randn(4, 2, 8, 64, generator=torch.Generator().manual_seed(0))]


@pytest.fixture(autouse=True)
def without_compiling():
    with torch.compiler.set_stance("force_eager"):
        yield


def layers(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))


def train(model, optimizer, steps):
    Engine(TrainStep(model, optimizer, nn.MSELoss())).attach(Checkpoint("run"), EMA()).run(DATA, max_steps=steps)
    return model


@pytest.mark.parametrize("kind", [optim.AdamW8bit, optim.AdamW4bit, optim.AdamWFp8])
def test_low_bit_moments_resume_to_the_plain_loops_bits(kind):
    for steps in (2, 4):
        train(model := layers(), kind(model.parameters(), 0.01), steps)
    assert_same(model, plain_training(plain := layers(), kind(plain.parameters(), 0.01), DATA, loss_fn=nn.MSELoss()))


def test_no_class_is_imported_for_a_file(monkeypatch):
    train(model := layers(), optim.AdamW8bit(model.parameters()), 2)
    monkeypatch.setattr(subclasses, "_subclasses", lambda kind: [])
    with pytest.raises(CheckpointError, match=r"OptimState8bit, and the program has not imported"):
        train(model := layers(), optim.AdamW8bit(model.parameters()), 4)


CONFIGS = {
    "int8": quantization.Int8WeightOnlyConfig,
    "int4": lambda: quantization.IntxWeightOnlyConfig(torch.int4),
    "dynamic": quantization.Int8DynamicActivationInt8WeightConfig,
}


@pytest.mark.parametrize("config", CONFIGS)
def test_quantized_weights_come_back_as_they_were(config):
    def build(seed):
        model = layers(seed)
        quantization.quantize_(model[0].requires_grad_(False), CONFIGS[config]())
        return model, torch.optim.AdamW(model[1].parameters())

    train(*build(0), 2)
    resumed, plain, loaded = train(*build(1), 4), plain_training(*build(0), DATA, loss_fn=nn.MSELoss()), build(2)[0]
    load_model(loaded, "run", weights="raw")
    assert torch.equal(resumed(DATA[0][0]), plain(DATA[0][0])) and torch.equal(loaded(DATA[0][0]), plain(DATA[0][0]))
    with pytest.raises(CheckpointError, match=r"shape: 0\.weight"):
        load_model(layers(), "run")
