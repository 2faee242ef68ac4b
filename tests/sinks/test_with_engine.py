"""The sinks behind a real engine and its checkpoints."""

import json
from pathlib import Path

import safetensors.torch
import torch

from camshaft import Engine, Every, TrainStep
from camshaft.handlers import Checkpoint, EventBus, Validate
from camshaft.sinks import JsonlSink, MLflowSink
from tests.sinks.server import artifact, history


def train(uri, max_steps, **options):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.25), torch.nn.MSELoss()))
    bus = EventBus(JsonlSink("m.jsonl"), MLflowSink("e", uri, **options), when=Every(steps=1))
    one = torch.ones(1, 1)
    # The weight goes 0.5, 0.75, 0.875, ..., so validation is best at step 2.
    engine.attach(
        Validate([(one, 0.75 * one)], when=Every(steps=1)),
        Checkpoint("run", when=Every(steps=1), keep_last=1, keep_best=1, score="valid/loss"),
        bus,
    )
    engine.run([(one, one)], max_steps=max_steps)
    return bus


def only_run(client):
    [run] = client.search_runs([client.get_experiment_by_name("e").experiment_id])
    return run


def test_the_best_model_is_uploaded(uri, client):
    train(uri, 4, log_model="best")
    weights = safetensors.torch.load(artifact(client, only_run(client), "model/model.safetensors"))
    assert weights["weight"].item() == 0.75


def test_a_continued_training_and_a_late_score_make_one_run(uri, client, inline_sender):
    train(uri, 2)
    train(uri, 4, log_model="last").publish("results", {"test/score": 0.5})
    run = only_run(client)
    losses = [(step, 0.25 ** (step - 1)) for step in (1, 2, 3, 4)]
    assert history(client, run, "train/loss") == losses
    assert history(client, run, "test/score") == [(4, 0.5)]
    assert run.info.status == "FINISHED"
    assert "Checkpoint" in run.data.tags["mlflow.note.content"]
    assert safetensors.torch.load(artifact(client, run, "model/model.safetensors"))["weight"].item() == 0.9375
    lines = [json.loads(line) for line in Path("m.jsonl").read_text().splitlines()]
    assert [(line["step"], line["train/loss"]) for line in lines if "train/loss" in line] == losses
