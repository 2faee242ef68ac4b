"""A handler changes an ignite engine only as far as its job needs. The reference is ignite alone."""

import contextlib
import itertools
import warnings
from unittest.mock import MagicMock, Mock

import numpy as np
import pytest
import torch
from ignite.engine import DeterministicEngine, Events, State, create_supervised_evaluator
from ignite.engine import Engine as StockEngine
from ignite.handlers import EMAHandler
from ignite.metrics import Loss as LossMetric
from torch.utils.data import DataLoader

import camshaft
from camshaft import Engine, Every, TrainStep, adopt
from camshaft import handlers as h
from tests.support import Recorder, Weight, gradients, mean_loss, record, stop_at, weight_engine

NEVER_OURS = (Events.INTERRUPT, Events.DATALOADER_STOP_ITERATION)


def batches(*values):
    return [gradients(value) for value in values]


def build(how, *handlers, kind=StockEngine):
    """An engine that takes one SGD step a batch: ignite alone, or with camshaft in it to some depth."""
    model = Weight()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)

    def step(engine, batch):
        optimizer.zero_grad()
        (loss := model(batch[0]).mean()).backward()
        optimizer.step()
        return loss.item()

    engine = (Engine if "ours" in how else kind)(TrainStep(model, optimizer, mean_loss) if "step" in how else step)
    if "adopted" in how:
        adopt(engine, model, optimizer, loss_fn=mean_loss)
    for handler in () if how == "alone" else (h.EventBus(), *handlers):
        handler.attach(engine)
    return engine, model


def trace(engine):
    seen = []

    def note(*args, name, **kwargs):
        seen.append((name, engine.state.epoch, engine.state.iteration, engine.last_event_name.name))

    for event in Events:
        if event not in NEVER_OURS and "GET_BATCH" not in event.name:
            engine.add_event_handler(event, note, name=event.name)
    return seen


def unknown_length(engine):
    engine.add_event_handler(
        Events.DATALOADER_STOP_ITERATION, lambda: setattr(engine.state, "dataloader", iter(batches(1, 2, 3)))
    )
    engine.run(iter(batches(10, 20, 30)), max_epochs=3)


def known_length(engine):
    engine.add_event_handler(
        Events.ITERATION_COMPLETED(every=3), lambda: setattr(engine.state, "dataloader", iter(batches(1, 2, 3)))
    )
    engine.run(iter(batches(10, 20, 30)), max_epochs=3, epoch_length=3)


def restarted_between_epochs(engine):
    engine.add_event_handler(
        Events.EPOCH_COMPLETED, lambda: setattr(engine.state, "dataloader", iter(batches(1, 2, 3)))
    )
    engine.run(iter(batches(10, 20, 30)), max_epochs=3)


def endless(engine):
    engine.run((gradients(n) for n in itertools.count()), max_epochs=3, epoch_length=4)


def set_data_for_an_epoch(engine):
    @engine.on(Events.EPOCH_STARTED(once=2))
    def switch():
        engine.set_data(batches(1, 2, 3, 4, 5))
        engine.state.epoch_length = 5

    engine.run(batches(10, 20, 30), max_epochs=3)


def set_data_within_an_epoch(engine):
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: engine.set_data(batches(1, 2)))
    engine.run(batches(10, 20, 30, 40, 50), max_epochs=2)


def set_data_within_a_stream(engine):
    engine.add_event_handler(Events.ITERATION_STARTED(once=2), lambda: engine.set_data(batches(1, 2, 3)))
    engine.run(iter(batches(10, 20, 30, 40)), max_epochs=2)


def assigned_within_an_epoch(engine):
    engine.add_event_handler(
        Events.ITERATION_COMPLETED(once=1), lambda: setattr(engine.state, "dataloader", batches(1, 2))
    )
    engine.run(batches(10, 20, 30), max_epochs=2)


def longer_epochs(engine):
    engine.add_event_handler(Events.EPOCH_COMPLETED(once=1), lambda: setattr(engine.state, "epoch_length", 4))
    engine.run(batches(10, 20, 30, 40, 50, 60), max_epochs=3, epoch_length=3)


WAYS = [
    *(assigned_within_an_epoch, longer_epochs),
    *(unknown_length, known_length, restarted_between_epochs, endless),
    *(set_data_for_an_epoch, set_data_within_an_epoch, set_data_within_a_stream),
]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("how", ["watched", "adopted", "step"])
def test_ignites_ways_with_data(how, way):
    results = []
    for engine, model in (build("alone"), build(how, h.Throughput(), h.ToDevice("cpu"))):
        seen = trace(engine)
        way(engine)
        results.append((seen, model.w.item()))
    assert results[0] == results[1]


@pytest.mark.parametrize("way", WAYS)
def test_windows_validations_and_reports_follow_ignites_ways_with_data(way):
    alone, _ = build("alone")
    seen = record(alone, Events.ITERATION_COMPLETED, lambda state: (state.epoch, state.batch[0].item()))
    way(alone)
    epochs = [torch.tensor([value for _, value in epoch]) for _, epoch in itertools.groupby(seen, lambda pair: pair[0])]
    sink = Recorder()
    bus = h.EventBus(sink, when=Every(epochs=1), name="bus")
    engine, model = build("step", h.Accumulate(2), h.Validate(batches(1)), bus)
    way(engine)
    assert model.w.item() == -sum(window.mean() for epoch in epochs for window in epoch.split(2))
    ends = list(itertools.accumulate(len(epoch.split(2)) for epoch in epochs))
    assert list(sink.series("valid/loss", "validation")) == list(sink.series("train/loss")) == ends
    assert sink.of("run_ended")[0].values["status"] == "FINISHED"


def test_a_bus_alone_reads_no_batch_ahead_and_reports_a_streams_last_step():
    def stream():
        yield from (read.append(n) or n for n in range(3))

    read, engine = [], StockEngine(lambda engine, batch: float(len(read)))
    h.EventBus(sink := Recorder()).attach(engine)
    assert engine.run(stream()).metrics == {}
    assert sink.series("train/loss") == {3: 2} and sink.of("run_ended")[0].values["status"] == "FINISHED"


def test_a_deterministic_engine_keeps_its_own_order():
    weights = []
    for how in ("alone", "watched", "step"):
        torch.manual_seed(0)
        engine, model = build(how, kind=DeterministicEngine)
        seen = record(engine, Events.ITERATION_STARTED, lambda state: state.batch[0].item())
        engine.run(DataLoader([(torch.tensor(float(n)), 0.0) for n in range(9)], shuffle=True), max_epochs=2)
        weights.append((seen, model.w.item()))
    assert weights[0] == weights[1] == weights[2]


@pytest.mark.parametrize("way", [set_data_for_an_epoch, known_length])
def test_a_handler_that_cannot_follow_says_so_by_name(way):
    with pytest.raises(NotImplementedError, match=r"^Saver must know each batch's place.*request_stop"):
        way(build("step", h.Checkpoint("run", name="Saver"))[0])


def test_the_remedy_for_other_data_under_a_checkpoint_works():
    engine, model = build("step", h.Checkpoint("run"))
    stop_at(engine, 2)
    engine.run(batches(1, 2), max_epochs=2)
    engine.run(batches(10, 20))
    assert model.w.item() == -33


def test_handlers_warn_by_name_of_what_they_do_not_follow():
    engine, _ = build("step", h.Checkpoint("run"))
    engine.add_event_handler(Events.DATALOADER_STOP_ITERATION, lambda: None)
    with pytest.warns(UserWarning, match="Checkpoint must know.*DATALOADER_STOP_ITERATION will not fire"):
        engine.run(batches(1, 2), max_epochs=2)
    with pytest.warns(UserWarning, match="13 steps, but WarmupCosine was planned for 9"):
        set_data_for_an_epoch(build("step", h.WarmupCosine())[0])
    with warnings.catch_warnings(action="error"):
        set_data_for_an_epoch(build("step", h.WarmupCosine(total_steps=13))[0])


BETWEEN_WINDOWS = [
    *(Events.STARTED, Events.EPOCH_STARTED(once=2), Events.GET_BATCH_STARTED(once=4)),
    *(Events.ITERATION_COMPLETED(once=n) for n in (2, 3, 6)),
    *(Events.EPOCH_COMPLETED(once=n) for n in (1, 2)),
]
WITHIN_A_BATCH = [
    Events.GET_BATCH_COMPLETED(once=2),
    Events.ITERATION_STARTED(once=3),
    Events.ITERATION_STARTED(once=6),
]
TRAINING = ["adopted", "step", "ours step", "ours adopted"]


@pytest.mark.parametrize("skip_completed", [False, True])
@pytest.mark.parametrize(
    ("how", "event"),
    [
        *itertools.product(TRAINING, BETWEEN_WINDOWS),
        *itertools.product(["watched", "ours"], BETWEEN_WINDOWS + WITHIN_A_BATCH),
    ],
)
def test_terminate_stops_where_ignites_would(how, event, skip_completed):
    def run(how, *handlers):
        engine, model = build(how, *handlers)
        seen = trace(engine)
        engine.add_event_handler(
            event, lambda: (engine.terminate(skip_completed), seen.append(engine.should_terminate))
        )
        engine.run(batches(1, 2, 4), max_epochs=2)
        return seen, model.w.item(), engine.should_terminate

    assert run(how, *[h.Checkpoint("run")] * (how in TRAINING)) == run("alone")


@pytest.mark.parametrize("kind", [Engine, StockEngine])
def test_should_terminate_reads_true_while_the_window_is_finished(kind):
    engine, model = weight_engine(h.Accumulate(3), kind=kind)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: engine.terminate(skip_completed=True))
    flags = record(engine, Events.ITERATION_COMPLETED | Events.COMPLETED, lambda _: engine.should_terminate)
    engine.run(batches(1, 2, 6, 100))
    assert flags == ["skip_completed"] * 3 and model.w.item() == -3


@pytest.mark.parametrize("kind", [Engine, StockEngine])
@pytest.mark.parametrize("in_extra", [False, True])
def test_after_a_terminate_on_an_epochs_last_batch_the_next_run_completes_the_epoch(kind, in_extra):
    for stop in (2, 99):
        metric = LossMetric(mean_loss)
        engine, model = weight_engine(h.Checkpoint("run", extra={"loss": metric} if in_extra else None), kind=kind)
        engine.attach(h.Schedule(torch.optim.lr_scheduler.ExponentialLR(engine.state.optimizers[0], 0.5), per="epoch"))
        metric.attach(engine, "loss")
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=stop), lambda engine: engine.terminate())
        losses = record(engine, Events.EPOCH_COMPLETED, lambda state: state.metrics.get("loss"))
        with contextlib.nullcontext() if in_extra or stop == 2 else pytest.warns(UserWarning, match="extra"):
            engine.run(batches(1, 1), max_epochs=2)
    assert model.w.item() == -3 and losses == [-0.5 if in_extra else None, -2.25]


def test_an_evaluator_that_was_terminated_starts_its_next_run_as_ignites_does():
    results = []
    for handlers in ([], [h.ToDevice("cpu")]):
        evaluator = create_supervised_evaluator(Weight(1.0), {"loss": LossMetric(mean_loss)})
        for handler in handlers:
            handler.attach(evaluator)
        with evaluator.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: engine.terminate()):
            evaluator.run(batches(1, 2, 6))
        results.append(dict(evaluator.run(batches(1, 2, 6)).metrics))
    assert results == [{"loss": 3}] * 2


@pytest.mark.parametrize("how", ["watched", "step"])
def test_request_stop_carries_on_within_the_epoch_where_ignite_reads_the_data(how):
    engine, model = build(how)
    engine.add_event_handler(Events.DATALOADER_STOP_ITERATION, lambda: None)
    stop_at(engine, 4)
    data = batches(1, 10, 100)
    assert [engine.run(data, max_epochs=2).iteration for _ in range(2)] == [4, 6] and model.w.item() == -222


@pytest.mark.parametrize("how", ["watched", "step", "ours", "ours step"])
@pytest.mark.parametrize("mock", [Mock, MagicMock])
def test_a_mock_is_a_listener(how, mock):
    engine, _ = build(how, h.Profile(0, 1))
    listeners = {event: mock() for event in (Events.STARTED, Events.ITERATION_COMPLETED, camshaft.Events.STEP_STARTED)}
    for event, listener in listeners.items():
        engine.add_event_handler(event, listener)
    engine.run(batches(1, 2))
    assert [listener.call_count for listener in listeners.values()] == [1, 2, 2] and "Mock" in engine.describe()
    listeners[Events.STARTED].assert_called_with(engine)


OURS = sorted(name for name in set(dir(camshaft.State())) - set(dir(State())) if not name.startswith("_"))


@pytest.mark.parametrize("how", ["adopted", "step", "ours step"])
@pytest.mark.parametrize("event", [None, Events.ITERATION_COMPLETED(once=1)])
def test_users_attributes_on_the_state_collide_with_none_of_ours(how, event):
    def run(folder, names):
        sink, when = Recorder(), Every(steps=2)
        handlers = h.ClipGradients(1.5), h.EMA(0.5), h.WarmupCosine(), h.Validate(batches(1), when), h.GradientSync()
        watching = h.Checkpoint(folder, when), h.EarlyStopping("valid/loss", 9), h.EventBus(sink, when=when, name="bus")
        engine, model = build(how, *handlers, *watching, h.Throughput(), h.GuardNonFinite(), h.ToDevice("cpu"))
        steps = record(engine, camshaft.Events.OPTIMIZER_STEPPED(every=2), lambda state: state.iteration)

        def assign():
            for name in names:
                setattr(engine.state, name, "mine")

        assign() if event is None else engine.add_event_handler(event, assign)
        state = engine.run(batches(1, 2, 4), max_epochs=2)
        assert {getattr(state, name) for name in names} <= {"mine"}
        return model.w.item(), steps, sink.series("train/loss"), sink.series("valid/loss", "validation")

    assert {"model", "step", "loss", "window"} <= set(OURS) and run("with", OURS) == run("without", [])


@pytest.mark.parametrize("how", ["watched", "adopted", "step", "ours", "ours step"])
def test_ignites_ema_handler_may_keep_its_momentum_under_the_name_model(how):
    engine, model = build(how, *[h.ClipGradients(9.0), h.Checkpoint("run")] * (how in TRAINING))
    ema = EMAHandler(model, momentum=0.5)
    with warnings.catch_warnings(action="error"):
        ema.attach(engine, "model")
    assert engine.run(batches(4, 4)).model == 0.5 and ema.ema_model.w.item() == -5


def test_a_state_that_the_user_replaces_or_subclasses_and_other_engines_states():
    class Mine(State):
        def twice(self):
            return 2 * self.iteration

    engine, _ = build("step", h.Accumulate(2))
    engine.state = Mine()
    state = engine.run(batches(1, 2, 3, 4))
    assert (state.twice(), state.step) == (8, 2) and not hasattr(State(), "step")


@pytest.mark.parametrize("how", ["adopted", "step"])
def test_a_raised_max_iters_goes_on_within_the_epoch(how):
    engine, model = build(how)
    data = batches(1, 10, 100)
    assert [engine.run(data, max_iters=limit).iteration for limit in (5, 7)] == [5, 7] and model.w.item() == -223


@pytest.mark.parametrize("limit", [4, np.int64(4)])
def test_max_steps_can_be_set_during_a_run_of_our_own_engine(limit):
    engine, _ = build("ours step")
    engine.add_event_handler(Events.STARTED, lambda: setattr(engine.state, "max_steps", limit))
    assert engine.run(batches(1, 2, 3), max_epochs=3).step == 4
