"""Every metric class of ignite and torchmetrics has its one-process value on two ranks, and across a resume."""

import importlib
import inspect
import pkgutil
import warnings
from collections import defaultdict, namedtuple
from contextlib import suppress
from copy import deepcopy
from functools import cache, partial
from operator import add
from unittest import mock

import ignite.engine
import ignite.metrics as im
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics as tm
from ignite.metrics import fairness
from torch.utils._pytree import tree_leaves

from camshaft import Engine, Handler, Loss, TrainStep
from camshaft.handlers import Checkpoint, GradientSync, TrainMetrics
from tests.distributed.cases_metrics import validated
from tests.distributed.cases_train_metrics import run_until
from tests.distributed.harness import case, rank
from tests.support import Weight

FLOORS = {"ignite": 70, "torchmetrics": 215}
# Each class that has one of these options is also tried with it, since they change what a metric keeps.
OPTIONS = {
    "average": [None, "micro", "weighted", "samples"],
    "multidim_average": ["samplewise"],
    "normalization": ["range", "std", "l2"],
    "num_outputs": [3],
    "per_class": [True],
    "reduction": ["none"],
    "return_sentence_level_score": [True],
    "thresholds": [5],
}
CLOSE = {"rtol": 2e-5, "atol": 1e-6, "equal_nan": True}
LEFT_OUT = {
    "ignite": {
        "it measures the machine, not the data": "Frequency GpuInfo",
        "it needs torchvision": "CommonObjectDetectionMetrics ObjectDetectionAvgPrecisionRecall",
    },
    "torchmetrics": {
        "it is a base class with no update": "BaseAggregator",
        "it draws random numbers": "BootStrapper",
        "it needs a pretrained network": """ARNIQA BERTScore CLIPImageQualityAssessment CLIPScore
            DeepImageStructureAndTextureSimilarity DeepNoiseSuppressionMeanOpinionScore FeatureShare
            FrechetInceptionDistance InceptionScore InfoLM KernelInceptionDistance LearnedPerceptualImagePatchSimilarity
            MemorizationInformedFrechetInceptionDistance NonIntrusiveSpeechQualityAssessment PerceptualPathLength""",
        "it needs a package that the tests do not install": """ClusterAccuracy CompleteIntersectionOverUnion
            DistanceIntersectionOverUnion GeneralizedIntersectionOverUnion IntersectionOverUnion MeanAveragePrecision
            PerceptualEvaluationSpeechQuality ShortTimeObjectiveIntelligibility
            SpeechReverberationModulationEnergyRatio VideoMultiMethodAssessmentFusion""",
    },
}

Reference = namedtuple("Reference", "make batches whole first")


def batch_of_each_kind(n):
    labels, bits, scores = torch.arange(n).remainder(3)[torch.randperm(n)], torch.randperm(n) % 2, torch.rand(n)
    logits, rows = torch.randn(n, 3) + F.one_hot(labels), torch.randint(2, (n, 3))
    image, sound = torch.rand(n // 4, 3, 48, 48), torch.randn(n // 4, 2, 600)

    def sentences():
        return [" ".join("abc"[i] * 2 for i in torch.randint(3, (8,))) for _ in range(n)]

    def panoptic():
        return torch.stack([torch.randint(2, (n, 2, 2)), torch.zeros(n, 2, 2).long()], -1)

    def answers(key, wrap):
        return [{"id": str(i), key: wrap(text[:2])} for i, text in enumerate(sentences())]

    pan = {"ms": F.avg_pool2d(image, 3), "pan": image.flip(0), "pan_lr": F.avg_pool2d(image.flip(0), 3)}
    return {
        "real": (scores + 0.1, scores + torch.rand(n) + 0.1),
        "binary": ((scores + 0.3 * bits) / 1.3, bits),
        "multiclass": (logits.softmax(1), labels),
        "multilabel": ((torch.rand(n, 3) + 0.3 * rows) / 1.3, rows),
        "labels": (logits.argmax(1), labels),
        "bits": (torch.randint(2, (n, 3)), rows),
        "vectors": (logits.softmax(1), torch.rand(n, 3).softmax(1)),
        "members": (logits, scores),
        "tokens": (torch.randn(n, 4, 3), torch.randint(3, (n, 4))),
        "classes first": (torch.randn(n, 3, 4), torch.randint(3, (n, 4))),
        "masks": (torch.randint(2, (n, 3, 6, 6)), torch.randint(2, (n, 3, 6, 6))),
        "images": (image, (image + torch.rand_like(image)) / 2),
        "grey": (image[:, :1], torch.rand_like(image[:, :1])),
        "pansharpened": (torch.rand_like(image), pan),
        "sound": (sound, sound + torch.randn_like(sound)),
        "spectra": (torch.randn(n, 4, 5, 2), torch.randn(n, 4, 5, 2)),
        "points": (torch.randn(n, 5, 3), torch.randn(n, 5, 3)),
        "panoptic": (panoptic(), panoptic()),
        "text": (sentences(), sentences()),
        "references": (sentences(), [[text] for text in sentences()]),
        "words": ([text.split() for text in sentences()], [[text.split()] for text in sentences()]),
        "answers": (answers("prediction_text", str), answers("answers", lambda text: {"text": [text]})),
        "tasks": ({"a": scores, "b": logits}, {"a": torch.rand(n), "b": logits.flip(0)}),
    }


def with_groups(output):
    return output["y_pred"], output["y"], torch.arange(len(output["y"])) % 2


def prediction(output):
    return output["y_pred"]


@cache
def arguments():
    """Values for required arguments by their name, and further ones by class."""
    mse = tm.MeanSquaredError
    by_name = {
        **dict.fromkeys(["num_classes", "num_labels", "num_outputs", "p"], 3),
        **dict.fromkeys(["min_recall", "min_precision", "min_sensitivity", "min_specificity", "threshold"], 0.5),
        **{"beta": 2.0, "data_range": 1.0, "task": "binary", "groups": [0, 1], "num_groups": 2, "top_k": [2]},
        **{"things": {0}, "stuffs": {1}, "mouth_map": [0, 1], "op": lambda total, x: total + x.sum()},
        **{"loss_fn": F.mse_loss, "base_metric": mse(), "wrapped_metric": mse()},
        "compute_fn": lambda p, y: float((p - y).cumsum(0).abs().mean()),  # it depends on the order
        "metric_func": tm.functional.audio.signal_noise_ratio,
    }
    features = {"num_features": 3, "feature_extractor": torch.nn.Identity()}
    by_class = {
        im.FID: features,
        im.InceptionScore: {**features, "output_transform": prediction},
        im.MetricGroup: {"metrics": {"accuracy": im.Accuracy(), "recall": im.Recall()}},
        im.MetricsLambda: {"f": lambda a, b: a + b, "a": im.Accuracy(), "b": im.Recall()},
        im.RunningAverage: {"output_transform": lambda output: output["y_pred"].mean()},
        im.TopKCategoricalAccuracy: {"k": 2},
        im.HitRate: {"top_k": [1]},
        **{kind: {"output_transform": prediction} for kind in (im.VariableAccumulation, *VARIABLES)},
        **{kind: {"output_transform": with_groups} for kind in SUBGROUPS},
        **{kind: {"output_transform": with_groups, "base_metric": im.Accuracy()} for kind in SUBGROUPS[2:]},
        tm.ClasswiseWrapper: {"metric": tm.Recall("multiclass", num_classes=3, average=None)},
        tm.MetricCollection: {"metrics": [mse(), tm.SpearmanCorrCoef(), tm.PearsonCorrCoef()]},
        tm.MetricTracker: {"metric": mse(), "maximize": False},
        tm.MultitaskWrapper: {"task_metrics": {"a": mse(), "b": tm.MeanAbsoluteError()}},
        tm.metric.CompositionalMetric: {"operator": add, "metric_a": mse(), "metric_b": tm.R2Score()},
        tm.image.MultiScaleStructuralSimilarityIndexMeasure: {"betas": (0.5, 0.5), "kernel_size": 3},
        tm.nominal.FleissKappa: {"mode": "probs"},
        tm.text.ROUGEScore: {"rouge_keys": ("rouge1", "rougeL")},
        tm.wrappers.Running: {"window": 2},
    }
    return by_name, by_class


VARIABLES = im.VariableAccumulation.__subclasses__()
SUBGROUPS = [
    fairness.SubgroupAccuracyDifference,
    fairness.DemographicParityDifference,
    fairness.SubgroupMetric,
    fairness.SubgroupDifference,
]


def build(kind, option):
    by_name, by_class = arguments()
    parameters = inspect.signature(kind).parameters.values()
    required = [each.name for each in parameters if each.default is each.empty and each.name in by_name]
    options = deepcopy({name: by_name[name] for name in required} | by_class.get(kind, {}))
    if kind.__name__.startswith(("Multiclass", "Multilabel")):
        options["num_labels" if "label" in kind.__name__ else "num_classes"] = 3
    if ".retrieval." in kind.__module__ and "top_k" in inspect.signature(kind).parameters:
        options["top_k"] = 3 if "AUROC" in kind.__name__ else 1
    if ".clustering." in kind.__module__ and issubclass(kind, im.Metric):
        options["output_transform"] = lambda output: (output["y_pred"], output["y"])
    if "task" in options and kind.__name__ == "ExactMatch":
        options |= {"task": "multilabel", "num_labels": 3}
    options |= option
    if kind.__module__.startswith("ignite"):
        return kind(**options)
    needs = [each for each in inspect.signature(kind.update).parameters.values() if each.default is each.empty]
    if ".retrieval." in kind.__module__:
        kind = adapted(kind, lambda p, y: (p, y, (1000 * p).long() % 15))
    elif "groups" in [each.name for each in needs]:
        kind = adapted(kind, lambda p, y: (p, y, torch.arange(len(y)) % 2))
    elif kind is tm.RunningSum or (len(needs) == 2 and needs[1].kind is needs[1].POSITIONAL_OR_KEYWORD):
        kind = adapted(kind, lambda p, y: (p,))
    metric = kind(**options)
    if isinstance(metric, tm.MetricTracker):
        metric.increment()
    return metric


def adapted(kind, change):
    """A subclass whose update takes a prediction and a target."""
    return type(kind.__name__, (kind,), {"update": lambda self, p, y: kind.update(self, *change(p, y))})


def classes_of(package):
    bases, found = (im.Metric, tm.Metric, tm.MetricCollection, tm.MetricTracker), []
    for each in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if "._" not in each.name and ".functional" not in each.name:
            for name, kind in vars(importlib.import_module(each.name)).items():
                is_own = inspect.isclass(kind) and kind.__module__ == each.name and not name.startswith("_")
                if is_own and issubclass(kind, bases) and not inspect.isabstract(kind):
                    found.append(kind)
    return found


def as_numbers(value, name="valid/m"):
    if isinstance(value, dict):
        return {path: each for key, item in value.items() for path, each in as_numbers(item, f"{name}/{key}").items()}
    return {name: torch.cat([torch.as_tensor(leaf).double().flatten() for leaf in tree_leaves(value)])}


def in_one_process(make, batches):
    metric = make()
    if isinstance(metric, im.Metric):
        evaluator = ignite.engine.Engine(lambda _, batch: {"y_pred": batch[0], "y": batch[1], "criterion_kwargs": {}})
        metric.attach(evaluator, "m")
        evaluator.run(batches)
    else:
        for batch in batches:
            metric.update(*batch)
    return as_numbers(metric.compute())


def reference(make, data):
    """The first kind of data on which the value is a number, and is not what the first rank alone would get."""
    for batches in data.values():
        with suppress(Exception):
            whole, first, part = (in_one_process(make, each) for each in (batches, batches[:1], batches[::2]))
            if str(whole) != str(part) and not any(value.isnan().all() for value in whole.values()):
                return Reference(make, batches, whole, first)
    return None


@cache
def references():
    """By library: each class's reference or None, and the references with other options."""
    assert not dist.is_initialized()  # so the libraries can only be computing in one process
    torch.manual_seed(0)
    batches = [batch_of_each_kind(n) for n in (12, 16, 9)]
    batches[1]["real"] = tuple(3 * each - 0.25 for each in batches[1]["real"])  # the second rank has the extremes
    data = {kind: [batch[kind] for batch in batches] for kind in batches[0]}
    found = {}
    for library, package in {"ignite": im, "torchmetrics": tm}.items():
        left_out, kinds = " ".join(LEFT_OUT[library].values()).split(), classes_of(package)
        assert set(left_out) <= {kind.__name__ for kind in kinds}
        kinds = [kind for kind in kinds if kind.__name__ not in left_out]
        varied = [
            reference(partial(build, kind, {name: value}), data)
            for kind in kinds
            for name in inspect.signature(kind).parameters
            for value in OPTIONS.get(name, ())
        ]
        plain = {kind: reference(partial(build, kind, {}), data) for kind in kinds}
        found[library] = plain, [each for each in varied if each]
    return found


def sweep(library, shares):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plain, varied = references()[library]
    unfit = [kind for kind, each in plain.items() if each is None]
    assert not unfit, f"Give these arguments and data, or name them in LEFT_OUT: {unfit}"
    assert len(plain) >= FLOORS[library] and len(varied) >= FLOORS[library] // 10
    wrong = []
    for each in [*plain.values(), *(varied if shares == "unequal" else ())]:
        if shares == "unequal":
            mine, expected = each.batches[rank() :: 2], each.whole
        else:
            mine, expected = each.batches[:1] if rank() != shares else [], each.first
        try:
            with mock.patch.object(dist.distributed_c10d, "_object_to_tensor", side_effect=AssertionError("pickled")):
                results = validated(mine, {"m": each.make()})
            for name, value in expected.items():
                torch.testing.assert_close(as_numbers(results[name], name)[name], value, **CLOSE)
        except Exception as error:
            wrong.append(f"{each.make.args}: {error!r}")
    assert not wrong, "\n".join(wrong)


@case(2, unequal="unequal", first_empty=0, second_empty=1)
def every_ignite_metric(shares):
    sweep("ignite", shares)


@case(2, unequal="unequal", first_empty=0, second_empty=1)
def every_torchmetrics_metric(shares):
    sweep("torchmetrics", shares)


class Peers(Handler):
    """Both ranks have the same batches, so each updates its metrics as one process would."""

    def on_attach(self, attachment):
        attachment.need_layout(ensemble_size=2)


def trained(batches, metrics, folder, stop, *handlers):
    """Train on this rank's batches, each of which is a prediction and its target."""
    model = Weight()
    optimizer = torch.optim.SGD(model.parameters())
    step = TrainStep(model, optimizer, lambda *_: Loss(model.w.sum(), 1), forward=lambda _, batch: batch)
    engine = Engine(step).attach(GradientSync(), TrainMetrics(metrics), Checkpoint(folder), *handlers)
    return run_until(engine, batches, stop).metrics


@case(2, unequal=True, unsplit=False)
def every_metric_in_training_across_a_resume(split):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        everything = [each for plain, _ in references().values() for each in plain.values()]
    by_data, wrong = defaultdict(dict), []
    for index, each in enumerate(everything):
        by_data[id(each.batches)][f"{each.make.args[0].__name__}{index}"] = each
    for folder, group in enumerate(by_data.values()):
        batches = next(iter(group.values())).batches
        mine, handlers = (batches[rank() :: 2], []) if split else (batches, [Peers])
        for stop in (1, None):
            metrics = {name: each.make() for name, each in group.items()}
            results = trained(mine, metrics, str(folder), stop, *(make() for make in handlers))
        for name, each in group.items():
            for path, value in each.whole.items():
                found = as_numbers(results[path.replace("valid/m", f"train/{name}")])["valid/m"]
                wrong += [name] * (found.shape != value.shape or not torch.allclose(found, value, **CLOSE))
    assert not wrong, wrong
