"""A logged model from real processes: the sender, the export, the trial, and whoever loads it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from camshaft import load_model
from tests.distributed.harness import torchrun
from tests.sinks.server import Server
from tests.sinks.test_logged_model import run_script

LOADING = """
import json, sys
sys.modules["camshaft"] = None
import mlflow.pyfunc, numpy
model = mlflow.pyfunc.load_model(sys.argv[1], suppress_warnings=True)
print(json.dumps((PREDICTION).tolist()))
"""

SHARDED = """
import sys, torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from camshaft import Engine, Every, Loader, TrainStep
from camshaft.handlers import EMA, Checkpoint, EventBus, MixedPrecision, Shard, Validate
from camshaft.sinks import MLflowSink

def build():
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    return LlamaForCausalLM(LlamaConfig(vocab_size=11, tie_word_embeddings=True, **sizes))

if __name__ == "__main__":
    torch.manual_seed(0)
    model, sink = build(), MLflowSink("e", sys.argv[1], log_model="best", model_factory=build)
    rows = [{"input_ids": r, "attention_mask": torch.ones_like(r), "labels": r} for r in torch.randint(11, (12, 6))]
    engine = Engine(TrainStep(model, torch.optim.AdamW(model.parameters(), lr=0.01)))
    engine.attach(Shard(LlamaDecoderLayer), MixedPrecision("bf16"), EMA(0.5), Validate(Loader(rows, 3)), EventBus(sink))
    engine.attach(Checkpoint("run", score="valid/loss")).run(Loader(rows, 3), max_epochs=2)
    if engine.state.layout.rank == 0:
        print("logged", sink.model_uri)
"""


def predicted_elsewhere(uri, model_uri, prediction):
    command = [sys.executable, "-c", LOADING.replace("PREDICTION", prediction), model_uri]
    Path("elsewhere").mkdir()
    printed = subprocess.check_output(command, cwd="elsewhere", env={**os.environ, "MLFLOW_TRACKING_URI": uri})
    return torch.tensor(json.loads(printed))


def test_a_scripts_factory_predicts_in_a_process_that_has_neither_the_script_nor_camshaft(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{Path('store.db').absolute()}")
    names = run_script("functools.partial(build, width=args.width)")
    shutil.rmtree("run")
    assert len(names["sink"].run_id) == 32
    predicted = predicted_elsewhere(uri, names["sink"].model_uri, "model.predict(numpy.eye(3, dtype='f'))")
    assert torch.equal(predicted, names["model"](torch.eye(3)))


@pytest.mark.timeout(600)
def test_a_sharded_llama_with_ties_and_averages_is_registered_on_a_server():
    from mlflow import MlflowClient

    Path("train.py").write_text(SHARDED)
    server = Server(Path("server.db").absolute())
    server.start()
    try:
        job = torchrun("train.py", server.uri)
        assert job.returncode == 0 and "camshaft:" not in job.stdout.replace("camshaft: Still sending", ""), job.stdout
        client = MlflowClient(server.uri, server.uri)
        [model] = client.search_logged_models([client.get_experiment_by_name("e").experiment_id])
        assert f"logged {model.model_uri}" in job.stdout and model.tags["camshaft.weights"] == "ema"
        assert [(metric.key, metric.step) for metric in model.metrics] == [("valid/loss", 4)]
        client.create_registered_model("llama")
        client.create_model_version("llama", model.model_uri, model_id=model.model_id)
        given = "{'input_ids': numpy.arange(9)[None], 'attention_mask': numpy.ones((1, 9), int)}"
        predicted = predicted_elsewhere(server.uri, "models:/llama/1", f"model.predict({given})['logits']")
    finally:
        server.kill()
    exec(SHARDED, names := {"__name__": "train"})
    load_model(best := names["build"]().eval(), "run", which="best")
    assert torch.equal(predicted, best(torch.arange(9)[None]).logits)
