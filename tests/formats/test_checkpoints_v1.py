"""Checkpoints that a release wrote. They are never regenerated."""

import shutil
import warnings
from pathlib import Path

import pytest

from camshaft import load_model
from camshaft.cli import main
from tests.formats.recipe import build
from tests.support import assert_same


@pytest.mark.parametrize("name", ["plain_v1", "sharded_v1"])
def test_it_verifies_loads_and_resumes_to_the_end_of_an_uninterrupted_run(name):
    shutil.copytree(Path(__file__).with_name(name), "old")
    assert main(["inspect", "old"]) == 0
    results = []
    for folder in ("old", "straight"):
        engine, model, data = build(folder, sharded=name == "sharded_v1")
        if folder == "old":
            load_model(model, "old", which=2)  # its weights alone were kept
        with warnings.catch_warnings(action="error", category=UserWarning):
            warnings.filterwarnings("ignore", ".*another layout")
            state = engine.run(data, max_epochs=2)
        assert (state.step, state.resumed) == (10, folder == "old")
        results.append(
            (model, [state.metrics[key] for key in ("valid/loss", "train/loss_scale", "throughput/samples")])
        )
    assert_same(results[0][0], results[1][0], 1e-11)
    assert results[0][1] == pytest.approx(results[1][1], abs=1e-11)
