"""Train a classifier on digits of which some are rare, test its best checkpoint, and log it as an MLflow model."""

import argparse
import sys
from pathlib import Path

import torch
from digits import load_digits
from ignite.metrics import Accuracy, ConfusionMatrix
from torch import nn
from torch.utils.data import TensorDataset

from camshaft import CheckpointError, Engine, Every, Loader, TrainStep, evaluate, load_model
from camshaft.handlers import (
    Accumulate,
    Checkpoint,
    EventBus,
    GracefulStop,
    GradientSync,
    Seed,
    ToDevice,
    TrainMetrics,
    Validate,
    WarmupCosine,
)
from camshaft.sinks import ConsoleSink, MLflowSink

RARE_DIGITS = (7, 8, 9)


def build_model() -> nn.Module:
    """`MLflowSink` saves this function's code with the weights, so the logged model loads without this script."""
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.GroupNorm(8, 32), nn.GELU()),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.GroupNorm(8, 64), nn.GELU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(64 * 4 * 4, 10)),
    )


def split() -> tuple[TensorDataset, TensorDataset, TensorDataset]:
    """The sets for training, validation and testing. Training gets only about a third of the images of rare digits."""
    digits = load_digits()
    images, labels = digits[600:]
    kept = ~torch.isin(labels, torch.tensor(RARE_DIGITS)) | (torch.arange(len(labels)) % 3 == 0)
    return TensorDataset(images[kept], labels[kept]), TensorDataset(*digits[360:600]), TensorDataset(*digits[:360])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--out", type=Path, default=Path("runs/digits"))
    args = parser.parse_args(argv)

    training, validation, test = split()
    labels = training.tensors[1]
    balanced = Loader(training, 64, weights=1 / labels.bincount()[labels])  # each digit is drawn equally often
    torch.manual_seed(0)
    model, loss_fn, metrics = build_model(), nn.CrossEntropyLoss(label_smoothing=0.1), {"accuracy": Accuracy()}

    mlflow = MLflowSink("digits", log_model="best", model_factory=build_model)
    bus = EventBus(ConsoleSink(), mlflow, when=Every(epochs=1))
    engine = Engine(TrainStep(model, torch.optim.AdamW(model.parameters(), lr=3e-3), loss_fn))
    engine.attach(
        ToDevice("auto"),
        Seed(0),
        GradientSync(),
        Accumulate(samples=64),
        WarmupCosine(),
        TrainMetrics(metrics),
        Validate(Loader(validation, 128), metrics=metrics),
        Checkpoint(args.out, keep_last=1, keep_best_models=1, score="valid/loss"),
        GracefulStop(),
        bus,
    )
    try:
        state = engine.run(balanced, max_epochs=args.epochs)
    except CheckpointError as error:
        sys.exit(f"{error}\nFor a new run, choose another --out.")

    load_model(model, args.out, which="best")
    metrics["confusion"] = ConfusionMatrix(10)
    scores = evaluate(model, Loader(test, 128), loss_fn, metrics=metrics, handlers=[ToDevice("auto")])
    bus.publish("test", {f"test/{name}": value for name, value in scores.items()})
    if state.layout.rank == 0 and mlflow.model_uri is not None:
        print(f"Load the best model with mlflow.pyfunc.load_model({mlflow.model_uri!r})")


if __name__ == "__main__":
    main()
