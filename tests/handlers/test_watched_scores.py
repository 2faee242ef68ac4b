"""A watched ignite evaluator as the score of early stopping, the best checkpoint and a plateau schedule."""

import json
import warnings
from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ignite.engine import Engine as StockEngine
from ignite.engine import create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import ConfusionMatrix, MeanAbsoluteError
from torch.optim.lr_scheduler import ReduceLROnPlateau

from camshaft import Alternate, Engine, Events, Every, TrainStep, adopt, load_model
from camshaft.handlers import EMA, Accumulate, Checkpoint, EarlyStopping, EventBus, Schedule, Validate
from tests.support import Recorder, Weight, gradients, mean_loss, stop_at, weight_engine

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# At rate 1 the weight falls by 1 a step, so it passes -4, where the error is least.
DATA, HELD_OUT = [gradients(1)] * 2, [(torch.ones(2), torch.full((2,), -4.0))]
EVENTS = {
    "epoch": Events.EPOCH_COMPLETED,
    "iteration": Events.ITERATION_COMPLETED(every=2),
    "step": Events.OPTIMIZER_STEPPED(every=2),
    "both": Events.ITERATION_COMPLETED(every=2) | Events.EPOCH_COMPLETED,
}
TRAINERS = {
    "ours": lambda model, optimizer: Engine(TrainStep(model, optimizer, mean_loss)),
    "stock": lambda model, optimizer: StockEngine(TrainStep(model, optimizer, mean_loss)),
    "adopted": lambda model, optimizer: adopt(create_supervised_trainer(model, optimizer, mean_loss), model, optimizer),
}


def evaluating(engine, model, bus, event=Events.EPOCH_COMPLETED, data=HELD_OUT, prefix="valid"):
    evaluator = create_supervised_evaluator(model, {"error": MeanAbsoluteError()})
    bus.watch(evaluator, prefix)
    if event is not None:
        engine.add_event_handler(event, lambda: (evaluator.run(data), model.train()))
    return evaluator


def pipeline(trainer, event, folder, *more):
    model, sink = Weight(), Recorder()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    engine, bus = TRAINERS[trainer](model, optimizer), EventBus(sink)
    for handler in (
        bus,
        EarlyStopping("valid/error", 3),
        Schedule(ReduceLROnPlateau(optimizer, factor=0.5, patience=0), metric="valid/error"),
        Checkpoint(folder, Every(epochs=100), keep_best=1, score="valid/error"),
        *more,
    ):
        handler.attach(engine)
    evaluating(engine, model, bus, event)
    return engine, model, sink


def assert_as_by_hand(model, folder, sinks):
    """The errors are 2, 0, 2, 3 and 3.5, and the rate is halved after each of the last three."""
    points = [(m.step, m.values["valid/error"]) for s in sinks for m in s.of("validation") if "valid/error" in m.values]
    assert sorted(set(points)) == [(2, 2), (4, 0), (6, 2), (8, 3), (10, 3.5)]
    assert model.w.item() == -7.5
    assert sorted(path.name for path in Path(folder).glob("step_*")) == ["step_00000004", "step_00000010"]
    load_model(best := Weight(), folder, which="best")
    assert best.w.item() == -4


@pytest.mark.parametrize("event", EVENTS)
@pytest.mark.parametrize("trainer", TRAINERS)
def test_it_drives_stopping_the_best_and_the_rate(trainer, event):
    engine, model, sink = pipeline(trainer, EVENTS[event], "run")
    engine.run(DATA, max_epochs=20)
    assert_as_by_hand(model, "run", [sink])
    assert len(sink.of("validation")) == (10 if event == "both" else 5)
    assert "did not improve in 3" in sink.messages[-1].values["reason"]
    again, model, _ = pipeline(trainer, EVENTS[event], "run")
    assert again.run(DATA, max_epochs=20).iteration == 10 and model.w.item() == -7.5


@settings(max_examples=12)
@given(
    trainer=st.sampled_from(list(TRAINERS)),
    event=st.sampled_from(list(EVENTS)),
    at=st.integers(1, 9),
    how=st.sampled_from(["stop", "terminate", "crash"]),
)
def test_a_resumed_run_scores_each_evaluation_once(tmp_path_factory, trainer, event, at, how):
    folder = tmp_path_factory.mktemp("run")
    engine, _, first = pipeline(trainer, EVENTS[event], folder)
    if how == "crash":
        engine.add_event_handler(Events.ITERATION_STARTED(once=at), lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.run(DATA, max_epochs=20)
    else:
        stop = engine.request_stop if how == "stop" else engine.terminate
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=at), lambda: stop())
        engine.run(DATA, max_epochs=20)
    engine, model, second = pipeline(trainer, EVENTS[event], folder)
    engine.run(DATA, max_epochs=20)
    assert_as_by_hand(model, folder, [first, second])


@pytest.mark.parametrize("event", ["epoch", "iteration"])
def test_beside_validate_each_reader_counts_its_own_source(event):
    seen = []
    other = EarlyStopping("valid/loss", should_stop=lambda step, score: seen.append(step), name="other")
    engine, model, sink = pipeline("ours", EVENTS[event], "run", Validate([gradients(1)], Every(steps=1)), other)
    engine.run(DATA, max_epochs=20)
    assert_as_by_hand(model, "run", [sink])
    assert seen == list(range(1, 11))
    assert json.loads(Path("run/step_00000004/manifest.json").read_text())["scores"] == {
        "valid/loss": -4,
        "valid/error": 0,
    }


def test_it_stops_a_stock_trainer_that_was_never_adopted():
    model, bus = Weight(), EventBus()
    trainer = create_supervised_trainer(model, torch.optim.SGD(model.parameters(), lr=1), mean_loss)
    evaluating(trainer, model, bus)
    for handler in (bus, EarlyStopping("valid/error", 2)):
        handler.attach(trainer)
    assert trainer.run(DATA, max_epochs=20).iteration == 8


def scored(*handlers, event=Events.EPOCH_COMPLETED, metric="valid/error"):
    seen, bus = [], EventBus()
    reader = EarlyStopping(metric, should_stop=lambda step, score: seen.append((step, score)))
    engine, model = weight_engine(bus, reader, *handlers)
    return engine, model, evaluating(engine, model, bus, event), seen


def test_a_baseline_is_a_score_but_not_again_on_a_resume():
    event = Events.STARTED | Events.EPOCH_COMPLETED
    engine, _, _, first = scored(Checkpoint("run"), event=event)
    stop_at(engine, 3)
    engine.run(DATA, max_epochs=2)
    engine, _, _, second = scored(Checkpoint("run"), event=event)
    engine.run(DATA, max_epochs=2)
    assert first + second == [(0, 4), (2, 2), (4, 0)]


def test_a_result_on_the_training_data_is_not_the_score_even_after_a_resume():
    def run(epochs):
        engine, model, evaluator, seen = scored(Checkpoint("run"), event=Events.EPOCH_COMPLETED(once=[1, 3]))
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: (evaluator.run(DATA), model.train()))
        engine.run(DATA, max_epochs=epochs)
        return seen

    assert run(1) + run(3) == [(2, 2), (6, 2)]


@pytest.mark.parametrize(
    ("event", "data", "cause"),
    [
        (Events.EPOCH_COMPLETED, [gradients(5)], "ran twice at step 2"),
        (Events.EPOCH_COMPLETED(every=2), DATA, "were measured on the training data"),
    ],
)
def test_one_name_for_two_sets_is_refused_and_a_prefix_for_each_is_right(event, data, cause):
    engine, model, evaluator, _ = scored(event=event)
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: (evaluator.run(data), model.train()))
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match=f"{cause}.*own prefix"):
        engine.run(DATA, max_epochs=2)
    seen, bus = [], EventBus()
    engine, model = weight_engine(bus, EarlyStopping("valid/error", should_stop=lambda *point: seen.append(point)))
    evaluating(engine, model, bus, event)
    evaluating(engine, model, bus, data=data, prefix="other")
    engine.run(DATA, max_epochs=2)
    assert seen[-1] == (4, 0)


def test_a_misspelt_name_is_raised_at_the_first_evaluation_after_a_save():
    engine, *_ = scored(Checkpoint("run", Every(epochs=9)), metric="valid/eror")
    with pytest.raises(ValueError, match=r"nothing reports.*Did you mean 'valid/error'"):
        engine.run(DATA, max_epochs=5)
    assert Path("run/step_00000002").is_dir()


def test_the_best_cannot_be_kept_within_a_window_and_can_on_the_remedys_event():
    def run(event, folder):
        engine, *_ = scored(Accumulate(2), Checkpoint(folder, score="valid/error"), event=event)
        engine.run(DATA * 3, max_epochs=2)

    with pytest.raises(ValueError, match=r"being accumulated.*OPTIMIZER_STEPPED"):
        run(Events.ITERATION_COMPLETED(every=3), "refused")
    run(Events.OPTIMIZER_STEPPED(every=2), "run")
    load_model(best := Weight(), "run", which="best")
    assert best.w.item() == -4


@pytest.mark.parametrize("averaged", [False, True])
def test_the_best_has_the_weights_that_the_evaluator_saw(averaged):
    ema = EMA(0.5, warmup=False)
    engine, model, evaluator, seen = scored(ema, Checkpoint("run", score="valid/error"), event=None)

    @engine.on(Events.EPOCH_COMPLETED)
    def evaluate():
        with ema.applied() if averaged else torch.no_grad():
            evaluator.run(HELD_OUT)
        model.train()

    engine.run(DATA, max_epochs=3)
    load_model(best := Weight(), "run", which="best")
    assert abs(best.w.item() + 4) == min(score for _, score in seen) == (0.9375 if averaged else 0)


@pytest.mark.parametrize(
    ("event", "said"), [(Events.EPOCH_STARTED, "no handler can act"), (Events.COMPLETED, "never gave 'valid/error'")]
)
def test_an_evaluation_that_is_no_score_is_told_of(event, said):
    engine, _, _, seen = scored(event=event)
    with pytest.warns(UserWarning) as caught:
        engine.run(DATA, max_epochs=2)
    assert said in str(caught[0].message) and not seen


def test_a_model_that_is_left_in_eval_mode_is_told_of():
    engine, _, evaluator, _ = scored(event=None)
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(HELD_OUT))
    with pytest.warns(UserWarning, match=r"model\.train\(\) after evaluator\.run"):
        engine.run(DATA, max_epochs=2)


class PlateauByEpoch(ReduceLROnPlateau):
    """It is called as timm's is."""

    def step(self, epoch, metric=None):
        self.calls = [*getattr(self, "calls", ()), (epoch, metric)]


def test_a_scheduler_that_takes_the_epoch_gets_that_epochs_score():
    def calls(event):
        engine, *_ = scored(event=event)
        Schedule(scheduler := PlateauByEpoch(engine.state.optimizers[0]), metric="valid/error").attach(engine)
        engine.run(DATA, max_epochs=2)
        return scheduler.calls

    with pytest.raises(ValueError, match="Run the evaluator on EPOCH_COMPLETED"):
        calls(Events.ITERATION_COMPLETED)
    assert calls(Events.EPOCH_COMPLETED) == [(1, 2), (2, 0)]


def test_an_evaluators_confusion_matrix_reaches_the_sinks():
    bus, evaluator = EventBus(sink := Recorder()), StockEngine(lambda engine, batch: batch)
    ConfusionMatrix(2).attach(evaluator, "confusion")
    bus.watch(evaluator)
    engine, _ = weight_engine(bus)
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([(torch.eye(2), torch.tensor([1, 1]))]))
    engine.run(DATA)
    assert sink.series("valid/confusion", "validation") == {2: [[0, 0], [1, 1]]}


@pytest.mark.parametrize("applied", ["", "a", "ab"])
def test_of_two_averages_all_or_none_must_be_applied(applied):
    models, bus = {name: Weight() for name in "ab"}, EventBus()
    steps = {name: TrainStep(m, torch.optim.SGD(m.parameters(), lr=1), mean_loss) for name, m in models.items()}
    averages = {name: EMA(0.5, warmup=False, step=name) for name in models}
    engine = Engine(Alternate(steps)).attach(*averages.values(), bus, Checkpoint("run", score="valid/error"))
    evaluator = evaluating(engine, models["a"], bus, event=None)

    @engine.on(Events.ITERATION_COMPLETED)  # after the first, b's average still equals its weight
    def evaluate():
        with ExitStack() as stack:
            for name in applied:
                stack.enter_context(averages[name].applied())
            evaluator.run(HELD_OUT)
        models["a"].train()

    with pytest.warns(UserWarning, match=r"neither.*every EMA") if applied == "a" else nullcontext():
        engine.run(DATA, max_epochs=2)
    load_model({"a": (best := Weight())}, "run", which="best")
    assert best.w.item() + 4 == evaluator.state.metrics["error"] == (2.75 if applied else 2)
