"""A metric has one process's value, however the ranks share the data."""

from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import ignite.metrics as im
import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from ignite.metrics.metric import sync_all_reduce
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel

from camshaft import Engine, Loader, Loss, TrainStep
from camshaft.distributed.host import HostGroup
from camshaft.ensemble import RolloutStep
from camshaft.handlers import EnsembleGather, GradientSync, TensorParallel, Validate, ValidationSet
from tests.distributed.harness import case, rank, world
from tests.support import Weight, batched


def no_loss(prediction, target):
    return Loss(torch.zeros(()), 1)


def validated(batches, metrics):
    """Validate on this rank's batches, each of which is a prediction and its target."""
    model = Weight(1.0)
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), no_loss)).attach(GradientSync())
    return Validate(ValidationSet(batches, forward=lambda _, batch: batch), metrics=metrics).run(engine)


def own(batches):
    return batches[rank() :: world()]


def counted(logits, labels):
    return (3 * labels + logits.argmax(-1)).flatten().bincount(minlength=9).view(3, 3)


def in_order(prediction, target):
    return float((prediction * torch.arange(len(prediction))).sum())


@case(2, 3, unequal=3, empty=20)
def both_libraries_on_any_shares(size):
    logits, labels = torch.randn(14, 3), torch.arange(14) % 3
    matrix, stock = im.ConfusionMatrix(3), tm.ConfusionMatrix("multiclass", num_classes=3)
    metrics = {
        "matrix": matrix,
        "iou": im.IoU(matrix),
        "precision": im.Precision(average="weighted"),
        "order": im.EpochMetric(in_order, lambda output: (output["y_pred"][:, 0], output["y"])),
        "all": tm.MetricCollection({"matrix": stock, "auc": tm.AUROC("multiclass", num_classes=3, average=None)}),
        "twice": stock + stock,
    }
    results = validated(own(batched(list(zip(logits, labels, strict=True)), size)), metrics)
    counts, first = counted(logits, labels), logits.softmax(1)[:, 0]
    assert results["valid/matrix"].tolist() == results["valid/all/matrix"].tolist() == counts.tolist()
    assert results["valid/twice"].tolist() == (2 * counts).tolist()
    expected = {
        "iou/1": counts[1, 1] / (counts[1].sum() + counts[:, 1].sum() - counts[1, 1]),
        "precision": (counts.diag() / counts.sum(0) * counts.sum(1)).sum() / 14,
        "order": in_order(logits[:, 0], labels),
        "all/auc/0": (first[labels == 0, None] > first[labels != 0]).double().mean(),
    }
    for name, value in expected.items():
        assert results[f"valid/{name}"] == pytest.approx(float(value), abs=1e-6), name


class Total:
    """A metric that knows nothing of ranks."""

    def __init__(self, read=lambda prediction: prediction):
        self.read = read

    def reset(self):
        self.total = torch.zeros(())

    def update(self, prediction, target):
        self.total += self.read(prediction).sum()

    def compute(self):
        return self.total


class ReducedTotal(Total):
    def compute(self):
        total = self.total.clone()
        dist.all_reduce(total)
        return total


@case(2, 4, ensemble=False, tensor=True, sharded_prediction=None)
def peers_count_once(local_output):
    model, samples = nn.Sequential(nn.Linear(4, 6)), [(torch.randn(4), torch.tensor(i % 3)) for i in range(7)]
    style = ColwiseParallel(use_local_output=False)
    if local_output:
        style = ColwiseParallel(output_layouts=torch.distributed.tensor.Replicate())
    inputs, labels = batched(samples, 7)[0]
    logits = model(inputs).detach()[:, :3]
    peers, pick = TensorParallel({"0": style}, 2), lambda prediction: prediction[:, :3]
    if local_output is False:
        model = nn.Sequential(model, nn.Unflatten(1, (1, 6)))
        model.register_forward_hook(lambda _, __, output: output + rank() % 2)
        peers, pick = EnsembleGather(2), lambda prediction: prediction[:, 0, :3]
    metrics = {
        "ignite": im.ConfusionMatrix(3, output_transform=lambda output: (pick(output["y_pred"]), output["y"])),
        "stock": tm.wrappers.LambdaInputTransformer(tm.ConfusionMatrix("multiclass", num_classes=3), pick),
        "plain": Total(pick),
        "reduced": ReducedTotal(pick),
    }
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), no_loss)).attach(peers, GradientSync())
    results = Validate(Loader(samples, 3), metrics=metrics).run(engine)
    assert results["valid/ignite"].tolist() == results["valid/stock"].tolist() == counted(logits, labels).tolist()
    assert [results["valid/plain"], results["valid/reduced"]] == pytest.approx([float(logits.sum())] * 2, abs=1e-5)


@case(2, unequal=2, empty=8)
def leads_are_scored_apart_and_together(size):
    inputs, targets, model = torch.randn(5), torch.randn(5, 2), Weight(2.0)
    engine = Engine(RolloutStep(model, torch.optim.SGD(model.parameters()), no_loss)).attach(GradientSync())
    metrics = {"ignite": 2 * im.MeanSquaredError(), "stock": tm.MeanSquaredError(), "plain": Total()}
    results = Validate(Loader(list(zip(inputs, targets, strict=True)), size), metrics=metrics).run(engine)
    forecasts = torch.stack([2 * inputs, 4 * inputs], 1)
    for label, leads in {"lead_1/": [0], "lead_2/": [1], "": [0, 1]}.items():
        error = float((forecasts - targets)[:, leads].square().mean())
        expected = [2 * error, error, float(forecasts[:, leads].sum())]
        assert [results[f"valid/{label}{name}"] for name in metrics] == pytest.approx(expected, abs=1e-5)


@case(2)
def sums_travel_in_place_of_predictions():
    batches = [(torch.randn(50, 2000), torch.randint(2000, (50,))) for _ in range(3)]
    metrics = {
        "group": im.MetricGroup({"accuracy": im.Accuracy(), "top": im.TopKCategoricalAccuracy(5)}),
        "stock": tm.MetricCollection([tm.Accuracy("multiclass", num_classes=2000)]),
        "calibration": tm.CalibrationError("multiclass", num_classes=2000),
    }
    with mock.patch.object(HostGroup, "gather", autospec=True, side_effect=HostGroup.gather) as gather:
        validated(own(batches), metrics)
    assert 0 < sum(len(call.args[1]) for call in gather.call_args_list) < batches[0][0].nbytes / 2


@case(2, forgotten=None, mean="mean", product=lambda states: states.prod(0))
def a_state_that_cannot_be_merged_is_still_exact(reduction):
    class Decaying(tm.Metric):
        def __init__(self):
            super().__init__()
            self.add_state("value", torch.zeros(()), reduction)

        def update(self, prediction, target):
            self.value = self.value / 2 + prediction.sum()

        def compute(self):
            return self.value

    batches = [(torch.tensor([value]), None) for value in (4.0, 6.0, 1.0)]
    assert validated(own(batches), {"m": Decaying()})["valid/m"] == 4 / 4 + 6 / 2 + 1


Pair = namedtuple("Pair", "values text")


@dataclass
class Output:
    pair: Pair
    rest: dict


@case(2)
def predictions_of_any_structure():
    def made(value):
        return Output(Pair(torch.tensor([value]).bfloat16(), "ab"), {1: [torch.ones(2).numpy(), b"abc", None]}), None

    def read(output):
        return output.pair.values * len(output.pair.text) * output.rest[1][0].sum() * len(output.rest[1][1])

    assert validated(own([made(1.0), made(2.0), made(4.0)]), {"m": Total(read)})["valid/m"] == 7 * 2 * 2 * 3


@case(2)
def what_only_pickle_could_send_is_refused():
    batches = own([(SimpleNamespace(values=torch.tensor([1.0, 2.0])), torch.zeros(2))])
    with pytest.raises((TypeError, RuntimeError), match=r"SimpleNamespace cannot be sent.*output_transform"):
        validated(batches, {"m": Total(lambda prediction: prediction.values)})
    metric = im.EpochMetric(in_order, lambda output: (output["y_pred"].values, output["y"]))
    assert validated(batches, {"m": metric})["valid/m"] == 2


class Unfinished(tm.MeanAbsoluteError):
    def compute(self):
        raise ValueError("no value")


@case(2, update=(im.Accuracy, "0's and 1's"), compute=(Unfinished, "no value"))
def a_failure_reaches_every_rank(row):
    batches = [(torch.tensor([1]), torch.tensor([7]))][: rank()]
    with pytest.raises((ValueError, RuntimeError), match=row[1]) as caught:
        validated(batches, {"m": row[0]()})
    assert ("failed on rank 1" in str(caught.value)) == (rank() == 0)
    assert validated(batches, {"m": Total()})["valid/m"] == 1  # the ranks are still in step


@case(2)
def an_undeclared_sum_draws_a_warning():
    def mean(*declared):
        class Mean(im.Metric):
            def reset(self):
                self.total = self.count = 0

            def update(self, output):
                self.total, self.count = self.total + output[0].sum(), self.count + len(output[0])

            @sync_all_reduce(*declared)
            def compute(self):
                return self.total / self.count

        return {"m": Mean()}

    batches = own([(torch.tensor([1.0, 2.0]), None), (torch.tensor([6.0]), None)])
    with pytest.warns(UserWarning, match="Mean computed different values.*sync_all_reduce"):
        validated(batches, mean("total"))
    assert validated(batches, mean("total", "count"))["valid/m"] == 3


@case(2)
def a_bootstrap_draws_from_all_ranks():
    batches = [(torch.full((200,), float(rank())), torch.zeros(200))]
    mean = validated(batches, {"m": tm.BootStrapper(tm.MeanAbsoluteError())})["valid/m/mean"]
    assert mean == pytest.approx(0.5, abs=0.05)


@case(2)
def a_running_average_follows_the_datas_order():
    batches = [(torch.tensor([error]), torch.zeros(1)) for error in (4.0, 6.0, 1.0)]
    average = im.RunningAverage(im.MeanAbsoluteError(), alpha=0.5)
    assert validated(own(batches), {"m": average})["valid/m"] == 4 / 4 + 6 / 4 + 1 / 2


@case(2)
def a_sync_that_pickles_is_never_called():
    class Masks(tm.Metric):  # it keeps and syncs them as MeanAveragePrecision does
        def __init__(self):
            super().__init__()
            self.add_state("masks", [], None)

        def update(self, prediction, target):
            self.masks.append(((2, 2), prediction))

        def compute(self):
            return b"".join(mask for _, mask in self.masks).decode()

        def _sync_dist(self, *_, **__):
            raise AssertionError("all_gather_object would pickle here")

    assert validated(own([(text, None) for text in (b"a", b"b", b"c")]), {"m": Masks()})["valid/m"] == "abc"
