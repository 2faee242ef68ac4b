"""Links, remains of a run, URLs, searches and protected checkpoints."""

import os
import shutil
import warnings
from pathlib import Path

import pytest
from ignite.handlers import FastaiLRFinder

from camshaft import CheckpointError, Events, Every, load_model
from camshaft.cli import main
from camshaft.handlers import Checkpoint, EventBus, Validate, ValidationSet
from camshaft.sinks import JsonlSink, MLflowSink, TensorBoardSink
from camshaft.storage.choosing import readable_manifests
from camshaft.storage.local_folder import LocalFolder
from tests.sinks.test_jsonl import trained
from tests.support import Weight, gradients, mean_loss, script_scores, weight_engine

DATA = [gradients(1)] * 10
EVERY_STEP = Every(steps=1)


def train(folder, steps, **options):
    engine, model = weight_engine(Checkpoint(folder, EVERY_STEP, **options))
    return engine.run(DATA, max_steps=steps).resumed, model.w.item()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def link(name, target):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).symlink_to(target)


@pytest.mark.parametrize("options", [{"keep_last": 1}, {"keep_last_models": 9}])
def test_pruning_leaves_a_linked_step_alone(options):
    train("other", 2)
    before = contents("other")
    link("run/step_00000002", "../other/step_00000002")
    assert train("run", 5, **options) == (True, -5)
    assert contents("other") == before and Path("run/step_00000002").is_symlink()


def test_saving_a_linked_step_again_and_clearing_up_replace_only_the_links():
    train("other", 2)
    Path("other/step_00000002/notes.txt").write_text("mine")
    Path("other/step_00000001/manifest.json").rename("other/step_00000001/.deleting.json")
    before = contents("other")
    link("run/step_00000001", "../other/step_00000001")
    for name in ("step_00000002", ".partial.step_00000003", ".replaced.step_00000002"):
        link(f"run/{name}", "../other/step_00000002")
    link("run/.partial..run.json", "../other/step_00000002/notes.txt")
    engine, _ = weight_engine(checkpoint := Checkpoint("run"))
    engine.run(DATA, max_steps=2)
    assert not checkpoint.save().is_symlink() and contents("other") == before


def test_a_relative_link_that_is_set_aside_still_leads_to_its_step():
    train("other", 2)
    link("run/step_00000002", "../other/step_00000002")
    with pytest.warns(UserWarning, match="not resumed"):
        train("run", 1, resume=False)
    assert Path("run/earlier_1/step_00000002").samefile("other/step_00000002")


REMAINS = {
    "empty": lambda path: path.mkdir(),
    "unmounted": lambda path: path.symlink_to("/unmounted/step_00000003"),
    "file": lambda path: path.touch(),
    "half copied": lambda path: (path.mkdir(), (path / ".model.safetensors.x1Yz").touch()),
    "set aside": lambda path: (path.parent / "damaged_1" / path.name).mkdir(parents=True),
}


@pytest.mark.filterwarnings("ignore:.*are not resumed")
@pytest.mark.parametrize("kind", REMAINS)
def test_the_remains_of_a_run_are_an_error_until_the_user_starts_over(kind):
    Path("run").mkdir()
    REMAINS[kind](Path("run/step_00000003"))
    for _ in range(2):
        with pytest.raises(CheckpointError, match="resume=False"):
            train("run", 1)
    assert train("run", 1, resume=False) == (False, -1)
    assert train("run", 4) == (True, -4)


@pytest.mark.parametrize("kind", ["empty", "unmounted", "file"])
def test_a_hollow_newest_step_is_damage(kind, capsys):
    train("run", 2)
    REMAINS[kind](Path("run/step_00000003"))
    assert main(["inspect", "run"]) == 1 and "step_00000003  DAMAGED  It " in capsys.readouterr().out
    with pytest.warns(UserWarning, match="step_00000003 is damaged: It .* An older one is used"):
        load_model(model := Weight(), "run")
    assert model.w.item() == -2
    with pytest.warns(UserWarning, match="step 3 is damaged"):
        assert train("run", 4) == (True, -4)


def test_a_folder_whose_steps_were_removed_starts_over_with_a_warning():
    train("run", 1)
    shutil.rmtree("run/step_00000001")
    with pytest.warns(UserWarning, match="once had checkpoints"):
        assert train("run", 1) == (False, -1)


def test_a_run_that_died_before_its_first_save_starts_again_in_silence():
    engine, _ = weight_engine(Checkpoint("run"))
    engine.add_event_handler(Events.OPTIMIZER_STEPPED, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.run(DATA)
    Path("run/step_00000001").mkdir()
    Path("run/step_00000001/plot.png").touch()
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert train("run", 2) == (False, -2)


@pytest.mark.parametrize("make", [JsonlSink, TensorBoardSink, lambda path: MLflowSink(spool_dir=path)])
def test_a_url_is_refused_and_a_path_is_taken(make):
    for url in ("s3://me:hunter2@bucket/run", Path("gs://bucket/run"), "file:///run", "simplecache::s3://bucket"):
        with pytest.raises(ValueError, match="not a URL") as caught:
            make(url)
        assert "hunter2" not in str(caught.value)
    assert not os.listdir()
    make("runs/12:30/run")


@pytest.mark.filterwarnings("ignore:Run completed without")
def test_a_search_for_the_rate_is_neither_saved_nor_resumed():
    def job(steps):
        engine, model = weight_engine(Checkpoint("run", EVERY_STEP), EventBus(JsonlSink("m.jsonl"), when=EVERY_STEP))
        [optimizer], finder, before = engine.state.optimizers, FastaiLRFinder(), contents("run")
        with finder.attach(engine, {"model": model, "optimizer": optimizer}, lambda _: 1.0, num_iter=3):
            engine.run(DATA)
        assert len(finder.get_results()["lr"]) == 4 and contents("run") == before
        optimizer.param_groups[0]["lr"] = 2.0
        return engine.run(DATA, max_steps=steps).resumed, model.w.item()

    assert [job(5), job(7)] == [(False, -10), (True, -14)]
    assert trained() == list(range(1, 8))


@pytest.mark.parametrize(("step", "said"), [(1, "No step is saved."), (3, "The last one saved is step 2,")])
def test_ctrl_c_names_the_last_step_saved(step, said, capsys):
    def interrupt():
        raise KeyboardInterrupt

    engine, _ = weight_engine(Checkpoint("run", Every(steps=2)))
    engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=step), interrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.run(DATA)
    assert f"interrupted at step {step}. {said}" in capsys.readouterr().err


def test_protected_checkpoints_outlast_pruning_and_resumes_and_are_never_the_best():
    def run(steps, loss_fn=mean_loss, **options):
        checkpoint = Checkpoint("run", EVERY_STEP, keep_last=1, keep_best=1, score="valid/loss", **options)
        engine, _ = weight_engine(checkpoint, Validate(ValidationSet(DATA[:1], loss_fn), EVERY_STEP))
        script_scores(engine, lambda step: step)
        engine.run(DATA, max_steps=steps)
        return LocalFolder(Path("run")).steps()[::-1]

    assert run(3, lambda p, y: p.mean()) == [1, 3]
    with pytest.warns(UserWarning, match=r"loss_fn was"):
        assert [run(6), run(8)] == [[1, 3, 4, 6], [1, 3, 4, 8]]
    assert [step for step, each in readable_manifests(LocalFolder(Path("run"))).items() if each.scores] == [8, 4]
    load_model(model := Weight(), "run", which="best")
    assert model.w.item() == -4
    with pytest.warns(UserWarning, match="not resumed"):
        assert run(5, resume=1) == [1, 2, 5]  # the new step 3 is not the protected one


@pytest.mark.parametrize("name", [".run.json", ".protected.json"])
def test_a_damaged_note_is_an_error_until_it_is_deleted(name):
    train("run", 1)
    Path("run", name).write_text("{")
    with pytest.raises(CheckpointError, match="delete it"):
        train("run", 2)
    Path("run", name).unlink()
    assert train("run", 2) == (True, -2)
