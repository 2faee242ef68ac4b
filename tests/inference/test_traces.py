"""Neither function leaves a trace on the model, the data, the random state or a run that is under way."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from camshaft import Events, Handler, Loader, evaluate, on, predict
from camshaft.handlers import (
    EMA,
    Accumulate,
    Checkpoint,
    ClipGradients,
    Compile,
    EventBus,
    GracefulStop,
    GradientSync,
    Schedule,
    Seed,
    Shard,
    ToDevice,
    Validate,
)
from tests.support import Augmented, assert_same, batched, token_engine, token_loss, token_model, token_samples, weights

SAMPLES = token_samples(10)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Loader(Augmented(SAMPLES), 2, shuffle=True),
        lambda: Loader(SAMPLES, 4, shuffle=True, num_workers=1, persistent_workers=True),
        lambda: DataLoader(Augmented(SAMPLES), 2, shuffle=True),
        lambda: DataLoader(SAMPLES, 2, shuffle=True, generator=torch.Generator().manual_seed(1)),
        lambda: DataLoader(SAMPLES, 4, shuffle=True, num_workers=1, persistent_workers=True),
    ],
)
def test_calls_on_the_training_data_from_a_listener_change_no_bit(make):
    def trained(looks):
        torch.manual_seed(0)
        data, handlers = make(), [ToDevice("cpu"), Seed(3), GradientSync()]
        engine, model = token_engine(Accumulate(2), *handlers, dropout=0.5)

        def look():
            predict(model, data, handlers=[ToDevice("cpu", torch.bfloat16), Seed(1)])
            evaluate(model, data, token_loss, handlers=handlers)

        if looks:
            engine.add_event_handler(Events.ITERATION_COMPLETED(once=1), look)
        engine.run(data, max_epochs=2)
        return model

    assert_same(trained(True), trained(False))


@pytest.mark.parametrize("fails", [False, True])
def test_modes_weights_and_dtypes_come_back(fails):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).eval(), nn.Dropout(), nn.Linear(4, 4))
    model[3].weight = model[0].weight
    before, parameters, seen = weights(model), list(model.parameters()), []

    def forward(model, batch):
        seen.append((model[2].training, model[1].running_mean.dtype, model[3].weight is model[0].weight))
        return 1 / 0 if fails else model(batch)

    with pytest.raises(ZeroDivisionError) if fails else contextlib.nullcontext():
        predict(model, [torch.ones(2, 4)], forward=forward, handlers=[ToDevice("cpu", torch.bfloat16)])
    assert seen == [(False, torch.bfloat16, True)]
    assert [module.training for module in model] == [True, False, True, True]
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert_same(model, before)


def test_a_recurrent_model_uses_its_own_weights_again():
    model, inputs = nn.LSTM(2, 3, batch_first=True), torch.ones(2, 4, 2)
    outputs = predict(model, [inputs], forward=lambda m, x: m(x)[0], handlers=[ToDevice("cpu", torch.float64)])
    model(inputs)[0].sum().backward()
    assert outputs.dtype == torch.float64 and all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_torchscript_model_is_lent_and_comes_back(dtype):
    model, inputs = torch.jit.script(nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))), torch.randn(4, 3)
    before, parameters = weights(model), list(model.parameters())
    outputs = predict(model, [inputs], handlers=[ToDevice("cpu", dtype), GradientSync()])
    assert outputs.dtype == dtype and model.training
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert_same(model, before)
    torch.testing.assert_close(outputs.float(), model.eval()(inputs))


def test_a_change_that_lasts_is_told(capsys):
    model = token_model()
    for _ in range(2):
        predict(model, batched(SAMPLES, 10), handlers=[Compile(backend="eager"), Shard()])
    told = [line for line in capsys.readouterr().err.splitlines() if "the model stays" in line]
    assert told == ["camshaft: After predict, the model stays compiled."]


def test_seed_chooses_the_draws_of_a_random_model():
    def draw(*handlers):
        return predict(nn.Identity(), [torch.ones(3)], forward=lambda _, x: torch.rand_like(x), handlers=handlers)

    first = draw(Seed(1))
    torch.rand(1)
    assert draw(Seed(1)).equal(first) and not draw(Seed(2)).equal(first) and draw().equal(torch.rand(3))


def test_a_handler_of_ones_own_takes_part():
    class Doubling(Handler):
        @on(Events.STARTED)
        def start(self, engine):
            self.factor = 2

        @on(Events.VALIDATION_BATCH_READ)
        def double(self, engine):
            engine.state.batch = engine.state.batch * self.factor

    assert predict(nn.Identity(), [torch.ones(2)], handlers=[Doubling()]).tolist() == [2, 2]


@pytest.mark.parametrize(
    "make",
    [
        EMA,
        EventBus,
        GracefulStop,
        lambda: Schedule(lambda optimizer, total_steps: None),
        lambda: Checkpoint("run"),
        lambda: ClipGradients(1),
        lambda: Validate([0]),
    ],
)
def test_a_handler_that_would_do_nothing_is_refused(make):
    with pytest.raises(ValueError, match=r"belongs to a training run.*load_model.*ema.applied"):
        predict(nn.Identity(), [torch.ones(2)], handlers=[make()])


def test_the_average_is_scored_within_applied():
    engine, model = token_engine(ema := EMA(0.9), Validate(batched(SAMPLES, 4)))
    validated = engine.run(batched(SAMPLES, 2)).metrics["valid/loss"]
    with ema.applied():
        assert evaluate(model, batched(SAMPLES, 4), token_loss) == {"loss": validated}


def test_long_work_shows_its_progress(capsys, monkeypatch):
    ticks = iter(range(0, 100, 6))
    monkeypatch.setattr("camshaft.kit.evaluation.time", SimpleNamespace(monotonic=lambda: next(ticks)))
    predict(token_model(), Loader(SAMPLES, 3))
    evaluate(token_model(), DataLoader(SAMPLES, 4), token_loss)
    assert capsys.readouterr().err.splitlines() == [
        "camshaft: prediction: batch 2 of 4, 0:00:12 left",
        "camshaft: evaluation: batch 2 of 3, 0:00:06 left",
    ]


def test_a_runs_own_handler_is_left_as_it_was_and_any_other_is_used_itself():
    class Counting(Handler):
        def __init__(self):
            super().__init__()
            self.sizes = []

        def on_attach(self, attachment):
            self.run = attachment.run

        @on(Events.VALIDATION_BATCH_READ)
        def count(self, engine):
            self.sizes.append(len(self.run.state.batch[0]))

    engine, model = token_engine(attached := Counting(), Validate(batched(SAMPLES, 5)))
    free, once = Counting(), Events.ITERATION_COMPLETED
    engine.add_event_handler(once, lambda: predict(model, batched(SAMPLES, 10), handlers=[attached, free]))
    engine.run(batched(SAMPLES, 5))
    assert (attached.sizes, free.sizes) == ([5, 5], [10, 10])
