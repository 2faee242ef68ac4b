import itertools
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchmetrics
from ignite.metrics import Accuracy, ConfusionMatrix, EpochMetric, Fbeta, MetricGroup, mIoU
from torch import nn
from torch.utils.data import DataLoader

from camshaft import Engine, Events, Every, Loss, TrainStep, evaluate
from camshaft.handlers import EventBus, Seed, ToDevice, Validate, ValidationSet
from tests.support import (
    Augmented,
    Recorder,
    Stream,
    assert_same,
    batched,
    gradients,
    record,
    token_engine,
    token_loss,
    token_model,
    token_samples,
    weight_engine,
    weights,
)


@pytest.mark.parametrize("wrap", [list, Stream])
def test_the_loss_is_the_mean_over_all_targets(wrap):
    samples = token_samples(11)
    engine, model = token_engine(Validate(wrap(batched(samples, 3))))
    loss = engine.run(batched(samples, 4)).metrics["valid/loss"]
    inputs, targets = batched(samples, 11)[0]
    assert loss == pytest.approx(token_loss(model(inputs), targets).item(), abs=1e-14)


def test_sums_are_in_float64():
    engine, model = weight_engine()
    model.w.data.fill_(1)
    values = [2.0**24] + [1.0] * 600
    assert Validate([gradients(value) for value in values]).run(engine)["valid/loss"] == pytest.approx(
        sum(values) / 601, rel=1e-14
    )


def test_three_kinds_of_metric():
    samples = [(x[0], y[0]) for x, y in token_samples(11)]
    metrics = {
        "ignite": Accuracy(),
        "torchmetrics": torchmetrics.Accuracy("multiclass", num_classes=5),
        "function": lambda logits, targets: (logits.argmax(1) == targets).double().mean(),
    }
    engine, model = token_engine(Validate(batched(samples, 4), metrics=metrics), lr=1)
    state = engine.run(batched(samples, 4), max_epochs=4)
    inputs, targets = batched(samples, 11)[0]
    expected = (model(inputs).argmax(1) == targets).double().mean().item()
    assert 0 < expected < 1
    assert [state.metrics[f"valid/{name}"] for name in metrics] == pytest.approx([expected] * 3)


def test_named_sets_with_their_own_loss_and_forward():
    own = ValidationSet(
        [{"x": torch.tensor([5.0])}], lambda p, y: Loss(p.mean() + 1, 1, term=7.0), lambda m, b: (m(b["x"]), None)
    )
    engine, model = weight_engine()
    model.w.data.fill_(1)
    results = Validate({"a": [gradients(1, 3)], "b": own}).run(engine)
    assert results == {"valid/a/loss": 2, "valid/b/loss": 6, "valid/b/term": 7, "valid/loss": 4, "valid/term": 7}


def test_validating_changes_no_training_bit_and_no_mode():
    def train(validate):
        generator, samples = torch.Generator().manual_seed(0), Augmented(token_samples(8))
        model = nn.Sequential(nn.BatchNorm1d(6).double(), token_model(dropout=0.3))
        model[0].eval()
        engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), token_loss)).attach(Seed(0))
        if validate:
            engine.attach(
                Validate(DataLoader(samples, 3, shuffle=True, generator=generator), Every(steps=1), at_start=True)
            )
            engine.add_event_handler(Events.VALIDATION_COMPLETED, lambda: (torch.rand(1), model.train()))
        engine.run(DataLoader(samples, 2, shuffle=True, generator=generator), max_epochs=2)
        assert not model[0].training and model[1].training and model[0].num_batches_tracked == 0
        return model

    assert_same(train(True), train(False))


def test_it_runs_in_eval_mode_and_at_the_start():
    data = batched(token_samples(4), 2)
    engine, _ = token_engine(Validate(data[:1], at_start=True))
    seen = record(
        engine, Events.VALIDATION_FORWARD_COMPLETED, lambda s: (s.step, s.model.training, s.prediction.requires_grad)
    )
    engine.run(data)
    assert seen == [(0, False, False), (2, False, False)]


def test_on_demand_sets_the_model_up_and_trains_nothing():
    validate = Validate(batched(token_samples(4, torch.float32), 2))
    engine, model = token_engine(validate, ToDevice("cpu", torch.float32))
    before = weights(token_model(torch.float32))
    assert validate.run(engine)["valid/loss"] > 0
    assert engine.state.step == 0
    assert_same(model, before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Validate(iter([])), "one-shot"),
        (lambda: Validate([]), "is empty"),
        (lambda: Validate({"a": Stream([])}), "'a' is empty"),
        (lambda: Validate({1: [gradients(1)]}), "name of a set of data must be text, not 1"),
        (lambda: Validate([gradients(1)], when=5), "must be an Every"),
        (lambda: Validate([gradients(1)], metrics=[Accuracy()]), "dict by name"),
        (lambda: Validate([gradients(1, 2)], metrics={"m": lambda p, y: p}), "must return a mean"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        weight_engine(make())[0].run([gradients(1)])


def test_a_listener_can_keep_a_running_best():
    engine, _ = weight_engine(Validate([gradients(-1)], Every(steps=1)))
    metrics = engine.state.metrics
    engine.add_event_handler(
        Events.VALIDATION_COMPLETED, lambda: metrics.update(best=min(metrics.get("best", 9), metrics["valid/loss"]))
    )
    engine.run([gradients(1)] * 3)
    assert engine.state.validation == {"valid/loss": 3, "best": 1}


def test_the_trainings_own_persistent_loader_is_refused():
    loader = DataLoader([(1.0, 1.0)], num_workers=1, persistent_workers=True)
    with pytest.raises(ValueError, match="Make a second one"):
        weight_engine(Validate(loader))[0].run(loader)


def given(*batches):
    """A set whose batches are the predictions and their targets."""
    return ValidationSet(batches, lambda p, y: Loss(torch.zeros(()), len(y)), lambda _, batch: batch)


def measured(data, metrics):
    return Validate(data, metrics=metrics).run(weight_engine()[0])


# It predicts the classes 0, 0, 1, 2. Without class 0 it predicts 1, 2, 1, 2, which is right.
SCORES, LABELS = torch.tensor([[3.0, 2, 1], [3, 1, 2], [1, 3, 2], [1, 2, 3]]), torch.tensor([1, 2, 1, 2])
COUNTS = [[0, 0, 0], [1, 1, 0], [1, 0, 1]]


def test_a_metric_that_others_share_sees_each_batch_once():
    matrix = ConfusionMatrix(3)
    metrics = {"matrix": matrix, "again": matrix, "miou": mIoU(matrix), "group": MetricGroup({"iou": mIoU(matrix)})}
    results = measured({"all": given((SCORES, LABELS)), "last": given((SCORES[3:], LABELS[3:]))}, metrics)
    assert results["valid/all/matrix"].tolist() == results["valid/all/again"].tolist() == COUNTS
    assert results["valid/last/matrix"].sum() == 1
    assert [results["valid/all/miou"], results["valid/all/group/iou"]] == pytest.approx([1 / 3] * 2)


def test_the_parts_of_a_composed_metric_apply_their_transforms():
    def without_first(output):
        return output["y_pred"] - torch.tensor([9, 0, 0]), output["y"]

    results = measured(given((SCORES, LABELS)), {"f1": Fbeta(1, output_transform=without_first)})
    assert results["valid/f1"] == pytest.approx(2 / 3)


def test_a_collection_that_has_grouped_its_members_counts_once():
    kinds = {"a": torchmetrics.StatScores, "b": torchmetrics.Recall, "c": torchmetrics.AUROC, "d": torchmetrics.ROC}
    collection = torchmetrics.MetricCollection({name: kind("binary") for name, kind in kinds.items()})
    batch = torch.tensor([0.9, 0.2, 0.1]), torch.tensor([1, 1, 0])
    collection.update(*batch)
    assert len(collection.compute_groups) == 2
    assert measured(given(batch), {"m": collection})["valid/m/a"].tolist() == [1, 0, 1, 1, 2]
    assert len(collection["c"].preds) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_predictions_are_widened(dtype):
    metrics = {"numpy": EpochMetric(lambda p, y: p.numpy().sum()), "function": lambda p, y: p.sum()}
    results = measured(given((torch.full((257,), 256.0, dtype=dtype), torch.zeros(257))), metrics)
    assert results["valid/numpy"] == results["valid/function"] == 257 * 256


def test_dicts_of_metrics_and_of_means():
    def function(scores, labels):
        return {"label": labels.double().mean(), "first": {"score": Loss(scores[0, 0], 1)}}

    data = given((SCORES[:3], LABELS[:3]), (SCORES[3:], LABELS[3:]))
    results = measured(data, {"f": function, "more": {"accuracy": Accuracy()}})
    assert results == {"valid/loss": 0, "valid/f/label": 1.5, "valid/f/first/score": 2, "valid/more/accuracy": 0.5}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "metric", [lambda p, y: (p - y).abs().mean(), torchmetrics.MeanAbsoluteError()], ids=["function", "object"]
)
def test_a_metric_is_not_mixed_with_a_term_of_the_loss_that_has_its_name(metric):
    def loss_fn(prediction, target):
        return {"error": (prediction - target).square().mean(), "size": prediction.abs().mean()}

    data = ValidationSet([(torch.tensor([4.0]), torch.ones(1))], loss_fn, lambda _, batch: batch)
    with pytest.warns(UserWarning, match="'error' is the name of a metric and of a term.*another name"):
        assert measured(data, {"error": metric}) == {"valid/loss": 13, "valid/error": 3, "valid/size": 4}
    assert measured(data, {"mae": metric}) == {"valid/loss": 13, "valid/error": 9, "valid/size": 4, "valid/mae": 3}


def test_a_result_outlasts_a_reset_of_the_state_that_it_came_from():
    class InPlace:
        def __init__(self):
            self.array, self.tensor, self.sizes = np.zeros(1), torch.zeros(1), []

        def reset(self):
            self.array.fill(0), self.tensor.zero_(), self.sizes.clear()

        def update(self, prediction, target):
            self.array += len(target)
            self.tensor += len(target)
            self.sizes.append(len(target))

        def compute(self):
            return {"array": self.array, "list": self.sizes, "tuple": (self.tensor, self.sizes)}

    results = measured({"all": given((SCORES, LABELS)), "last": given((SCORES[3:], LABELS[3:]))}, {"m": InPlace()})
    found = results["valid/all/m/array"], results["valid/all/m/list"], *results["valid/all/m/tuple"]
    assert [list(each) for each in found] == [[4]] * 4


def test_arrays_reach_the_sinks_or_draw_one_warning():
    curve, sink = torchmetrics.ROC("multiclass", num_classes=3, average="micro"), Recorder()
    metrics = {
        "recall": torchmetrics.Recall("multiclass", num_classes=3, average=None),
        "matrix": ConfusionMatrix(3),
        "curve": curve,
        "hits": curve[1],
    }
    engine, _ = weight_engine(Validate(given((SCORES, LABELS)), metrics=metrics), EventBus(sink))
    with pytest.warns(UserWarning, match=r"only in state.metrics: valid/curve\. .*curve\[0\]") as caught:
        state = engine.run([gradients(1)], max_epochs=2)
    assert len(caught) == 1
    logged = [message.values for message in sink.messages if message.topic == "validation"][-1]
    assert [logged[f"valid/recall/{index}"] for index in range(3)] == [0, 0.5, 0.5]
    assert state.metrics["valid/recall"].tolist() == [0, 0.5, 0.5] and logged["valid/matrix"] == COUNTS
    assert logged["valid/hits"] == state.metrics["valid/curve"][1].tolist()


def test_a_vector_that_shrinks_leaves_no_entries_behind():
    lengths = iter([3, 2])
    metric = EpochMetric(lambda p, y: torch.ones(next(lengths)), check_compute_fn=False)
    engine, _ = weight_engine(Validate(given((SCORES, LABELS)), metrics={"m": metric}))
    state = engine.run([gradients(1)], max_epochs=2)
    assert set(state.validation) == {"valid/loss", "valid/m", "valid/m/0", "valid/m/1"}


@pytest.mark.parametrize("wrap", [list, Stream])
@pytest.mark.parametrize("limit", [1, 2, 4, 9])
def test_max_batches_takes_the_same_first_batches_each_time(wrap, limit):
    samples = token_samples(11)
    validate, (engine, model) = Validate(wrap(batched(samples, 3)), max_batches=limit), token_engine()
    inputs, targets = batched(samples[: 3 * limit], 11)[0]
    expected = pytest.approx(token_loss(model(inputs), targets).item(), abs=1e-14)
    assert [validate.run(engine)["valid/loss"] for _ in range(2)] == [expected, expected]


def test_max_batches_ends_an_endless_stream():
    class Endless:
        def __iter__(self):
            return (gradients(number) for number in itertools.count())

    engine, model = weight_engine()
    model.w.data.fill_(1)
    assert Validate(Endless(), max_batches=5).run(engine)["valid/loss"] == 2


def test_only_a_long_validation_shows_its_progress(capsys, monkeypatch):
    clock, (engine, _) = SimpleNamespace(now=0), weight_engine()
    monkeypatch.setattr("camshaft.kit.evaluation.time", SimpleNamespace(monotonic=lambda: clock.now))
    engine.add_event_handler(Events.VALIDATION_BATCH_READ, lambda: setattr(clock, "now", clock.now + 4))
    sets = {"short": [gradients(1)] * 2, "long": [gradients(1)] * 20, "stream": Stream([gradients(1)] * 3)}
    Validate(sets, max_batches=10).run(engine)
    Validate(sets["stream"]).run(engine)
    assert capsys.readouterr().err.splitlines() == [
        "camshaft: validation 'long': batch 3 of 10, 0:00:28 left",
        "camshaft: validation 'long': batch 8 of 10, 0:00:08 left",
        "camshaft: validation 'stream': batch 3 of 10, 0:00:28 left",
        "camshaft: validation: batch 3, after 0:00:12",
    ]


def test_two_metrics_cannot_share_a_name():
    with pytest.raises(ValueError, match="both be reported as 'a/b'"):
        Validate([(0, 0)], metrics={"a/b": Accuracy(), "a": {"b": Accuracy()}})


def test_a_seed_that_torch_cannot_take_is_refused_at_once():
    with pytest.raises(ValueError, match="torch's limit"):
        Seed(2**64)


def macro_f1(logits, labels):
    return torchmetrics.functional.f1_score(logits, labels, "multiclass", num_classes=3, average="macro")


def recall_of_zeros(logits, labels):
    return (logits[labels == 0].argmax(1) == 0).double().mean()


@pytest.mark.parametrize(
    ("name", "function", "batches", "warned"),
    [
        ("macro_f1", macro_f1, 3, True),
        ("rmse", lambda logits, labels: (logits[:, 0] - labels).square().mean().sqrt(), 3, True),
        ("macro_f1", macro_f1, 1, False),
        ("recall", recall_of_zeros, 3, False),
        ("recall", lambda logits, labels: Loss(recall_of_zeros(logits, labels), count=4), 3, False),
    ],
)
def test_a_function_whose_score_is_no_mean_gets_a_warning(name, function, batches, warned):
    data = [(torch.randn(12, 3), torch.arange(12) % 3)] * batches
    with warnings.catch_warnings(record=True, action="always") as caught:
        evaluate(nn.Identity(), data, metrics={name: function})
    assert ["not its value on the whole set" in str(each.message) for each in caught] == [True] * warned
