import copy
import weakref

import pytest
import torch
from ignite.engine import create_supervised_trainer
from torch import nn

from camshaft import Alternate, Engine, Events, Every, TrainStep, adopt
from camshaft.handlers import (
    Accumulate,
    Checkpoint,
    ClipGradients,
    EventBus,
    GradientStats,
    MixedPrecision,
    ToDevice,
    gradient_stats,
)
from tests.handlers.planting import Published
from tests.support import Recorder, assert_same, batched, stop_at, token_engine, token_loss, token_model, token_samples

EACH_STEP = Every(steps=1)
DATA = token_samples(12)


def norm(tensors):
    return torch.cat([each.detach().to_dense().double().flatten() for each in tensors]).norm().item()


def plain_stats(model, optimizer, batches, *, layers=None, clip=None, loss_fn=token_loss):
    layers, reports = layers or {name: list(model[int(name)].parameters()) for name in "03"}, []
    for step, (inputs, targets) in enumerate(batches, 1):
        optimizer.zero_grad()
        loss_fn(model(inputs), targets).backward()
        report = {"step": step}
        for name, own in layers.items():
            report[f"grad_norm/{name}"] = norm([torch.zeros(1), *(p.grad for p in own if p.grad is not None)])
        before = copy.deepcopy(layers)
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        for name, own in layers.items():
            change = [new.double() - old.double() for new, old in zip(own, before[name], strict=True)]
            report[f"update_ratio/{name}"] = norm(change) / norm(before[name])
        reports.append(report)
    return reports


def reports_of(engine, data, *handlers, when=EACH_STEP, depth=None, **limits):
    published = Published("gradient_stats")
    engine.attach(GradientStats(when, depth=depth), published, *handlers).run(data, **limits)
    return published.messages


def close_to(reports, rel=1e-9):
    return [pytest.approx(report, rel=rel) for report in reports]


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.1)


def test_it_equals_plain_torch_before_clipping_and_changes_no_weight():
    (engine, model), plain = token_engine(optimizer=torch.optim.AdamW), token_model()
    reports = reports_of(engine, batched(DATA, 1), Accumulate(2), ClipGradients(0.01), when=Every(steps=4))
    expected = plain_stats(plain, adamw(plain), batched(DATA, 2), clip=0.01)
    assert reports == close_to([expected[3], expected[5]])
    assert_same(model, plain, 1e-12)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.sparse = nn.Embedding(5, 4), nn.Embedding(5, 4, sparse=True)
        self.frozen, self.unused, self.head = nn.Linear(4, 4).requires_grad_(False), nn.Linear(1, 1), nn.Linear(4, 5)
        self.head.weight, self.gain = self.embed.weight, nn.Parameter(torch.tensor(2.0))

    def forward(self, tokens):
        return self.gain * self.head(self.frozen(self.embed(tokens) + self.sparse(tokens)))


def test_tied_frozen_unused_and_sparse_weights():
    model, data = Odd().double(), [(torch.tensor([[1, 1, 3]]), torch.tensor([[0, 2, 4]]))] * 2
    plain = copy.deepcopy(model)
    layers = {name: list(plain.get_submodule(name).parameters()) for name in ("embed", "sparse", "unused")}
    layers |= {"head": [plain.head.bias], "gain": [plain.gain]}
    reports = reports_of(Engine(TrainStep(model, torch.optim.SGD(model.parameters(), 0.1), token_loss)), data)
    assert reports == close_to(plain_stats(plain, torch.optim.SGD(plain.parameters(), 0.1), data, layers=layers))
    assert reports[0]["grad_norm/unused"] == reports[0]["update_ratio/unused"] == 0


def test_weights_that_are_zero_have_no_ratio_yet():
    model = nn.Sequential(nn.Linear(4, 5, bias=False)).double()
    nn.init.zeros_(model[0].weight)
    first, second = reports_of(Engine(TrainStep(model, adamw(model), token_loss)), batched(DATA, 6))
    assert "update_ratio/0" not in first and first["grad_norm/0"] > 0 and second["update_ratio/0"] > 0


def test_fp16_is_unscaled_and_an_overflow_is_not_reported():
    data, plain = batched(token_samples(4, torch.float32), 2), token_model(torch.float32)
    engine, _ = token_engine(dtype=torch.float32)
    spoilt = (data[0][0] * torch.nan, data[0][1])
    reports = reports_of(engine, [data[0], spoilt, data[1]], MixedPrecision("fp16"))
    assert reports == close_to(plain_stats(plain, torch.optim.SGD(plain.parameters(), 0.1), data), 1e-2)


def test_bf16_weights_show_the_change_that_was_really_made():
    data, plain = batched(token_samples(2, torch.bfloat16), 2), token_model(torch.bfloat16)
    engine, _ = token_engine(dtype=torch.bfloat16, lr=0.01)
    assert reports_of(engine, data) == close_to(
        plain_stats(plain, torch.optim.SGD(plain.parameters(), 0.01), data), 1e-5
    )


def test_a_skip_at_an_epochs_end_moves_the_report_to_the_next_update():
    engine, _ = token_engine()
    engine.add_event_handler(Events.BACKWARD_COMPLETED(once=3), lambda: engine.state.window.skip())
    reports = reports_of(engine, batched(DATA, 4), when=Every(epochs=1), max_epochs=2)
    assert [report["step"] for report in reports] == [3, 5]


def two_players():
    models = {name: token_model(seed=seed) for seed, name in enumerate(("critic", "artist"))}
    return Engine(Alternate({name: TrainStep(model, adamw(model), token_loss) for name, model in models.items()}))


def test_every_step_of_an_alternate_is_measured_also_across_a_resume():
    whole = reports_of(two_players(), batched(DATA, 2), when=Every(steps=4), depth=1)
    assert [(report["step"], *report)[:2] for report in whole] == [
        (4, "grad_norm/artist"),
        (5, "grad_norm/critic"),
        (6, "grad_norm/artist"),
    ]
    stop_at(first := two_players(), 4)
    parts = [
        reports_of(e, batched(DATA, 2), Checkpoint("run"), when=Every(steps=4), depth=1) for e in (first, two_players())
    ]
    assert parts == [whole[:1], whole[1:]]


def test_an_adopted_step_and_lbfgs():
    model, plain, data = token_model(), token_model(), batched(DATA, 6)
    optimizer = adamw(model)
    trainer = adopt(create_supervised_trainer(model, optimizer, token_loss), model, optimizer)
    expected = plain_stats(plain, adamw(plain), data)
    assert reports_of(trainer, data) == close_to(expected)
    (engine, model), before = token_engine(optimizer=torch.optim.LBFGS), token_model()[0]
    (report,) = reports_of(engine, data[:1])
    change = norm([new - old for new, old in zip(model[0].parameters(), before.parameters(), strict=True)])
    assert report["grad_norm/0"] == pytest.approx(expected[0]["grad_norm/0"])
    assert report["update_ratio/0"] == pytest.approx(change / norm(before.parameters()))


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Linear(1, 1)

    def forward(self, prediction, target):
        return (self.scale(prediction) - target).square().mean()


def test_depth_joins_a_thousand_tensors_under_names_that_mlflow_accepts():
    model, loss, sink = (
        nn.Sequential(*(nn.Sequential(*(nn.Linear(1, 1) for _ in range(250))) for _ in "12")),
        Weighted(),
        Recorder(),
    )
    optimizer = torch.optim.SGD([*model.parameters(), *loss.parameters()])
    engine = Engine(TrainStep(model, optimizer, loss)).attach(GradientStats(depth=1), EventBus(sink))
    engine.run([(torch.ones(1, 1), torch.ones(1, 1))])
    ((_, step, values),) = [(m.topic, m.step, m.values) for m in sink.of("gradient_stats")]
    assert list(values) == [
        f"{kind}/{name}" for kind in ("grad_norm", "update_ratio") for name in ("0", "1", "loss function")
    ]
    from camshaft.sinks.delivery.remote import legal_key  # here, since `make gpu` must not need MLflow

    assert step == 1 and all(legal_key(name) == name for name in values)
    assert values["grad_norm/1"] == pytest.approx(norm([each.grad for each in model[1].parameters()]))


def test_the_weights_are_copied_only_for_an_update_that_is_measured(monkeypatch):
    (engine, model), copies, alive, clone = token_engine(), [], [], torch.Tensor.clone

    def noting(tensor):
        result = clone(tensor)
        if tensor.data_ptr() == model[0].weight.data_ptr():
            copies.append(weakref.ref(result))
        return result

    def count(*_):
        alive.append(sum(each() is not None for each in copies))

    monkeypatch.setattr(torch.Tensor, "clone", noting)
    engine.state.optimizers[0].register_step_pre_hook(count)
    engine.add_event_handler(Events.ITERATION_COMPLETED, count)
    engine.attach(GradientStats(Every(steps=2))).run(batched(DATA, 3))
    assert alive == [0, 0, 1, 0] * 2


def test_when_must_be_a_schedule():
    with pytest.raises(TypeError, match="when must be an Every"):
        GradientStats(100)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("room", [0, 2**20])
def test_a_large_copy_waits_on_the_host(device, room, monkeypatch):
    monkeypatch.setattr(gradient_stats, "_MOST_BYTES_ON_DEVICE", room)
    plain = token_model()
    expected = plain_stats(plain, torch.optim.SGD(plain.parameters(), 0.1), batched(DATA, 6))
    assert reports_of(token_engine()[0], batched(DATA, 6), ToDevice(device)) == close_to(expected)
