"""Branches, deleted runs and reruns in a real store."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch

from camshaft import Events, Every
from camshaft.handlers import Checkpoint, EventBus, Validate
from camshaft.sinks import JsonlSink, MLflowSink
from camshaft.sinks.delivery import sender
from camshaft.sinks.delivery.reader import SegmentReader
from tests.sinks.messages import ended, feed, started, steps
from tests.sinks.server import artifact, find_run, history, recorded_steps
from tests.support import gradients, script_scores, weight_engine

pytestmark = pytest.mark.usefixtures("inline_sender")

DATA = [gradients(1)] * 10
EVERY_STEP = Every(steps=1)


def test_branches_that_train_at_once_keep_all_their_points(uri, client):
    def engine_of(name, rate):
        bus = EventBus(MLflowSink("e", uri, name, system_metrics=False), when=EVERY_STEP)
        return weight_engine(Checkpoint(name, leave_out=["lr"]), bus, lr=rate)[0]

    engine_of("base", 1.0).run(DATA, max_steps=2)
    shutil.copytree("base", "slow")
    shutil.copytree("base/step_00000002", "fast/step_00000002")
    slow = engine_of("slow", 0.5)
    slow.add_event_handler(Events.OPTIMIZER_STEPPED(once=4), lambda: engine_of("fast", 2.0).run(DATA, max_steps=4))
    slow.run(DATA, max_steps=4)
    engine_of("base", 1.0).run(DATA, max_steps=3)
    runs = {run.info.run_name: run for run in client.search_runs([client.get_experiment_by_name("e").experiment_id])}
    assert history(client, runs["base"], "train/lr") == [(1, 1), (2, 1), (3, 1)]
    for name, rate in (("slow", 0.5), ("fast", 2.0)):
        assert history(client, runs[name], "train/lr") == [(3, rate), (4, rate)]
        assert runs[name].data.tags["camshaft.rewound_from_mlflow_run"] == runs["base"].info.run_id
        assert {"optimizer.lr", "effective_batch"} <= runs[name].data.params.keys()


def test_a_backup_put_back_in_place_is_told_of_and_the_remedy_keeps_the_points(uri, client, capsys):
    def train(folder, steps):
        bus = EventBus(MLflowSink("e", uri, folder, system_metrics=False), when=EVERY_STEP)
        weight_engine(Checkpoint(folder), bus)[0].run(DATA, max_steps=steps)
        return "To get a new MLflow run" in capsys.readouterr().out

    train("run", 1)
    shutil.copytree("run", "backup")
    assert not train("run", 3)
    shutil.rmtree("run")
    shutil.copytree("backup", "run")
    assert train("run", 2)
    shutil.copytree("run/step_00000001", "own/step_00000001")
    assert not train("own", 2)
    [run] = client.search_runs([client.get_experiment_by_name("e").experiment_id], "run_name = 'own'")
    assert history(client, run, "train/lr") == [(2, 1)]


def test_branches_in_a_run_of_the_users_keep_all_their_points(uri, client, monkeypatch):
    monkeypatch.setenv("MLFLOW_RUN_ID", (run := client.create_run("0")).info.run_id)
    for offset, name in enumerate("bc"):
        feed(MLflowSink("e", uri), started(name, 1, resumed=True, rewound_from="a"), *steps(2, 2, offset), ended(2))
    assert history(client, run, "train/loss") == [(2, 0.5), (2, 1.5)]


def test_a_run_that_was_deleted_between_two_starts_is_restored(uri, client, capsys):
    feed(MLflowSink("e", uri), started("a", params={"first": 1}), *steps(1, 2), ended(2))
    client.delete_run(find_run(client, "a").info.run_id)
    feed(MLflowSink("e", uri), started("a", 2, resumed=True), *steps(3, 4), ended(4))
    assert find_run(client, "a").data.params == {"first": "1"} and recorded_steps(client, "a") == [1, 2, 3, 4]
    assert "is restored" in capsys.readouterr().out


@pytest.mark.parametrize("for_good", [False, True])
def test_a_run_that_is_deleted_while_it_trains_comes_back_whole(for_good, uri, client, monkeypatch):
    advance, waiting = SegmentReader.advance, [True]

    def advance_and_delete(reader, cursor):
        advance(reader, cursor)
        if waiting and waiting.pop():
            client.delete_run(run_id := find_run(client, "a").info.run_id)
            if for_good:  # what `mlflow gc` does
                client._tracking_client.store._hard_delete_run(run_id)  # noqa: SLF001

    monkeypatch.setattr(SegmentReader, "advance", advance_and_delete)
    monkeypatch.setattr(sender, "_PAUSE", 0)
    monkeypatch.setattr("camshaft.sinks.delivery.reader._BATCH_POINTS", 6)
    feed(MLflowSink("e", uri), started("a", params={"lr": 1}), *steps(1, 8), ended(8))
    run = find_run(client, "a")
    assert (run.data.params, run.info.status) == ({"lr": "1"}, "FINISHED")
    assert recorded_steps(client, "a") == list(range(1, 9))


def test_a_rerun_with_nothing_to_train_uploads_the_model(uri, client):
    def build():
        bus = EventBus(MLflowSink("e", uri, log_model="best"))
        engine, _ = weight_engine(Checkpoint("run", EVERY_STEP, score="valid/loss"), Validate(DATA, EVERY_STEP), bus)
        script_scores(engine, lambda step: abs(step - 2))
        return engine

    failing = build()
    failing.add_event_handler(Events.COMPLETED, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        failing.run(DATA, max_steps=3)
    build().run(DATA, max_steps=3)
    [run] = client.search_runs([client.get_experiment_by_name("e").experiment_id])
    assert run.info.status == "FINISHED"
    assert safetensors.torch.load(artifact(client, run, "model/model.safetensors"))["w"].item() == -2


@pytest.mark.parametrize("rewound_from", [None, "a"])
def test_a_log_that_links_to_another_runs_is_neither_moved_nor_cut(rewound_from):
    feed(JsonlSink("other/m.jsonl"), started("a"), *steps(1, 4), ended(4))
    before = Path("other/m.jsonl").read_bytes()
    Path("m.jsonl").symlink_to("other/m.jsonl")
    feed(JsonlSink("m.jsonl"), started("b", 2, rewound_from=rewound_from), *steps(3, 3), ended(3))
    assert [path.read_bytes() for path in Path("other").iterdir()] == [before]
