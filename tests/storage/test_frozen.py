"""`Checkpoint(save_frozen=False)`."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

from camshaft import CheckpointError, Engine, Events, Every, Loader, TrainStep, load_model
from camshaft.cli import main
from camshaft.common.checksum import checksum
from camshaft.handlers import EMA, Checkpoint, Materialize, Seed
from tests.support import assert_same, stop_at, weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning:camshaft")

_generator = torch.Generator().manual_seed(0)
SAMPLES = [(torch.randn(6, generator=_generator), torch.randn(2, generator=_generator)) for _ in range(12)]


def adapted(seed=0):
    """A base of two layers with a tie, and a head."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 7), nn.Linear(7, 7), nn.Linear(7, 7), nn.Dropout(0.2), nn.Linear(7, 2))
    model[2].weight = model[1].weight
    model[0].weight.data[0, 0] = -0.0
    model[:3].requires_grad_(False)
    return model


def train(model, *handlers, folder="run", stop=99, listen=lambda engine: None, batch_size=4, **options):
    """Returns the weights and their averages."""
    engine, ema = Engine(TrainStep(model, torch.optim.AdamW(model.parameters(), lr=0.05), nn.MSELoss())), EMA(0.3)
    engine.attach(Seed(0), ema, Checkpoint(folder, Every(steps=1), **{"save_frozen": False, **options}), *handlers)
    stop_at(engine, stop)
    listen(engine)
    engine.run(Loader(SAMPLES, batch_size), max_steps=6)
    with ema.applied():
        averages = weights(model)
    return {**weights(model), **{f"ema.{key}": value for key, value in averages.items()}}


def saved_names(step, folder="run"):
    return {key for file in Path(folder, f"step_{step:08d}").glob("*.safetensors") for key in load_file(file)}


def has(step, name):
    return any(key.endswith(name) for key in saved_names(step))


def test_only_what_was_trained_is_saved_and_the_resume_is_exact():
    train(adapted(), stop=2)
    assert has(2, "4.weight")
    assert not [
        key for key in saved_names(2) if any(f"{layer}.weight" in key or f"{layer}.bias" in key for layer in "012")
    ]
    assert_same(train(adapted()), train(adapted(), folder="straight", save_frozen=True))
    assert not has(6, "0.weight")


def test_a_weight_that_is_in_no_optimizer_is_left_out_too():
    model = adapted().requires_grad_(True)
    engine = Engine(TrainStep(model, torch.optim.SGD(model[4].parameters()), nn.MSELoss()))
    engine.attach(Checkpoint("run", save_frozen=False)).run(Loader(SAMPLES, 4))
    assert has(3, "4.weight")
    assert not has(3, "0.weight")


def test_another_base_is_refused_and_the_run_is_left_whole():
    train(adapted(), stop=2)
    other = adapted()
    other[1].weight.data[3, 4] = other[1].weight[3, 4].nextafter(torch.tensor(9.0))
    with pytest.raises(CheckpointError, match=r"the model's 1\.weight is not the one that was trained on"):
        train(other)
    with pytest.raises(CheckpointError, match="is not the one"):
        train(adapted(seed=1), save_frozen=True)
    assert_same(train(adapted()), train(adapted(), folder="straight"))


def follow(engine):
    """As a teacher follows its student, with no gradient and no change of version."""
    model = engine.state.model
    engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=2), lambda: model[0].bias.data.add_(model[4].weight[0].data))


def train_for_a_while(engine):
    layer = engine.state.model[0]
    engine.add_event_handler(Events.STEP_STARTED(once=2), lambda: layer.bias.requires_grad_(True))
    engine.add_event_handler(Events.STEP_STARTED(once=3), lambda: layer.bias.requires_grad_(False))


def change_and_change_back(engine):
    """Only the average remembers."""
    bias = engine.state.model[0].bias
    for step in (2, 3):
        engine.add_event_handler(Events.STEP_STARTED(once=step), lambda: bias.data.neg_())


@pytest.mark.parametrize("listen", [follow, train_for_a_while, change_and_change_back])
def test_a_frozen_weight_that_has_changed_is_saved_from_then_on(listen):
    for stop in (1, 3, 4):
        train(adapted(), stop=stop, listen=listen)
    assert_same(train(adapted(), listen=listen), train(adapted(), folder="straight", listen=listen, save_frozen=True))
    assert [has(step, "0.bias") for step in (1, 3, 6)] == [False, True, True]
    assert not has(6, "0.weight")


def test_the_option_can_be_changed_in_mid_run():
    for stop, save_frozen in ((2, True), (3, False), (4, True), (5, False)):
        train(adapted(), stop=stop, save_frozen=save_frozen, listen=follow)
    assert_same(train(adapted(), listen=follow), train(adapted(), folder="straight", listen=follow))
    assert [has(step, "0.weight") for step in (2, 3, 4, 5)] == [True, False, True, False]
    assert all(has(step, "0.bias") for step in (2, 3, 4, 5))


def test_it_says_so_when_nothing_is_left_out(capsys):
    train(adapted().requires_grad_(True), stop=1)
    assert "leaves nothing out" in capsys.readouterr().err


def on_meta():
    with torch.device("meta"):
        return adapted()


def save_base(name, seed=0):
    save_file({key: value.clone() for key, value in adapted(seed).state_dict().items()}, name)


def test_materialize_loads_the_base_again_on_a_resume():
    save_base("base.safetensors")
    train(on_meta(), Materialize(weights="base.safetensors"), stop=2)
    assert not has(2, "0.weight")
    assert_same(train(on_meta(), Materialize(weights="base.safetensors")), train(adapted(), folder="straight"))
    save_base("base.safetensors", seed=1)
    with pytest.raises(CheckpointError, match="is not the one"):
        train(on_meta(), Materialize(weights="base.safetensors"))


def test_materialize_refuses_such_a_run_as_its_weights_and_the_remedy_works():
    save_base("base.safetensors")
    train(adapted())
    with pytest.raises(CheckpointError, match="Give Materialize the base model's weights"):
        train(on_meta(), Materialize(weights="run"), folder="next")

    def listen(engine):
        engine.add_event_handler(Events.STARTED, lambda: engine.state.resumed or load_model(engine.state.model, "run"))

    load_model(expected := adapted(), "run")
    ours = train(on_meta(), Materialize(weights="base.safetensors"), folder="next", listen=listen)
    theirs = train(expected, folder="straight")
    assert_same(*({k: v for k, v in each.items() if not k.startswith("ema.")} for each in (ours, theirs)))


@pytest.mark.parametrize("export", [None, ["model.safetensors"], ["shards", "--max-shard-size", "20"]])
def test_load_model_checks_the_base(export, capsys):
    averages = {key[4:]: value for key, value in train(adapted()).items() if key.startswith("ema.")}
    if export:
        assert main(["export", "run", *export]) == 0
        assert "leaves out the frozen weights" in capsys.readouterr().err
    path = export[0] if export else "run"
    model = adapted()
    assert not any(load_model(model, path))
    assert_same(weights(model), averages)
    other = adapted(seed=1)
    with pytest.raises(CheckpointError, match="pass strict=False"):
        load_model(other, path)
    assert_same(other, adapted(seed=1))
    with pytest.warns(UserWarning, match=r"missing: 0\.weight"):
        load_model(other, path, strict=False)
    assert_same(other[0], adapted(seed=1)[0])
    assert_same(other[4], model[4])


def test_a_base_that_was_trained_on_in_16_bits_is_recognised_in_32():
    model = adapted().bfloat16()
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), nn.MSELoss()))
    engine.attach(EMA(), Checkpoint("run", save_frozen=False)).run([tuple(each.bfloat16() for each in SAMPLES[0])])
    assert not has(1, "0.weight")
    assert not any(load_model(adapted(), "run"))


TYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.complex128, torch.int8, torch.int64]


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.sampled_from(TYPES), st.data())
def test_the_checksum_adds_up_over_pieces_and_sees_order_and_sign(shape, dtype, data):
    whole = (torch.arange(torch.Size(shape).numel()) % 13 + 1).view(shape)
    axis = data.draw(st.integers(0, len(shape) - 1))
    cut = data.draw(st.integers(0, shape[axis]))
    first, second = whole.to(dtype).tensor_split([cut], axis)
    total = checksum(whole.to(dtype))
    assert checksum(first) + checksum(second, [cut * (each == axis) for each in range(len(shape))]) == total
    for other in (-whole, whole.flip(axis)):
        assert (checksum(other.to(dtype)) == total) == torch.equal(other, whole)


def test_the_checksum_is_the_one_that_the_docs_define(monkeypatch):
    def factor(axis, index):
        number = index + ((axis + 1) << 48)
        for _ in range(3):
            number = number * 0x9E3779B97F4A7C15 % 2**64
            number ^= number >> 32
        return number | 1

    monkeypatch.setattr("camshaft.common.checksum._ELEMENTS_AT_ONCE", 8)
    values = torch.randn(5, 3)
    rows = enumerate(values.view(torch.int32).tolist())
    expected = sum(bits * factor(0, i) * factor(1, j) for i, row in rows for j, bits in enumerate(row))
    assert int(checksum(values)) % 2**64 == expected % 2**64
