"""Rollback with other libraries' optimizers and adapters, on the examples' curves, and across a real kill."""

import json
import subprocess
import sys
from pathlib import Path

import digit_gan
import peft
import pytest
import schedulefree
import torch
import transformers
from digits import load_digits
from mlflow import MlflowClient
from torch import nn
from torchao import optim

from camshaft import Alternate, Engine, Events, Loader, TrainStep
from camshaft.handlers import EMA, Checkpoint, EventBus, Rollback, Seed, Validate
from camshaft.kit import tensors_in
from tests.distributed.harness import environment
from tests.sinks.server import artifact, history
from tests.spikes import batches, blow_up, build, quick_rollback, rollbacks
from tests.support import Recorder, assert_same, stop_at, weights

DATA = batches(30, dtype=torch.float32)
OPTIMIZERS = {
    "schedule-free": lambda parameters: schedulefree.AdamWScheduleFree(parameters, 0.003, warmup_steps=15),
    "8 bits": lambda parameters: optim.AdamW8bit(parameters, 0.003),
    "4 bits": lambda parameters: optim.AdamW4bit(parameters, 0.003),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_goes_back_across_a_resume(name):
    def train(data, *handlers, ruined=(), stop=99):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
        engine, _, sink = build(*handlers, Validate(DATA[:1]), model=model, optimizer=OPTIMIZERS[name])
        blow_up(engine, model, *ruined)
        stop_at(engine, stop)
        with torch.compiler.set_stance("force_eager"):
            return engine.run(data).metrics.get("valid/loss"), weights(model), rollbacks(sink)

    train(DATA, quick_rollback(), Checkpoint("run"), ruined=[22], stop=23)
    healed = train(DATA, quick_rollback(), Checkpoint("run"))
    assert healed[2] == [(26, 10)]
    assert_same(healed[:2], train(DATA[:10] + DATA[26:])[:2])


def test_under_lora_only_the_adapter_is_copied():
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    adapter = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    model, rollback, seen = peft.get_peft_model(transformers.GPT2LMHeadModel(config), adapter), quick_rollback(), []
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    engine = Engine(TrainStep(model.train(), torch.optim.AdamW(trained))).attach(rollback, EMA())
    engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=10), lambda: seen.append(weights(model)))
    blow_up(engine, model, 23, by=torch.nan)
    engine.run([{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(50, (24, 4, 8))])
    assert_same(model, seen[0])
    held = sum(tensor.numel() for tensor in tensors_in(rollback.state_dict()) if tensor.ndim)
    assert held == 4 * sum(parameter.numel() for parameter in trained)  # weights, two moments and averages


def test_a_gan_raises_no_false_alarm():
    generator, critic, sink = (
        digit_gan.build_generator(),
        nn.Sequential(nn.Flatten(), *digit_gan.layers(64, 1)),
        Recorder(),
    )
    engine = Engine(Alternate(digit_gan.build_steps(generator, critic))).attach(Seed(0), Rollback(), EventBus(sink))
    engine.run(Loader(load_digits(), 64, shuffle=True), max_steps=800)
    assert len(sink.of("training_step")) == 80 and not sink.of("incident")


JOB = """
import os, sys, threading
from camshaft import Events, Every
from camshaft.handlers import Checkpoint, EventBus
from camshaft.kit import run_of
from camshaft.sinks import ConsoleSink, JsonlSink, MLflowSink
from tests.spikes import batches, blow_up, build, quick_rollback

def give_up():
    run_of(engine).publish("incident", {"kind": "hang", "text": "Rank 0 is stuck."})
    os._exit(3)

def hang():
    threading.Thread(target=give_up).start()
    threading.Event().wait()

sinks = ConsoleSink(), JsonlSink("m.jsonl"), MLflowSink("e", "sqlite:///store.db")
bus = EventBus(*sinks, when=Every(steps=1), name="b")
checkpoint = Checkpoint("run", Every(steps=23), keep_last=1)
engine, model, _ = build(quick_rollback(), checkpoint, bus)
blow_up(engine, model, 22)
if "TORCHELASTIC_RESTART_COUNT" not in os.environ:
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=23), checkpoint.save)
    engine.add_event_handler(Events.STEP_STARTED(once=29), hang)
engine.run(batches(32))
"""


def test_mlflow_shows_one_run_with_the_spike_the_hang_and_the_recovery():
    Path("job.py").write_text(JOB)
    killed = subprocess.run([sys.executable, "job.py"], env=environment(), capture_output=True, text=True)
    assert killed.returncode == 3 and "step 28/32  hang: Rank 0 is stuck." in killed.stdout, killed.stderr
    assert "step 26/32  rollback: At step 26, the loss rose" in killed.stdout
    subprocess.run([sys.executable, "job.py"], env=environment(TORCHELASTIC_RESTART_COUNT="1"), check=True)

    client = MlflowClient(f"sqlite:///{Path('store.db').absolute()}")
    [run] = client.search_runs([client.get_experiment_by_name("e").experiment_id])
    losses = history(client, run, "train/loss")
    assert [step for step, _ in losses] == list(range(1, 33))
    assert [step for step, loss in losses if loss > 100] == [23, 24, 25, 26]
    counts = {kind: history(client, run, f"incidents/{kind}") for kind in ("rollback", "hang", "restart")}
    assert counts == {"rollback": [(26, 1)], "hang": [(28, 1)], "restart": [(23, 1)]}
    texts = [artifact(client, run, file.path).decode() for file in client.list_artifacts(run.info.run_id, "incidents")]
    lines = [json.loads(line) for line in Path("m.jsonl").read_text().splitlines()]
    assert len(texts) == 3 and sorted(texts) == sorted(line["text"] for line in lines if line["topic"] == "incident")
