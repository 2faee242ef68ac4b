"""Training metrics equal a plain loop's, however the ranks share the data and wherever the run stops."""

import warnings

import ignite.metrics as im
import pytest
import torch
import torch.nn.functional as F
import torchmetrics as tm
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel

from camshaft import CheckpointError, Engine, Events, Every, Loader, TrainStep
from camshaft.handlers import (
    Accumulate,
    Checkpoint,
    EarlyStopping,
    GradientSync,
    Shard,
    TensorParallel,
    TrainMetrics,
)
from tests.distributed.cases_metrics import Total, counted, in_order
from tests.distributed.harness import case, rank, world
from tests.support import batched

_GENERATOR = torch.Generator().manual_seed(0)
SAMPLES = list(zip(torch.randn(21, 4, generator=_GENERATOR).double(), torch.arange(21) % 3, strict=True))


def linear():
    model = nn.Linear(4, 3).double()
    nn.utils.vector_to_parameters(torch.arange(15).double().sin(), model.parameters())
    return model


def classifier(*handlers, kind=Engine, model=None):
    model = model or linear()
    engine = kind(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.5), nn.CrossEntropyLoss()))
    for handler in handlers:
        handler.attach(engine)
    return engine


def every_kind():
    matrix, stock = im.ConfusionMatrix(3), tm.ConfusionMatrix("multiclass", num_classes=3)
    calibration = tm.CalibrationError("multiclass", num_classes=3)
    return {
        "accuracy": im.Accuracy(),
        "matrix": matrix,
        "right": im.MetricsLambda(torch.diag, matrix),
        "order": im.EpochMetric(in_order, lambda output: (output["y_pred"][:, 0], output["y"])),
        "all": tm.MetricCollection({"matrix": stock, "f1": tm.F1Score("multiclass", num_classes=3)}),
        "listed": tm.wrappers.LambdaInputTransformer(calibration, lambda logits: logits.softmax(1)),
        "own": Total(),
        "function": lambda logits, labels: {"entropy": F.cross_entropy(logits, labels), "mean": logits.mean()},
    }


def values_of(logits, labels):
    counts = counted(logits, labels)
    return {
        "accuracy": counts.trace().item() / len(labels),
        "matrix": counts,
        "right": counts.diag(),
        "order": in_order(logits[:, 0], labels),
        "all/matrix": counts,
        "all/f1": counts.trace() / len(labels),
        "listed": tm.functional.calibration_error(logits.softmax(1), labels, "multiclass", num_classes=3),
        "own": logits.sum(),
        "function/entropy": F.cross_entropy(logits, labels),
        "function/mean": logits.mean(),
    }


def plain_reports(size, when, *, epochs=1, samples=SAMPLES, after=0):
    """The steps and values of a bare loop's reports, with `size` samples an update."""
    model, batches, seen, reports = linear(), batched(samples, size), [], []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step, (inputs, labels) in enumerate(batches * epochs, 1):
        optimizer.zero_grad()
        F.cross_entropy(logits := model(inputs), labels).backward()
        optimizer.step()
        seen += [(logits.detach(), labels)] * (step > after)
        if seen and (step % (when.steps or when.epochs * len(batches)) == 0 or step == epochs * len(batches)):
            reports.append((step, values_of(*map(torch.cat, zip(*seen, strict=True)))))
            seen = []
    return reports


def assert_reports(reports, expected):
    assert [step for step, _ in reports] == [step for step, _ in expected]
    for (_, values), (_, right) in zip(reports, expected, strict=True):
        found = {name: torch.as_tensor(values[f"train/{name}"]).double() for name in right}
        wanted = {name: torch.as_tensor(value).double() for name, value in right.items()}
        torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-6)


def run_until(engine, data, stop, **limits):
    """Stop after exactly this step, or with None run to the end."""
    engine.add_event_handler(Events.STEP_STARTED, lambda: engine.state.next_step == stop and engine.request_stop())
    state = engine.run(data, **limits)
    assert state.finished if stop is None else state.step == stop and not state.finished
    return state


def run_part(handlers, size, stop):
    """This rank's reports."""
    engine = classifier(*handlers, TrainMetrics(every_kind()), Checkpoint("run"), model=nn.Sequential(linear()))
    reports, state = [], engine.state
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: reports.append((state.step, dict(state.metrics))))
    run_until(engine, Loader(SAMPLES, size), stop, max_epochs=2)
    return reports


def tensor_peers():
    return [TensorParallel({"0": ColwiseParallel(output_layouts=Replicate())}, 2), GradientSync()]


# With 21 samples, the last window leaves all ranks but the first with fillers alone.
@case(2, ddp=(lambda: [GradientSync(), Accumulate(2)], 1, 4), shard=(lambda: [Shard(nn.Linear)], 5, 10))
@case(2, tensor=(tensor_peers, 5, 5))
@case(3, ddp=(lambda: [GradientSync()], 3, 9))
def train_metrics_on_uneven_data_across_stops(row):
    handlers, size, per_update = row
    reports = [report for stop in (1, 2, 4, None) for report in run_part(handlers(), size, stop)]
    assert_reports(reports, plain_reports(per_update, Every(epochs=1), epochs=2))


@case(2)
def train_metrics_on_other_ranks_say_what_they_leave_out():
    run_part([GradientSync()], 2, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reports = run_part(tensor_peers(), 4, None)
    said = " ".join(str(each.message) for each in caught)
    assert "ranks have changed. Its next report covers only the steps after step 2" in said, said
    assert_reports(reports, plain_reports(4, Every(epochs=1), epochs=2, after=2))


@case(2)
def train_metrics_leave_out_what_one_rank_skips_and_end_all_ranks():
    metrics = TrainMetrics({"sum": im.EpochMetric(lambda _, labels: float(labels.sum()))}, Every(steps=2))
    engine = classifier(GradientSync(), metrics, EarlyStopping("train/sum", 1, "max"))
    state = engine.state
    engine.add_event_handler(Events.FORWARD_COMPLETED(once=3), lambda: rank() and state.window.skip())
    engine.run([(SAMPLES[rank()][0][None], torch.tensor([label])) for label in (2, 2, 2, 1, 0, 2, 2)])
    assert (state.step, state.metrics["train/sum"]) == (4, world())


@case(2)
def train_metrics_that_one_rank_cannot_save_are_refused_on_all():
    class Odd(im.Accuracy):
        def update(self, output):
            super().update(output)
            self.odd = range(3) if rank() else None

    with pytest.raises(CheckpointError, match="'m' has a range in odd"):
        classifier(GradientSync(), TrainMetrics({"m": Odd()}), Checkpoint("run")).run(Loader(SAMPLES, 2))
