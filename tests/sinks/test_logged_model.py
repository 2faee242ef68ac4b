"""`log_model` and `model_factory`, judged by what MLflow loads."""

import os
import re
import runpy
import shutil
import sys
from functools import partial
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import requests
import torch
from ignite.engine import Engine as StockEngine
from torch import nn

from camshaft import Alternate, Engine, Events, Every, TrainStep, adopt, load_model, predict
from camshaft.handlers import EMA, Checkpoint, Compile, EventBus, Validate
from camshaft.sinks import MLflowSink
from camshaft.sinks.mlflow_sync import sync
from tests.sinks import factories, noisy_factory
from tests.sinks.conftest import InlineSender
from tests.sinks.server import history
from tests.support import assert_same, script_scores, stop_at

_generator = torch.Generator().manual_seed(0)
DATA = [(torch.randn(6, 4, generator=_generator), torch.randint(3, (6,), generator=_generator)) for _ in range(4)]
EVERY_STEP = Every(steps=1)


def classifying(uri, *handlers, factory=factories.classifier):
    torch.manual_seed(0)
    model, sink = factories.classifier(), MLflowSink("e", uri, log_model="best", model_factory=factory)
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), nn.CrossEntropyLoss()))
    engine.attach(Validate(DATA, EVERY_STEP), Checkpoint("run", EVERY_STEP, score="valid/loss"), EventBus(sink))
    script_scores(engine.attach(*handlers), lambda step: abs(step - 2) + 0.5)
    return engine, sink


def logged_models(client):
    return client.search_logged_models([client.get_experiment_by_name("e").experiment_id])


def assert_predicts_as_the_best(mlflow, model_uri):
    load_model(best := factories.classifier().eval(), "run", which="best")
    inputs = torch.randn(9, 4)
    assert np.array_equal(mlflow.pyfunc.load_model(model_uri).predict(inputs.numpy()), best(inputs).detach())


def specs(schema):
    return {each.name: (each.type.name, each.shape) for each in schema.inputs}


def test_the_model_has_its_steps_metrics_and_can_be_registered(uri, client, quick):
    engine, sink = classifying(uri, factory=None)
    assert sink.run_id is sink.model_uri is None
    engine.run(DATA)
    [model], run = logged_models(client), client.get_run(sink.run_id)
    assert (sink.model_uri, model.source_run_id, model.status) == (model.model_uri, sink.run_id, "READY")
    assert [(each.key, each.step, each.value) for each in model.metrics] == [("valid/loss", 2, 0.5)]
    assert history(client, run, "valid/loss") == [(1, 1.5), (2, 0.5), (3, 1.5), (4, 2.5)]
    assert [(each.model_id, each.step) for each in run.outputs.model_outputs] == [(model.model_id, 2)]
    assert model.params["optimizer.lr"] == "0.1"
    quick.register_model(sink.model_uri, "mine")
    folder = quick.artifacts.download_artifacts("models:/mine/1", dst_path="registered")
    load_model(logged := factories.classifier(), Path(folder, "data/model.safetensors"))
    load_model(best := factories.classifier(), "run", which="best")
    assert_same(logged, best)


def test_averaged_weights_predict_with_a_signature_and_a_compiled_model_is_left_whole(uri, quick):
    graphs = []
    compiling = Compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    engine, sink = classifying(uri, EMA(0.5), compiling)
    engine.run(DATA)
    assert len(graphs) == 2  # one for training and one for validation
    assert_predicts_as_the_best(quick, sink.model_uri)
    assert_predicts_as_the_best(quick, f"runs:/{sink.run_id}/model")
    signature = quick.models.get_model_info(sink.model_uri).signature
    assert (specs(signature.inputs), specs(signature.outputs)) == (
        {None: ("float32", (-1, 4))},
        {None: ("float32", (-1, 3))},
    )


@pytest.mark.parametrize("tied", [True, False])
def test_a_mapping_of_tensors_needs_no_labels_and_may_have_any_length(uri, quick, tied):
    model, tokens = factories.Language(), torch.randint(7, (3, 8))
    sink = MLflowSink("e", uri, log_model="last", model_factory=partial(factories.Language, tied=tied))
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1)))
    engine.attach(Checkpoint("run"), EventBus(sink))
    engine.run([{"tokens": tokens, "mask": torch.ones(3, 8), "labels": tokens}] * 2)
    loaded, given = quick.pyfunc.load_model(sink.model_uri), {"tokens": tokens[:1, :5], "mask": torch.ones(1, 5)}
    assert specs(loaded.metadata.signature.inputs) == {"tokens": ("int64", (-1, -1)), "mask": ("float32", (-1, -1))}
    assert specs(loaded.metadata.signature.outputs) == {"logits": ("float32", (-1, -1, 7))}
    predicted = loaded.predict({name: tensor.numpy() for name, tensor in given.items()})
    assert np.array_equal(predicted["logits"], model(**given)["logits"].detach())


@pytest.mark.parametrize(("more", "said"), [((), "failed in a fresh process.*no two"), (([2],), "no signature.*sizes")])
def test_a_model_that_cannot_be_tried_or_described_is_told_of_and_still_predicts(uri, quick, capsys, more, said):
    model, inputs = factories.Picky(4, 3), DATA[0][0]
    sink = MLflowSink("e", uri, log_model="last", model_factory=partial(factories.Picky, 4, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step = TrainStep(model, optimizer, nn.CrossEntropyLoss(), forward=lambda m, batch: (m(batch[0], *more), batch[1]))
    Engine(step).attach(Checkpoint("run"), EventBus(sink)).run(DATA)
    assert re.search(said, capsys.readouterr().err)
    predicted = quick.pyfunc.load_model(sink.model_uri).predict(inputs[:2].numpy())
    assert np.array_equal(predicted, model(inputs[:2]).detach())


class Wrapped(nn.DataParallel):
    """It has DDP's keys, and stays on the CPU."""

    def __init__(self, module):
        nn.Module.__init__(self)
        self.module, self.device_ids = module, []


def two_models(uri, factory, critic):
    models = {"critic": critic, "generator": Wrapped(factories.generator())}
    optimizer = torch.optim.SGD(models["generator"].parameters(), lr=0.1)

    def step(engine, batch):
        models["generator"](torch.randn(5, 2)).sum().backward()
        optimizer.step()

    sink = MLflowSink("e", uri, log_model="last", model_factory=factory)
    adopt(StockEngine(step), models, optimizer).attach(Checkpoint("run"), EventBus(sink)).run([0, 1])
    return sink, models["generator"]


@pytest.mark.parametrize(("factory", "sizes"), [(factories.generator, (4, 1)), (factories.named_generator, (2, 4))])
def test_the_factory_may_build_one_of_several_models(uri, quick, factory, sizes):
    sink, generator = two_models(uri, factory, nn.Linear(*sizes))
    loaded, noise = quick.pyfunc.load_model(sink.model_uri), torch.randn(3, 2)
    assert specs(loaded.metadata.signature.inputs) == {None: ("float32", (-1, 2))}
    assert np.array_equal(loaded.predict(noise.numpy()), generator(noise).detach())


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (factories.generator, r"fits 'critic' and 'generator' alike.*\{'critic': model\}"),
        (factories.both, "returns 2 models"),
        (factories.classifier, "against critic, it lacks weight; against generator"),
    ],
)
def test_which_of_several_models_must_be_clear(uri, factory, cause):
    with pytest.raises(ValueError, match=cause):
        two_models(uri, factory, nn.Linear(2, 4))


def test_a_stop_a_failure_and_reruns_make_one_model_with_a_signature(uri, client, quick):
    engine, _ = classifying(uri)
    stop_at(engine, 3)
    engine.run(DATA)
    engine, _ = classifying(uri)
    engine.add_event_handler(Events.COMPLETED, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.run(DATA)
    assert not logged_models(client)
    for _ in range(2):  # with nothing left to train, and so with no batch
        engine, sink = classifying(uri)
        engine.run(DATA)
    engine.camshaft_run.handlers_with("subscribe")[0].publish("test", {"test/score": 1})
    assert [model.model_uri for model in logged_models(client)] == [sink.model_uri]
    assert specs(quick.models.get_model_info(sink.model_uri).signature.inputs) == {None: ("float32", (-1, 4))}
    assert_predicts_as_the_best(quick, sink.model_uri)


def test_an_outage_lost_answers_and_a_second_sync_make_one_model(uri, client, quick, monkeypatch):
    with monkeypatch.context() as outage:
        outage.setattr(InlineSender, "finish", lambda self, urgent: False)
        engine, sink = classifying(uri)
        engine.run(DATA)
    assert sink.model_uri is None
    shutil.copytree(".camshaft/spool", "copy")

    def lose_the_first_answer(name):
        method = getattr(quick.MlflowClient, name)

        def call(*args, **kwargs):
            result = method(*args, **kwargs)
            if name != "log_batch" or any(metric.model_id for metric in kwargs.get("metrics", ())):
                monkeypatch.setattr(quick.MlflowClient, name, method)
                lost.append(name)
                raise ConnectionError
            return result

        monkeypatch.setattr(quick.MlflowClient, name, call)

    lost, calls = (
        [],
        ["create_logged_model", "log_model_artifacts", "log_batch", "log_outputs", "finalize_logged_model"],
    )
    for name in calls:
        lose_the_first_answer(name)
    monkeypatch.setattr(InlineSender, "say", lambda self, text: None)
    monkeypatch.setattr("camshaft.sinks.delivery.sender._PAUSE", 0)
    assert sync(Path(".camshaft/spool")) == sync(Path("copy")) == 0 and lost == calls
    [model] = logged_models(client)
    assert len(model.metrics) == len(client.get_run(model.source_run_id).outputs.model_outputs) == 1
    assert_predicts_as_the_best(quick, model.model_uri)


def test_a_spool_with_no_record_of_its_model_gives_a_logged_model(uri, client, quick, monkeypatch):
    """As the first release wrote it."""
    monkeypatch.setattr("camshaft.sinks.delivery.spool.SpoolWriter.add_model", lambda *arguments: None)
    classifying(uri, factory=None)[0].run(DATA)
    assert [[metric.value for metric in model.metrics] for model in logged_models(client)] == [[0.5]]


def test_a_server_without_logged_models_gets_the_weights(uri, client, quick, monkeypatch, capsys):
    def not_found(*args, **kwargs):
        response = requests.Response()
        response.status_code = 404
        quick.utils.rest_utils.verify_rest_response(response, "logged-models/search")

    monkeypatch.setattr(quick.MlflowClient, "search_logged_models", not_found)
    engine, sink = classifying(uri, factory=None)
    engine.run(DATA)
    assert "only the weights" in capsys.readouterr().out and sink.model_uri is None
    assert Path(client.get_run(sink.run_id).info.artifact_uri, "model/model.safetensors").is_file()
    assert not list(Path(".camshaft/spool").iterdir())


def test_checking_the_factory_changes_nothing_in_the_run(uri, monkeypatch):
    monkeypatch.setattr("camshaft.sinks.delivery.process.SenderProcess", InlineSender)
    monkeypatch.setattr(InlineSender, "finish", lambda self, urgent: False)
    models = []
    for factory in (None, factories.seeding):
        engine, _ = classifying(uri, factory=factory)
        stop_at(engine, 2)
        models.append(engine.run(DATA).model)
        shutil.rmtree("run")
    assert_same(*models)
    assert not models[1]._forward_pre_hooks


def _nested():
    def build():
        return factories.classifier()

    return build


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (lambda: factories.classifier(), "<lambda>, which another process cannot import"),
        (_nested(), "top level"),
        (factories.classifier(), "not a Sequential"),
        (partial(factories.classifier, object()), "argument 0 is a object"),
        (partial(factories.classifier, api_key="abc"), "looks like a secret"),
        (partial(factories.classifier, 6), r"0.weight has the shape \(6, 4\), and not \(5, 4\)"),
        (factories.generator, "it lacks 0.weight"),
        (nn.Linear, "raised TypeError.*partial"),
        (os.getcwd, "must return a torch.nn.Module"),
    ],
)
def test_a_bad_factory_is_refused_before_the_first_step(uri, factory, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        engine, _ = classifying(uri, factory=factory)
        engine.add_event_handler(Events.STEP_STARTED, lambda: 1 / 0)
        engine.run(DATA)
    with pytest.raises(ValueError, match="Pass log_model"):
        MLflowSink(model_factory=factories.classifier)


SCRIPT = """
from __future__ import annotations
import argparse, dataclasses, functools
import torch.nn.functional
from torch import nn
from camshaft import Engine, TrainStep
from camshaft.handlers import Checkpoint, EventBus
from camshaft.sinks import MLflowSink
from my_layers import Shift as Moved

args = argparse.Namespace(width=3)
DEPTH, DTYPE = args.width - 1, torch.float32

@dataclasses.dataclass
class Config:
    width: int

class Net(nn.Module):
    def __init__(self, config: Config):
        super().__init__()
        layers = [nn.Linear(config.width, config.width, dtype=DTYPE) for _ in range(DEPTH)]
        self.layers = nn.Sequential(*layers, Moved())

    def forward(self, x):
        return torch.nn.functional.gelu(self.layers(x))

def build(width):
    return Net(Config(width))

def build_from_args():
    return build(args.width)

model = build_from_args()
sink = MLflowSink("e", log_model="last", model_factory=FACTORY)
engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), nn.MSELoss()))
engine.attach(Checkpoint("run"), EventBus(sink)).run([(torch.randn(4, 3), torch.randn(4, 3))] * 3)
"""
LAYERS = "from torch import nn\nclass Shift(nn.Module):\n    def forward(self, x):\n        return x + 1\n"


def run_script(factory):
    Path("project").mkdir(exist_ok=True)
    Path("project/my_layers.py").write_text(LAYERS)
    Path("project/train.py").write_text(SCRIPT.replace("FACTORY", factory))
    sys.path.insert(0, folder := str(Path("project").absolute()))  # a relative entry is cached from test to test
    try:
        return runpy.run_path("project/train.py", run_name="__main__")
    finally:
        sys.path.remove(folder)
        sys.modules.pop("my_layers", None)
        shutil.rmtree("project")


def test_of_a_script_only_what_the_factory_needs_is_logged(uri, client, quick):
    with pytest.raises(ValueError, match=r"variable args, a Namespace.*functools\.partial"):
        run_script("build_from_args")
    names = run_script("functools.partial(build, width=args.width)")
    predicted = quick.pyfunc.load_model(names["sink"].model_uri).predict(np.eye(3, dtype="f"))
    assert np.array_equal(predicted, names["model"](torch.eye(3)).detach())
    folder = Path(logged_models(client)[0].artifact_location)
    files = [path for path in folder.rglob("*.*") if "__pycache__" not in path.parts]
    assert {path.suffix for path in files} == {".py", ".json", ".safetensors", ".txt", ".yaml"}
    assert (folder / "code/my_layers.py").read_text() == LAYERS
    assert not any("Engine" in path.read_text() for path in files if path.suffix == ".py")


def test_a_notebooks_factory_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))
    exec("def build(): ...", vars(notebook))
    with pytest.raises(ValueError, match=r"no source file.*in a \.py file"):
        MLflowSink(log_model="last", model_factory=notebook.build)


def test_only_the_steps_call_in_the_models_own_turn_is_logged(uri, quick):
    model, other, inputs = factories.Scaled(), nn.Linear(3, 3), DATA[0][0]

    def step(own, call):
        optimizer = torch.optim.SGD(own.parameters(), lr=0.1)
        return TrainStep(own, optimizer, nn.CrossEntropyLoss(), forward=lambda _, batch: (call(batch[0]), batch[1]))

    def after_a_draft(x):
        with torch.no_grad():
            model(x, 4.0)
        return model(x, 2.0)

    engine = Engine(
        Alternate({"other": step(other, lambda x: other(model(x, 3.0))), "own": step(model, after_a_draft)})
    )
    engine.add_event_handler(Events.EPOCH_STARTED, lambda: predict(model, [inputs], forward=lambda m, x: m(x, 5.0)))
    engine.add_event_handler(Events.ITERATION_STARTED | Events.FORWARD_STARTED, lambda: model(inputs, 6.0))
    sink = MLflowSink("e", uri, log_model="last", model_factory=factories.Scaled)
    engine.attach(Checkpoint("run"), EventBus(sink)).run(DATA)
    assert np.array_equal(quick.pyfunc.load_model(sink.model_uri).predict(inputs.numpy()), model(inputs, 2).detach())
    assert not model._forward_pre_hooks


def logging(uri, factory):
    model, sink = factory(), MLflowSink("e", uri, log_model="last", model_factory=factory)
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), nn.CrossEntropyLoss()))
    return engine.attach(Checkpoint("run"), EventBus(sink)), model, sink


@pytest.mark.parametrize("persistent", [False, True])
def test_random_tensors_that_no_checkpoint_holds_are_logged(uri, client, quick, capsys, persistent):
    engine, model, sink = logging(uri, partial(factories.RandomFeatures, persistent))
    engine.run(DATA)
    inputs = DATA[0][0]
    assert np.array_equal(quick.pyfunc.load_model(sink.model_uri).predict(inputs.numpy()), model(inputs).detach())
    assert "table" not in Path(logged_models(client)[0].artifact_location, "data/serving.json").read_text()
    assert not re.search("in MLflow|imports camshaft", capsys.readouterr().err)


def test_unsaved_tensors_that_are_too_large_or_have_changed_are_told_of(uri, quick, capsys, monkeypatch):
    monkeypatch.setattr("camshaft.sinks.model.unsaved._MOST_BYTES", 8)
    engine, model, _ = logging(uri, factories.RandomFeatures)
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: model.table.add_(1))
    engine.run(DATA)
    said = capsys.readouterr().err
    assert re.search("of table have changed.*persistent=True", said) and re.search("of mix than.*too large", said)


def test_a_factory_that_needs_camshaft_is_told_of(uri, quick, capsys):
    logging(uri, partial(noisy_factory.Noisy, 4, 3))[0].run(DATA)
    assert "install camshaft wherever" in capsys.readouterr().err
