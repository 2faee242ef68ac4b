"""The size of a LoRA run's checkpoints."""

from pathlib import Path

import peft
import torch
import transformers

from camshaft import Engine, TrainStep
from camshaft.handlers import EMA, Checkpoint, ToDevice
from tests.benchmarks.timing import Row


def adapter_size(device):
    for label, handlers, save_frozen in (("", [], False), (", with EMA", [EMA()], False), (", saving all", [], True)):
        base = transformers.AutoModelForCausalLM.from_config(transformers.GPT2Config(n_layer=6))  # distilgpt2's sizes
        model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        checkpoint = Checkpoint(f"run{label}", save_frozen=save_frozen)
        engine = Engine(TrainStep(model, torch.optim.AdamW(trained))).attach(ToDevice(device), checkpoint, *handlers)
        tokens = torch.randint(1000, (2, 16))
        engine.run([{"input_ids": tokens, "labels": tokens}] * 2)
        size = sum(file.stat().st_size for file in Path(checkpoint.last_saved).iterdir())
        adapter = sum(parameter.nbytes for parameter in trained)
        target = "" if save_frozen else f"<= {4 + 100_000 / adapter:.2f}"
        note = f"{size / 1e6:.2f} MB for an adapter of {adapter / 1e6:.2f} MB"
        yield Row(f"A LoRA checkpoint with AdamW / the adapter{label}", [size / adapter], target, note)
