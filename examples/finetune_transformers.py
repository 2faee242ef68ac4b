"""Fine-tune a Hugging Face causal model on the paragraphs of a text. Run it again and it resumes."""

import argparse
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from text_files import printable, read_text
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from camshaft import CheckpointError, Engine, Every, Loader, TrainStep, load_model
from camshaft.handlers import (
    Accumulate,
    Checkpoint,
    ClipGradients,
    EventBus,
    GracefulStop,
    GradientSync,
    MixedPrecision,
    Seed,
    ToDevice,
    Validate,
    WarmupCosine,
)
from camshaft.sinks import ConsoleSink, JsonlSink

LONGEST = 128


def tokenize(text: str, tokenizer: Any) -> list[Tensor]:
    """One sequence a paragraph, with long ones cut into several."""
    paragraphs = [paragraph.strip() for paragraph in text.split("\n\n") if paragraph.strip()]
    rows = tokenizer(paragraphs, verbose=False)["input_ids"] if paragraphs else []
    pieces = (piece for row in rows for piece in torch.tensor([*row, tokenizer.eos_token_id]).split(LONGEST))
    return [piece for piece in pieces if len(piece) > 1]


def collate(sequences: list[Tensor]) -> dict[str, Tensor]:
    """Pad a batch. Padding gets the label -100, so only real tokens count. The model shifts the labels itself."""
    pad = partial(pad_sequence, batch_first=True)
    return {
        "input_ids": pad(sequences),
        "attention_mask": pad([torch.ones_like(tokens) for tokens in sequences]),
        "labels": pad(sequences, padding_value=-100),
    }


def make_loader(sequences: list[Tensor], batch_size: int, *, shuffle: bool = False) -> Loader:
    """With `lengths`, the loader puts sequences of about the same length in a batch, so there is less padding."""
    return Loader(sequences, batch_size, shuffle=shuffle, lengths=list(map(len, sequences)), collate_fn=collate)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--text", type=Path, help="a text file; by default, Python's own reference manual")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--out", type=Path, default=Path("runs/finetune"))
    args = parser.parse_args(argv)

    try:
        import transformers
    except ImportError:
        sys.exit('transformers is not installed. In a clone of camshaft, run: pip install ".[transformers]"')
    text = read_text(args.text) if args.text else "\n\n".join(topics.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    sequences = tokenize(text, tokenizer)
    if len(sequences) < 2:
        sys.exit("The text is too short. It needs at least two paragraphs, with an empty line between them.")
    held_out = min(max(len(sequences) // 10, 1), 64)
    # Hub models come in eval mode, and often in 16 bits, where small updates would be rounded away.
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_safetensors=True)
    model.train()

    engine = Engine(TrainStep(model, torch.optim.AdamW(model.parameters(), lr=5e-5)))  # the model computes its own loss
    engine.attach(
        ToDevice("auto"),
        MixedPrecision("auto"),
        Seed(0),
        GradientSync(),
        Accumulate(samples=8),  # 8 sequences an update, on any number of ranks
        ClipGradients(1.0),
        WarmupCosine(min_lr=5e-6),
        Validate(make_loader(sequences[-held_out:], 4), when=Every(steps=20), at_start=True),
        Checkpoint(args.out, when=Every(steps=20), keep_last=1, keep_best_models=1, score="valid/loss"),
        GracefulStop(),
        EventBus(ConsoleSink(), JsonlSink(args.out / "metrics.jsonl"), when=Every(steps=5)),
    )
    try:
        state = engine.run(make_loader(sequences[:-held_out], 2, shuffle=True), max_steps=args.steps)
    except CheckpointError as error:
        sys.exit(f"{error}\nFor a new run, choose another --out.")

    if state.layout.rank == 0:
        load_model(model, args.out, which="best")
        model.save_pretrained(args.out / "pretrained")
        tokenizer.save_pretrained(args.out / "pretrained")
        print(
            printable(
                f"Load the best model with AutoModelForCausalLM.from_pretrained({str(args.out / 'pretrained')!r})"
            )
        )


if __name__ == "__main__":
    main()
