"""Train a Hugging Face Llama, sharded over the ranks, on a mixture of texts. Run it again and it resumes.

torchrun --nproc-per-node 2 examples/llama.py
"""

import argparse
import inspect
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from text_files import printable, read_text
from torch import Tensor
from torch.utils.data import ConcatDataset, StackDataset

from camshaft import CheckpointError, Engine, Every, Loader, Mixture, TrainStep
from camshaft.handlers import (
    Accumulate,
    Checkpoint,
    ClipGradients,
    EventBus,
    GracefulStop,
    Materialize,
    MixedPrecision,
    Recompute,
    Seed,
    Shard,
    ToDevice,
    Validate,
    WarmupCosine,
)
from camshaft.sinks import ConsoleSink, JsonlSink

try:
    import transformers
    from huggingface_hub import snapshot_download
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer
except ImportError:
    sys.exit('transformers is not installed. In a clone of camshaft, run: pip install ".[transformers]"')

CONTEXT, SAMPLES_AN_UPDATE, HELD_OUT = 128, 16, 8
SMALL = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}


def starting_point(name: str | None) -> tuple[Any, Any, str | None]:
    """Return the config, the tokenizer and the weights' folder. With no name, describe a new byte-level model."""
    if name is None:
        tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
        special = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
        return transformers.LlamaConfig(vocab_size=len(tokenizer), **special, **SMALL), tokenizer, None
    folder = name if Path(name).is_dir() else snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    config = transformers.AutoConfig.from_pretrained(folder)
    if config.model_type != "llama":
        sys.exit(f"{name!r} is a {config.model_type} model, and this example takes a Llama.")
    return config, transformers.AutoTokenizer.from_pretrained(name), folder


def rows_of(text: str, tokenizer: Any, name: object) -> Tensor:
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < 2 * CONTEXT:
        sys.exit(f"{str(name)!r} has {len(tokens)} tokens, and training needs at least {2 * CONTEXT}.")
    return tokens[: len(tokens) // CONTEXT * CONTEXT].view(-1, CONTEXT)


def labelled(rows: Tensor) -> StackDataset:
    """Use the tokens as their own labels. The model shifts the labels itself."""
    return StackDataset(input_ids=rows, labels=rows)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a Llama on Hugging Face or in a folder; by default, a small new one")
    parser.add_argument("--text", type=Path, nargs="+", help="text files; by default, Python's manual and some code")
    parser.add_argument("--weights", type=float, nargs="+", help="each text's share of the samples; by default, equal")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("runs/llama"))
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    config, tokenizer, weights = starting_point(args.model)
    texts = [(path, read_text(path)) for path in args.text or ()]
    texts = texts or [("manual", "\n".join(topics.values())), ("code", inspect.getsource(argparse))]
    sources = [rows_of(text, tokenizer, name) for name, text in texts]
    parts = [rows.tensor_split([-min(max(len(rows) // 10, 1), HELD_OUT)]) for rows in sources]
    try:
        mixture = Mixture([labelled(rows) for rows, _ in parts], args.weights or [1] * len(parts), length=10**12)
    except ValueError as error:
        parser.error(f"--{error}")

    with torch.device("meta"):  # the weights get no memory until Materialize gives each rank its shard
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3 if weights is None else 5e-5)
    engine = Engine(TrainStep(model, optimizer))
    engine.attach(
        ToDevice("auto"),
        Shard(LlamaDecoderLayer),
        Materialize(weights=weights),
        Recompute(LlamaDecoderLayer),
        MixedPrecision("auto"),
        Seed(0),
        Accumulate(samples=SAMPLES_AN_UPDATE),
        ClipGradients(1.0),
        WarmupCosine(),
        Validate(Loader(ConcatDataset([labelled(rows) for _, rows in parts]), 8), Every(steps=50), at_start=True),
        Checkpoint(args.out, when=Every(minutes=15), keep_last=2),
        GracefulStop(),
        EventBus(ConsoleSink(), JsonlSink(args.out / "metrics.jsonl")),
    )
    try:
        state = engine.run(Loader(mixture, 8), max_steps=args.steps)
    except CheckpointError as error:
        sys.exit(f"{error}\nFor a new run, choose another --out.")

    if state.layout.rank == 0:
        folder = args.out.absolute() / "pretrained"
        export = ["export", args.out.absolute(), folder, "--max-shard-size", "5GB"]
        subprocess.run([sys.executable, "-m", "camshaft.cli", *export], check=True)
        model.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        if weights is not None and (settings := Path(weights, "generation_config.json")).exists():
            (folder / settings.name).write_bytes(settings.read_bytes())  # which tokens end an answer
        print(printable(f"Load the model with AutoModelForCausalLM.from_pretrained({str(folder)!r})"))


if __name__ == "__main__":
    main()
