import math

import pytest
import torch
from ignite.engine import Engine as IgniteEngine

from camshaft import Alternate, Engine, Events, Every, TrainStep
from camshaft.handlers import Accumulate, Checkpoint, ClipGradients, GuardNonFinite, MixedPrecision
from tests.support import assert_same, batched, record, stop_at, token_loss, token_model, token_samples, weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
DATA = token_samples(18)


def lbfgs(model):
    return torch.optim.LBFGS(model.parameters(), max_iter=4, history_size=3, line_search_fn="strong_wolfe")


def engine_of(*handlers, kind=Engine):
    model = token_model()
    engine = kind(TrainStep(model, lbfgs(model), token_loss))
    for handler in handlers:
        handler.attach(engine)
    return engine, model


def decay(model):
    return 0.1 * sum(parameter.square().sum() for parameter in model.parameters())


def plain(batches, *, clip=None, penalty=lambda model: 0):
    model, first_losses = token_model(), []
    optimizer = lbfgs(model)
    for inputs, targets in batches:

        def closure(inputs=inputs, targets=targets):
            optimizer.zero_grad()
            loss = token_loss(model(inputs), targets) + penalty(model)
            loss.backward()
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            return loss.detach()

        first_losses.append(optimizer.step(closure).item())
    return model, first_losses


@pytest.mark.parametrize("kind", [Engine, IgniteEngine])
def test_lbfgs_equals_a_plain_loop(kind):
    engine, model = engine_of(kind=kind)
    losses = record(engine, Events.ITERATION_COMPLETED, lambda state: float(state.metrics["train/loss"]))
    engine.run(batched(DATA, 6))
    expected, expected_losses = plain(batched(DATA, 6))
    assert_same(model, expected)
    assert losses == expected_losses


def test_with_accumulation_clipping_and_a_term_that_a_listener_adds():
    engine, model = engine_of(Accumulate(3), ClipGradients(0.5))

    @engine.on(Events.BACKWARD_STARTED)
    def add_decay():
        engine.state.objective = engine.state.objective + decay(model)

    engine.run(batched(DATA, 2))
    assert_same(model, plain(batched(DATA, 6), clip=0.5, penalty=decay)[0], 1e-9)


def test_its_history_is_resumed():
    engine, _ = engine_of(Checkpoint("run", Every(steps=100)))
    stop_at(engine, 2)
    engine.run(batched(DATA, 6))
    engine, model = engine_of(Checkpoint("run"))
    engine.run(batched(DATA, 6))
    assert_same(model, plain(batched(DATA, 6))[0])


def spoil_a_later_pass(engine, step):
    passes = []

    @engine.on(Events.BACKWARD_STARTED)
    def spoil():
        passes.append(engine.state.iteration)
        if passes[-4:] == [step] * 4:
            engine.state.objective = engine.state.objective * math.nan


def test_a_skip_during_the_search_undoes_the_update():
    engine, model = engine_of(GuardNonFinite(max_skips=1))
    spoil_a_later_pass(engine, 2)
    with pytest.warns(UserWarning, match="not finite"):
        state = engine.run(batches := batched(DATA, 6))
    assert (state.step, state.skipped_steps) == (2, 1)
    assert_same(model, plain(batches[::2])[0])


def test_an_error_during_the_search_leaves_the_weights_unharmed():
    engine, model = engine_of(GuardNonFinite())
    before = weights(model)
    spoil_a_later_pass(engine, 1)
    with pytest.raises(FloatingPointError, match="unharmed"):
        engine.run(batched(DATA, 6))
    assert_same(model, before)


def test_lbfgs_beside_another_optimizer_needs_turns():
    model = token_model()
    first, second = lbfgs(model[0]), torch.optim.SGD(model[3].parameters(), lr=0)
    with pytest.raises(ValueError, match=r"only one.*Alternate"):
        TrainStep(model, [first, second], token_loss)
    steps = {"first": TrainStep(model, first, token_loss), "second": TrainStep(model, second, token_loss)}
    metrics = Engine(Alternate(steps)).run(batched(DATA, 18) * 2).metrics
    assert metrics["train/second/loss"] < metrics["train/first/loss"] - 0.01


def test_fp16_is_refused_and_bf16_runs():
    def run(precision):
        model = token_model(torch.float32)
        engine = Engine(TrainStep(model, lbfgs(model), token_loss)).attach(MixedPrecision(precision))
        return engine.run(batched(token_samples(6, torch.float32), 6), max_epochs=2).step

    with pytest.raises(ValueError, match=r"closure.*bf16"):
        run("fp16")
    assert run("bf16") == 2
