"""Optimizers that train on one set of weights, and are evaluated on another."""

import copy

import pytest
import schedulefree
from ignite.engine import Engine as StockEngine
from ignite.engine import create_supervised_evaluator
from ignite.metrics import Loss
from safetensors.torch import load_file

from camshaft import Events, Every, load_model
from camshaft.cli import main
from camshaft.handlers import EMA, Checkpoint, EventBus, Validate
from tests.support import (
    Recorder,
    assert_same,
    batched,
    plain_training,
    record,
    stop_at,
    token_engine,
    token_loss,
    token_model,
    token_samples,
    weights,
)

DATA, VALID = batched(token_samples(12), 2), batched(token_samples(4, seed=2), 4)


class ModeOutsideTheState(schedulefree.SGDScheduleFree):
    def state_dict(self):
        state = super().state_dict()
        for group in state["param_groups"]:
            del group["train_mode"]
        return state

    def load_state_dict(self, state):
        mode = self.param_groups[0]["train_mode"]
        super().load_state_dict(state)
        self.param_groups[0]["train_mode"] = mode


KINDS = [
    schedulefree.AdamWScheduleFree,
    schedulefree.SGDScheduleFree,
    schedulefree.RAdamScheduleFree,
    schedulefree.AdamWScheduleFreeReference,
    ModeOutsideTheState,
]


def plain(kind, steps):
    """The training weights and the eval weights."""
    model = token_model()
    optimizer = kind(model.parameters(), lr=0.1)
    optimizer.train()
    trained = weights(plain_training(model, optimizer, DATA[:steps]))
    optimizer.eval()
    return trained, model


def score(model):
    return token_loss(model(VALID[0][0]), VALID[0][1]).item()


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("listeners", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_eval_weights_are_scored_and_saved_and_the_training_is_untouched(kind, listeners):
    sink, every = Recorder(), Every(steps=2)
    for stop in (3, 99):
        handlers = Validate(VALID, every, at_start=True), Checkpoint("run", every), EventBus(sink)
        engine, model = token_engine(*handlers, optimizer=kind)
        if listeners:
            engine.add_event_handler(Events.VALIDATION_STARTED, engine.state.optimizers[0].eval)
            engine.add_event_handler(Events.VALIDATION_COMPLETED, engine.state.optimizers[0].train)
        stop_at(engine, stop)
        engine.run(DATA)
    assert_same(model, plain(kind, 6)[0])
    scores = {step: score(plain(kind, step)[1]) for step in (0, 2, 4, 6)}
    assert sink.series("valid/loss", "validation") == pytest.approx(scores, abs=1e-14)
    for step in (2, 3, 6):
        load_model(loaded := token_model(seed=9), "run", which=step)
        assert_same(loaded, plain(kind, step)[1])
    assert main(["export", "run", "model.safetensors"]) == 0
    assert_same(load_file("model.safetensors"), plain(kind, 6)[1])
    first, second = sink.series("params", "run_started").values()
    assert first == second


@pytest.mark.parametrize("loop", [{}, {"kind": StockEngine}])
def test_it_trains_with_no_handler_and_no_call_of_train(loop):
    engine, model = token_engine(optimizer=KINDS[0], **loop)
    engine.run(DATA)
    assert_same(model, plain(KINDS[0], 6)[0])
    engine.state.optimizers[0].eval()
    assert_same(model, plain(KINDS[0], 6)[1])


@pytest.mark.parametrize("loop", [{}, {"kind": StockEngine}])
def test_with_an_average_that_is_scored_and_saved(loop):
    validate = Validate(VALID, Every(steps=2))
    engine, model = token_engine(EMA(0.5, warmup=False), validate, Checkpoint("run"), optimizer=KINDS[0], **loop)
    seen = record(engine, Events.VALIDATION_STARTED, lambda _: weights(model))
    engine.run(DATA)
    validate.run(engine)
    average = weights(token_model())
    for step in range(1, 7):
        average = {key: (average[key] + value) / 2 for key, value in plain(KINDS[0], step)[0].items()}
    load_model(loaded := token_model(seed=9), "run")
    assert_same(loaded, average, 1e-14)
    assert_same(seen[-2:], [weights(loaded)] * 2)
    assert_same(model, plain(KINDS[0], 6)[0])


@pytest.mark.parametrize("afterwards", ["nothing", "eval", "load"])
def test_validating_after_the_run(afterwards):
    engine, model = token_engine(validate := Validate(VALID), Checkpoint("run", Every(steps=2)), optimizer=KINDS[0])
    engine.run(DATA)
    optimizer = engine.state.optimizers[0]
    {"nothing": int, "eval": optimizer.eval, "load": lambda: load_model(model, "run", which=2)}[afterwards]()
    before, mode = copy.deepcopy(model), optimizer.param_groups[0]["train_mode"]
    expected = score(plain(KINDS[0], 2 if afterwards == "load" else 6)[1])
    assert [validate.run(engine)["valid/loss"] for _ in range(2)] == pytest.approx([expected] * 2, abs=1e-14)
    assert_same(model, before)
    assert optimizer.param_groups[0]["train_mode"] == mode


@pytest.mark.parametrize("switches", [False, True])
def test_the_best_has_the_weights_that_a_watched_evaluator_saw(switches):
    bus, best = EventBus(), Checkpoint("run", score="valid/loss")
    engine, model = token_engine(bus, best, optimizer=schedulefree.AdamWScheduleFree)
    bus.watch(evaluator := create_supervised_evaluator(model, {"loss": Loss(token_loss)}))

    @engine.on(Events.EPOCH_COMPLETED)
    def evaluate():
        [optimizer] = engine.state.optimizers
        if switches:
            optimizer.eval()
        evaluator.run(VALID)
        optimizer.train()
        model.train()

    engine.run(DATA)
    load_model(loaded := token_model(seed=9), "run", which="best")
    assert token_loss(loaded(VALID[0][0]), VALID[0][1]).item() == pytest.approx(evaluator.state.metrics["loss"])
