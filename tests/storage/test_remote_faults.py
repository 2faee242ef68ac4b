"""A crash, a failure or a frozen process at every write to an object store, and the lease."""

import json
import threading
import time
import warnings
from datetime import timedelta
from itertools import count

import pytest

from camshaft import CheckpointError, Events
from camshaft.cli import main
from camshaft.common.paths import remote_path
from camshaft.common.remote_path import RemoteFile, RemotePath
from camshaft.handlers import Checkpoint, EventBus
from camshaft.storage import lease, listing
from camshaft.storage.notes import Protected
from camshaft.storage.places import folder_at
from tests.storage.stores import DATA, EVERY_STEP, RUN, contents, fill, leftovers, steps, train, weight
from tests.support import Recorder, weight_engine

LOCK = ".camshaft.lock"
NUMBERS = count()
pytestmark = [pytest.mark.filterwarnings("error::UserWarning:camshaft"), pytest.mark.usefixtures("memory_store")]


def before_each_write(monkeypatch, hook):
    """Calls `hook(method, path)` before each request that changes the store, but not for the hook's own."""
    turn, within = threading.Lock(), threading.local()

    def intercept(name):
        original = getattr(RemotePath, name)

        def method(path, *args):
            if not getattr(within, "hook", False) and threading.current_thread().name != "camshaft-lease":
                within.hook = True
                try:
                    with turn:
                        hook(name, path)
                finally:
                    within.hook = False
            return original(path, *args)

        monkeypatch.setattr(RemotePath, name, method)

    for name in ("write_bytes", "swap", "delete", "copy_to"):
        intercept(name)


def saving_a_step_twice(url, **options):
    checkpoint = Checkpoint(url, EVERY_STEP, **options)
    engine, _ = weight_engine(checkpoint, EventBus(Recorder()))
    engine.add_event_handler(Events.GET_BATCH_STARTED(once=2), lambda: checkpoint.save())
    return engine


def test_a_crash_before_every_write_leaves_a_run_that_resumes(monkeypatch):
    states = []
    with monkeypatch.context() as patch:
        before_each_write(patch, lambda name, path: path.name == LOCK or states.append(contents(RUN)))
        saving_a_step_twice(RUN, keep_last=1, keep_last_models=2).run(DATA, max_steps=3)
    monkeypatch.setattr(lease, "SECONDS", 0.001)
    monkeypatch.setattr(lease, "_RENEWALS", 1e-6)
    starts = []
    for state in {frozenset(state.items() - {(LOCK, state.get(LOCK))}): state for state in states}.values():
        remote_path(RUN).delete(contents(RUN))
        fill(RUN, state)
        start, result, _ = train(max_steps=3)
        assert result == -7 and not leftovers(RUN) and not [name for name in contents(RUN) if "damaged" in name]
        starts.append(start)
    assert starts == sorted(starts) and set(starts) == {0, 1, 2, 3}  # no crash costs a finished checkpoint
    uploads = [{name.rpartition("/")[0] for name in state if "/upload_" in name} for state in states]
    assert any(len(each) > len({name.partition("/")[0] for name in each}) for each in uploads)  # two saves of a step


def test_a_crash_during_a_rewind_loses_no_step(monkeypatch):
    train()
    states = []
    with monkeypatch.context() as patch:
        before_each_write(patch, lambda name, path: path.name == LOCK or states.append(contents(RUN)))
        with pytest.warns(UserWarning, match="are not resumed"):
            train(max_steps=2, resume=2)
    for state in states:
        fill(url := f"s3://bucket/{next(NUMBERS)}", state)
        for step, expected in ((3, -7), (4, -15)):
            assert weight(url if step in steps(url) else f"{url}/earlier_1", which=step) == expected
    assert steps(RUN) == [1, 2] and steps(f"{RUN}/earlier_1") == [3, 4] and not leftovers(RUN)


def test_a_failure_of_any_write_is_raised_and_the_run_resumes(monkeypatch):
    def run(url, failing):
        calls = count()

        def fail(original):
            def method(path, *args):
                if threading.current_thread().name == "camshaft-save" and path.name != LOCK and next(calls) == failing:
                    original(path, *args)  # the worse case: it arrives, and the run cannot know that
                    raise OSError("Quota exceeded")
                return original(path, *args)

            return method

        with monkeypatch.context() as patch:
            for name in ("write_bytes", "swap", "delete"):
                patch.setattr(RemotePath, name, fail(getattr(RemotePath, name)))
            train(url, 2, keep_last=1)
        return next(calls)

    starts = []
    for failing in range(run(RUN, None)):
        with pytest.raises(CheckpointError, match=r"could not be saved in s3://bucket/.*Quota exceeded"):
            run(url := f"s3://bucket/{next(NUMBERS)}", failing)
        start, result, _ = train(url, 2)
        assert result == -3 and not leftovers(url)
        starts.append(start)
    assert starts == sorted(starts) and set(starts) == {0, 1, 2}


def test_a_conditional_write_that_is_repeated_counts_as_done(monkeypatch):
    swap = RemotePath.swap
    monkeypatch.setattr(RemotePath, "swap", lambda *args: (swap(*args), swap(*args))[1])
    assert [train(max_steps=last, keep_last_models=2)[:2] for last in (2, 4)] == [(0, -3), (2, -15)]


def test_a_run_that_freezes_before_any_write_cannot_harm_its_successor(monkeypatch):
    monkeypatch.setattr(lease, "SECONDS", 0.001)
    monkeypatch.setattr(lease, "_RENEWALS", 1e-6)  # as in a frozen process, the thread never renews
    for freeze_at in count():
        url, calls, left, patch = f"s3://bucket/{next(NUMBERS)}", count(), {}, pytest.MonkeyPatch()

        def take_over(name, path, url=url, calls=calls, left=left, patch=patch, freeze_at=freeze_at):
            if threading.current_thread().name == "camshaft-save" and not left and next(calls) == freeze_at:
                patch.undo()
                # It saves step 1 as well, with another weight, unless it resumes that.
                engine, model = weight_engine(Checkpoint(url, EVERY_STEP), lr=1 if steps(url) else 3)
                engine.run(DATA, max_steps=max([1, *steps(url)]))
                left.update(steps=steps(url), weight=model.w.item())

        with warnings.catch_warnings(action="ignore"):
            before_each_write(patch, take_over)
            try:
                saving_a_step_twice(url, keep_last=1).run(DATA, max_steps=2)
            except CheckpointError as error:
                assert "Another run has taken over" in str(error)
            finally:
                patch.undo()
        if not left:
            break
        assert steps(url)[-1] == left["steps"][-1] and weight(url) == left["weight"], freeze_at
        assert main(["inspect", url]) == 0, freeze_at
    assert freeze_at > 30


def test_a_second_run_is_refused_and_a_copy_is_not(monkeypatch):
    monkeypatch.setattr(lease, "_RENEWALS", 3000)
    monkeypatch.setattr(lease.time, "sleep", lambda _, sleep=time.sleep: sleep(0.01))
    checkpoint = Checkpoint(RUN, EVERY_STEP)
    engine, _ = weight_engine(checkpoint, EventBus(Recorder()))

    @engine.on(Events.GET_BATCH_STARTED(once=3))
    def start_others():
        checkpoint.save()
        with pytest.raises(CheckpointError, match="Another run is using s3://bucket/run"):
            train()
        fill(RUN + "2", contents(RUN))
        monkeypatch.setattr(lease.Lease, "_is_left_alone_for", None)
        assert train(RUN + "2")[:2] == (3, -15)

    assert engine.run(DATA).step == 4 and train()[0] == 4


@pytest.mark.parametrize("age", [0, 3600])
def test_only_the_stores_clock_tells_the_age_of_a_dead_runs_lease(monkeypatch, capsys, age):
    """The store's clock is a day behind ours."""
    train(max_steps=2)
    fill(RUN, {LOCK: json.dumps({"holder": "dead", "home": f"bucket/run/{LOCK}"}).encode()})
    version, read = RemotePath.version, RemotePath.read_with_version

    def earlier(found, seconds):
        return found | {"last_modified": found["last_modified"] - timedelta(days=1, seconds=seconds)}

    monkeypatch.setattr(RemotePath, "version", lambda path: earlier(version(path), 0))
    monkeypatch.setattr(RemotePath, "read_with_version", lambda path: (read(path)[0], earlier(read(path)[1], age)))
    monkeypatch.setattr(lease.Lease, "_is_left_alone_for", lambda _, seconds: not waits.append(round(seconds, -2)))
    waits = []
    monkeypatch.setattr(lease, "SECONDS", 1000)
    assert train()[:2] == (2, -15) and waits == ([] if age else [1000])


def test_a_store_without_conditional_writes_is_warned_of(monkeypatch):
    monkeypatch.setattr(RemotePath, "swap", lambda path, _, data: path.write_bytes(data) or path.version())
    with pytest.warns(UserWarning, match="ignores conditional writes"):
        assert train()[1] == -15


@pytest.mark.parametrize("step", [1, 3])
def test_files_that_arrive_after_a_takeover_are_no_damaged_checkpoint(monkeypatch, step):
    """The run freezes in mid-upload, wakes up after a successor has cleared that, sends a file, and is killed."""
    states = []
    with monkeypatch.context() as patch:
        before_each_write(
            patch, lambda _, path: path.key.endswith(f"{step}/.home.json") and states.append(contents(RUN))
        )
        train(max_steps=step)
    fill(url := "s3://bucket/frozen", states[0])
    with (successor := folder_at(remote_path(url))).locked():
        successor.recover()
    assert not leftovers(url)
    fill(url, {name: data for name, data in states[0].items() if f"{step}/upload_" in name})
    assert leftovers(url) and (step == 1 or main(["inspect", url]) == 0)
    assert train(url)[:2] == (step - 1, -15) and not leftovers(url)


def test_a_deletion_that_arrives_after_a_rewind_costs_that_step_alone(monkeypatch):
    """It is the limit that the docs state."""
    monkeypatch.setattr(lease, "SECONDS", 0.001)
    monkeypatch.setattr(lease, "_RENEWALS", 1e-6)
    train(max_steps=2)
    fill(RUN, {".protected.json": Protected(frozenset({1})).text().encode()})
    with monkeypatch.context() as patch, warnings.catch_warnings(action="ignore"):

        def take_over(name, path):
            if name == "delete" and path.name == "step_00000002":
                patch.undo()
                train(max_steps=2, resume=1)

        before_each_write(patch, take_over)
        train(max_steps=3, keep_last=1)
    with pytest.warns(UserWarning, match="step 2 is damaged.*manifest.json is missing"):
        assert train()[:2] == (1, -15)


def refuse(*_):
    raise PermissionError("403 Forbidden")


def test_keys_that_cannot_delete_are_refused_at_the_start(monkeypatch):
    monkeypatch.setattr(RemotePath, "delete", refuse)
    with pytest.raises(CheckpointError, match="cannot be used for checkpoints: 403"):
        train()
    assert not contents(RUN)


def test_a_rewind_that_fails_can_be_run_again(monkeypatch):
    train()
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match=r"\[3, 4\].*moved.*403.*run again"):
        patch.setattr(RemotePath, "copy_to", refuse)
        train(resume=2)
    with pytest.warns(UserWarning, match=r"\[3, 4\] are not resumed"):
        assert train(resume=2)[:2] == (2, -15)


def test_a_file_that_the_store_refuses_is_not_called_damaged(monkeypatch, capsys):
    train(max_steps=1)
    [name] = [name for name in contents(RUN) if name.endswith("model.safetensors")]
    monkeypatch.setattr(RemoteFile, "piece", refuse)
    assert main(["inspect", RUN]) == 1 and capsys.readouterr().out.startswith("step_00000001  UNREADABLE")
    with pytest.raises(CheckpointError, match="cannot be opened: 403"):
        weight(f"{RUN}/{name}")


@pytest.mark.parametrize("url", [RUN, "local"])
def test_what_a_run_prunes_while_it_is_inspected_is_not_called_damaged(monkeypatch, capsys, url):
    train(url, 2)

    def prune_first(path, *args, verify=listing.verify):
        if path.name == "step_00000001":
            train(url, 3, keep_last=1, keep_last_models=2)
        verify(path, *args)

    def thin_out_first(path, manifest, names, verify=listing.verify):
        if path.name == "step_00000003" and not manifest.weights_only:
            train(url, 4, keep_last=1, keep_last_models=3)
        verify(path, manifest, names)

    for check, expected in ((prune_first, [2]), (thin_out_first, [2, 3])):
        monkeypatch.setattr(listing, "verify", check)
        capsys.readouterr()
        assert main(["inspect", url, "--json"]) == 0
        out, err = capsys.readouterr()
        assert [entry["step"] for entry in json.loads(out) if not entry["resumable"]] == expected
        assert ("step_00000001 was removed while" in err) == (check is prune_first)
