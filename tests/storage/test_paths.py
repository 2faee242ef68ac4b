"""Folders that are easy to mistake, or hard to name."""

import os
import sys
from pathlib import Path

import pytest

from camshaft import CheckpointError, load_model
from camshaft.cli import main
from camshaft.handlers import Checkpoint
from camshaft.storage.weights import export
from tests.support import Weight, gradients, weight_engine


def train(checkpoint, steps):
    engine, model = weight_engine(checkpoint)
    return engine.run([gradients(1)], max_steps=steps).resumed, model.w.item()


@pytest.mark.filterwarnings("ignore:.*are not resumed")
def test_a_steps_folder_is_refused_untouched_and_the_remedy_resumes():
    train(Checkpoint("run"), 2)
    files = sorted(Path("run").rglob("*"))
    with pytest.raises(CheckpointError, match=r"run', resume=1\)"):
        train(Checkpoint("run/step_00000001"), 3)
    assert sorted(Path("run").rglob("*")) == files
    assert train(Checkpoint("run", resume=1), 3) == (True, -3)


def test_the_users_own_manifest_does_not_make_a_steps_folder():
    Path("manifest.json").write_text("{}")
    assert train(Checkpoint("."), 1) == (False, -1)
    load_model(model := Weight(), ".")
    assert model.w.item() == -1 and main(["inspect", "."]) == 0


def test_a_tilde_means_the_home_folder_for_saving_and_for_loading(monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    train(checkpoint := Checkpoint("~/run"), 1)
    load_model(model := Weight(), checkpoint.directory)
    assert model.w.item() == -1 and os.listdir() == ["home"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_a_folder_whose_name_is_not_utf8():
    folder = Path(os.fsdecode(b"\xff\xfe"))
    assert [train(Checkpoint(folder), steps) for steps in (1, 2)] == [(False, -1), (True, -2)]
    export(folder, folder / "out.safetensors")
    load_model(model := Weight(), folder / "out.safetensors")
    assert model.w.item() == -2
