"""The same fine-tuning with Hugging Face's Trainer and with camshaft."""

import contextlib
import copy
import io
import random

import torch
import transformers
from finetune_transformers import collate

from camshaft import Engine, Loader, TrainStep
from camshaft.handlers import Accumulate, ClipGradients, ToDevice
from tests.benchmarks.data import LONGEST, paragraphs
from tests.benchmarks.timing import Row, interleave, now, ratios

STEPS, WINDOW, BATCH, RATE = 6, 64, 8, 1e-4


def against_trainer(device, rounds=3):
    """A small Llama on bytes. Both sides have the same windows, collation, fused AdamW and clipping."""
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    chosen = random.Random(0).sample([each for each in paragraphs() if len(each) > 1], STEPS * WINDOW)
    sequences = [torch.tensor(list(each.encode()[:LONGEST])) for each in chosen]
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 2, "num_attention_heads": 2}
    start = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, use_cache=False, **sizes)).to(device)
    results = {}

    def side(train):
        model = results[train] = copy.deepcopy(start)
        optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)
        started = now(device)
        assert train(model, optimizer, sequences, device) == STEPS
        return now(device) - started

    seconds = interleave({"ours": lambda: side(_with_camshaft), "theirs": lambda: side(_with_trainer)}, rounds)
    ours, theirs, before = (
        torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        for model in (results[_with_camshaft], results[_with_trainer], start)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-6)
    difference, moved = (ours - theirs).abs().max(), (theirs - before).abs().max()
    note = f"Trainer {min(seconds['theirs']):.1f} s; weights differ by {difference:.1e}, and moved by {moved:.1e}"
    yield Row("Fine-tuning with camshaft / with Trainer", ratios(seconds, "ours", "theirs"), "<= 0.6", note)


def _with_camshaft(model, optimizer, sequences, device):
    engine = Engine(TrainStep(model, optimizer)).attach(
        ToDevice(device), Accumulate(samples=WINDOW), ClipGradients(1.0)
    )
    return engine.run(Loader(sequences, BATCH, lengths=list(map(len, sequences)), collate_fn=collate)).step


def _with_trainer(model, optimizer, sequences, device):
    arguments = transformers.TrainingArguments(
        "trainer",
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=WINDOW // BATCH,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        lr_scheduler_type="constant",
        max_grad_norm=1.0,
        use_cpu=device == "cpu",
        remove_unused_columns=False,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, collate, sequences, optimizers=(optimizer, None))
    with contextlib.redirect_stdout(io.StringIO()):
        return trainer.train().global_step
