"""Train a character-level transformer. Run it again and it resumes; it runs under torchrun too."""

import argparse
import math
import os
import shlex
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from text_files import printable, read_text
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from camshaft import CheckpointError, Engine, Every, Handler, Loader, Mixture, TrainStep
from camshaft.handlers import (
    Accumulate,
    Checkpoint,
    ClipGradients,
    EventBus,
    GracefulStop,
    GradientSync,
    Seed,
    Throughput,
    ToDevice,
    Validate,
    WarmupCosine,
)
from camshaft.sinks import ConsoleSink, JsonlSink, MLflowSink

LAYERS, HEADS, WIDTH, CONTEXT, BATCH = 4, 4, 128, 64, 12


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH, bias=False)
        self.queries_keys_values = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.attention_out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp_norm = nn.LayerNorm(WIDTH, bias=False)
        self.mlp_in = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.mlp_out = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.queries_keys_values(self.attention_norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x))))


class Transformer(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(vocabulary, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH, bias=False)
        self.head = nn.Linear(WIDTH, vocabulary, bias=False)
        self.head.weight = self.characters.weight
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:  # what adds to the residual stream starts smaller, so that the sum does not grow
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * LAYERS) if "_out" in name else 0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.characters(tokens) + self.positions.weight[: tokens.shape[1]]
        return self.head(self.norm(self.blocks(x)))


def windows(tokens: Tensor, stride: int) -> TensorDataset:
    """Windows of the text, in which each position's target is the next character. Overlapping ones share memory."""
    # Pad the last window, so that windows which do not overlap score every character once.
    padding = (0, -(len(tokens) - 1) % stride)
    inputs, targets = F.pad(tokens[:-1], padding), F.pad(tokens[1:], padding, value=-100)
    return TensorDataset(inputs.unfold(0, CONTEXT, stride), targets.unfold(0, CONTEXT, stride))


def make_loader(sources: list[TensorDataset], weights: list[float] | None) -> Loader:
    if len(sources) == 1 and weights is None:
        return Loader(sources[0], BATCH, shuffle=True)
    # A mixture shuffles its sources itself. A huge length takes no memory, and makes the whole run one epoch.
    return Loader(Mixture(sources, weights or [1] * len(sources), length=10**12), BATCH)


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=1e-3, betas=(0.9, 0.99), fused=True)


def make_handlers(held_out: Tensor, steps: int, out: Path, device: str = "auto") -> list[Handler]:
    return [
        ToDevice(device),
        Seed(0),
        GradientSync(),
        ClipGradients(1.0),
        WarmupCosine(warmup_steps=min(100, max(steps // 10, 1)), min_lr=1e-4),
        Validate(Loader(windows(held_out, stride=CONTEXT), 64), when=Every(steps=250)),
        Checkpoint(out, when=Every(steps=250), keep_last=1, keep_best=1, score="valid/loss"),
        GracefulStop(),
        Throughput(),
        EventBus(ConsoleSink(), JsonlSink(out / "metrics.jsonl"), MLflowSink("language-model", run_name=out.name)),
    ]


@torch.no_grad()
def sample(model: nn.Module, prompt: Tensor, length: int = 300) -> list[int]:
    tokens = prompt.to(next(model.parameters()).device)
    for _ in range(length):
        logits = model(tokens[None, -CONTEXT:])[0, -1]
        tokens = torch.cat([tokens, torch.multinomial((logits / 0.8).softmax(0), 1)])
    return tokens[len(prompt) :].tolist()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=Path, nargs="+", action="extend", help="text files; by default, Python's own reference manual"
    )
    parser.add_argument("--weights", type=float, nargs="+", help="each file's share of the samples; by default, equal")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path("runs/language-model"))
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    texts = [read_text(path) for path in args.text] if args.text else ["\n".join(topics.values())]
    for path, text in zip(args.text or (), texts, strict=False):
        if len(text) < 2 * CONTEXT:
            sys.exit(f"{str(path)!r} has {len(text)} characters, and training needs at least {2 * CONTEXT}.")
    alphabet = sorted(set().union(*texts))
    numbers = {character: number for number, character in enumerate(alphabet)}
    parts = [torch.tensor([numbers[c] for c in text]).tensor_split([len(text) * 9 // 10]) for text in texts]
    held_out = torch.cat([last_tenth for _, last_tenth in parts])
    try:
        loader = make_loader([windows(training, stride=1) for training, _ in parts], args.weights)
    except ValueError as error:
        parser.error(f"--{error}")

    torch.manual_seed(0)
    model = Transformer(len(alphabet))
    engine = Engine(TrainStep(model, make_optimizer(model), token_loss))
    # The ranks share each update's samples, so any number of them trains the same model.
    engine.attach(Accumulate(samples=BATCH), *make_handlers(held_out, args.steps, args.out))
    try:
        state = engine.run(loader, max_steps=args.steps)
    except CheckpointError as error:
        sys.exit(f"{error}\nFor a new run, choose another --out.")

    if state.layout.rank == 0:
        print(f"\nvalid/loss {state.metrics['valid/loss']:.4f} after {state.step} steps. A sample:\n")
        print(printable("".join(alphabet[token] for token in sample(model, held_out[:CONTEXT]))))
        mlflow = Path(sys.executable).with_name("mlflow")
        store = ' --backend-store-uri "$MLFLOW_TRACKING_URI"' if os.environ.get("MLFLOW_TRACKING_URI") else ""
        if os.environ.get("MLFLOW_TRACKING_URI", "").startswith("http"):
            print("\nThe run is on the MLflow server that MLFLOW_TRACKING_URI names.")
        else:
            print(
                f"\nTo see the run: {shlex.quote(os.path.relpath(mlflow)) if mlflow.exists() else 'mlflow'} ui{store}"
            )


if __name__ == "__main__":
    main()
