import copy
import math
import random

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from camshaft import (
    Alternate,
    CheckpointError,
    Engine,
    Events,
    Every,
    Handler,
    Phase,
    TrainStep,
    load_model,
    on,
    predict,
)
from camshaft.handlers import EMA, Checkpoint, Materialize, Schedule, Seed, ToDevice, Validate
from camshaft.handlers.materialize import stand_ins
from tests.devices import on_each_device
from tests.support import assert_same, batched, plain_training, record, stop_at, token_loss, token_samples, weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning:camshaft")

SAMPLES = token_samples(8)
BATCHES = batched(SAMPLES, 4)


class Net(nn.Module):
    """It has a tie, a scalar, sizes that no number of ranks divides, and buffers that are saved and that are not."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.head = nn.Linear(4, 6), nn.Linear(6, 4), nn.Linear(4, 5)
        self.first, self.second, self.gain = nn.Linear(4, 4), nn.Linear(4, 4), nn.Parameter(torch.empty(()))
        self.second.weight = self.first.weight
        self.register_buffer("known", torch.empty(4, dtype=torch.bool))
        self.register_buffer("noise", torch.empty(4), persistent=False)
        self.reset_parameters()
        self.double()

    def reset_parameters(self):
        nn.init.constant_(self.gain, 2)
        self.known.fill_(True)
        self.noise = torch.randn(4)
        self.down.weight.data.mul_(0.5)

    def forward(self, x):
        x = self.down(self.up(x * self.known + self.noise).tanh())
        return self.gain * self.head(self.second(self.first(x)))


def on_meta(build=Net):
    with torch.device("meta"):
        return build()


def engine_of(model, *handlers, optimizer=torch.optim.AdamW):
    return Engine(TrainStep(model, optimizer(model.parameters(), lr=0.05), token_loss)).attach(*handlers)


def everything(model):
    return weights(model) | {name: buffer.clone() for name, buffer in model.named_buffers()}


def started(model, *handlers):
    """The model's tensors before its first step."""
    engine = engine_of(model, *handlers)
    seen = record(engine, Events.STARTED, lambda _: everything(model))
    engine.add_event_handler(Events.STARTED, engine.request_stop)
    engine.run(BATCHES)
    return seen[0]


def twin_of(values):
    model = Net()
    model.load_state_dict(values, strict=False)
    model.noise = values["noise"]
    return model


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adagrad])
def test_an_optimizer_and_a_scheduler_of_the_meta_model_train_as_in_a_plain_loop(optimizer):
    model, ema = on_meta(), EMA(0.5, warmup=False)
    weight, model.up.weight.note = model.up.weight, "kept"
    engine = engine_of(model, Materialize(), ToDevice("cpu"), ema, optimizer=optimizer)
    engine.attach(Schedule(torch.optim.lr_scheduler.ConstantLR(engine.state.optimizers[0], 0.5)))
    first = record(engine, Events.STARTED, lambda _: everything(model))
    engine.run(BATCHES[:1])
    plain = twin_of(first[0])
    assert_same(model, plain_training(plain, optimizer(plain.parameters(), lr=0.025), BATCHES[:1]), 1e-12)
    assert model.up.weight is weight and weight.note == "kept" and model.second.weight is model.first.weight
    assert_same(ema.averaged_weights()["up.weight"], (first[0]["up.weight"] + weight) / 2, 1e-12)
    after = everything(model)
    engine.run(BATCHES[:1])
    assert_same(first[1], after)


def test_the_values_are_the_modules_own_and_follow_the_seed():
    values = started(on_meta(), Materialize(), Seed(1))
    assert values["gain"] == 2 and values["known"].all() and values["noise"].std() > 0
    assert 0.35 < values["up.weight"].abs().max() <= 0.5 and 0.1 < values["down.weight"].abs().max() <= 0.5 / 6**0.5
    assert not torch.equal(values["first.bias"], values["second.bias"])
    assert_same(started(on_meta(), Materialize(), Seed(1)), values)
    assert not torch.equal(started(on_meta(), Materialize(), Seed(2))["up.weight"], values["up.weight"])
    drawn = [(torch.manual_seed(seed), started(on_meta(), Materialize()))[1]["up.weight"] for seed in (1, 1, 2)]
    assert torch.equal(drawn[0], drawn[1]) and not torch.equal(drawn[0], drawn[2])

    engine = engine_of(model := on_meta(), Materialize(), Seed(1))
    loss = Validate(BATCHES[:1]).run(engine)["valid/loss"]
    assert_same(everything(model), values)
    assert loss == pytest.approx(token_loss(twin_of(values)(BATCHES[0][0]), BATCHES[0][1]).item())


def unusual_init(module):
    """It reads, writes through views, assigns, and reaches into its children."""
    if isinstance(module, Net):
        row = module.up.weight[0]
        module.head.bias = nn.Parameter(torch.arange(5.0))
        module.head.weight.data = torch.arange(20.0).sin().view(5, 4) / module.up.weight.shape[0]
        module.first.bias.data.numpy()[:] = module.first.weight.sum(1).tolist()
        row.zero_()
        module.corner = module.down.weight[0, :2]
    elif isinstance(module, nn.Linear):
        module.weight.mul_(3)


@pytest.mark.parametrize("budget", [0, 2**20])
def test_init_equals_apply_on_the_initialised_model(budget, monkeypatch):
    monkeypatch.setattr(stand_ins, "BYTES_KEPT_WHOLE", budget)
    plain, model = twin_of(started(on_meta(), Materialize(), Seed(0))), on_meta()
    with torch.no_grad():
        plain.apply(unusual_init).double()
    assert_same(started(model, Materialize(unusual_init), Seed(0)), everything(plain))
    assert_same(model.corner, plain.corner.detach())


def test_torchs_own_layers_need_no_init():
    def build():
        parts = nn.LSTM(4, 4), nn.BatchNorm1d(4), nn.TransformerEncoderLayer(4, 2, 8), nn.Embedding(3, 4, 1)
        return nn.ModuleList([*parts, nn.Linear(4, 3, bias=False)])

    model = on_meta(build)
    model[4].weight = model[3].weight
    values = started(model, Materialize())
    assert not values["2.self_attn.out_proj.bias"].any() and values["1.running_var"].eq(1).all()
    assert not values["4.weight"][1].any() and values["4.weight"].abs().max() > 0.5  # the embedding's scheme
    plain = build()
    plain.load_state_dict(model.state_dict())
    assert_same(model[0](torch.ones(2, 4))[0], plain[0](torch.ones(2, 4))[0])


@pytest.mark.parametrize(
    "add",
    [
        lambda m, value: m.register_parameter("extra", nn.Parameter(value)),
        lambda m, value: m.register_buffer("extra", value),
        lambda m, value: m.register_buffer("extra", value.long(), persistent=False),
        lambda m, value: m.register_buffer("extra", value.bool()),
        lambda m, value: setattr(m, "extra", value),
    ],
)
def test_a_tensor_left_unset_is_named_and_the_remedies_work(add):
    def build(device):
        model = on_meta()
        add(model.up, torch.ones(3, device=device))
        return model

    def init(module):
        if hasattr(module, "extra"):
            setattr(module, "extra", torch.ones(3)) if module.extra.is_meta else module.extra.fill_(1)

    handler = Materialize()
    engine = engine_of(model := build("meta"), handler)
    with pytest.raises(ValueError, match=r"value to up\.extra\. "):
        engine.run(BATCHES)
    handler.init = init
    engine.run(BATCHES)
    started(real := build("cpu"), Materialize())
    assert model.up.extra.tolist() == real.up.extra.tolist() == [1, 1, 1]


@pytest.mark.parametrize("write", [lambda t: t[:2].zero_(), lambda t: t.mul_(0.5)])
def test_a_tensor_that_is_only_partly_set_or_scaled_is_unset(write):
    model = on_meta()
    model.extra = nn.Parameter(torch.ones(3, device="meta"))
    with pytest.raises(ValueError, match="value to extra"):
        started(model, Materialize(lambda module: module is model and write(model.extra)))


def test_weights_of_another_type_are_loaded_and_init_fills_only_the_rest(capsys):
    saved = {key: value.bfloat16() for key, value in weights(Net()).items() if not key.startswith(("head", "second.w"))}
    save_file(saved, "some.safetensors")
    init = lambda module: isinstance(module, Net) and [each.normal_() for each in module.parameters()]  # noqa: E731
    values = started(on_meta(), Materialize(init, "some.safetensors"), Seed(0))
    expected = started(on_meta(), Materialize(init), Seed(0))
    expected |= {key: value.to(expected[key].dtype) for key, value in saved.items()}
    assert_same(values, expected | {"second.weight": expected["first.weight"]})
    assert "lacks head.weight, head.bias, which will start afresh" in capsys.readouterr().err
    assert_same(started(Net(), Materialize(weights="some.safetensors"))["up.weight"], expected["up.weight"])


def test_weights_that_do_not_fit_are_refused_or_warned_of():
    def start(saved, part=""):
        save_file(saved, "file.safetensors")
        return started(on_meta(), Materialize(weights={part: "file.safetensors"}))

    with pytest.raises(CheckpointError, match="none of the model's weights"):
        start(layer := weights(nn.Linear(4, 6).double()))
    assert_same(start(layer, "up")["up.weight"], layer["weight"])
    with pytest.raises(CheckpointError, match="other shapes for weight, bias"):
        start(layer, "down")
    with pytest.raises(CheckpointError, match="quantized"):
        start(layer | {"weight": layer["weight"].to(torch.int8)}, "up")
    with pytest.warns(UserWarning, match="lacks bias.*has no offset"):
        start({"weight": layer["weight"], "offset": layer["bias"]}, "up")
    with pytest.raises(ValueError, match="Did you mean 'down'"):
        start(layer, "donw")


def test_a_resume_reads_no_weights_and_gets_the_unsaved_buffers_right(tmp_path):
    def train(folder, stop=None):
        model, called = on_meta(), []
        engine = engine_of(model, Materialize(called.append, "start.safetensors"), Seed(3), EMA(0.5))
        stop_at(engine.attach(Checkpoint(folder, Every(steps=9))), stop or 9)
        engine.run(BATCHES, max_epochs=2)
        return everything(model), len(called)

    save_file({key: value for key, value in weights(Net()).items() if "head" not in key}, "start.safetensors")
    expected, calls = train("straight")
    train("stopped", 1)
    (tmp_path / "start.safetensors").unlink()
    values, resumed_calls = train("stopped")
    assert_same(values, expected)
    assert (calls, resumed_calls) == (2, 1)

    load_model(scored := Net(), "straight")
    values = started(on_meta(), Materialize(weights="straight"))
    assert_same({key: values[key] for key in weights(scored)}, scored)


def test_what_a_handler_of_the_users_restores_is_kept():
    class Restorer(Handler):
        def on_attach(self, attachment):
            self.run = attachment.run

        @on(Events.STARTED, phase=Phase.RESTORE)
        def restore(self, engine):
            engine.state.model.up.weight.data.fill_(7)
            self.run.state.resumed = True

    values = started(on_meta(), Materialize(), Restorer())
    assert values["up.weight"].eq(7).all() and values["up.bias"].all()


def test_to_device_casts_the_model_and_a_loss_module_gets_values():
    model, loss_fn = on_meta(lambda: nn.Linear(2, 2)), on_meta(nn.PReLU)
    loss_fn.forward = lambda prediction, _: (prediction * loss_fn.weight).mean()
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), loss_fn))
    engine.attach(Materialize(), ToDevice("cpu", torch.bfloat16)).run([(torch.ones(2, 2), torch.ones(2))])
    assert model.weight.dtype == torch.bfloat16 and loss_fn.weight.item() == 0.25


def test_each_of_an_alternates_models_can_have_its_own_weights():
    models = {"a": on_meta(), "b": on_meta()}
    save_file(saved := weights(Net()), "b.safetensors")
    steps = {name: TrainStep(m, torch.optim.SGD(m.parameters(), lr=0), token_loss) for name, m in models.items()}
    state = Engine(Alternate(steps)).attach(Materialize(weights={"b": "b.safetensors"})).run(BATCHES)
    assert_same(models["b"], saved)
    assert math.isfinite(state.metrics["train/a/loss"]) and models["a"].up.weight.all()


def test_the_runs_own_random_numbers_do_not_depend_on_the_model():
    def draws(model, *handlers):
        engine = engine_of(model, Seed(0), *handlers)
        seen = record(engine, Events.STARTED, lambda _: (torch.rand(()).item(), random.random()))
        engine.run(BATCHES)
        return seen

    assert draws(on_meta(), Materialize()) == draws(Net())


def test_slips_are_refused():
    with pytest.raises(ValueError, match="Attach Materialize"):
        engine_of(on_meta(), ToDevice("cpu")).run(BATCHES)
    with pytest.raises(TypeError, match="goes in weights="):
        Materialize("model.safetensors")
    with pytest.raises(TypeError, match="must be a path"):
        Materialize(weights=Net().state_dict())
    with pytest.raises(ValueError, match=r"(?s)must keep the shape \(6,\).*initialising up"):
        started(on_meta(), Materialize(lambda module: setattr(module, "bias", None)))
    with pytest.raises(ValueError, match="Tie them where"):
        started(on_meta(), Materialize(lambda m: isinstance(m, Net) and setattr(m.first, "bias", m.second.bias)))
    with pytest.raises(ValueError, match="LazyLinear has no shapes yet"):
        engine_of(on_meta(lambda: nn.LazyLinear(5)), Materialize()).run(BATCHES)
    engine = engine_of(model := on_meta(), Materialize())
    engine.state.optimizers[0].state[model.gain]["slow"] = copy.deepcopy(model.gain)
    with pytest.raises(ValueError, match="AdamW has made its state on the meta device"):
        engine.run(BATCHES)


@on_each_device
def test_on_a_device_the_values_follow_the_seed_and_train_as_in_a_plain_loop(device):
    values = started(model := on_meta(), Materialize(), Seed(0), ToDevice(device))
    assert all(value.device.type == device for value in values.values()) and model.second.weight is model.first.weight
    engine_of(model := on_meta(), Materialize(), Seed(0), ToDevice(device)).run(BATCHES)
    plain = twin_of({key: value.cpu() for key, value in values.items()})
    assert_same(model.cpu(), plain_training(plain, torch.optim.AdamW(plain.parameters(), lr=0.05), BATCHES), 1e-8)


def test_a_meta_model_predicts_from_a_file():
    save_file((trained := nn.Linear(3, 2)).state_dict(), "weights.safetensors")
    with torch.device("meta"):
        model = nn.Linear(3, 2)
    for _ in range(2):
        outputs = predict(model, [torch.eye(3)], handlers=[ToDevice("cpu"), Materialize(weights="weights.safetensors")])
        assert torch.equal(outputs, trained(torch.eye(3)))


def interrupt(module):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "handlers",
    [
        lambda: [Materialize(weights="missing.safetensors")],
        lambda: [Materialize(interrupt)],
        lambda: [Materialize(), Checkpoint("other")],
    ],
)
def test_a_start_that_fails_leaves_no_zeros_for_the_next_engine_to_train(handlers):
    engine_of(nn.Linear(4, 5).double(), Checkpoint("other")).run(BATCHES)
    model = on_meta()
    with pytest.raises((CheckpointError, KeyboardInterrupt)):
        engine_of(model, *handlers()).run(BATCHES)
    assert all(each.is_meta for each in everything(model).values())
    assert_same(*(started(each, Materialize(), Seed(0)) for each in (model, on_meta())))


def test_a_validation_that_cannot_start_leaves_no_zeros_either():
    model, validate = on_meta(), Validate(BATCHES)
    with pytest.raises(CheckpointError, match="does not exist"):
        validate.run(engine_of(model, Materialize(weights="missing.safetensors"), validate))
    assert all(each.is_meta for each in everything(model).values())


def test_zeros_that_cannot_be_taken_back_are_reported():
    model, views = on_meta(), []

    class Viewer(Handler):
        @on(Events.STARTED, phase=Phase.SEED)
        def view(self, engine):
            views.extend(model.up.weight)

    with pytest.raises(CheckpointError, match="Build the model again"):
        engine_of(model, Materialize(weights="missing.safetensors"), Viewer()).run(BATCHES)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_layer_with_the_old_weight_norm_is_loaded():
    def build():
        return nn.utils.weight_norm(nn.Linear(4, 5, dtype=torch.float64))

    expected, model = build(), on_meta(build)
    save_file(expected.state_dict(), "weights.safetensors")
    engine_of(model, Materialize(weights="weights.safetensors")).run(BATCHES)
    engine_of(expected).run(BATCHES)
    assert_same(model, expected)


def test_the_average_starts_from_an_adapter_that_a_listener_loads():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 5)).double()

    save_file((tuned := build()).state_dict(), "base.safetensors")
    engine_of(tuned, Checkpoint("adapter", save_frozen=False)).run(BATCHES)
    with pytest.raises(CheckpointError, match="in a listener of STARTED"):
        engine_of(on_meta(build), Materialize(weights="adapter")).run(BATCHES)
    model, ours, theirs = on_meta(build), EMA(), EMA()
    engine = engine_of(model, Materialize(weights="base.safetensors"), ours)
    engine.add_event_handler(Events.STARTED, lambda: load_model(model, "adapter"))
    engine.run(BATCHES)
    engine_of(tuned, theirs).run(BATCHES)
    assert_same(ours.averaged_weights(), theirs.averaged_weights())


def test_a_view_of_a_weight_passes_its_gradient_on_after_the_weight_is_changed():
    started(model := on_meta(), Materialize())
    row = model.up.weight[0]
    with torch.no_grad():
        model.up.weight.clamp_(-0.1, 0.1)
    row.sum().backward()
    assert model.up.weight.grad.sum() == 4


class Calibrated(nn.Linear):
    def __init__(self, level=0):
        super().__init__(4, 4, dtype=torch.float64)
        self.level = level

    def get_extra_state(self):
        return self.level

    def set_extra_state(self, state):
        self.level = state


@pytest.mark.parametrize("kind", [int, torch.tensor])
def test_extra_state_comes_from_the_same_source_as_the_weights_would(kind):
    def build(level=0):
        return nn.Sequential(Calibrated(kind(level)).requires_grad_(False), nn.Linear(4, 5, dtype=torch.float64))

    def train(folder, weights, epochs):
        engine = engine_of(model := on_meta(build), Materialize(weights=weights), Checkpoint(folder, save_frozen=False))
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: setattr(model[0], "level", model[0].level + 1))
        engine.run(BATCHES, max_epochs=epochs)
        return model[0].level

    engine_of(build(10), Checkpoint("base")).run(BATCHES)
    engine_of(Calibrated(kind(20)), Checkpoint("part")).run([(BATCHES[0][0], BATCHES[0][1].clamp(max=3))])
    assert [train("run", "base", epochs) for epochs in (1, 2)] == [11, 12]
    assert train("other", {"": "base", "0": "part"}, 1) == 21
