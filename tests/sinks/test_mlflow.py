"""What ends up in a real store."""

import json
import math
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from camshaft.sinks import Message, MLflowSink
from camshaft.sinks.mlflow_sync import sync
from tests.sinks.messages import ended, feed, figure, new_id, started, steps
from tests.sinks.server import artifact, find_run, history, recorded_steps

pytestmark = pytest.mark.usefixtures("inline_sender")


def test_a_run_needs_no_tidying(uri, client, monkeypatch):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", *identity, "commit", "-q", "--allow-empty", "-m", "x"], check=True)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(Path("train.py").absolute()), raising=False)
    feed(
        MLflowSink("it's `odd`", uri, "first", {"model": {"width": 8}}, tags={"team": "a"}),
        started("a", params={"lr": 0.1}, tags={"torch": "2"}, summary="Trains a model."),
        Message("params", 1, {"batch": 32}),
        *steps(1, 3),
        Message("validation", 2, {"valid/loss": 0.5}),
        Message("validation", 2, {"valid/acc": 0.9, "valid/ranks": [1, 2]}),
        Message("checkpoint", 2, {"path": "/r/step_2", "score": 0.5, "best": "/r/step_2"}),
        Message("checkpoint", 3, {"path": "/r/step_3", "score": None, "best": "/r/step_2"}),
        Message("mine", 3, {"sample": "héllo", "plots/map": figure(), "../../up": "x", "bleu": 7}),
        ended(3),
    )
    run = find_run(client, "a")
    assert client.get_experiment(run.info.experiment_id).name == "it's `odd`"
    assert (run.info.run_name, run.info.status) == ("first", "FINISHED")
    assert run.data.params == {"lr": "0.1", "model.width": "8", "batch": "32"}
    assert history(client, run, "train/loss") == [(1, 1), (2, 1 / 2), (3, 1 / 3)]
    assert {"valid/loss": 0.5, "valid/acc": 0.9, "bleu": 7}.items() <= run.data.metrics.items()
    assert run.data.metrics["system/system_memory_usage_megabytes"] > 0
    assert {
        "team": "a",
        "torch": "2",
        "mlflow.note.content": "Trains a model.",
        "mlflow.source.name": str(Path("train.py").absolute()),
        "mlflow.source.git.commit": subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip(),
        "camshaft.checkpoint.last": "/r/step_3",
        "camshaft.checkpoint.best": "/r/step_2",
        "camshaft.checkpoint.best_score": "0.5",
        "camshaft.stop_reason": "reached max_steps",
    }.items() <= run.data.tags.items()
    assert artifact(client, run, "text/sample/step_00000003.txt").decode() == "héllo"
    assert artifact(client, run, "figures/plots/map/step_00000003.png").startswith(b"\x89PNG")
    assert json.loads(artifact(client, run, "histograms/valid/ranks/step_00000002.json")) == [1, 2]
    assert len(client.list_artifacts(run.info.run_id, "text")) == 2
    assert not list(Path(".camshaft/spool").iterdir())


def test_awkward_names_and_values_lose_nothing(uri, client):
    names = ["acc@1", "acc#1", "acc_1", "/a//b/", "..", "", "x" * 300, "x" * 301, "\udcff"]
    awkward = Message("mine", 1, {name: float(n) for n, name in enumerate(names)})
    wide = Message("mine", 1, {f"m{n}": n for n in range(1100)} | {"nan": math.nan, "inf": math.inf})
    params = {"long": "é" * 7000, "a=b": "\0\udcff"} | {f"p{n}": n for n in range(120)}
    feed(MLflowSink("e", uri, params=params), started("a"), awkward, wide, ended(1))
    run = find_run(client, "a")
    by_name = {run.data.tags.get(f"camshaft.name_of.{k}", k): v for k, v in run.data.metrics.items()}
    assert [by_name[name.replace("\udcff", r"\udcff")] for name in names] == list(range(len(names)))
    assert (by_name["m1099"], math.isnan(by_name["nan"]), by_name["inf"] > 1e308) == (1099, True, True)
    assert len(run.data.params) == 122
    assert artifact(client, run, run.data.params["long"].split()[-1][:-1]).decode() == "é" * 7000


@given(st.text() | st.text("./a @"))
def test_any_name_becomes_a_key_that_mlflow_takes(name):
    from mlflow.utils.validation import _validate_metric

    from camshaft.sinks.delivery.remote import legal_key

    _validate_metric(f"camshaft.name_of.{legal_key(name)}", 0, 0, 0)
    _validate_metric(legal_key(name), 0, 0, 0)


def test_a_resume_on_another_node_repeats_no_step_and_keeps_changed_params(uri, client):
    feed(MLflowSink("e", uri, spool_dir="one"), started("a", params={"lr": 1}), *steps(1, 6), ended(6))
    sink = MLflowSink("renamed", uri, spool_dir="two")
    late = Message("validation", 5, {"valid/loss": 1.0})
    feed(sink, started("a", 4, resumed=True, params={"lr": 2}), late, *steps(5, 8, offset=1), ended(8))
    feed(sink, started("a", 8, resumed=True, params={"lr": 2}), Message("mine", 8, {"test": 1}), ended(8))
    feed(sink, started("a", 8, resumed=True, params={"lr": 1}), ended(8, "FAILED", "boom"))
    run = find_run(client, "a")
    assert history(client, run, "train/loss") == [(n, 1 / n + (n > 6)) for n in range(1, 9)]
    assert (history(client, run, "valid/loss"), history(client, run, "test")) == ([(5, 1)], [(8, 1)])
    assert run.data.params == {"lr": "1", "lr.from_step_4": "2", "lr.from_step_8": "1"}
    assert (run.info.status, run.data.tags["camshaft.stop_reason"]) == ("FAILED", "boom")


def test_a_second_value_at_one_step_is_kept_and_shown_and_a_repeat_is_not(uri, client):
    sink = MLflowSink("e", uri)
    start, now = started("a"), time.time()
    feed(sink, start, *(Message("mine", 2, {"score": value}, now) for value in (3, 2, 2, 1)), ended(2))
    assert find_run(client, "a").data.metrics["score"] == 1
    for value in (1, 0):
        feed(sink, started("a", 2, resumed=True), Message("mine", 2, {"score": value}), ended(2))
    run = find_run(client, "a")
    assert sorted(history(client, run, "score")) == [(2, 0), (2, 1), (2, 2), (2, 3)] and run.data.metrics["score"] == 0


def test_a_resumed_run_sends_what_the_killed_one_left(uri, client):
    sink = MLflowSink("e", uri)
    feed(sink, started("a"), *steps(1, 6), ended(6, "KILLED", urgent=True))
    [segment] = Path(".camshaft/spool/a").iterdir()
    segment.write_bytes(segment.read_bytes()[:-20])
    segment.with_stem("0" * 20).touch()  # as a power cut may leave one
    feed(sink, started("a", 4, resumed=True), *steps(5, 8), ended(8))
    assert recorded_steps(client, "a") == list(range(1, 9))
    assert find_run(client, "a").info.status == "FINISHED"


def test_an_old_spool_sent_late_fills_the_gap_and_leaves_the_status(uri, client):
    feed(MLflowSink("e", uri, spool_dir="one"), started("a"), *steps(1, 6), ended(6, "KILLED", "x", True))
    feed(MLflowSink("e", uri, spool_dir="two"), started("a", 4, resumed=True), *steps(5, 8), ended(8))
    assert sync(Path("one")) == 0
    run = find_run(client, "a")
    assert recorded_steps(client, "a") == list(range(1, 9))
    assert (run.info.status, run.data.tags["camshaft.stop_reason"]) == ("FINISHED", "reached max_steps")


def test_a_rewind_is_a_new_run_linked_to_the_old(uri, client):
    sink = MLflowSink("e", uri)
    feed(sink, started("a"), *steps(1, 6), ended(6))
    feed(sink, started("b", 2, rewound_from="a"), *steps(3, 4), ended(4))
    link = find_run(client, "b").data.tags["camshaft.rewound_from_mlflow_run"]
    assert link == find_run(client, "a").info.run_id
    assert (recorded_steps(client, "a"), recorded_steps(client, "b")) == ([1, 2, 3, 4, 5, 6], [3, 4])


def test_the_environment_chooses_store_experiment_and_run(uri, client, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "named")
    feed(MLflowSink(), started("a"), ended(0))
    assert client.get_experiment(find_run(client, "a").info.experiment_id).name == "named"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", numbered := client.create_experiment("numbered"))
    feed(MLflowSink(), started("b"), ended(0))
    assert find_run(client, "b").info.experiment_id == numbered
    monkeypatch.setenv("MLFLOW_RUN_ID", given_run := client.create_run("0").info.run_id)
    feed(MLflowSink(), started("c"), *steps(1, 2), ended(2))
    assert (find_run(client, "c").info.run_id, find_run(client, "c").info.status) == (given_run, "FINISHED")


def test_an_active_run_is_joined_or_nested_under(uri, client):
    import mlflow

    mlflow.set_tracking_uri(uri)
    try:
        with mlflow.start_run(experiment_id=client.create_experiment("sweep"), description="mine") as active:
            feed(MLflowSink(), started("a", summary="ours"), *steps(1, 2), ended(2))
            feed(MLflowSink(), started("b"), *steps(1, 2, offset=1), ended(2))
            feed(MLflowSink(parent_run_id=active.info.run_id), started("c"), ended(0))
            joined = client.get_run(active.info.run_id)
    finally:
        mlflow.set_tracking_uri(None)
    assert (joined.info.status, joined.data.tags["mlflow.note.content"]) == ("RUNNING", "mine")
    assert history(client, joined, "train/loss") == [(1, 1), (1, 2), (2, 0.5), (2, 1.5)]
    child = find_run(client, "c")
    assert child.data.tags["mlflow.parentRunId"] == active.info.run_id
    assert child.info.experiment_id == active.info.experiment_id


def test_a_full_disk_for_a_moment_loses_nothing(uri, client, full_disk):
    sink = MLflowSink("e", uri)
    feed(sink, started("a"))
    with full_disk(150):
        feed(sink, *steps(1, 5), Message("mine", 5, {"text": "kept"}))
    feed(sink, *steps(6, 7), ended(7))
    assert recorded_steps(client, "a") == list(range(1, 8))
    assert artifact(client, find_run(client, "a"), "text/text/step_00000005.txt") == b"kept"


def test_a_broken_artifact_store_holds_up_no_metric(uri, client):
    Path("blocked").touch()
    client.create_experiment("e", artifact_location=str(Path("blocked/artifacts").absolute()))
    with pytest.raises(AssertionError, match="Cannot send"):
        feed(MLflowSink("e", uri), started("a"), Message("mine", 0, {"t": "x"}), *steps(1, 600), ended(600))
    assert recorded_steps(client, "a") == list(range(1, 601))
    Path("blocked").unlink()
    assert sync(Path(".camshaft/spool")) == 0
    assert artifact(client, find_run(client, "a"), "text/t/step_00000000.txt") == b"x"


def test_gpu_metrics_have_mlflows_names(monkeypatch):
    from camshaft.sinks.system import SystemMonitor

    nvml = SimpleNamespace(
        NVMLError=OSError,
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 1,
        nvmlDeviceGetHandleByIndex=lambda i: i,
        nvmlDeviceGetMemoryInfo=lambda _: SimpleNamespace(used=1e6, total=4e6),
        nvmlDeviceGetUtilizationRates=lambda _: SimpleNamespace(gpu=80),
        nvmlDeviceGetPowerUsage=lambda _: 2000,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    sample = SystemMonitor().sample()
    assert sample["system/gpu_0_memory_usage_percentage"] == 25
    assert sample["system/gpu_0_power_usage_watts"] == 2


def test_what_cannot_be_logged_is_said(uri, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "psutil", None)
    feed(MLflowSink("e", uri, log_model="best"), started("a"), *steps(1, 1), ended(1))
    said = capsys.readouterr().err
    assert "pip install psutil" in said
    assert "no best checkpoint" in said
    with pytest.raises(ImportError, match=r"\[system\]"):
        MLflowSink(system_metrics=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tracking_uri": "./mlruns"}, "plain folder"),
        ({"tracking_uri": "me:hunter2@127.0.0.1:5000"}, "not '127.0.0.1:5000'"),
        ({"tracking_uri": "sqlite:///:memory:"}, "vanish"),
        ({"experiment": ""}, "experiment must be text"),
        ({"params": [1]}, "params must be a dict"),
        ({"log_model": "bset"}, "Did you mean 'best'"),
        ({"spool_dir": "file/spool"}, "another spool_dir"),
    ],
)
def test_a_bad_set_up_is_refused_before_the_first_step(options, cause):
    Path("file").touch()
    with pytest.raises((ValueError, TypeError, OSError), match=cause):
        feed(MLflowSink(**options), started(new_id()))
