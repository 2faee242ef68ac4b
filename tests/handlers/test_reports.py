"""A value is reported once, at the step that made it, under a true name. A diverged run is reported as such."""

import copy
import io
import json
import math
from pathlib import Path

import pytest
import torch
from ignite.engine import Engine as StockEngine
from torch import nn
from torch.optim import lr_scheduler

from camshaft import Engine, Events, Every, Handler, Loss, Phase, TrainStep, on
from camshaft.handlers import Accumulate, Checkpoint, EventBus, Schedule, Throughput, Validate
from camshaft.sinks import ConsoleSink, JsonlSink
from tests.support import Recorder, Weight, gradients, stop_at, weight_engine

DATA = [gradients(1)] * 4


def points(sink, name):
    return [(message.step, message.values[name]) for message in sink.messages if name in message.values]


def set_on(engine, event, name="mine", value=lambda state: 1):
    engine.add_event_handler(event, lambda: engine.state.metrics.update({name: value(engine.state)}))


@pytest.mark.parametrize("kind", [Engine, StockEngine])
@pytest.mark.parametrize(
    ("event", "every", "steps"),
    [
        (Events.STARTED, 3, [1]),
        (Events.EPOCH_STARTED, 1, [1, 5]),
        (Events.FORWARD_STARTED(once=2), 3, [2]),
        (Events.OPTIMIZER_STEPPED, 1, [1, 2, 3, 4, 5, 6, 7, 8]),
        (Events.OPTIMIZER_STEPPED(every=2), 3, [2, 6, 8]),
        (Events.EPOCH_COMPLETED, 1, [4, 8]),
        (Events.EPOCH_COMPLETED, 100, [4, 8]),
        (Events.COMPLETED, 3, [8]),
    ],
)
def test_the_same_number_is_sent_once_for_each_step_that_sets_it(kind, event, every, steps):
    sink = Recorder()
    engine, _ = weight_engine(EventBus(sink, when=Every(steps=every)), kind=kind)
    set_on(engine, event)
    engine.run(DATA, max_epochs=2)
    assert points(sink, "mine") == [(step, 1) for step in steps]
    assert all("train/loss" in message.values for message in sink.of("training_step"))


def test_a_value_that_is_set_after_the_report_keeps_its_step():
    class Late(Handler):
        @on(Events.ITERATION_COMPLETED(once=2), phase=Phase.REPORT)
        def measure(self, engine):
            engine.state.metrics["late"] = 7

    sink = Recorder()
    weight_engine(EventBus(sink, when=Every(steps=1)), Late())[0].run(DATA)
    assert points(sink, "late") == [(2, 7)]


def test_a_skipped_window_adds_no_second_value_to_a_step():
    sink = Recorder()
    engine, _ = weight_engine(EventBus(sink, when=Every(steps=1)), Throughput())
    engine.add_event_handler(Events.BACKWARD_COMPLETED(once=4), lambda: engine.state.window.skip())
    engine.run(DATA, max_epochs=2)
    assert [step for step, _ in points(sink, "throughput/samples")] == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("stop", [99, 2])
def test_a_term_that_stops_is_no_longer_reported(stop):
    def loss(prediction, target):
        return Loss(prediction.mean(), **({"early": prediction.mean()} if engine.state.next_step <= 2 else {}))

    sink = Recorder()
    for _ in range(2 if stop == 2 else 1):
        model = Weight()
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=1), loss))
        every = Every(steps=1)
        stop_at(engine.attach(EventBus(sink, when=every), Validate(DATA, every), Checkpoint("run")), stop)
        engine.run(DATA)
    assert points(sink, "train/early") == [(1, 0), (2, -1)]
    assert points(sink, "valid/early") == [(1, -1)]


def test_a_second_run_of_the_engine_does_not_report_the_first_ones_values():
    sink = Recorder()
    engine, _ = weight_engine(EventBus(sink))
    engine.state.metrics["given"] = 0.5
    engine.run(DATA)
    engine.run(DATA)
    assert points(sink, "given") == [(1, 0.5)]


def test_every_way_to_set_a_value_reaches_every_bus():
    engine, _ = weight_engine()
    metrics, sinks = engine.state.metrics, [Recorder(), Recorder()]
    engine.attach(*(EventBus(sink, when=Every(steps=1), name=str(id(sink))) for sink in sinks))
    ways = {
        1: lambda: metrics.setdefault("mine", 1),
        2: lambda: metrics.__ior__({"mine": 1}),
        3: lambda: metrics.update([("mine", torch.tensor(1))]),
        5: lambda: setattr(engine.state, "metrics", {"mine": 1}),
        7: lambda: engine.state.metrics.__setitem__("mine", 1),
    }
    engine.add_event_handler(Events.OPTIMIZER_STEPPED, lambda: ways.get(engine.state.step, int)())
    engine.run(DATA, max_epochs=2)
    assert points(sinks[0], "mine") == points(sinks[1], "mine") == [(step, 1) for step in ways]
    torch.save(engine.state.metrics, "metrics.pt")
    assert torch.load("metrics.pt", weights_only=True) == copy.deepcopy(engine.state.metrics) == engine.state.metrics


@pytest.mark.parametrize("how", ["stop", "crash", "same engine"])
@pytest.mark.parametrize("at", range(1, 8))
def test_an_interrupted_run_writes_the_same_points(how, at):
    def build(name):
        bus = EventBus(JsonlSink(f"{name}.jsonl"), when=Every(steps=3))
        engine, _ = weight_engine(bus, Accumulate(2), Checkpoint(name, Every(steps=2)))
        set_on(engine, Events.STARTED, "constant")
        for event in (Events.EPOCH_STARTED, Events.EPOCH_COMPLETED, Events.OPTIMIZER_STEPPED(every=4)):
            set_on(engine, event, event.name, lambda state: state.step)
        return engine

    def written(name):
        lines = [json.loads(line) for line in Path(f"{name}.jsonl").read_text().splitlines()]
        training = [line for line in lines if line["topic"].startswith("training")]
        return sorted(
            (line["step"], k, v) for line in training for k, v in line.items() if k not in ("time", "topic", "step")
        )

    build("straight").run(DATA * 2, max_epochs=2)
    engine = build("cut")
    if how == "crash":
        engine.add_event_handler(Events.STEP_STARTED(once=at), lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.run(DATA * 2, max_epochs=2)
    else:
        stop_at(engine, at)
        engine.run(DATA * 2, max_epochs=2)
    (engine if how == "same engine" else build("cut")).run(DATA * 2, max_epochs=2)
    assert written("cut") == written("straight")
    assert (4, "OPTIMIZER_STEPPED", 4) in written("cut")


def watched(bus, prefix="valid"):
    evaluator = StockEngine(lambda engine, batch: engine.state.metrics.update(score=float(batch[0][0])))
    bus.watch(evaluator, prefix)
    return evaluator


def run_with_evaluations(bus, *evaluations):
    engine, _ = weight_engine(bus)
    for evaluator, data in evaluations:
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda _, e, d: e.run(d), evaluator, data)
    engine.run(DATA, max_epochs=2)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("order", [1, -1])
def test_an_evaluators_score_on_the_training_data_is_named_so(order):
    bus = EventBus(sink := Recorder())
    evaluator = watched(bus)
    run_with_evaluations(bus, *[(evaluator, DATA), (evaluator, [gradients(5)])][::order])
    assert points(sink, "train_set/score") == [(4, 1), (8, 1)]
    assert points(sink, "valid/score") == [(4, 5), (8, 5)]


def test_an_evaluator_with_one_set_keeps_its_prefix():
    bus = EventBus(sink := Recorder())
    run_with_evaluations(bus, (watched(bus), DATA))
    assert points(sink, "valid/score") == [(4, 1), (8, 1)]


def test_an_evaluator_on_two_other_sets_is_warned_of_and_one_for_each_is_right():
    bus = EventBus()
    evaluator = watched(bus)
    with pytest.warns(UserWarning, match="valid/score.*own prefix") as caught:
        run_with_evaluations(bus, (evaluator, [gradients(2)]), (evaluator, [gradients(3)]))
    assert len(caught) == 1
    bus = EventBus(sink := Recorder())
    run_with_evaluations(bus, (watched(bus), [gradients(2)]), (watched(bus, "test"), [gradients(3)]))
    assert (points(sink, "valid/score"), points(sink, "test/score")) == ([(4, 2), (8, 2)], [(4, 3), (8, 3)])


SCHEDULES = {
    "one cycle": lambda optimizer: Schedule(lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=9)),
    "cyclic": lambda optimizer: Schedule(lr_scheduler.CyclicLR(optimizer, 0.5, 0.75, 3)),
    "plateau": lambda optimizer: Schedule(
        lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0), metric="valid/loss"
    ),
}


@pytest.mark.parametrize("kind", SCHEDULES)
def test_params_are_those_chosen_whatever_a_schedule_has_done(kind):
    sink = Recorder()
    for _ in range(2):
        engine, _ = weight_engine(bus := EventBus(sink), Validate(DATA, Every(steps=1)), Checkpoint("run"), lr=0.5)
        engine.attach(SCHEDULES[kind](engine.state.optimizers[0]))
        stop_at(engine, 3)
        stop_at(engine, 5)
        engine.run(DATA, max_epochs=2)
        bus.publish("test", {"test/score": 1})
    engine.run(DATA, max_epochs=2)
    first, *later = (message.values["params"] for message in sink.of("run_started"))
    assert first["optimizer.lr"] == 0.5 and later == [first] * 4
    assert kind != "cyclic" or first["Schedule.max_lr"] == "0.75"


def test_a_rate_that_the_user_changes_on_a_resume_is_a_new_param():
    sink = Recorder()
    for steps, rate in enumerate((0.5, 0.25), 1):
        weight_engine(EventBus(sink), Checkpoint("run", leave_out=["lr"]), lr=rate)[0].run(DATA, max_steps=steps)
    assert [message.values["params"]["optimizer.lr"] for message in sink.of("run_started")] == [0.5, 0.25]


@pytest.mark.filterwarnings("ignore:.*is not saved")
@pytest.mark.parametrize("saving", [False, True])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_run_that_ends_on_weights_that_are_not_finite_has_failed(saving, bad):
    sink = Recorder()
    engine, _ = weight_engine(EventBus(sink, when=Every(steps=1)), *[Checkpoint("run")] * saving)
    assert engine.run([gradients(1), gradients(bad), gradients(1)]).finished
    assert sink.messages[-1].values["status"] == "FAILED" and "w is not finite" in sink.messages[-1].values["reason"]
    assert [math.isfinite(value) for _, value in points(sink, "train/loss_avg")] == [True, False, False]


@pytest.mark.parametrize(("spoiled", "status"), [(False, "FINISHED"), (True, "FAILED")])
def test_a_buffer_counts_unless_it_held_nan_from_the_start(spoiled, status):
    engine, model = weight_engine(EventBus(sink := Recorder()))
    model.register_buffer("mask", torch.tensor(math.nan))
    model.register_buffer("statistic", torch.tensor(0.0))
    model.bias = nn.Parameter(torch.tensor(-math.inf), requires_grad=False)
    engine.add_event_handler(Events.OPTIMIZER_STEPPED, lambda: model.statistic.fill_(math.nan if spoiled else math.inf))
    engine.run(DATA)
    assert sink.messages[-1].values["status"] == status


def test_a_name_cannot_begin_a_line_on_the_console():
    bus = EventBus(ConsoleSink(stream := io.StringIO()))
    bus.publish("note", {"a\nb\r\x1b[2J\u2028": 1})
    weight_engine(bus)[0].run(DATA)
    assert stream.getvalue().splitlines()[0] == r"step 0/4  a\nb\r\x1b[2J\u2028 1"
