import pytest
import torch

from camshaft import Events
from camshaft.handlers import EMA, Accumulate, Validate
from tests.support import Weight, gradients, weight_engine


@pytest.mark.parametrize("warmup", [True, False])
def test_validation_sees_the_average_and_training_the_raw_weights(warmup):
    engine, model = weight_engine(EMA(0.3, warmup=warmup), Accumulate(2), Validate([gradients(1)]))
    state = engine.run([gradients(1)] * 8)
    average = 0
    for step in range(1, 5):
        decay = min(0.3, (1 + step) / (10 + step)) if warmup else 0.3
        average = decay * average - (1 - decay) * step
    assert state.metrics["valid/loss"] == pytest.approx(average)
    assert model.w.item() == -4


def test_small_updates_of_bf16_weights_are_not_rounded_away():
    ema = EMA(0.999, warmup=False)
    engine, model = weight_engine(ema)
    model.bfloat16().w.data.fill_(100)
    engine.run([gradients(1)])
    assert ema.state_dict()["averages"]["w"].item() == pytest.approx(99.999)


def test_weights_loaded_after_the_run_are_the_ones_validated():
    validate = Validate([gradients(1)])
    engine, model = weight_engine(EMA(0.5, warmup=False), validate)
    engine.run([gradients(1)])
    assert validate.run(engine)["valid/loss"] == validate.run(engine)["valid/loss"] == -0.5
    model.load_state_dict(Weight(9.0).state_dict())
    assert validate.run(engine)["valid/loss"] == 9
    assert torch.equal(model.w.data, torch.tensor([9.0]))


def test_the_average_is_validated_after_a_run_that_failed_too():
    validate = Validate([gradients(1)])
    engine, model = weight_engine(EMA(0.5, warmup=False), validate)
    engine.add_event_handler(Events.ITERATION_STARTED(once=2), lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.run([gradients(1)] * 2)
    assert validate.run(engine)["valid/loss"] == -0.5
    model.load_state_dict(Weight(9.0).state_dict())
    assert validate.run(engine)["valid/loss"] == 9
