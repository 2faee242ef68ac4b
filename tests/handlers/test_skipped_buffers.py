"""After a skip, a model with buffers is the model that never saw the window."""

import math

import pytest
import torch
from torch import nn

from camshaft import Engine, Events, TrainStep
from camshaft.handlers import Accumulate, GuardNonFinite
from camshaft.kit import preserved_buffers

pytestmark = pytest.mark.filterwarnings("ignore:The gradients of step")


class Centred(nn.Linear):
    def __init__(self, mean, persistent):
        super().__init__(2, 2)
        self.register_buffer("mean", mean, persistent=persistent)

    def forward(self, x):
        self.mean = x.mean(0) if self.mean is None else 0.9 * self.mean + 0.1 * x.mean(0)
        return super().forward(x - self.mean)


class Positions(nn.Linear):
    """A cache that is built anew when it is too short."""

    def __init__(self, persistent):
        super().__init__(2, 2)
        self.persistent, self.length = persistent, 0
        self.register_buffer("table", None, persistent=persistent)

    def grow(self, length):
        self.register_buffer("table", torch.arange(length).cos()[:, None], persistent=self.persistent)

    def forward(self, x):
        if len(x) > self.length:
            self.grow(len(x))
            self.length = len(x)
        return super().forward(x * self.table[: len(x)])


class FilledPositions(Positions):
    def __init__(self):
        super().__init__(persistent=False)
        self.table = torch.zeros(16, 1)

    def grow(self, length):
        self.table[:length] = torch.arange(length).cos()[:, None]


class PositionsNotedElsewhere(Positions):
    length = property(lambda self: self.notes["length"], lambda self, length: self.notes.update(length=length))

    def __init__(self):
        self.notes = {}
        super().__init__(persistent=False)


class Last(nn.Linear):
    """Its buffer becomes a view of the batch."""

    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("last", torch.zeros(2, dtype=torch.float16))

    def forward(self, x):
        result = super().forward(x + self.last)
        self.last.data = x[0]
        return result


MODELS = {
    "an unsaved statistic": lambda: Centred(torch.zeros(2), persistent=False),
    "a statistic that begins as None": lambda: Centred(None, persistent=True),
    "an unsaved statistic that begins as None": lambda: Centred(None, persistent=False),
    "a saved cache": lambda: Positions(persistent=True),
    "an unsaved cache": lambda: Positions(persistent=False),
    "a cache that is filled in place": FilledPositions,
    "a cache whose size is noted elsewhere": PositionsNotedElsewhere,
    "a lazy norm": lambda: nn.Sequential(nn.Linear(2, 2), nn.LazyBatchNorm1d()),
    "a view of the batch": Last,
}


def batches(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [tuple(torch.randn(2, length, 2, generator=generator)) for length in lengths]


def trained(build, data, *handlers):
    torch.manual_seed(0)
    model = build()
    Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), nn.MSELoss())).attach(*handlers).run(data)
    return model


@pytest.mark.parametrize("replay_mb", [0, 1])
@pytest.mark.parametrize("bad", [0, 1])
@pytest.mark.parametrize("kind", MODELS)
def test_a_skipped_window_leaves_no_trace(kind, bad, replay_mb):
    data, untouched = batches(3, 4, 5, 8, 6, 7), batches(3, 4, 5, 8, 6, 7)
    for each in (data, untouched):
        each[2 * bad + 1][0][0, 0] = math.nan
    model = trained(MODELS[kind], data, Accumulate(2), GuardNonFinite(1, replay_mb=replay_mb))
    expected = trained(MODELS[kind], untouched[: 2 * bad] + untouched[2 * bad + 2 :], Accumulate(2))
    torch.testing.assert_close(dict(model.state_dict()), dict(expected.state_dict()))
    torch.testing.assert_close(model.eval()(data[-1][0]), expected.eval()(data[-1][0]))
    torch.testing.assert_close(data, untouched, equal_nan=True)


def test_a_skipped_long_batch_does_not_rescale_a_llamas_positions():
    from transformers import LlamaConfig, LlamaModel  # late, since the ranks import this file

    class Llama(LlamaModel):
        def __init__(self):
            sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
            rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
            super().__init__(LlamaConfig(vocab_size=4, **sizes, max_position_embeddings=8, rope_parameters=rope))

        def forward(self, x):
            return super().forward(inputs_embeds=x.repeat(1, 8)[None]).last_hidden_state[0, :, :2]

    data = batches(6, 30, 12)
    data[1][1][0, 0] = math.nan
    model, expected = trained(Llama, data, GuardNonFinite(1)), trained(Llama, data[::2])
    assert torch.equal(model.rotary_emb.inv_freq, expected.rotary_emb.inv_freq)
    assert not torch.equal(model.rotary_emb.inv_freq, model.rotary_emb.original_inv_freq)


def test_a_new_buffer_with_nan_is_named_and_a_new_norm_is_reset():
    class Late(nn.Linear):
        def forward(self, x):
            self.register_buffer("mean", x.mean(0))
            self.norm = getattr(self, "norm", None) or nn.BatchNorm1d(2, affine=False)
            return super().forward(self.norm(x))

    with pytest.warns(UserWarning, match=r"no earlier value to go back to: 0\.mean\. "):
        model = trained(lambda: nn.Sequential(Late(2, 2)), [(torch.full((2, 2), math.nan),) * 2], GuardNonFinite(1))
    assert model[0].norm.running_var.tolist() == [1, 1]


def test_attributes_go_back_only_with_their_modules_buffers_and_the_mode_never():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2))
    with preserved_buffers(model):
        model[0](torch.rand(4, 2))
        model[0].note = model[1].note = model.note = 1
        model.eval()
    assert [hasattr(each, "note") for each in model.modules()] == [True, False, True]
    assert not any(each.training for each in model.modules())


def test_a_deleted_buffer_comes_back_as_what_it_was():
    model = Centred(torch.ones(2), persistent=False)
    with preserved_buffers(model):
        del model.mean
    assert ([name for name, _ in model.named_buffers()], list(model.state_dict())) == (["mean"], ["weight", "bias"])


class Tally(nn.Module):
    """Each pass adds its input to every buffer, its parts' too."""

    def __init__(self):
        super().__init__()
        self.weight, self.part, self.other = nn.Parameter(torch.ones(())), nn.Module(), nn.Module()
        self.part.register_buffer("total", torch.zeros(2))
        self.register_buffer("later", None)

    def forward(self, x):
        for buffer in self.buffers():
            buffer += x
        return self.weight * x


def move(model, holder, name):
    total = model.part.total
    del model.part.total
    holder.register_buffer(name, total)


BUFFER_CHANGES = {
    "none": lambda model: None,
    "added": lambda model: model.other.register_buffer("new", torch.ones(3, dtype=torch.float64)),
    "set": lambda model: setattr(model, "later", torch.ones(3)),
    "replaced": lambda model: setattr(model.part, "total", torch.full((2,), 7.0)),
    "removed": lambda model: delattr(model.part, "total"),
    "renamed": lambda model: move(model, model.part, "renamed"),
    "moved": lambda model: move(model, model.other, "total"),
    "resized": lambda model: model.part.total.resize_(5).fill_(3),
    "retyped": lambda model: setattr(model.part.total, "data", torch.full((2,), 0.1, dtype=torch.float64)),
    "in a new part": lambda model: model.other.add_module("inner", Tally().part),
}


@pytest.mark.parametrize("change", BUFFER_CHANGES)
def test_a_skip_puts_back_buffers_that_have_changed_during_the_run(change):
    models = Tally(), Tally()
    for model, inputs in zip(models, ([1.0, 2.0, 3.0], [1.0, 2.0, 3.0, math.nan]), strict=True):
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), nn.MSELoss())).attach(GuardNonFinite(1))
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), BUFFER_CHANGES[change], model)
        assert engine.run([(torch.tensor(x), torch.zeros(())) for x in inputs]).step == 3
    expected, found = ({name: each.tolist() for name, each in model.state_dict().items()} for model in models)
    assert found == expected
    assert dir(models[1].part) == dir(models[0].part)


ODD_BUFFERS = {
    "bool": lambda: torch.ones(3, dtype=torch.bool),
    "float8": lambda: torch.ones(3).to(torch.float8_e4m3fn),
    "conjugate": lambda: torch.tensor([1j]).conj(),
    "empty": lambda: torch.ones(0, 2),
    "transposed": lambda: torch.rand(2, 3).T,
    "expanded": lambda: torch.ones(1).expand(4),
    "infinite": lambda: torch.tensor([math.nan, -math.inf]),
    "sparse": lambda: torch.eye(3).to_sparse(),
    "meta": lambda: torch.ones(3, device="meta"),
    "with a gradient": lambda: torch.ones(3, requires_grad=True),
    "for inference": torch.inference_mode()(lambda: torch.ones(3)),
}


@pytest.mark.parametrize("kind", ODD_BUFFERS)
def test_any_kind_of_buffer_may_lie_beside_a_statistic(kind):
    def build():
        model = nn.BatchNorm1d(2)
        model.register_buffer("odd", odd)
        return model

    odd, data = ODD_BUFFERS[kind](), batches(3, 4, 5)
    data[1][1][0, 0], before = math.nan, repr(odd)
    model = trained(build, data, GuardNonFinite(1))
    assert (model.num_batches_tracked, model.odd is odd, repr(odd)) == (2, True, before)
