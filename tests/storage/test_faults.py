"""A crash or a full disk at every file operation of a run's saves."""

import errno
import io
import os
import shutil
import threading
import warnings
from pathlib import Path

import pytest

from camshaft import CheckpointError, Events, Every
from camshaft.handlers import Checkpoint
from camshaft.storage import writer
from tests.support import gradients, record, weight_engine

DATA = [gradients(value) for value in (1, 2, 4, 8)]


def run(folder):
    """It writes, replaces, thins out and deletes checkpoints."""
    checkpoint = Checkpoint(folder, Every(steps=1), keep_last=1, keep_last_models=2)
    engine, model = weight_engine(checkpoint)
    engine.add_event_handler(Events.GET_BATCH_STARTED(once=2), lambda: checkpoint.save())
    start = record(engine, Events.STARTED)
    engine.run(DATA)
    return start[0], model.w.item()


@pytest.fixture
def before_each_operation(monkeypatch):
    """Calls the hook before each operation of the writing thread, and once more half-way through each file."""
    hooks = []

    def intercept(owner, name):
        original = getattr(owner, name)

        def operation(*args, **kwargs):
            ours = hooks and threading.current_thread().name == "camshaft-save" and not hooks[1:]
            for hook in hooks[:1] if ours else ():
                hooks.append("busy")
                try:
                    hook(name)
                    if name == "save_file":
                        Path(args[1]).write_bytes(b"torn")
                        hook("half of save_file")
                finally:
                    hooks.pop()
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, operation)

    for name in ("mkdir", "open", "chmod", "fsync", "rename", "replace", "unlink", "rmdir"):
        intercept(os, name)
    intercept(io, "open")
    intercept(writer, "save_file")
    return hooks


def test_a_crash_at_every_operation_leaves_a_run_that_resumes(before_each_operation):
    names = []

    def copy_what_a_crash_would_leave(name):
        shutil.copytree("run", f"crash_{len(names)}")
        names.append(name)

    before_each_operation.append(copy_what_a_crash_would_leave)
    run("run")
    before_each_operation.clear()
    assert {"mkdir", "half of save_file", "fsync", "rename", "replace", "unlink", "rmdir"} <= set(names)
    first_commit = names.index("rename")
    assert names[:first_commit].count("fsync") >= 5 and "unlink" not in names[:first_commit]
    # Each new folder is synced, renamed into place, and that rename is synced before anything is pruned.
    commits = [
        index for index in range(len(names)) if names[index - 3 : index + 1] == ["replace", "open", "fsync", "rename"]
    ]
    assert len(commits) == 5 and all("fsync" in names[index : index + 4] for index in commits)
    starts = []
    for index in range(len(names)):
        with warnings.catch_warnings(action="error", category=UserWarning):
            start, weight = run(f"crash_{index}")
        assert weight == -15
        assert not [path for path in Path(f"crash_{index}").glob(".*") if path.is_dir()]
        starts.append(start)
    assert starts == sorted(starts) and set(starts) == {0, 1, 2, 3, 4}  # no crash ever costs a finished checkpoint


def test_a_full_disk_at_every_operation_is_raised_and_the_run_resumes(before_each_operation):
    names = []
    before_each_operation.append(names.append)
    run("count")
    for failing, name in enumerate(names):
        calls = iter(range(10**6))

        def fill_up(_, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        before_each_operation[:] = [fill_up]
        if name == "rmdir":  # an empty folder that stays does no harm
            run(f"full_{failing}")
        else:
            with pytest.raises(CheckpointError, match="No space left"):
                run(f"full_{failing}")
        before_each_operation.clear()
        start, weight = run(f"full_{failing}")
        assert weight == -15 and (start > 0 or failing <= names.index("rename"))
