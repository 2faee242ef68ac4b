import copy
import logging
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

from camshaft.checks.devices import check_devices, locate_tensors


class Faulty(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.mask = torch.ones(4)
        self.unused = torch.ones(2)
        self.careful = torch.ones(4)

    def forward(self, x):
        for _ in range(3):
            x = self.linear(x * self.mask)
        noise = torch.randn(4)
        x = self.linear(x + noise) + self.careful.to(x.device)
        return x.numpy()


FIRST = Faulty.forward.__code__.co_firstlineno


def test_one_pass_reports_each_fault_once_and_the_rest_as_notes():
    report = check_devices(Faulty(), torch.ones(2, 4))
    assert not report
    found = [(fault.line - FIRST, fault.path) for fault in report.faults]
    assert found == [(2, "model.mask"), (4, None), (5, None)]
    assert f"made at {__file__}:{FIRST + 3} " in report.faults[1].problem
    notes = {note.path: note.problem for note in report.notes}
    assert list(notes) == ["model.unused", "model.careful"]
    assert "before use" in notes["model.careful"] and "before use" not in notes["model.unused"]
    table = str(report)
    assert f"{__file__}:{FIRST + 2}" in table and "register_buffer()" in table
    assert table.endswith("This would fail on a GPU: 3 faults, 2 notes.")


def test_notes_leave_it_ok_and_keys_cannot_drive_the_terminal():
    batch = {"x": torch.ones(4), "meta": types.SimpleNamespace(**{"\x1b[2J": torch.ones(1)})}
    report = check_devices(nn.Linear(4, 4), batch, forward=lambda model, batch: model(batch["x"]))
    assert report.ok and len(report.notes) == 1
    assert "\x1b" not in str(report) + str(locate_tensors(nn.ReLU(), batch))


class Restless(nn.Module):
    def __init__(self, fail):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.call = lambda x: self.layers(x)
        self.seen, self.history, self.calls, self.fail = torch.zeros(1), [], 0, fail
        self.generator, self.rng = torch.Generator().manual_seed(1), np.random.default_rng(1)
        self.totals = np.zeros(1)
        self.lock, self.logger = threading.Lock(), logging.getLogger("test")

    def forward(self, x):
        self.calls += 1
        self.totals += 1
        self.seen += torch.rand(1, generator=self.generator) + self.rng.random()
        self.cache = x.mul_(random.random() + np.random.rand())
        self.history.append(x)
        self.layers[0].weight.data.mul_(2)
        self.call(x).sum().backward()
        self.eval()
        if self.fail:
            x.numpy()
            raise KeyError("the user's own error")


@pytest.mark.parametrize("fail", [False, True])
def test_model_batch_and_random_state_are_untouched(fail):
    model, x = Restless(fail), torch.randn(3, 4)
    weight = model.layers[0].weight
    weight.grad = torch.ones(4, 4)
    state, kept, address = copy.deepcopy(model.state_dict()), x.clone(), weight.data_ptr()
    generators = torch.get_rng_state(), random.getstate(), np.random.get_state()[1:3]
    if fail:
        with pytest.raises(KeyError) as caught:
            check_devices(model, x)
        assert "numpy cannot read" in caught.value.__notes__[-1]
    else:
        assert check_devices(model, x).ok
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.layers[0].weight is weight and weight.data_ptr() == address and weight.device.type == "cpu"
    assert torch.equal(weight.grad, torch.ones(4, 4)) and model.layers[0].bias.grad is None
    assert torch.equal(x, kept) and model.seen == 0 and model.totals == 0
    assert (model.calls, model.history, hasattr(model, "cache")) == (0, [], False)
    assert all(module.training for module in model.modules())
    assert torch.equal(model.generator.get_state(), torch.Generator().manual_seed(1).get_state())
    assert model.rng.random() == np.random.default_rng(1).random()
    assert torch.equal(generators[0], torch.get_rng_state()) and generators[1] == random.getstate()
    np.testing.assert_equal(generators[2], np.random.get_state()[1:3])


def test_the_loss_is_checked_and_a_loss_module_moves():
    model, batch, weights = nn.Linear(4, 3), (torch.ones(2, 4), torch.tensor([0, 2])), torch.ones(3)
    assert check_devices(model, batch, loss_fn=nn.CrossEntropyLoss(weights)).ok
    report = check_devices(model, batch, loss_fn=lambda p, y: nn.functional.cross_entropy(p, y, weights))
    assert "closure" in report.faults[0].problem


@pytest.mark.parametrize("sort", [True, False])
def test_a_packed_batch_is_sound(sort):
    batch = nn.utils.rnn.pack_sequence([torch.ones(3, 4), torch.ones(2, 4)], enforce_sorted=sort)
    report = check_devices(nn.LSTM(4, 2), batch)
    assert not report.faults and not report.notes, report


def test_a_fault_inside_torch_points_at_the_call():
    model = nn.Linear(4, 4)
    del model.bias
    model.bias = torch.zeros(4)
    (fault,) = check_devices(model, torch.ones(4)).faults
    assert (fault.file, fault.path) == (__file__, "model.bias")


def transformer(model, x):
    mask = nn.Transformer.generate_square_subsequent_mask(5, device=x.device)
    return model(x, x, tgt_mask=mask, src_key_padding_mask=x.new_zeros(2, 5, dtype=torch.bool))


TORCH_MODULES = {
    "transformer": (lambda: nn.Transformer(8, 2, 1, 1, 16, batch_first=True), (2, 5, 8), transformer),
    "attention": (
        lambda: nn.MultiheadAttention(8, 2, add_zero_attn=True),
        (5, 2, 8),
        lambda m, x: m(x, x, x),
    ),
    "lstm": (lambda: nn.LSTM(8, 4, 2, bidirectional=True, dropout=0.1), (5, 2, 8), None),
    "gru": (lambda: nn.GRU(8, 4), (5, 2, 8), None),
    "cell": (lambda: nn.LSTMCell(8, 4), (2, 8), None),
    "convolutions": (
        lambda: nn.Sequential(
            nn.Conv2d(3, 4, 3, padding=1, padding_mode="circular"),
            nn.BatchNorm2d(4),
            nn.MaxPool2d(2),
            nn.utils.parametrizations.spectral_norm(nn.ConvTranspose2d(4, 4, 2)),
            nn.Upsample(scale_factor=2),
        ),
        (2, 3, 8, 8),
        None,
    ),
    "lazy": (lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()), (2, 8), None),
    "compiled": (lambda: torch.compile(nn.Linear(8, 4), backend="eager"), (2, 8), None),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", TORCH_MODULES)
def test_no_finding_on_torchs_own_modules(name, training):
    build, shape, forward = TORCH_MODULES[name]
    model = build().train(training)
    with torch.set_grad_enabled(training):
        report = check_devices(model, torch.randn(shape), forward=forward)
    assert not report.faults and not report.notes, report
    assert name != "lazy" or model[0].has_uninitialized_params()


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "microsoft/resnet-50"])
def test_no_finding_on_pretrained_models_until_a_fault_is_planted(name):
    transformers = pytest.importorskip("transformers")
    tokens = torch.randint(1000, (2, 8))
    if "gpt2" in name:
        loader = transformers.AutoModelForCausalLM
        batch = {"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones(2, 8).tril(5).long()}
    else:
        loader = transformers.AutoModelForImageClassification
        batch = {"pixel_values": torch.randn(2, 3, 32, 32), "labels": tokens[:, 0]}
    try:
        model = loader.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    for training in False, True:
        report = check_devices(model.train(training), batch, forward=lambda m, b: m(**b))
        assert not report.faults and not report.notes, report
    first = next(iter(batch))
    report = check_devices(model, batch, forward=lambda m, b: m(b[first].cpu()))
    assert report.faults[0].file == __file__


def test_mistakes_are_named():
    with pytest.raises(TypeError, match=r"must be an nn\.Module"):
        check_devices(torch.relu, torch.ones(1))
    with pytest.raises(ValueError, match=r"model\.weight is on meta"):
        check_devices(nn.Linear(1, 1, device="meta"), torch.ones(1))
    with pytest.raises(TypeError, match=r"\(input, target\)"):
        check_devices(nn.Linear(1, 1), torch.ones(2, 1), loss_fn=nn.MSELoss())


def test_locate_tensors_lists_everything_without_running():
    model = Faulty()
    model.register_buffer("offset", torch.zeros(1, dtype=torch.int64))
    model.itself = [model]
    batch = {"x": torch.ones(2, 4), "meta": types.SimpleNamespace(mean=torch.ones(4))}
    located = locate_tensors(model.to("meta"), batch)
    assert {found.path: (found.kind, found.device.type, found.shape) for found in located} == {
        "model.linear.weight": ("parameter", "meta", (4, 4)),
        "model.linear.bias": ("parameter", "meta", (4,)),
        "model.offset": ("buffer", "meta", (1,)),
        "model.mask": ("hidden", "cpu", (4,)),
        "model.unused": ("hidden", "cpu", (2,)),
        "model.careful": ("hidden", "cpu", (4,)),
        "batch['x']": ("batch", "cpu", (2, 4)),
        "batch['meta'].mean": ("hidden", "cpu", (4,)),
    }
    rows = [line.split() for line in str(located).splitlines()]
    assert ["model.offset", "buffer", "meta", "int64", "[1]"] in rows
