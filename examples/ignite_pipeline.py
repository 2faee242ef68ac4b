"""An ordinary ignite pipeline that adopts a few camshaft handlers. Stop it, run it again, and it resumes."""

import argparse
from pathlib import Path

import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy, RunningAverage
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import camshaft
from camshaft.handlers import Checkpoint, ClipGradients, EventBus, GracefulStop, WarmupCosine
from camshaft.sinks import ConsoleSink, JsonlSink


def spirals(points: int) -> TensorDataset:
    """Points on three interleaved spiral arms. Each arm is a class."""
    labels, radius = torch.randint(3, (points,)), torch.rand(points)
    angle: Tensor = labels * 2 * torch.pi / 3 + 5 * radius + 0.15 * torch.randn(points)
    return TensorDataset(radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), labels)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("runs/ignite-pipeline"))
    args = parser.parse_args(argv)

    # Plain ignite.
    torch.manual_seed(0)
    training, held_out = DataLoader(spirals(2000), 50, shuffle=True), DataLoader(spirals(500), 250)
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss())
    evaluator = create_supervised_evaluator(model, {"accuracy": Accuracy()})
    RunningAverage(output_transform=lambda loss: loss).attach(trainer, "running_loss")
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(held_out))

    # All that camshaft adds.
    camshaft.adopt(trainer, model=model, optimizer=optimizer)
    bus = EventBus(ConsoleSink(), JsonlSink(args.out / "metrics.jsonl"), when=camshaft.Every(epochs=1))
    bus.watch(evaluator)
    for handler in (ClipGradients(1.0), WarmupCosine(), Checkpoint(args.out, keep_last=2), GracefulStop(), bus):
        handler.attach(trainer)

    trainer.run(training, max_epochs=args.epochs)


if __name__ == "__main__":
    main()
