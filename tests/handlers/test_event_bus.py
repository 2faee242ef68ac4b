import pytest
import torch

from camshaft import Engine, Events, Every, Loss, TrainStep
from camshaft.handlers import Accumulate, Checkpoint, ClipGradients, EventBus, Validate
from camshaft.sinks import Sink
from tests.support import Recorder, Weight, gradients, stop_at, weight_engine


def test_the_topics_of_a_run():
    sink = Recorder()
    engine, _ = weight_engine(EventBus(sink, when=Every(steps=2)), Validate([gradients(1)]), Checkpoint("run"))
    engine.run([gradients(1)] * 3)
    assert [(message.topic, message.step) for message in sink.messages] == [
        *[("run_started", 0), ("params", 1), ("training_step", 2), ("training_step", 3)],
        *[("validation", 3), ("checkpoint", 3), ("run_ended", 3)],
    ]
    assert sink.of("validation")[0].values == {"valid/loss": -3}
    assert sink.of("checkpoint")[0].values["path"].endswith("step_00000003")


def test_a_report_is_the_mean_over_the_targets_since_the_last():
    model, sink = Weight(1.0), Recorder()
    step = TrainStep(model, torch.optim.SGD(model.parameters(), lr=0), lambda p, y: Loss(p.mean(), twice=2 * p.mean()))
    Engine(step).attach(EventBus(sink, when=Every(steps=2))).run([gradients(4), gradients(0, 0, 0), gradients(5)])
    first, second = (message.values for message in sink.of("training_step"))
    assert first == {
        "epoch": 1,
        "train/loss": 1,
        "train/twice": 2,
        "train/loss_avg": 1,
        "train/lr": 0,
        "train/grad_norm": 0,
    }
    assert second["train/loss"] == second["train/grad_norm"] == 5
    assert 1 < second["train/loss_avg"] < 5


def test_the_params():
    sink = Recorder()
    engine, _ = weight_engine(EventBus(sink), Accumulate(3), ClipGradients(0.5), lr=0.25)
    engine.run([gradients(1, 1)] * 3)
    start = sink.of("run_started")[0].values
    expected = {
        "optimizer": "SGD",
        "optimizer.lr": 0.25,
        "Accumulate.n": 3,
        "ClipGradients.max_norm": 0.5,
        "world_size": 1,
    }
    assert expected.items() <= start["params"].items()
    assert start["tags"]["version.torch"] == torch.__version__ and "ClipGradients.clip" in start["description"]
    assert sink.of("params")[0].values["effective_batch"] == 6


def test_a_subscriber_that_raises_is_reported_once():
    bus, heard = EventBus(when=Every(steps=1)), []
    bus.subscribe("training_step", lambda message: 1 / 0)
    bus.subscribe("training_step", lambda message: heard.append(message.step))
    with pytest.warns(UserWarning, match="ZeroDivisionError") as caught:
        weight_engine(bus)[0].run([gradients(1)] * 3)
    assert len(caught) == 1 and heard == [1, 2, 3]


def test_a_sink_that_cannot_open_stops_the_run_and_closes_the_others():
    sink = Recorder()
    engine, _ = weight_engine(EventBus(sink, Sink()))
    with pytest.raises(NotImplementedError):
        engine.run([gradients(1)])
    assert engine.state.step == 0 and sink.messages[-1].values["status"] == "FAILED"


def test_publishing_before_during_and_after_a_run():
    sink = Recorder()
    bus = EventBus(sink)
    engine, _ = weight_engine(bus)
    engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=1), lambda: bus.publish("note", {"n": torch.tensor(1)}))
    bus.publish("note", {"n": 0})
    engine.run([gradients(1)] * 2)
    bus.publish("note", {"n": 2})
    assert sink.series("n", "note") == {0: 0, 1: 1, 2: 2}
    assert [message.topic for message in sink.messages[-4:]] == ["run_ended", "run_started", "note", "run_ended"]
    assert len(set(sink.series("run_id", "run_started").values())) == 1


@pytest.mark.parametrize(
    ("error", "status"), [(ValueError("bad"), "FAILED"), (KeyboardInterrupt(), "KILLED"), (None, "KILLED")]
)
def test_how_a_run_ends(error, status):
    def fail():
        raise error

    sink = Recorder()
    engine, _ = weight_engine(EventBus(sink))
    if error is None:
        stop_at(engine, 1)
        engine.run([gradients(1)] * 2)
    else:
        engine.add_event_handler(Events.OPTIMIZER_STEPPED, fail)
        with pytest.raises(type(error)):
            engine.run([gradients(1)] * 2)
    assert sink.messages[-1].values["status"] == status
