"""Forward passes with and without a fault. The same cases run on a real GPU where there is one."""

import dataclasses
import functools
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from camshaft.checks.devices import check_devices
from camshaft.data.batches import move
from camshaft.ensemble.scores import crps
from tests.devices import on_each_device

GLOBAL = torch.ones(4)


class Scaler:
    def __init__(self):
        self.scale = torch.full((4,), 2.0)


class Slotted:
    __slots__ = ("scale",)

    def __init__(self):
        self.scale = torch.ones(4)


class Movable(Scaler):
    def to(self, device):
        self.scale = self.scale.to(device)
        return self


class MovesItsOwn(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.ones(4)

    def _apply(self, fn):
        self.table = fn(self.table)
        return super()._apply(fn)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


@dataclasses.dataclass
class Record:
    value: torch.Tensor


@functools.cache
def scripted():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.CompilationUnit("def f(x):\n    return x * torch.sigmoid(x)\n").f


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.lstm = nn.LSTM(4, 4, batch_first=True)
        self.own = MovesItsOwn()
        self.register_buffer("offset", torch.ones(4))
        self.register_buffer("graph", torch.eye(3).to_sparse())
        self.mask = torch.ones(4)
        self.alias = self.offset
        self.temperature = torch.tensor(2.0)
        self.order = torch.tensor([2, 0, 1])
        self.tables = {"sin": [torch.ones(4)]}
        self.helper = Scaler()
        self.slotted = Slotted()
        self.blocks = [nn.Linear(4, 4)]
        self.gains = [nn.Parameter(torch.ones(4))]
        self.generator = torch.Generator()


def make_batch():
    return {
        "x": torch.randn(3, 4),
        "lengths": torch.tensor([2, 3, 1]),
        "record": Record(torch.ones(4)),
        "movable": Movable(),
        "meta": types.SimpleNamespace(mean=torch.ones(4)),
        "std": np.ones(4, dtype=np.float32),
    }


def packed(x, lengths):
    return pack_padded_sequence(x[:, None].repeat(1, 3, 1), lengths, batch_first=True, enforce_sorted=False)


def add_in_place(total, x):
    total += x


def assign(tensor, index, value):
    tensor[index] = value
    return tensor


def on_default_device(x):
    with torch.device(x.device):
        return x + torch.ones(4) + torch.tensor([1.0])


def under_autocast(m, x):
    with torch.autocast(x.device.type, dtype=torch.bfloat16):
        return m.linear(x) + x


# Each is (a function of the model, x and the batch; the path blamed; words of the finding).
FAULTS = {
    "plain attribute": (lambda m, x, b: x * m.mask, "model.mask", "register_buffer"),
    "derived from an attribute": (lambda m, x, b: x * (m.mask[None] + 1).double(), "model.mask", "mul()"),
    "second name of a buffer": (lambda m, x, b: x + m.alias, "model.alias", "buffer"),
    "nested containers": (lambda m, x, b: x + m.tables["sin"][0], "model.tables['sin'][0]", "buffer"),
    "helper object": (lambda m, x, b: x / m.helper.scale, "model.helper.scale", "nn.Module"),
    "helper with slots": (lambda m, x, b: x / m.slotted.scale, "model.slotted.scale", "nn.Module"),
    "module in a list": (lambda m, x, b: m.blocks[0](x), "model.blocks[0]", "ModuleList"),
    "parameter in a list": (lambda m, x, b: x * m.gains[0], "model.gains[0]", "nn.Parameter"),
    "global": (lambda m, x, b: x + GLOBAL[:4], None, "a global"),
    "factory": (lambda m, x, b: torch.cat([x, torch.zeros(1, 4)]), None, "device=x.device"),
    "literal": (lambda m, x, b: x + torch.tensor([1.0]), None, "device=x.device"),
    "noise": (lambda m, x, b: x + torch.randn(x.shape), None, "device=x.device"),
    "legacy constructor": (lambda m, x, b: x + torch.FloatTensor(4).zero_(), None, "made at"),
    "device size": (lambda m, x, b: torch.arange(b["lengths"].max()) < b["lengths"], None, "made at"),
    "initial state": (lambda m, x, b: m.lstm(x, (torch.zeros(1, 4),) * 2), None, "lstm()"),
    "keyword": (lambda m, x, b: F.layer_norm(x, (4,), weight=torch.ones(4)), None, "layer_norm()"),
    "module in forward": (lambda m, x, b: nn.Linear(4, 4)(x), None, "__init__"),
    "from numpy": (lambda m, x, b: x + torch.from_numpy(np.ones(4)).float(), None, "as_tensor"),
    "numpy": (lambda m, x, b: m.linear(x).detach().numpy(), None, ".cpu().numpy()"),
    "numpy function": (lambda m, x, b: np.asarray(x), None, ".cpu().numpy()"),
    "array operand": (lambda m, x, b: x * np.ones(4), None, "numpy cannot read"),
    "not moved back": (lambda m, x, b: m.linear(x.cpu()), None, "sent to the CPU"),
    "legacy type": (lambda m, x, b: x + x.type(torch.FloatTensor), None, "sent to the CPU"),
    "batch object": (lambda m, x, b: x - b["meta"].mean, "batch['meta'].mean", ".to(device) method"),
    "batch array": (lambda m, x, b: x / torch.from_numpy(b["std"]), "batch['std']", "collate"),
    "batch array again": (lambda m, x, b: x / torch.as_tensor(b["std"][1:2]), "batch['std']", "collate"),
    "device index": (lambda m, x, b: m.mask[b["lengths"]], "model.mask", "Indexing"),
    "index_select": (lambda m, x, b: x.index_select(0, m.order), "model.order", "index_select()"),
    "values by index": (lambda m, x, b: assign(x, m.order, torch.ones(3, 4)), None, "Assigning"),
    "scalar written": (lambda m, x, b: add_in_place(torch.tensor(0.0), x.sum()), None, "add()"),
    "scalar stacked": (lambda m, x, b: torch.stack([x.sum(), m.temperature]), "model.temperature", "stack"),
    "device scalar": (lambda m, x, b: m.mask * x.sum(), "model.mask", "mul()"),
    "lengths": (lambda m, x, b: packed(x, b["lengths"]), None, "lengths"),
    "generator": (lambda m, x, b: torch.rand(2, device=x.device, generator=m.generator), None, "generator"),
}

SOUND = {
    "device=": lambda m, x, b: x + torch.ones(4, device=x.device) + torch.tensor([1.0], device=x.device),
    "device by name": lambda m, x, b: x + torch.ones(4, device=x.device.type) + m.mask.to(str(x.device)),
    "device of a weight": lambda m, x, b: x + torch.ones(4, device=next(m.parameters()).device),
    "default device": lambda m, x, b: on_default_device(x),
    "to": lambda m, x, b: x + m.mask.to(x) + m.mask.to(x.device) + m.mask.to(device=x.device, dtype=x.dtype),
    "type_as": lambda m, x, b: x + m.mask.type_as(x) + m.mask.type(x.type()),
    "dtype only": lambda m, x, b: x.to(torch.float64) + x.type(torch.int64) + x.to(dtype=torch.half),
    "is_cuda": lambda m, x, b: x + (m.mask.cuda(x.get_device()) if x.is_cuda else m.mask),
    "new": lambda m, x, b: x + x.new_zeros(4) + x.new_full((4,), 2) + x.new_tensor([1]) + x.new(4).zero_(),
    "like": lambda m, x, b: x + torch.randn_like(x) + torch.ones_like(m.mask, device=x.device),
    "as_tensor": lambda m, x, b: torch.as_tensor(x) + torch.as_tensor(b["std"], device=x.device),
    "scalars": lambda m, x, b: torch.where(x > 0, m.temperature * x / 2, torch.tensor(1.0)) * x.sum().item(),
    "scalar first": lambda m, x, b: torch.tensor(0.0) + x.sum() + x,
    "cpu indices": lambda m, x, b: x[m.order] + x[torch.arange(3), :] + x[[0, 1, 2]] + x[m.order >= 0],
    "assigning": lambda m, x, b: x + assign(assign(x.clone(), m.order, 1.0), 0, m.mask),
    "collecting on the cpu": lambda m, x, b: assign(torch.zeros(3, 4), slice(None), x).numpy(),
    "device sizes": lambda m, x, b: m.mask[: b["lengths"].max()].repeat(b["lengths"].max()).numpy(),
    "cpu numpy": lambda m, x, b: m.linear(x).detach().cpu().numpy() + x.numpy(force=True) + x.tolist(),
    "there and back": lambda m, x, b: x + torch.from_numpy(x.to("cpu").numpy()).to(x.device),
    "cpu work": lambda m, x, b: (m.mask * GLOBAL).numpy(),
    "copy": lambda m, x, b: x + torch.empty_like(x).copy_(m.mask.expand_as(x)),
    "module moved in forward": lambda m, x, b: nn.Linear(4, 4).to(x.device)(x),
    "module built in place": lambda m, x, b: nn.Linear(4, 4, device=x.device)(x),
    "custom _apply": lambda m, x, b: x + m.own.table + m.offset,
    "batch containers": lambda m, x, b: x + b["record"].value + b["movable"].scale,
    "packed": lambda m, x, b: pad_packed_sequence(m.lstm(packed(x, b["lengths"].cpu()))[0])[0] + x,
    "aliases": lambda m, x, b: x.data + x.T.T + nn.Parameter(x) + x.max(0).values + x.chunk(2)[0][0],
    "sparse": lambda m, x, b: torch.sparse.mm(m.graph, x) + x,
    "autograd function": lambda m, x, b: Double.apply(m.linear(x)) + x,
    "gradient": lambda m, x, b: torch.autograd.grad(m.linear(x.requires_grad_()).sum(), x)[0] + x,
    "vmap": lambda m, x, b: torch.vmap(lambda row: m.linear(row) + m.offset)(x) + x,
    "checkpoint": lambda m, x, b: checkpoint(m.linear, x, use_reentrant=False) + x,
    "torchscript": lambda m, x, b: scripted()(x) + x,
    "autocast": lambda m, x, b: under_autocast(m, x),
    "distribution": lambda m, x, b: torch.distributions.Normal(x, 1.0).rsample() + x,
    "printing": lambda m, x, b: f"{x} {x.sum():.2f}",
    "crps": lambda m, x, b: crps(x, x[:, 0], weights=torch.ones(3), ignore_nan=True) + x,
}


def check(case):
    return check_devices(Model(), make_batch(), forward=lambda model, batch: case(model, batch["x"], batch))


@pytest.mark.filterwarnings("ignore:__array_wrap__")
@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_found_with_its_line_path_and_fix(name):
    case, path, words = FAULTS[name]
    report = check(case)
    assert not report.ok
    (fault,) = report.faults
    inner = {"values by index": assign, "scalar written": add_in_place, "lengths": packed}.get(name)
    line = inner.__code__.co_firstlineno + 1 if inner else case.__code__.co_firstlineno
    assert (fault.file, fault.line, fault.path) == (__file__, line, path)
    assert words in f"{fault.problem} {fault.fix}"


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", SOUND)
def test_no_false_alarm(name):
    report = check(SOUND[name])
    assert report.ok, report


@on_each_device
@pytest.mark.parametrize("name", [*FAULTS, *SOUND])
def test_verdict_matches_a_real_gpu(name, device):
    """On a CPU every case runs, so what fails on a GPU fails because of the device."""
    case = FAULTS[name][0] if name in FAULTS else SOUND[name]
    batch = move(make_batch(), torch.device(device))
    try:
        case(Model().to(device), batch["x"], batch)
        ran = True
    except (RuntimeError, TypeError, IndexError):
        ran = False
    assert ran == (device == "cpu" or check(case).ok)
