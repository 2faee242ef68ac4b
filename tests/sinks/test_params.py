"""A run's description, params and set-up, from a real engine."""

import json
import shutil
from functools import partialmethod
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import TensorDataset

from camshaft import Engine, Every, Loader, TrainStep
from camshaft import handlers as h
from camshaft.sinks import MLflowSink
from camshaft.sinks.mlflow_sync import sync
from tests.sinks.messages import ended, feed, started
from tests.sinks.server import artifact, history
from tests.sinks.test_with_engine import only_run
from tests.support import Recorder

pytestmark = pytest.mark.usefixtures("inline_sender")
DATA = [(torch.ones(2, 3), torch.ones(2, 1))]


def build(sink, *handlers, kind=torch.optim.AdamW, schedule=None, **options):
    model = nn.Linear(3, 1)
    optimizer = kind(model.parameters(), **options)
    handlers += (h.Schedule(schedule(optimizer)),) if schedule else ()
    return Engine(TrainStep(model, optimizer, nn.MSELoss())).attach(*handlers, h.EventBus(sink))


def params_of(client, prefix):
    params = only_run(client).data.params
    return {name.removeprefix(prefix): value for name, value in params.items() if name.startswith(prefix)}


def test_the_description_is_two_sentences_and_the_listeners_and_all_options_are_artifacts(uri, client):
    engine = build(MLflowSink("e", uri, params={"hf_token": "hidden"}), h.Seed(0), h.ClipGradients(1.0))
    engine.run(DATA)
    run = only_run(client)
    assert run.data.tags["mlflow.note.content"] == (
        "Trains `Linear` (4 parameters) with AdamW in one CPU process. It uses ClipGradients and Seed."
    )
    assert artifact(client, run, "setup/listeners/step_00000000.txt").decode() == engine.describe() + "\n"
    options = json.loads(artifact(client, run, "setup/options/step_00000000.json"))
    assert (options["optimizer.eps"], options["hf_token"]) == (1e-8, "***")


def test_a_step_function_has_a_description_too():
    Engine(lambda engine, batch: 0.0).attach(h.EventBus(sink := Recorder())).run([1])
    assert sink.of("run_started")[0].values["summary"] == "Runs a step function in one CPU process."


def test_a_late_publish_adds_no_second_table(uri, client):
    model, bus = nn.Linear(3, 1), h.EventBus(MLflowSink("e", uri))
    Engine(TrainStep(model, torch.optim.SGD(model.parameters()), nn.MSELoss())).attach(bus).run(DATA)
    bus.publish("test", {"test/score": 1})
    assert len(client.list_artifacts(only_run(client).info.run_id, "setup/listeners")) == 1


def test_the_params_are_those_that_the_user_chose(uri, client):
    sink = MLflowSink("e", uri, params={"width": 3, "optimizer.eps": 1e-8})
    build(sink, h.Seed(0), h.EMA(0.5), weight_decay=0.1, betas=(0.9, 0.999)).run(DATA, max_steps=2)
    assert only_run(client).data.params == {
        **{"model": "Linear", "model.parameters": "4", "loss": "MSELoss", "device": "cpu", "world_size": "1"},
        **{"max_steps": "2", "effective_batch": "2", "targets_per_step": "2"},
        **{"optimizer": "AdamW", "optimizer.lr": "0.001", "optimizer.weight_decay": "0.1"},
        **{"Seed.n": "0", "EMA.decay": "0.5", "EventBus.sinks": "MLflowSink", "width": "3", "optimizer.eps": "1e-08"},
    }


class Wrapped(torch.optim.AdamW):
    def __init__(self, params, **options):
        super().__init__(params, **options)


class Renaming(torch.optim.SGD):
    def __init__(self, params, lr=0.1, inertia=0.0):
        super().__init__(params, lr, momentum=inertia)


def test_a_subclass_of_an_optimizer_has_the_defaults_of_its_base(uri, client):
    build(MLflowSink("e", uri), kind=Wrapped, eps=0.5).run(DATA)
    assert params_of(client, "optimizer.") == {"lr": "0.001", "eps": "0.5"}


def test_an_option_that_the_optimizer_keeps_under_another_name_is_not_lost(uri, client):
    build(MLflowSink("e", uri), kind=Renaming, inertia=0.5).run(DATA)
    assert params_of(client, "optimizer.")["momentum"] == "0.5"


class Decaying(torch.optim.AdamW):
    def __init__(self, params, lr=0.1):
        super().__init__(params, lr, weight_decay=0.5)


class Preset(torch.optim.AdamW):
    __init__ = partialmethod(torch.optim.AdamW.__init__, lr=0.1)


class OwnBetas(torch.optim.AdamW):
    def __init__(self, params, lr=0.1, betas=None):
        super().__init__(params, lr, betas or (0.9, 0.5))


@pytest.mark.parametrize(("kind", "chosen"), [(Decaying, {"weight_decay": "0.5"}), (Preset, {})])
def test_a_subclass_that_fixes_options_of_its_base_logs_them(kind, chosen, uri, client):
    build(MLflowSink("e", uri), kind=kind).run(DATA)
    assert params_of(client, "optimizer.") == {"lr": "0.1", **chosen}


def test_betas_that_default_to_none_can_be_cycled(uri, client):
    build(MLflowSink("e", uri), kind=OwnBetas, schedule=SCHEDULERS["OneCycleLR"][0]).run(DATA, max_steps=8)
    assert params_of(client, "optimizer.")["betas"] == "0.95, 0.5"


def warm_then_cosine(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.5, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, 6)]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


SCHEDULERS = {
    "StepLR": (lambda optimizer: lr_scheduler.StepLR(optimizer, 3, 0.5), {"step_size": "3", "gamma": "0.5"}),
    "CosineAnnealingLR": (lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 8), {"T_max": "8"}),
    "OneCycleLR": (
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 8, pct_start=0.25, div_factor=10),
        {"total_steps": "8", "pct_start": "0.25", "div_factor": "10.0"},
    ),
    "SequentialLR": (
        warm_then_cosine,
        {"milestones": "2", "0": "LinearLR", "0.start_factor": "0.5", "0.total_iters": "2"}
        | {"1": "CosineAnnealingLR", "1.T_max": "6"},
    ),
}


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_adds_its_own_options(kind, uri, client):
    schedule, expected = SCHEDULERS[kind]
    build(MLflowSink("e", uri), schedule=schedule).run(DATA, max_steps=8)
    assert params_of(client, "Schedule.") == {"scheduler": kind, **expected}
    assert "betas" not in params_of(client, "optimizer.")


def test_a_scheduler_that_a_function_builds_adds_its_options_at_each_start(uri, client):
    for steps, floor in ((2, 0.0), (4, 1e-5)):
        schedule = h.Schedule(lambda optimizer, n, floor=floor: lr_scheduler.CosineAnnealingLR(optimizer, n, floor))
        build(MLflowSink("e", uri), schedule, h.Checkpoint("run")).run(DATA, max_steps=steps)
    assert params_of(client, "Schedule.") == {
        **{"scheduler": "CosineAnnealingLR", "T_max": "2", "T_max.from_step_2": "4"},
        **{"eta_min": "0.0", "eta_min.from_step_2": "1e-05"},
    }


@pytest.mark.filterwarnings("ignore:The program differs")
@pytest.mark.parametrize("first", [True, False])
def test_a_change_to_or_from_a_default_on_a_resume_is_recorded_with_its_step(first, uri, client):
    for steps, warmup in enumerate((first, not first, not first), 1):
        build(MLflowSink("e", uri), h.EMA(0.5, warmup=warmup), h.Checkpoint("run")).run(DATA, max_steps=steps)
    assert params_of(client, "EMA.") == {"decay": "0.5", "warmup": str(first), "warmup.from_step_1": str(not first)}


def test_a_run_of_the_first_release_resumes_with_its_params_as_they_were(uri, client):
    """That release ran this program to step 4, and sent nothing. Never regenerate the folder."""
    shutil.copytree(Path(__file__).parents[1] / "formats" / "logged_run_v1", ".", dirs_exist_ok=True)
    assert sync(Path("spool"), uri) == 0
    before = only_run(client).data.params
    samples = TensorDataset(torch.randn(16, 3), torch.randn(16, 1))
    model = nn.Linear(3, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.1)
    Engine(TrainStep(model, optimizer, nn.MSELoss())).attach(
        *(h.Seed(0), h.Accumulate(2), h.ClipGradients(1.0), h.EMA(0.5), h.GuardNonFinite(), h.GracefulStop()),
        *(h.MixedPrecision("bf16"), h.Throughput(), h.EarlyStopping("valid/loss", 9)),
        h.Schedule(lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8, pct_start=0.25)),
        h.Validate(Loader(samples, 8), Every(steps=2)),
        h.Checkpoint("run", Every(steps=2), score="valid/loss"),
        h.EventBus(MLflowSink("e", uri), when=Every(steps=1)),
    ).run(Loader(samples, 2), max_steps=8)
    run = only_run(client)
    assert before["optimizer.eps"] == "1e-08" and before.items() <= run.data.params.items()
    assert not [name for name in run.data.params if "from_step" in name]
    assert run.data.params["Schedule.pct_start"] == "0.25"
    assert [step for step, _ in history(client, run, "train/loss")] == list(range(1, 9))
    assert run.info.status == "FINISHED"


def test_only_an_experiment_that_camshaft_creates_is_tagged(uri, client):
    client.create_experiment("theirs")
    for name in ("theirs", "Default", "ours"):
        feed(MLflowSink(name, uri), started(name), ended(0))
    assert client.get_experiment_by_name("theirs").tags == client.get_experiment_by_name("Default").tags == {}
    tags = client.get_experiment_by_name("ours").tags
    assert tags["mlflow.experimentKind"] == "custom_model_development" and "mlflow.sharedViewState.losses" in tags
