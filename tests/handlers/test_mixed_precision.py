import math

import pytest
import torch

from camshaft import Engine, Events, TrainStep
from camshaft.handlers import EMA, ClipGradients, GuardNonFinite, MixedPrecision, Schedule, Validate
from tests.support import (
    Weight,
    assert_same,
    batched,
    gradients,
    mean_loss,
    record,
    token_engine,
    token_loss,
    token_model,
    token_samples,
    weight_engine,
)

DATA = batched(token_samples(6, torch.float32), 2)


def test_clipping_sees_unscaled_gradients():
    engine, model = weight_engine(ClipGradients(1.0), MixedPrecision("fp16"))
    engine.run([gradients(0.5)])
    assert model.w.item() == -0.5


def test_an_overflow_is_a_skipped_step():
    precision, ema = MixedPrecision("fp16"), EMA(0.5)
    engine, model = weight_engine(precision, ema, GuardNonFinite())
    scheduler = torch.optim.lr_scheduler.StepLR(engine.state.optimizers[0], 100)
    state = engine.attach(Schedule(scheduler)).run([gradients(1), gradients(math.inf), gradients(1)])
    assert (model.w.item(), state.step, precision.scale) == (-2, 2, 64)
    assert scheduler.last_epoch == ema.updates == 2


def test_fp16_equals_torchs_grad_scaler():
    precision = MixedPrecision("fp16", init_scale=2**19, growth_interval=2)
    engine, model = token_engine(precision, dtype=torch.float32)
    state = engine.run(DATA, max_epochs=5)
    plain = token_model(torch.float32)
    optimizer, scaler = torch.optim.SGD(plain.parameters(), lr=0.1), torch.GradScaler("cpu", 2**19, growth_interval=2)
    for inputs, targets in DATA * 5:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = token_loss(plain(inputs), targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert state.skipped_steps and state.step > 4
    assert precision.scale == scaler.get_scale()
    assert_same(model, plain)


def test_a_loss_that_is_always_nan_is_an_error():
    engine, model = weight_engine(MixedPrecision("fp16"))
    with pytest.raises(FloatingPointError, match="min_scale"):
        engine.run([gradients(math.nan)] * 100)
    assert model.w.item() == 0


@pytest.mark.parametrize(
    ("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16), ("auto", torch.float32)]
)
def test_training_and_validation_share_the_autocast(name, dtype):
    engine, _ = token_engine(MixedPrecision(name), Validate(DATA), dtype=torch.float32)
    seen = record(engine, Events.FORWARD_COMPLETED | Events.VALIDATION_FORWARD_COMPLETED, lambda s: s.prediction.dtype)
    in_backward = record(engine, Events.BACKWARD_STARTED, lambda _: torch.is_autocast_enabled("cpu"))
    engine.run(DATA)
    assert seen == [dtype] * 6 and not any(in_backward)


def test_a_forward_under_no_grad_does_not_cost_the_next_its_gradients():
    def forward(model, batch):
        with torch.no_grad():
            model(batch[0])
        return model(batch[0]), batch[1]

    model = token_model(torch.float32)
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=1), token_loss, forward=forward))
    engine.attach(MixedPrecision("bf16")).run(DATA)
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_an_exception_does_not_leak_the_autocast():
    engine, _ = token_engine(MixedPrecision("bf16"), dtype=torch.float32)
    engine.add_event_handler(Events.FORWARD_COMPLETED, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.run(DATA)
    assert not torch.is_autocast_enabled("cpu")


def test_a_forward_overflow_stays_out_of_batch_norm():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.BatchNorm1d(1))
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
    state = engine.attach(MixedPrecision("fp16")).run([(torch.tensor([[1e9], [0]]), torch.zeros(2, 1))])
    assert state.skipped_steps == 1 and model[1].running_var.item() == 1


def test_a_parameter_of_two_optimizers_is_unscaled_once():
    model = Weight()
    engine = Engine(TrainStep(model, [torch.optim.SGD(model.parameters(), lr=1) for _ in range(2)], mean_loss))
    engine.attach(MixedPrecision("fp16")).run([gradients(1)])
    assert model.w.item() == -2
