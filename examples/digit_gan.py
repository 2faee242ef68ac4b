"""Train a GAN to draw digits, and watch grids of its samples in MLflow. Run it again and it resumes."""

import argparse
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from digits import load_digits
from torch import Tensor, nn

from camshaft import Alternate, CheckpointError, Engine, Events, Every, Loader, TrainStep
from camshaft.handlers import EMA, Accumulate, Checkpoint, EventBus, GracefulStop, GradientSync, Seed, ToDevice
from camshaft.sinks import ConsoleSink, MLflowSink

NOISE, WIDTH, GRIDS = 16, 192, 10


def layers(inputs: int, outputs: int) -> list[nn.Module]:
    return [
        nn.Linear(inputs, WIDTH),
        nn.LeakyReLU(0.2),
        nn.Linear(WIDTH, WIDTH),
        nn.LeakyReLU(0.2),
        nn.Linear(WIDTH, outputs),
    ]


def build_generator() -> nn.Module:
    return nn.Sequential(*layers(NOISE, 64), nn.Sigmoid(), nn.Unflatten(1, (1, 8, 8)))


def build_steps(generator: nn.Module, critic: nn.Module) -> dict[str, TrainStep]:
    def fakes(images: Tensor) -> Tensor:
        return generator(torch.randn(len(images), NOISE, device=images.device))

    def blurred(images: Tensor) -> Tensor:
        """Add noise, or the critic would recognise the real images by their exact zeros."""
        return images + 0.1 * torch.randn_like(images)

    def judge_both(critic: nn.Module, batch: list[Tensor]) -> tuple[tuple[Tensor, Tensor], None]:
        return (critic(blurred(batch[0])), critic(blurred(fakes(batch[0])))), None

    def judge_fakes(generator: nn.Module, batch: list[Tensor]) -> tuple[Tensor, None]:
        return critic(blurred(fakes(batch[0]))), None

    def critic_loss(scores: tuple[Tensor, Tensor], _: None) -> dict[str, Tensor]:
        return {"real": F.softplus(-scores[0]).mean(), "fake": F.softplus(scores[1]).mean()}

    def generator_loss(scores: Tensor, _: None) -> Tensor:
        return F.softplus(-scores).mean()

    def adam(model: nn.Module) -> torch.optim.Adam:
        return torch.optim.Adam(model.parameters(), lr=1e-3, betas=(0.5, 0.99))

    return {
        "critic": TrainStep(critic, adam(critic), critic_loss, forward=judge_both),
        "generator": TrainStep(generator, adam(generator), generator_loss, forward=judge_fakes),
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6000, help="the updates of both models together")
    parser.add_argument("--out", type=Path, default=Path("runs/gan"))
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    generator, critic = build_generator(), nn.Sequential(nn.Flatten(), *layers(64, 1))
    same_noise, interval = torch.randn(64, NOISE), max(args.steps // GRIDS, 1)

    average = EMA(0.995, step="generator")
    bus = EventBus(ConsoleSink(), MLflowSink("digit GAN"), when=Every(steps=100))
    engine = Engine(Alternate(build_steps(generator, critic)))
    engine.attach(
        ToDevice("auto"),
        Seed(0),
        GradientSync(),
        Accumulate(samples=64),
        average,
        Checkpoint(args.out, when=Every(steps=interval), keep_last=1),
        GracefulStop(),
        bus,
    )

    @engine.on(Events.OPTIMIZER_STEPPED(every=interval))
    def show_samples() -> None:
        with torch.no_grad(), average.applied():
            bus.publish("samples", {"samples": generator(same_noise.to(engine.state.device))})

    try:
        state = engine.run(Loader(load_digits(), 64, shuffle=True), max_steps=args.steps)
    except CheckpointError as error:
        sys.exit(f"{error}\nFor a new run, choose another --out.")
    if state.layout.rank == 0:
        print(f"Load the generator with camshaft.load_model({{'generator': build_generator()}}, {str(args.out)!r})")


if __name__ == "__main__":
    main()
