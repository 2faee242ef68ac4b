"""The examples on scikit-learn's digits, with shorter runs than their own."""

import digit_classifier
import digit_gan
import mlflow
import pytest
import torch
from digits import load_digits

from camshaft import load_model
from tests.sinks.conftest import client, empty_database, inline_sender, uri  # noqa: F401

pytestmark = [pytest.mark.filterwarnings("error::UserWarning:camshaft"), pytest.mark.usefixtures("inline_sender")]


@pytest.fixture
def store(uri, client, monkeypatch):  # noqa: F811
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    return client


def only_run(store, experiment):
    (run,) = store.search_runs([store.get_experiment_by_name(experiment).experiment_id])
    return run


def test_the_classifier_is_tested_and_its_logged_model_predicts(store):
    digit_classifier.main(["--epochs", "12"])
    run = only_run(store, "digits")
    assert run.data.metrics["test/accuracy"] >= 0.97
    for name in ("train/accuracy", "valid/accuracy"):
        assert len(store.get_metric_history(run.info.run_id, name)) == 12
    assert store.list_artifacts(run.info.run_id, "figures/test/confusion")[0].path.endswith(".png")
    images, labels = digit_classifier.split()[2].tensors
    (logged,) = store.search_logged_models([run.info.experiment_id])
    predicted = mlflow.pyfunc.load_model(logged.model_uri).predict(images.numpy()).argmax(1)
    assert (predicted == labels.numpy()).mean() == pytest.approx(run.data.metrics["test/accuracy"])


def test_the_gan_comes_nearer_to_the_digits_and_logs_grids(store):
    def distance(generator):
        """From each real image to the nearest drawn one, so drawing a single digit does not do."""
        drawn = generator(torch.randn(500, digit_gan.NOISE)).detach()
        return torch.cdist(load_digits().tensors[0].flatten(1), drawn.flatten(1)).amin(1).mean()

    digit_gan.main(["--steps", "2000"])
    run = only_run(store, "digit GAN")
    assert {"train/critic/real", "train/critic/fake", "train/generator/loss"} <= set(run.data.metrics)
    assert len(store.list_artifacts(run.info.run_id, "figures/samples")) == digit_gan.GRIDS
    untrained = distance(generator := digit_gan.build_generator())
    load_model({"generator": generator}, "runs/gan")
    assert distance(generator) < 0.6 * untrained
