from collections import defaultdict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from ignite.engine import create_supervised_trainer
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from camshaft import Engine, TrainStep, adopt, evaluate
from camshaft.data.batches import move
from camshaft.handlers import ToDevice, Validate
from tests.support import batched, token_model, token_samples

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Sample:
    values: torch.Tensor
    station: str


class Graph:
    device = None

    def to(self, device):
        self.device = device
        return self


def test_every_container_keeps_its_type():
    x, times = torch.zeros(2), np.arange(2)
    batch = {
        "pair": Pair(x, [x.long(), 3, "name"]),
        "record": Sample(x, "Oban"),
        "packed": pack_sequence([x, x[:1]]),
        "graph": Graph(),
        "lists": defaultdict(list, a=(x,)),
        "times": times,
    }
    moved = move(batch, torch.device("meta"), torch.float64)
    assert type(moved["pair"]) is Pair and moved["pair"].x.is_meta and moved["pair"].x.dtype == torch.float64
    assert moved["pair"].y[0].dtype == torch.long and moved["pair"].y[1:] == [3, "name"]
    assert type(moved["record"]) is Sample and moved["record"].values.is_meta and batch["record"].values.is_cpu
    assert (
        type(moved["packed"]) is PackedSequence and moved["packed"].data.is_meta and moved["packed"].batch_sizes.is_cpu
    )
    assert moved["graph"].device == torch.device("meta") and moved["times"] is times
    assert moved["lists"].default_factory is list and moved["lists"]["a"][0].is_meta


def test_model_loss_and_batches_move_in_training_and_validation():
    model, loss_fn = token_model(torch.float32), nn.CrossEntropyLoss(torch.ones(5))
    data = [(x[:, 0], y[:, 0]) for x, y in batched(token_samples(4, torch.float32), 2)]
    engine = Engine(TrainStep(model, torch.optim.Adam(model.parameters()), loss_fn))
    engine.run(data)  # so that the optimizer has state to move
    state = engine.attach(ToDevice("cpu", torch.float64), Validate(data)).run(data)
    assert model[0].weight.dtype == loss_fn.weight.dtype == state.output["y_pred"].dtype == torch.float64
    assert state.metrics["valid/loss"] > 0


@pytest.mark.parametrize(("name", "problem"), [("gpu", "unknown"), ("cdua", "unknown"), ("cuda:99", "not available")])
def test_a_missing_or_misspelt_device(name, problem):
    with pytest.raises(ValueError, match=f"{problem}.*auto, cpu"):
        ToDevice(name)


class Tables(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        nn.init.zeros_(self.weight), nn.init.constant_(self.bias, 256.0)
        self.register_buffer("inv_freq", torch.tensor([0.3162]))
        self.register_buffer("levels", torch.tensor([0.3162]), persistent=False)
        self.register_buffer("turns", torch.tensor([1j]), persistent=False)
        self.register_buffer("positions", torch.zeros(1, 1), persistent=False)

    def forward(self, x, labels=None):
        prediction = super().forward(x + self.positions)
        return prediction if labels is None else nn.functional.l1_loss(prediction.float(), labels)


OBSERVED = torch.tensor([[256.5], [256.75]])  # bf16 has nothing between 256 and 258


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("batch", "options"),
    [
        ((torch.ones(2, 1), OBSERVED), {"loss_fn": nn.L1Loss()}),
        (OBSERVED.repeat(1, 3), {"loss_fn": nn.L1Loss(), "forward": lambda model, b: (model(b[:, :1]), b[:, 2:])}),
        ({"x": torch.ones(2, 1), "labels": OBSERVED}, {}),
    ],
)
def test_16_bits_round_weights_and_inputs_but_no_target_or_frequency(batch, options):
    model = Tables()
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0), **options))
    metrics = engine.attach(ToDevice("cpu", torch.bfloat16), Validate([batch])).run([batch]).metrics
    assert metrics["train/loss"] == metrics["valid/loss"] == 0.625 and model.weight.dtype == torch.bfloat16
    assert model.inv_freq == model.levels == torch.tensor(0.3162) and model.turns == 1j


def test_16_bits_work_in_inference_mode():
    model, handler = Tables(), ToDevice("cpu", torch.bfloat16)
    with torch.inference_mode():
        assert evaluate(model, [(torch.ones(2, 1), OBSERVED)], nn.L1Loss(), handlers=[handler]) == {"loss": 0.625}


def test_an_adopted_step_gets_its_target_uncast():
    model = Tables()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    trainer = adopt(create_supervised_trainer(model, optimizer, nn.L1Loss()), model, optimizer)
    assert trainer.attach(ToDevice("cpu", torch.bfloat16)).run([(torch.ones(2, 1), OBSERVED)]).output == 0.625


def test_a_target_that_is_computed_from_rounded_inputs_is_warned_of():
    model = Tables()
    step = TrainStep(model, torch.optim.SGD(model.parameters()), nn.L1Loss(), forward=lambda m, b: (m(b), b + 1))
    with pytest.warns(UserWarning, match="target itself in the batch"):
        Engine(step).attach(ToDevice("cpu", torch.bfloat16)).run([OBSERVED])
