import contextlib
import io
import itertools
import threading
from collections import defaultdict, namedtuple
from pathlib import Path

import ignite.engine
import ignite.metrics as im
import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from camshaft import Alternate, CheckpointError, Engine, Events, Every, Loss, TrainStep, adopt
from camshaft.ensemble import RolloutStep
from camshaft.handlers import (
    Accumulate,
    Checkpoint,
    EarlyStopping,
    EventBus,
    GuardNonFinite,
    MixedPrecision,
    ToDevice,
    TrainMetrics,
    Validate,
)
from camshaft.handlers.validate import held, train_metrics
from tests.devices import on_each_device
from tests.distributed.cases_metrics import Total
from tests.distributed.cases_train_metrics import SAMPLES, assert_reports, classifier, every_kind, plain_reports
from tests.steps.test_alternate import weight_steps
from tests.support import (
    Recorder,
    Weight,
    assert_same,
    batched,
    from_the_docs,
    gradients,
    stop_at,
    token_engine,
    token_samples,
    weight_engine,
)
from tests.test_gpu_habits import PretendDevice

BATCHES = batched(SAMPLES, 4)
EACH_STEP = Every(steps=1)


def targets(*values):
    """A batch for `weight_engine`, whose targets a metric can tell apart."""
    return torch.ones(len(values)), torch.tensor(values)


class Seen:
    """Lists the targets."""

    def reset(self):
        self.seen = []

    def update(self, prediction, target):
        self.seen += target.flatten().tolist()

    def compute(self):
        return self.seen


def reports(sink):
    return [(message.step, dict(message.values)) for message in sink.of("training_metrics")]


@settings(max_examples=8)
@given(
    st.sampled_from([Every(epochs=1), Every(epochs=2), Every(steps=1), Every(steps=4)]),
    st.integers(1, 3),
    st.sets(st.integers(1, 7), max_size=2),
    st.sampled_from([Engine, ignite.engine.Engine]),
)
def test_every_kind_equals_a_plain_loop_wherever_the_run_stops(tmp_path_factory, when, window, stops, kind):
    folder, sink = tmp_path_factory.mktemp("run"), Recorder()
    for stop in [*sorted(stops), 99]:
        engine = classifier(TrainMetrics(every_kind(), when), Accumulate(window), Checkpoint(folder), kind=kind)
        stop_at(engine.attach(EventBus(sink, when=Every(steps=3))), stop)
        engine.run(BATCHES, max_epochs=2)
    assert_reports(reports(sink), plain_reports(4 * window, when, epochs=2))
    assert not any("train/accuracy" in message.values for message in sink.of("training_step"))


def test_the_same_engine_carries_on_after_a_stop_and_starts_over_after_an_end():
    sink = Recorder()
    engine, _ = weight_engine(TrainMetrics({"seen": Seen()}), EventBus(sink))
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: engine.state.batch[1] == 1 and engine.request_stop())
    engine.run(data := [targets(1), targets(2)])
    assert not reports(sink)
    engine.run(data)
    with pytest.raises(TypeError):
        engine.run([targets(3), None])
    with pytest.warns(UserWarning, match="last run failed"):
        engine.run([targets(4)])
    assert [values["train/seen"] for _, values in reports(sink)] == [[1, 2], [4]]


def test_validate_may_have_the_same_objects():
    metrics, sink = every_kind(), Recorder()
    validate = Validate(BATCHES[:2], EACH_STEP, metrics, at_start=True)
    both = classifier(TrainMetrics(metrics), validate, EventBus(sink)).run(BATCHES).metrics
    assert_reports(reports(sink), plain_reports(4, Every(epochs=1)))
    alone = classifier(Validate(BATCHES[:2], metrics=every_kind())).run(BATCHES).metrics
    assert_same(*({name: each[name] for name in alone if name.startswith("valid/")} for each in (both, alone)))


def test_a_copy_keeps_the_model_and_follows_its_own_lambdas():
    engine, model = weight_engine()

    class Weights(Total):
        def __init__(self):
            self.model, self.lock, self.add = model, threading.Lock(), lambda value: self.total.add_(value)

        def update(self, prediction, target):
            self.add(self.model.w.sum())

    metric = Weights()
    state = engine.attach(TrainMetrics({"m": metric}), Checkpoint("run")).run([gradients(1), gradients(2)])
    assert state.metrics["train/m"] == -1 - 3 and not hasattr(metric, "total")


def test_the_trainings_bits_are_unchanged():
    class Noisy(Seen):
        def reset(self):
            self.seen = [torch.rand(1).item()]

        def compute(self):
            return torch.rand(())

    def trained(*handlers):
        torch.manual_seed(0)
        engine, model = token_engine(Accumulate(2), *handlers, dropout=0.5)
        engine.run(batched(token_samples(12), 2), max_epochs=2)
        return model

    metrics = {"object": Noisy(), "function": lambda logits, _: torch.rand_like(logits).mean()}
    assert_same(trained(TrainMetrics(metrics, Every(steps=2))), trained())


@pytest.mark.parametrize("bad", [2, 3])
def test_a_skipped_update_is_left_out(bad):
    data = [targets(each) for each in range(6)]
    data[bad][0].fill_(torch.nan)
    metrics = TrainMetrics({"seen": Seen(), "mean": lambda prediction, _: prediction.mean()})
    with pytest.warns(UserWarning, match="finite"):
        state = weight_engine(metrics, Accumulate(2), GuardNonFinite(max_skips=1))[0].run(data)
    assert state.metrics["train/seen"] == [0, 1, 4, 5] and state.metrics["train/mean"] == -0.5


def test_outputs_too_large_to_hold_are_counted_at_once(monkeypatch):
    monkeypatch.setattr(held, "MOST_BYTES", 20)
    engine, _ = weight_engine(TrainMetrics({"seen": Seen()}), Accumulate(3))
    assert engine.run([targets(each) for each in range(6)]).metrics["train/seen"] == [0, 1, 2, 3, 4, 5]
    engine.add_event_handler(Events.GRADIENTS_READY(once=2), lambda: engine.state.window.skip())
    with pytest.warns(UserWarning, match="has counted some of its batches"):
        assert engine.run([targets(each) for each in range(6)]).metrics["train/seen"] == [0, 1, 2, 3, 4]


def test_a_batchs_memory_may_be_used_again():
    class OneBuffer:
        def __len__(self):
            return 3

        def __iter__(self):
            batch = targets(0)
            return ((batch[0], batch[1].fill_(value)) for value in range(3))

    engine, _ = weight_engine(TrainMetrics({"seen": Seen()}), Accumulate(3))
    assert engine.run(OneBuffer()).metrics["train/seen"] == [0, 1, 2]


def test_a_repeated_window_counts_once_with_its_first_predictions():
    model, sink = nn.Linear(4, 3).double(), Recorder()
    engine = Engine(from_the_docs("SAM")(model, torch.optim.SGD(model.parameters(), lr=0.1), nn.CrossEntropyLoss()))
    metrics = TrainMetrics({"entropy": F.cross_entropy, "seen": Seen()})
    state = engine.attach(metrics, Accumulate(2), EventBus(sink, when=Every(epochs=1))).run(BATCHES)
    assert state.metrics["train/seen"] == [int(label) for _, label in SAMPLES]
    assert state.metrics["train/entropy"] == pytest.approx(sink.series("train/loss")[3], abs=1e-12)


@pytest.mark.parametrize("through_time", [False, True])
def test_a_rollout_counts_each_lead_that_has_a_loss(through_time):
    model, inputs, future = Weight(2.0), torch.randn(5), torch.randn(5, 3)
    optimizer = torch.optim.SGD(model.parameters())
    engine = Engine(RolloutStep(model, optimizer, nn.MSELoss(), leads=[1, 3], through_time=through_time))
    state = engine.attach(TrainMetrics({"error": tm.MeanAbsoluteError()})).run([(inputs, future)])
    errors = torch.stack([2 * inputs, 8 * inputs], 1) - future[:, [0, 2]]
    assert state.metrics["train/error"] == pytest.approx(float(errors.abs().mean()))


def test_a_model_that_computes_its_own_loss():
    class OwnLoss(nn.Linear):
        def forward(self, inputs, labels):
            logits = super().forward(inputs)
            return {"loss": F.cross_entropy(logits, labels), "logits": logits}

    model = OwnLoss(4, 3).double()
    model.load_state_dict(classifier().state.model.state_dict())
    metrics = TrainMetrics({"accuracy": im.Accuracy(lambda output: (output["y_pred"]["logits"], output["y"]))})
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.5))).attach(metrics)
    state = engine.run([{"inputs": inputs, "labels": labels} for inputs, labels in BATCHES])
    assert state.metrics["train/accuracy"] == plain_reports(4, Every(epochs=1))[0][1]["accuracy"]


def test_metrics_run_outside_autocast_on_float32():
    def square(logits, labels):
        assert (logits @ logits.T).dtype == torch.float32
        return logits.square().mean()

    model, (inputs, labels) = nn.Linear(4, 3), BATCHES[0]
    with torch.autocast("cpu"):
        expected = model(inputs.float()).float().square().mean().item()
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), nn.CrossEntropyLoss()))
    engine.attach(MixedPrecision("bf16"), TrainMetrics({"square": square}))
    assert engine.run([(inputs.float(), labels)]).metrics["train/square"] == expected


def adopted(returned, window=1):
    model = classifier().state.model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    def step(engine, batch):
        loss = F.cross_entropy(logits := model(batch[0]), batch[1])
        (loss / window).backward()
        if engine.state.iteration % window == 0:
            optimizer.step()
            optimizer.zero_grad()
        return returned(logits, batch[1], loss)

    return adopt(ignite.engine.Engine(step), model, optimizer)


@pytest.mark.parametrize("window", [1, 2])
def test_an_adopted_step_returns_its_prediction_and_target(window):
    sink, data = Recorder(), batched(SAMPLES[:20], 10 // window)
    with pytest.raises(TypeError, match=r"returned a float.*'y_pred': prediction"):
        adopted(lambda logits, labels, loss: loss.item(), window).attach(TrainMetrics(every_kind())).run(data)
    engine = adopted(lambda logits, labels, loss: {"y_pred": logits, "y": labels, "loss": loss}, window)
    engine.attach(TrainMetrics(every_kind()), EventBus(sink)).run(data)
    assert_reports(reports(sink), plain_reports(10, Every(epochs=1), samples=SAMPLES[:20]))


def test_steps_that_take_turns_are_measured_apart():
    def engine():
        return Engine(Alternate(weight_steps("odd", "even")))

    both = [TrainMetrics({"seen": Seen()}, step=step) for step in ("odd", "even")]
    metrics = engine().attach(*both).run([targets(each) for each in range(1, 6)]).metrics
    assert (metrics["train/odd/seen"], metrics["train/even/seen"]) == ([1, 3, 5], [2, 4])
    with pytest.raises(ValueError, match=r"odd and even cannot be mixed.*a step="):
        engine().attach(TrainMetrics({"seen": Seen()}))


def test_sums_on_the_device_are_read_only_at_the_report():
    metrics = {
        "sum": Total(),
        "mean": lambda logits, _: logits.mean(),
        "masked": lambda logits, labels: (logits[..., 0] * (labels >= 0)).sum() / (labels >= 0).sum(),
        "stated": lambda logits, labels: Loss(logits.amax(), count=(labels >= 0).sum()),
    }
    engine, _ = token_engine(ToDevice("cpu"), Accumulate(2), TrainMetrics(metrics))
    device, reads = PretendDevice(), []
    engine.add_event_handler(Events.STEP_STARTED, lambda: reads.append(device.reads))
    with device:
        engine.run(batched(token_samples(20), 2))
    assert [after - before for before, after in itertools.pairwise(reads[1:])] == [0] * 3
    assert device.reads > reads[-1]


@on_each_device
def test_a_device_resumes_between_reports(device):
    sink = Recorder()
    for stop in (2, 99):
        engine = classifier(ToDevice(device), TrainMetrics(every_kind()), Accumulate(2), Checkpoint("run"))
        stop_at(engine.attach(EventBus(sink)), stop)
        engine.run(BATCHES)
    assert_reports(reports(sink), plain_reports(8, Every(epochs=1)))


# Scores


def mean_target(prediction, target):
    return target.mean()


@pytest.mark.parametrize("name", ["train/mean", "train/seen/1"])
@pytest.mark.parametrize("validated", [False, True])
def test_a_metric_is_a_score(name, validated):
    data = [targets(value) for value in (5.0, 3.0, 4.0, 6.0, 7.0, 1.0) for _ in range(2)]
    engine, _ = weight_engine(
        TrainMetrics({"mean": mean_target, "seen": Seen()}, Every(steps=2)),
        EarlyStopping(name, patience=2),
        Checkpoint("run", Every(steps=2), keep_best=1, keep_last=1, score=name),
        *[Validate(data[:1], EACH_STEP)] * validated,
    )
    assert engine.run(data).step == 8
    assert sorted(path.name for path in Path("run").glob("step_*")) == ["step_00000004", "step_00000008"]


def test_a_report_is_no_validation_for_other_scores():
    data, metrics = [gradients(0)] * 20, {"mean": mean_target}
    with pytest.raises(ValueError, match="Attach Validate"):
        weight_engine(TrainMetrics(metrics), EarlyStopping("train/loss", 1))[0].run(data)
    handlers = Validate(data[:1], Every(steps=4)), EarlyStopping("train/loss", 2)
    assert weight_engine(TrainMetrics(metrics, EACH_STEP), *handlers)[0].run(data).step == 12


def test_an_early_end_is_reported_once():
    sink, data = Recorder(), [(torch.zeros(1), torch.tensor([each])) for each in range(9)]
    for _ in range(2):
        handlers = Validate(data[:1], EACH_STEP), EarlyStopping("valid/loss", 2), Checkpoint("run"), EventBus(sink)
        weight_engine(TrainMetrics({"seen": Seen()}), *handlers)[0].run(data)
    assert [(step, values["train/seen"]) for step, values in reports(sink)] == [(3, [0, 1, 2])]


# Saved state


def resumed(make, again=None, stop=2):
    for metric, step in ((make(), stop), ((again or make)(), 99)):
        engine, _ = weight_engine(TrainMetrics({"m": metric}), Checkpoint("run"))
        stop_at(engine, step)
        state = engine.run([targets(1, 2), targets(2), targets(1, 3)])
    return {name[8:]: value for name, value in state.metrics.items() if name.startswith("train/m")}


def test_state_in_nested_objects_is_saved():
    class Meter:
        __slots__ = ("count",)

        def __init__(self):
            self.count = 0

    class ByClass(Seen):
        def reset(self):
            self.meters, self.nested = defaultdict(Meter), defaultdict(lambda: defaultdict(int))

        def update(self, prediction, target):
            for label in target.tolist():
                self.meters[label].count += 1
                self.nested[label][len(target)] += 0

        def compute(self):
            return {label: meter.count + 10 * len(self.nested[label]) for label, meter in self.meters.items()}

    assert resumed(ByClass) == {"1": 12, "2": 22, "3": 11}


class Text(Seen):
    def reset(self):
        self.text = io.StringIO()

    def update(self, prediction, target):
        self.text.write("x" * len(target))

    def compute(self):
        return {"length": len(self.text.getvalue())}


class Records(Seen):
    def update(self, prediction, target):
        self.seen.append(namedtuple("Record", "target")(target))


@pytest.mark.parametrize(("kind", "what"), [(Text, "StringIO in text"), (Records, "Record in seen")])
def test_state_that_cannot_be_saved_is_refused_at_the_first_step(kind, what):
    engine, _ = weight_engine(TrainMetrics({"m": kind()}), Checkpoint("run"))
    with pytest.raises(CheckpointError, match=f"'m' has a {what}.*Give the metric state_dict"):
        engine.run([targets(1)] * 3)
    assert engine.state.step == 1


def test_a_metrics_own_state_dict_is_used():
    class Saved(Text):
        def state_dict(self):
            return {"text": self.text.getvalue()}

        def load_state_dict(self, state):
            self.text.write(state["text"])

    assert resumed(Saved) == {"length": 5}
    assert weight_engine(TrainMetrics({"m": Text()}))[0].run([targets(1, 2)]).metrics["train/m/length"] == 2


@pytest.mark.parametrize("stop", [2, 3])
def test_changed_metrics_start_afresh_and_say_what_is_lost(stop):
    class Scaled(Total):
        def __init__(self, scale):
            self.scale = scale

        def update(self, prediction, target):
            self.total += self.scale * target.sum()

    lost = pytest.warns(UserWarning, match="metrics have changed.*after step 2, and leaves out the 2 before")
    with lost if stop == 2 else contextlib.nullcontext():
        assert resumed(lambda: Scaled(1), lambda: Scaled(10), stop) == {"": 40 if stop == 2 else 9}


def test_a_checkpoint_holds_neither_batches_nor_networks_for_sums():
    class Perceptual(tm.MeanMetric):
        def __init__(self):
            super().__init__()
            self.network = nn.Linear(1000, 100)

        def update(self, prediction, target):
            super().update(self.network(prediction))

    engine, _ = weight_engine(TrainMetrics({"m": Perceptual()}), Checkpoint("run"))
    stop_at(engine, 20)
    engine.run([gradients(*[1] * 1000)] * 30)
    assert next(Path("run").glob("*/local.*")).stat().st_size < 40_000


def test_metrics_that_keep_much_draw_a_warning(monkeypatch):
    monkeypatch.setattr(train_metrics, "_MANY_BYTES", 1000)
    data, metrics = [gradients(*[1] * 10)] * 17, {"m": im.EpochMetric(lambda prediction, target: len(target))}
    with pytest.warns(UserWarning, match="After 16 steps.*Report more often"):
        weight_engine(TrainMetrics(metrics))[0].run(data)
    assert weight_engine(TrainMetrics(metrics, Every(steps=10)))[0].run(data).metrics["train/m"] == 70


def test_the_run_is_saved_before_a_failure_to_compute_is_raised():
    metric = im.EpochMetric(lambda prediction, target: 1 / (len(target) - 2))
    engine, _ = weight_engine(TrainMetrics({"m": metric}, Every(steps=2)), Checkpoint("run"))
    with pytest.raises(ZeroDivisionError):
        engine.run([targets(1)] * 5)
    assert Path("run/step_00000002").exists()


def test_bad_input_is_refused_by_name():
    mean = {"mean": mean_target}
    for error, match, make in [
        (ValueError, "at least one metric", lambda: TrainMetrics({})),
        (TypeError, "dict by name", lambda: TrainMetrics([im.Accuracy()])),
        (TypeError, "must be an Every", lambda: TrainMetrics(mean, 10)),
        (ValueError, "train/lr is reported already", lambda: TrainMetrics({"lr": mean_target})),
        (ValueError, "there is none", lambda: weight_engine(TrainMetrics(mean, step="critic"))),
        (ValueError, "both would report train/mean", lambda: weight_engine(TrainMetrics(mean), TrainMetrics(mean))),
        (
            ValueError,
            "First call camshaft.adopt",
            lambda: TrainMetrics(mean).attach(ignite.engine.Engine(lambda *_: 0)),
        ),
    ]:
        with pytest.raises(error, match=match):
            make()
    engine, _ = weight_engine(TrainMetrics(mean))
    engine.add_event_handler(Events.FORWARD_COMPLETED, lambda: engine.state.window.report("mean", 1.0))
    with pytest.raises(ValueError, match="train/mean is reported already"):
        engine.run([targets(1.0)] * 3)
    assert engine.state.step == 1
