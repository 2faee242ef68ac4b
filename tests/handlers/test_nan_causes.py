"""GuardNonFinite names the cause, and its replay changes nothing."""

import math
import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from ignite.engine import Engine as StockEngine
from ignite.engine import create_supervised_trainer
from ignite.metrics import MeanSquaredError
from torch import nn

from camshaft import Alternate, Engine, Events, Every, Handler, Loader, Loss, TrainStep, adopt, on
from camshaft import handlers as h
from camshaft.ensemble import RolloutStep
from camshaft.handlers import Accumulate, GuardNonFinite, MixedPrecision
from camshaft.kit import random_state
from tests.handlers.planting import PLACES, Published, Trap, Trapped, engine_of, samples
from tests.handlers.test_measuring import counting_backend
from tests.support import Recorder, assert_same, batched, from_the_docs, record, weights

NAN, MSE = math.nan, nn.MSELoss()
pytestmark = pytest.mark.filterwarnings("ignore:The gradients of step")


def failure(engine, data, guard=None, **limits):
    (guard or GuardNonFinite()).attach(engine)
    with pytest.raises(FloatingPointError) as raised:
        engine.run(data, **limits)
    return str(raised.value)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(function):
    return nn.Sequential(nn.Linear(4, 2), Calls(function))


FEATURES = {
    "plain": lambda: [],
    "bf16": lambda: [MixedPrecision("bf16")],
    "recompute": lambda: [h.Recompute(Trap)],
    "compile": lambda: [h.Compile(backend="eager")],
    "float64": lambda: [h.ToDevice("cpu", torch.float64), h.ClipGradients(1.0)],
}


@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("place", PLACES)
def test_it_names_the_batch_the_samples_and_the_place(place, features):
    published = Published()
    engine = engine_of(Trapped(), Accumulate(3), published, *FEATURES[features]())
    text = failure(engine, Loader(samples(12, **{place: 9}), 2))
    assert f"was in {PLACES[place]}" in text
    assert "on rank 0, in batch 5. That batch has the dataset's samples 8, 9." in text
    assert ("(row 1, sample 9 of the dataset)" in text) == (place == "input")
    (incident,) = published.messages
    assert text.startswith(incident.pop("text"))
    assert incident == {"kind": "non_finite", "place": place, "rank": 0, "batch": 5, "step": 2}


def with_ids(data):
    return [(x, y, index) for index, (x, y) in enumerate(data)]


def check_indices(options, window, counts=None, bad=7):
    """The batches carry their samples' indices, which the guard knows nothing of."""
    model = Trapped()
    engine = engine_of(model, window, forward=lambda model, batch: (model(batch[0]), batch[1]), counts=counts)
    seen = record(engine, Events.ITERATION_STARTED, lambda state: state.batch[2].tolist())
    text = failure(engine, Loader(with_ids(samples(23, forward=bad)), 3, **options), max_epochs=30)
    number = next(number for number, indices in enumerate(seen) if bad in indices)
    listed = ", ".join(map(str, seen[number]))
    assert re.search(rf"in batch {number + 1}\. That batch has the dataset's samples? {listed}\.", text)


@settings(max_examples=20)
@given(st.booleans(), st.booleans(), st.booleans(), st.booleans(), st.integers(1, 11), st.integers(0, 22))
def test_the_indices_are_those_of_the_batch(shuffle, lengths, weighted, counted, size, bad):
    options = {"shuffle": shuffle, "seed": bad}
    options |= {"lengths": [index * 7 % 10 for index in range(23)]} if lengths else {}
    options |= {"weights": [1 + 3 * (index == bad) for index in range(23)]} if weighted else {}
    window = Accumulate(size) if size < 4 else Accumulate(samples=size)
    check_indices(options, window, (lambda batch: batch[1].numel()) if counted else None, bad)


def test_the_indices_with_workers():
    check_indices({"shuffle": True, "num_workers": 1, "lengths": range(23)}, Accumulate(samples=7))


def test_the_indices_after_a_resume():
    data = Loader(with_ids(samples(12, input=3)), 2, shuffle=True)
    ((number, indices),) = [(n, batch[2].tolist()) for n, batch in enumerate(data, 1) if 3 in batch[2]]
    data.set_epoch(0)
    first, second = (engine_of(Trapped(), h.Checkpoint("run"), forward=lambda m, b: (m(b[0]), b[1])) for _ in "12")
    first.attach(GuardNonFinite()).run(data, max_steps=number - 1)
    text = failure(second, data, max_steps=6)
    assert f"in batch {number}. That batch has the dataset's samples {indices[0]}, {indices[1]}." in text


@pytest.mark.parametrize("role", ["weight 'last.weight'", "buffer 'norm.running_var'"])
def test_a_weight(role):
    model = Trapped(nn.BatchNorm1d(6).eval())
    model.state_dict()[role.split("'")[1]].view(-1)[1] = NAN
    assert f"The first NaN was in the {role}, on rank 0" in failure(engine_of(model), batched(samples(2), 2))


def test_a_bad_weight_is_not_called_unharmed_where_there_is_no_replay():
    model = Trapped()
    model.last.weight.data[0, 0] = NAN
    text = failure(engine_of(model), batched(samples(2), 2), GuardNonFinite(replay_mb=0))
    assert "cannot cure a weight" in text and "unharmed" not in text


def test_the_loss():
    engine = engine_of(Trapped(), loss_fn=lambda prediction, target: (prediction - 50).log().mean().square())
    assert "NaN was in the result of log in the loss," in failure(engine, batched(samples(2), 2))


def test_an_overflow_is_blamed_and_not_the_nan_that_it_leads_to():
    model = nn.Sequential(around(lambda x: (x + 200).exp()), nn.LayerNorm(2))
    text = failure(engine_of(model), batched(samples(2), 2))
    assert "The first inf was in the result of exp in the model's module '0.1' (Calls)" in text
    assert "It became NaN in the result of layer_norm in the model's module '1' (LayerNorm)" in text


class Masked(nn.Module):
    """Has each kind of harmless value: masks in the batch, in a buffer and filled in, and gaps in an input."""

    def __init__(self):
        super().__init__()
        self.attention, self.rest = nn.MultiheadAttention(4, 1), Trapped()
        self.register_buffer("causal", torch.full((2, 2), -math.inf).triu(1))

    def forward(self, batch):
        x = batch["x"]
        clean = batch["gaps"].nan_to_num()
        mixed = self.attention(clean, clean, clean, attn_mask=batch["mask"])[0]
        scores = (mixed @ mixed.T + self.causal).masked_fill(self.causal < 0, -math.inf)
        return self.rest(x) + scores.softmax(-1)


def masked_batch(**planted):
    ((x, y),) = batched(samples(2, **planted), 2)
    y[0, 0], gaps = NAN, torch.tensor([[1.0, NAN, 0, 2], [3, 1, NAN, 0]])
    return {"gaps": gaps, "mask": torch.tensor([[0, -math.inf], [0, 0]]), "y": y, "x": x}


def masked_error(prediction, target):
    return Loss((prediction - target)[target.isfinite()].square().mean(), count=3)


def masked_engine(loss_fn=masked_error):
    return engine_of(Masked(), Accumulate(2), loss_fn=loss_fn, forward=lambda model, batch: (model(batch), batch["y"]))


@pytest.mark.parametrize("place", PLACES)
def test_harmless_values_are_not_blamed(place):
    text = failure(masked_engine(), [masked_batch()] * 3 + [masked_batch(**{place: 1})])
    assert "was in " + PLACES[place].replace("[0]", "['x']").replace("trap", "rest.trap") in text
    assert "step 2" in text and "in batch 4" in text


def test_a_loss_that_fails_beside_masked_targets():
    def loss_fn(prediction, target):
        return Loss((prediction - target - 50).sqrt()[target.isfinite()].mean(), count=3)

    assert "was in the result of sqrt in the loss" in failure(masked_engine(loss_fn), [masked_batch()])


def test_a_mask_that_leaves_a_row_empty():
    batch = masked_batch()
    batch["mask"][0] = -math.inf
    text = failure(masked_engine(), [batch])
    assert "'attention' (MultiheadAttention)" in text and "was given the -inf of the input batch['mask']" in text


def test_minus_infinity_in_the_data_is_no_mask():
    (batch,) = batched(samples(2), 2)
    batch[0][1, 2] = -math.inf
    assert "The first -inf was in the input batch[0] (row 1)" in failure(engine_of(around(torch.sin)), [batch])


def test_a_target_that_is_masked_too_late_and_the_remedy():
    def too_late(prediction, target):
        return torch.where(target.isfinite(), (prediction - target).square(), 0).mean()

    def in_time(prediction, target):
        return torch.where(target.isfinite(), (prediction - target.nan_to_num()).square(), 0).mean()

    text = failure(masked_engine(too_late), [masked_batch()])
    assert "was in the input batch['y'] (row 0)" in text
    assert "came back in PowBackward0, in the backward pass of the loss" in text and "before that operation" in text
    assert masked_engine(in_time).attach(GuardNonFinite()).run([masked_batch()]).step == 1


class Broken(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * NAN


def with_a_hook(model):
    model[1].register_full_backward_hook(lambda module, made, given: (made[0] * NAN,))
    return model


def with_a_hook_on_a_weight(model):
    model[0].bias.register_hook(lambda gradient: gradient * NAN)
    return model


def in_place(x):
    x = x.clone()
    x[:1] /= 0
    return x


@pytest.mark.parametrize(
    ("model", "place"),
    [
        (lambda: around(Broken.apply), "BrokenBackward, in the backward pass of the model's module '1' (Calls)"),
        (lambda: with_a_hook(around(torch.sin)), "in the backward pass of the model's module '1' (Calls)"),
        (lambda: with_a_hook_on_a_weight(around(torch.sin)), "a hook or a sum gave to the weight '0.bias'"),
        (lambda: around(in_place), "the result of div in the model's module '1'"),
        (lambda: around(lambda x: x * torch.from_numpy(np.float32([NAN]))), "reached the model's module '1' (Calls)"),
        (lambda: around(lambda x: x * 1e12), "Finite gradients overflowed"),
    ],
)
def test_causes_that_no_plain_operation_shows(model, place):
    assert place in failure(engine_of(model()), batched(samples(2), 2))


OWN_GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw", [lambda: torch.rand(()).item(), random.random, np.random.rand, lambda: OWN_GENERATOR.random()]
)
def test_the_replay_draws_the_same_numbers(draw):
    draws = []

    def fails_for_one_number(x):
        draws.append(draw())
        return x * (NAN if draws[4:5] == draws[-1:] else 1)

    text = failure(engine_of(around(fails_for_one_number), Accumulate(3)), batched(samples(12), 2))
    assert "result of mul in the model's module '1' (Calls), on rank 0, in batch 5" in text and draws[3:6] == draws[6:]


def test_a_failure_that_does_not_come_again():
    faults = iter([1, NAN])
    text = failure(engine_of(around(lambda x: x * next(faults, 1)), Accumulate(2)), Loader(samples(4), 2))
    assert "did not reproduce the failure" in text and "the gradient of '0.bias' on rank 0" in text
    assert "batches 1 to 2, with the dataset's samples 0, 1, 2, 3." in text


def test_an_error_in_the_replay_does_not_end_the_run():
    factors = [1, None, NAN]
    engine = engine_of(around(lambda x: x * factors.pop()), GuardNonFinite(1))
    with pytest.warns(UserWarning, match="replay that looks for the cause failed with TypeError"):
        state = engine.run(batched(samples(4), 2))
    assert (state.step, state.skipped_steps) == (1, 1)


def test_a_window_that_is_too_large_to_hold_and_the_remedy():
    data = batched(samples(6, input=5), 2)
    text = failure(engine_of(Trapped(), Accumulate(3)), data, GuardNonFinite(replay_mb=100 / 2**20))
    assert "too large to hold. Raise replay_mb" in text
    assert PLACES["input"] in failure(engine_of(Trapped(), Accumulate(3)), data, GuardNonFinite(replay_mb=200 / 2**20))


def test_a_listener_that_changes_the_batch_in_place():
    engine = engine_of(Trapped(), Accumulate(2))

    @engine.on(Events.FORWARD_STARTED(once=3))
    def halve():
        engine.state.batch[0].mul_(0.5)  # which turns the one trap's key into the other's

    assert f"{PLACES['forward']}, on rank 0, in batch 3" in failure(engine, batched(samples(8, backward=4), 2))


def test_a_listener_that_adds_to_the_objective():
    engine = engine_of(model := Trapped())

    @engine.on(Events.BACKWARD_STARTED)
    def penalise():
        engine.state.objective = engine.state.objective + (model.last.bias * 0).sqrt().sum()

    text = failure(engine, batched(samples(2), 2))
    assert "SqrtBackward0, in the backward pass of the listener penalise on BACKWARD_STARTED" in text


def test_a_buffer_that_a_later_batch_spoils_is_not_blamed():
    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(6))

        def forward(self, x):
            self.mean = (self.mean + x.detach().mean(0)) / 2
            return x - self.mean

    text = failure(engine_of(Trapped(Centre()), Accumulate(2)), batched(samples(4, input=3), 2))
    assert "the input batch[0] (row 1), on rank 0, in batch 2" in text


def test_fp16_explains_what_is_no_overflow_and_counts_nothing():
    published, precision = Published(), MixedPrecision("fp16", init_scale=2.0**18)
    engine = engine_of(Trapped(), GuardNonFinite(), published, precision)
    state = engine.run(batched(samples(20, forward=19), 2))
    assert state.skipped_steps > 1 and precision.scale == 2.0**18 / 2**state.skipped_steps
    (incident,) = published.messages
    assert PLACES["forward"] in incident["text"] and incident["batch"] == 10


def test_fp16_gives_up_with_the_cause():
    engine = engine_of(Trapped(), GuardNonFinite(), MixedPrecision("fp16", init_scale=4, min_scale=0.5))
    with pytest.raises(FloatingPointError, match="min_scale") as raised:
        engine.run(batched(samples(2, backward=0), 2), max_steps=1)
    assert PLACES["backward"] in raised.value.__notes__[0]


def test_an_activation_that_overflows_in_fp16():
    model, published = nn.Sequential(Calls(lambda x: x.abs() * 0 + 3e4), nn.Linear(4, 2)), Published()
    nn.init.ones_(model[1].weight)
    engine_of(model, GuardNonFinite(), published, MixedPrecision("fp16")).run(batched(samples(2), 2))
    assert "The first inf was in the result of linear in the model's module '1'" in published.messages[0]["text"]


def alternating(model):
    other = Trapped()
    steps = {
        "other": TrainStep(
            other, torch.optim.AdamW(other.parameters()), MSE, forward=lambda m, b: (m(b[1].repeat(1, 2)), b[1])
        ),
        "main": TrainStep(model, torch.optim.AdamW(model.parameters()), MSE, forward=lambda m, b: (m(b[0]), b[1])),
    }
    return Engine(Alternate(steps))


def rolling_out(model):
    def unpack(batch):
        return batch[0], torch.stack([batch[1]] * 2, 1)

    return engine_of(
        model, step=RolloutStep, unpack=unpack, advance=lambda x, y, batch, lead: x + y.repeat(1, 2), leads=[1, 2]
    )


STEPS = {
    "plain": engine_of,
    "alternate": alternating,
    "rollout": rolling_out,
    "sam": lambda model: engine_of(model, step=from_the_docs("SAM")),
    "stock": lambda model: StockEngine(TrainStep(model, torch.optim.AdamW(model.parameters()), MSE)),
    "lbfgs": lambda model: Engine(TrainStep(model, torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2), MSE)),
}


def adopted(model, **options):
    optimizer = torch.optim.AdamW(model.parameters())
    return adopt(create_supervised_trainer(model, optimizer, MSE), model, optimizer, **options)


@pytest.mark.parametrize("step", [*STEPS, "adopted"])
@pytest.mark.parametrize("place", PLACES)
def test_other_steps(step, place):
    engine = adopted(Trapped(), loss_fn=MSE) if step == "adopted" else STEPS[step](Trapped())
    text = failure(engine, Loader(samples(8, **{place: 3}), 2)).replace("main.", "")
    assert PLACES[place] in text and "in batch 2. That batch has the dataset's samples 2, 3." in text


def test_an_adopted_step_without_its_loss():
    text = failure(adopted(Trapped()), Loader(samples(8, input=3), 2))
    assert "Pass loss_fn= to adopt" in text and "the input batch[0] (row 1, sample 3 of the dataset) of batch 2" in text


class Busy(Handler):
    """Changes all that a listener of a pass can change."""

    def __init__(self):
        super().__init__()
        self.sizes, self.generator = [], torch.Generator().manual_seed(0)

    @on(Events.FORWARD_STARTED)
    def disturb(self, engine):
        state = engine.state
        self.sizes.append(len(state.batch[0]))
        state.batch[1].add_(torch.rand((), generator=self.generator) + random.random() + np.random.rand())
        state.metrics["passes"] = state.metrics.get("passes", 0) + 1
        state.passes = getattr(state, "passes", 0) + 1
        state.window.report("passes", len(self.sizes))
        next(state.model.parameters()).data.mul_(0.99)

    def state_dict(self):
        return {"sizes": self.sizes}

    def load_state_dict(self, state):
        self.sizes = state["sizes"]


class Counting(nn.BatchNorm1d):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (1 + self.calls / 100)


def all_that_a_run_leaves(step, place, precision, replay_mb, skip):
    """With `replay_mb=0` there is no replay."""
    sink, busy, published, model = Recorder(), Busy(), Published(), Trapped(Counting(6))
    engine = adopted(model, loss_fn=MSE) if step == "adopted" else STEPS[step](model)
    handlers = [h.Seed(0), h.EMA(), h.EventBus(sink, when=Every(steps=1)), h.ClipGradients(1.0), published, busy]
    if step != "adopted":
        handlers += [Accumulate(2), h.TrainMetrics({"error": MeanSquaredError()}, when=Every(steps=2), step=skip)]
        handlers += [MixedPrecision(precision)] if precision and (step, precision) != ("lbfgs", "fp16") else []
    for handler in (*handlers, GuardNonFinite(2, replay_mb=replay_mb)):
        handler.attach(engine)
    seen = record(engine, Events.ITERATION_COMPLETED, lambda s: (s.iteration, s.window.count, s.output, s.batch))
    gradients = record(engine, Events.STEP_SKIPPED, lambda s: [each.clone() for each in s.window.gradients()])
    state = engine.run(Loader(samples(27, **{place: 7 if step == "alternate" else 4}), 3), max_epochs=2)
    reports = [(m.topic, m.step, m.values) for m in sink.messages if m.topic.startswith("train")]
    states = [handler.state_dict() for handler in handlers if isinstance(handler, MixedPrecision | Busy)]
    counters = state.step, state.skipped_steps, getattr(state, "passes", 0), model.norm.calls
    generators = random_state()["torch"], random.random(), np.random.rand(), busy.generator.get_state()
    tensors = [weights(state.model), seen, gradients, generators, dict(state.metrics)]
    return tensors, repr((reports, states, counters)), [each["place"] for each in published.messages]


@pytest.mark.parametrize(
    ("step", "place", "precision"),
    [
        *((step, "forward", None) for step in [*STEPS, "adopted"]),
        ("plain", "backward", "bf16"),
        ("plain", "input", "fp16"),
        ("sam", "forward", "fp16"),
        ("alternate", "input", "fp16"),
    ],
)
def test_the_replay_changes_nothing(step, place, precision):
    aim = "main" if step == "alternate" else None
    replayed, plain = (all_that_a_run_leaves(step, place, precision, size, aim) for size in (1, 0))
    torch.testing.assert_close(replayed[0], plain[0], rtol=0, atol=0, equal_nan=True)
    assert replayed[1] == plain[1]
    assert set(replayed[2]) == {place} and set(plain[2]) == {"unknown"}


def test_a_compiled_model_is_not_compiled_again_and_keeps_no_hook():
    counts = []
    for replay_mb in (0, 1):
        torch.compiler.reset()
        (graphs, backend), model = counting_backend(), Trapped()
        engine = engine_of(model, h.Compile(backend=backend), GuardNonFinite(1, replay_mb=replay_mb))
        assert engine.run(batched(samples(8, forward=3), 2)).step == 3
        assert not any(vars(part)[key] for part in model.modules() for key in ("_forward_hooks", "_forward_pre_hooks"))
        counts.append(len(graphs))
    assert counts[0] == counts[1] > 0


def test_a_sparse_embedding():
    model = nn.Sequential(nn.Embedding(5, 2, sparse=True), Calls(lambda x: (x * 0).sqrt()))
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), MSE))
    assert "SqrtBackward0" in failure(engine, [(torch.tensor([1, 1, 3]), torch.ones(3, 2))])


class Unusual(nn.Module):
    """Its tensors are packed, complex, batched by vmap, scripted or made late, and it takes a gradient itself."""

    def __init__(self):
        super().__init__()
        self.rnn, self.lazy, self.rest = nn.GRU(4, 4), nn.LazyBatchNorm1d(), Trapped()
        self.scripted = torch.jit.trace(nn.Linear(4, 4), torch.ones(1, 4))
        self.register_buffer("edges", torch.eye(2).to_sparse())
        self.register_buffer("spread", torch.ones(1).expand(4))

    def forward(self, x):
        hidden = self.rnn(nn.utils.rnn.pack_sequence([x.nan_to_num()]))[0].data
        hidden = torch.vmap(torch.sin)(torch.fft.fft(self.edges @ hidden).real) * self.spread
        (slope,) = torch.autograd.grad(self.scripted(self.lazy(hidden)).square().sum(), hidden, create_graph=True)
        return self.rest(x) + slope[:, :2]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("place", PLACES)
def test_unusual_tensors_do_not_hide_the_cause(place):
    engine = engine_of(Unusual(), GuardNonFinite(1), published := Published())
    assert engine.run(batched(samples(6, **{place: 3}), 2)).step == 2
    assert PLACES[place] in published.messages[0]["text"].replace("rest.", "")


def test_an_object_in_the_batch_that_cannot_be_searched_is_passed_over():
    class Table:
        def to_dict(self, orient): ...

    ((x, y),) = batched(samples(2, input=1), 2)
    engine = engine_of(Trapped(), forward=lambda model, batch: (model(batch[0]), batch[1]))
    assert PLACES["input"] in failure(engine, [(x, y, Table())])


def test_a_name_in_the_batch_stays_text():
    batch = {"\x1b[2J": torch.full((2, 4), NAN)}
    engine = engine_of(nn.Linear(4, 4), loss_fn=F.mse_loss, forward=lambda m, b: (m(*b.values()), torch.ones(2, 4)))
    assert "\x1b" not in failure(engine, [batch])


@pytest.mark.gpu
@pytest.mark.parametrize("place", PLACES)
def test_on_cuda(place):
    models = Trapped(), Trapped()
    for model, replay_mb in zip(models, (0, 1), strict=True):
        published, guard = Published(), GuardNonFinite(1, replay_mb=replay_mb)
        engine = engine_of(model, h.ToDevice("cuda"), h.Seed(0), Accumulate(2), published, guard)
        engine.run(Loader(samples(12, **{place: 5}), 2))
    assert PLACES[place] in published.messages[0]["text"] and "samples 4, 5" in published.messages[0]["text"]
    assert_same(*models)
