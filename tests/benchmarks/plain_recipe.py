"""The language example's recipe as a user would write it with torch alone: `python plain_recipe.py TEXT STEPS`."""

import ast
import math
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

# The example's own model and sampling, without the import of camshaft that comes with them.
SHARED = ("Block", "Transformer", "token_loss", "sample")
source = ast.parse((Path(__file__).parents[2] / "examples/language_model.py").read_text(encoding="utf-8"))
source.body = [each for each in source.body if isinstance(each, ast.Assign) or getattr(each, "name", "") in SHARED]
example = {"math": math, "torch": torch, "F": F, "nn": nn, "Tensor": torch.Tensor}
exec(compile(source, "language_model.py", "exec"), example)
CONTEXT, BATCH, token_loss = example["CONTEXT"], example["BATCH"], example["token_loss"]

text, steps = Path(sys.argv[1]).read_text(encoding="utf-8"), int(sys.argv[2])
numbers = {character: number for number, character in enumerate(sorted(set(text)))}
training, held_out = torch.tensor([numbers[c] for c in text]).tensor_split([len(text) * 9 // 10])
runs, held_out_runs = training.unfold(0, CONTEXT + 1, 1), held_out.unfold(0, CONTEXT + 1, CONTEXT)

torch.manual_seed(0)
model = example["Transformer"](len(numbers))
groups = [
    {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.1},
    {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
]
optimizer, warmup = torch.optim.AdamW(groups, betas=(0.9, 0.99)), min(100, steps // 10)
for step in range(1, steps + 1):
    cosine = 1e-4 + 9e-4 * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    for group in optimizer.param_groups:
        group["lr"] = 1e-3 * step / warmup if step <= warmup else cosine
    rows = runs[torch.randint(len(runs), (BATCH,))]
    optimizer.zero_grad()
    token_loss(model(rows[:, :-1]), rows[:, 1:]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if step % 250 == 0 or step == steps:
        with torch.no_grad():
            model.eval()
            total = sum(token_loss(model(each[:, :-1]), each[:, 1:]) * len(each) for each in held_out_runs.split(64))
            model.train()
        torch.save([model.state_dict(), optimizer.state_dict()], "checkpoint.pt")
example["sample"](model, held_out[:CONTEXT])
print(f"valid/loss {total / len(held_out_runs):.4f} after {steps} steps")
