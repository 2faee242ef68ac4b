"""`log_model` of a run that does not save its frozen weights."""

from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from camshaft import Engine, TrainStep, load_model
from camshaft.handlers import EMA, Checkpoint, EventBus
from camshaft.sinks import MLflowSink
from tests.sinks.factories import on_a_frozen_base
from tests.sinks.test_logged_model import DATA


def logged(uri, factory):
    model, sink = on_a_frozen_base(), MLflowSink("e", uri, log_model="last", model_factory=factory)
    engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=0.1), nn.CrossEntropyLoss()))
    engine.attach(EMA(0.5), Checkpoint("run", save_frozen=False), EventBus(sink)).run(DATA)
    return sink


def test_the_factory_provides_the_frozen_weights(uri, quick):
    sink, inputs = logged(uri, on_a_frozen_base), torch.randn(9, 4)
    file = quick.artifacts.download_artifacts(run_id=sink.run_id, artifact_path="model/model.safetensors", dst_path=".")
    assert {key[0] for key in load_file(file)} == {"2", "4"}
    load_model(expected := on_a_frozen_base().eval(), "run")
    assert np.array_equal(quick.pyfunc.load_model(sink.model_uri).predict(inputs.numpy()), expected(inputs).detach())


def test_a_factory_with_another_base_does_not_load(uri, quick):
    sink = logged(uri, partial(on_a_frozen_base, seed=8))
    with pytest.raises(ValueError, match=r"model_factory makes another 0\.weight"):
        quick.pyfunc.load_model(sink.model_uri)
