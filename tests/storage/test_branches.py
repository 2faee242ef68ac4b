"""A copy of a run is a branch, a moved run goes on, and a rewind can apply once."""

import json
import os
import shutil
from pathlib import Path

import pytest

from camshaft import Events, Every
from camshaft.handlers import Checkpoint, EventBus
from camshaft.sinks import JsonlSink
from tests.formats.recipe import build
from tests.support import Recorder, gradients, weight_engine

pytestmark = pytest.mark.filterwarnings("ignore:.*are not resumed")

DATA = [gradients(1)] * 10
EVERY_STEP = Every(steps=1)


def start(folder, steps, meanwhile=None, **options):
    """Train, and return the step at which the run started, its id, and the id that it branches off."""
    sink = Recorder()
    bus = EventBus(sink, JsonlSink(f"{folder}/m.jsonl"), when=EVERY_STEP)
    engine, model = weight_engine(Checkpoint(folder, EVERY_STEP, **options), bus)
    if meanwhile:
        engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=steps), meanwhile)
    engine.run(DATA, max_steps=steps)
    assert model.w.item() == -steps
    [message] = sink.of("run_started")
    return message.step, message.values["run_id"], message.values["rewound_from"]


def move_to_another_disk(source, target):
    shutil.copytree(source, target)
    shutil.rmtree(source)


def move_what_a_shell_sees(source, target):
    Path(target).mkdir()
    for path in Path(source).glob("[!.]*"):
        path.rename(Path(target, path.name))


COPIES = {
    "whole": lambda target: shutil.copytree("run", target),
    "hard links": lambda target: shutil.copytree("run", target, copy_function=os.link),
    "one step": lambda target: shutil.copytree("run/step_00000002", f"{target}/step_00000002"),
    "linked step": lambda target: (
        os.makedirs(target),
        os.symlink(Path("run/step_00000002").absolute(), f"{target}/step_00000002"),
    ),
}


@pytest.mark.parametrize("kind", COPIES)
def test_each_copy_is_a_branch_also_while_the_original_trains(kind):
    _, original, _ = start("run", 2)
    COPIES[kind]("far/a"), COPIES[kind]("away/b")
    first = []
    assert start("run", 3, lambda: first.extend(start("far/a", 2))) == (2, original, None)
    log = Path("run/m.jsonl").read_bytes()
    second = start("away/b", 4)
    assert first[2] == second[2] == original and len({original, first[1], second[1]}) == 3
    assert start("far/a", 3) == (2, first[1], None)  # before it had a checkpoint of its own
    assert start("away/b", 5) == (4, second[1], None)
    assert Path("run/m.jsonl").read_bytes() == log


@pytest.mark.parametrize("move", [os.rename, move_to_another_disk, move_what_a_shell_sees])
def test_a_moved_folder_goes_on_and_a_copy_of_it_branches(move):
    _, original, _ = start("run", 2)
    move("run", "moved")
    assert start("moved", 3) == (2, original, None)
    shutil.copytree("moved", "far/copy")
    assert start("far/copy", 4)[2] == original


def test_a_moved_folder_goes_on_when_another_run_has_taken_its_place():
    _, original, _ = start("run", 1)
    move_to_another_disk("run", "far/moved")
    start("run", 1)
    assert start("far/moved", 2) == (1, original, None)


def test_of_two_copies_whose_original_is_gone_one_goes_on():
    _, original, _ = start("run", 1)
    shutil.copytree("run", "a"), move_to_another_disk("run", "b")
    assert (start("a", 2)[1], start("b", 2)[2]) == (original, original)


def test_copies_branch_when_the_original_was_renamed_or_started_over():
    _, original, _ = start("run", 1)
    shutil.copytree("run", "a"), shutil.copytree("run", "far/b")
    os.rename("run", "renamed")
    assert start("a", 2)[2] == original
    os.rename("renamed", "run")
    start("run", 1, resume=False)
    assert start("far/b", 2)[2] == start("run/earlier_1", 2)[1] == original


def test_a_branch_stays_itself_after_damage_and_is_new_when_it_is_tried_again():
    _, original, _ = start("run", 2)
    shutil.copytree("run", "copy")
    _, branch, _ = start("copy", 3)
    for step in (2, 3):
        Path(f"copy/step_0000000{step}/state.safetensors").unlink()
    with pytest.warns(UserWarning, match="damaged"):
        assert start("copy", 2) == (1, branch, None)
    shutil.rmtree("copy/step_00000002")
    assert start("copy", 2)[1] not in (original, branch)


@pytest.mark.parametrize("rewound", [False, True])
def test_a_folder_of_the_first_release_goes_on_and_its_copies_branch(rewound):
    shutil.copytree(Path(__file__).parents[1] / "formats/plain_v1", "old")
    expected = json.loads(Path("old/step_00000004/manifest.json").read_text())["run_id"]
    if rewound:
        Path("old/.rewind.json").write_text(json.dumps({"from": [expected, 4], "to": (expected := "b" * 32)}))
    shutil.copytree("old", "copy")
    starts = []
    for folder in ("old", "copy", "old"):
        engine, _, data = build(folder, sharded=False)
        engine.attach(EventBus(sink := Recorder(), name="log")).run(data, max_epochs=1)
        starts.append(sink.messages[0].values)
    assert [each["run_id"] == expected for each in starts] == [True, False, True]
    assert starts[1]["rewound_from"] == expected


@pytest.mark.parametrize("resume", [1, False])
def test_a_choice_that_applies_once_lets_a_requeued_job_go_on(resume, capsys):
    _, original, _ = start("run", 3)
    once = {"resume": resume, "resume_once": True}
    step, rewound, _ = start("run", 2, **once)
    assert step == resume and rewound != original
    assert start("run", 3, **once) == (2, rewound, None)
    assert "leave out resume_once" in capsys.readouterr().err
    shutil.copytree("run", "copy")
    assert start("copy", 2, **once)[0] == resume
    os.rename("run", "moved")
    assert start("moved", 4, **once) == (3, rewound, None)
    assert [start("moved", 2, resume=resume)[0] for _ in range(2)] == [resume, resume]
