"""Skips, restarts, hangs and users' own incidents, from the engine to each sink."""

import copy
import io
import json
import pickle
import threading
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from camshaft import Events, Every
from camshaft.handlers import Checkpoint, EventBus
from camshaft.handlers.event_bus import dispatch
from camshaft.kit import run_of
from camshaft.sinks import ConsoleSink, JsonlSink, MemorySink, MLflowSink, Sink, TensorBoardSink
from tests.sinks.server import artifact, history
from tests.support import Recorder, gradients, weight_engine

HANG = {"kind": "hang", "text": "Rank 1 is stuck in:\n  File x.py", "seconds": 300}


def skipping(engine, reason_for):
    def skip():
        if reason := reason_for(engine.state.iteration):
            engine.state.window.skip(reason)

    engine.add_event_handler(Events.GRADIENTS_READY, skip)


def from_a_thread(engine, values):
    thread = threading.Thread(target=run_of(engine).publish, args=("incident", values))
    thread.start()
    thread.join(60)
    assert not thread.is_alive()


def lines_of(path="m.jsonl"):
    return [line for line in map(json.loads, Path(path).read_text().splitlines()) if line["topic"] == "incident"]


def test_a_skip_is_told_at_once_with_its_reason():
    sink, console, seen = Recorder(), io.StringIO(), []
    engine, _ = weight_engine(EventBus(sink, ConsoleSink(console)))
    skipping(engine, lambda batch: batch == 3 and "it is \x1b[31mred")
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=3), lambda: seen.extend(sink.of("incident")))
    engine.run([gradients(1)] * 5)
    text = "The update of step 3 (batch 3) was skipped: it is \x1b[31mred."
    assert [(each.step, each.values) for each in seen] == [(3, {"kind": "skip", "text": text, "count": 1})]
    assert sink.of("incident") == seen
    assert "step 3/5  skip: The update of step 3 (batch 3) was skipped: it is \\x1b[31mred.\n" in console.getvalue()


def test_a_thousand_skips_make_a_dozen_texts_and_exact_counts():
    sink = Recorder()
    engine, _ = weight_engine(EventBus(sink, when=Every(steps=250)))
    skipping(engine, lambda batch: "rare" if batch == 1501 else batch % 2 and f"the loss is {batch / 7:.3e}")
    engine.run([gradients(1)] * 2000)
    told = sink.of("incident")
    assert [each.values["count"] for each in told] == [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 751, 1000]
    assert "rare" in told[-2].values["text"] and "999 skips like it, and 1000 in all" in told[-1].values["text"]
    assert sink.series("incidents/skip") == {250: 250, 500: 500, 750: 750, 1000: 1000}


def test_reasons_that_never_repeat_do_not_flood_either():
    sink = Recorder()
    engine, _ = weight_engine(EventBus(sink))
    skipping(engine, lambda batch: batch % 2 and "x" * batch)
    engine.run([gradients(1)] * 600)
    assert len(sink.of("incident")) == 16 + 9 + 1


def test_restarts_with_the_launchers_counts(monkeypatch):
    def train(steps, folder="run"):
        weight_engine(EventBus(sink := Recorder()), Checkpoint(folder))[0].run([gradients(1)], max_steps=steps)
        return [(each.step, each.values) for each in sink.of("incident")]

    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0")
    assert train(2) == train(2) == []  # the second has nothing to train
    text = f"The run resumes from {Path('run/step_00000002').absolute()}."
    assert train(3) == [(2, {"kind": "restart", "text": text, "count": 1})]
    assert train(4)[0][1]["count"] == 2
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "4")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    [(_, values)] = train(5)
    assert values["text"].endswith("This is restart 4 by torchrun. This is restart 1 by SLURM.")
    assert (values["count"], values["by_torchrun"], values["by_slurm"]) == (5, 4, 1)
    assert "at step 0, with no checkpoint" in train(1, "empty")[0][1]["text"]


def test_another_threads_incident_is_in_every_sink_when_publish_returns():
    console, memory = io.StringIO(), MemorySink()
    engine, _ = weight_engine(EventBus(ConsoleSink(console), JsonlSink("m.jsonl"), memory, TensorBoardSink("board")))

    @engine.on(Events.OPTIMIZER_STEPPED(once=2))
    def hang():
        from_a_thread(engine, HANG)
        assert "step 2/3  hang: Rank 1 is stuck in:\n  File x.py\n" in console.getvalue()
        assert (HANG | {"step": 2, "count": 1}).items() <= lines_of()[0].items()
        named = {"incidents/hang": 1, "incidents/hang.text": HANG["text"], "incidents/hang.seconds": 300}
        assert named.items() <= memory.rows[-1].items()
        board = EventAccumulator(str(next(Path("board").iterdir()))).Reload()
        assert [(point.step, point.value) for point in board.Scalars("incidents/hang")] == [(2, 1)]

    engine.run([gradients(1)] * 3)


def test_a_training_thread_that_is_stuck_in_a_sink_holds_up_no_other_sink(monkeypatch):
    arrived, other, got = threading.Event(), Recorder(), []

    class Stuck(Sink):
        def receive(self, message):
            if message.topic == "params":
                from_a_thread(engine, HANG)
                got.extend([*other.of("incident"), arrived.is_set()])  # the bus would swallow a failed assert
            elif message.topic == "incident":
                arrived.set()

    monkeypatch.setattr(dispatch, "PATIENCE", 1.0)
    engine, _ = weight_engine(EventBus(Stuck(), other))
    engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=2), lambda: got.append(arrived.wait(60)))
    engine.run([gradients(1)] * 2)
    assert got[0].values["kind"] == "hang" and got[1:] == [False, True]


def test_a_released_programs_own_topic_of_that_name_stays_an_ordinary_message():
    bus = EventBus(memory := MemorySink(), JsonlSink("m.jsonl"), ConsoleSink(console := io.StringIO()))
    weight_engine(bus)[0].run([gradients(1)])
    bus.publish("incident", {"severity": 3})
    bus.publish("incident", {"kind": "disk", "text": "It is slow."})
    assert memory.rows[-1]["severity"] == 3 and memory.rows[-1]["incidents/disk"] == 1
    assert "severity 3" in console.getvalue() and len(lines_of()) == 2


def test_a_bus_can_still_be_copied():
    for twin in (copy.deepcopy(EventBus(Recorder())), pickle.loads(pickle.dumps(EventBus(Recorder())))):
        weight_engine(twin)[0].run([gradients(1)])
        assert twin.sinks[0].of("run_ended")


def test_each_incident_is_there_once_across_kills(uri, client, inline_sender):
    def train(hang_at=None, **options):
        bus = EventBus(JsonlSink("m.jsonl"), MLflowSink("e", uri))
        engine, _ = weight_engine(bus, Checkpoint("run", when=Every(steps=4), **options))
        skipping(engine, lambda batch: batch in (2, 6) and "it overflowed")

        @engine.on(Events.OPTIMIZER_STEPPED)
        def trouble():
            if engine.state.step == 5:
                run_of(engine).publish("incident", {"kind": "odd batch", "text": "See https://me:pw@host.", "size": 7})
            if engine.state.step == hang_at:
                from_a_thread(engine, HANG)
                raise KeyboardInterrupt  # nothing is saved or sent, as after a kill

        engine.run([gradients(1)] * 12)

    for step in (6, 7, 7):
        with pytest.raises(KeyboardInterrupt):
            train(step)
    train()
    [run] = client.search_runs([client.get_experiment_by_name("e").experiment_id])
    assert history(client, run, "incidents/hang") == [(6, 1), (7, 2), (7, 3)]
    assert history(client, run, "incidents/restart") == [(4, 1), (4, 2), (4, 3)]
    assert history(client, run, "incidents/skip") == [(2, 1), (5, 2), (10, 2)]
    assert history(client, run, "incidents/odd batch") == [(5, 1)]
    assert history(client, run, "incidents/odd batch.size") == [(5, 7)]
    files = client.list_artifacts(run.info.run_id, "incidents")
    texts = [artifact(client, run, file.path).decode() for file in files]
    assert sorted(texts) == sorted(line["text"] for line in lines_of())
    assert len(texts) == 9 and texts.count(HANG["text"]) == 3 and "See https://***@host." in texts

    with pytest.warns(UserWarning, match="are not resumed"):
        train(resume=4)  # a branch has nothing of what came after its start
    assert [line["kind"] for line in lines_of()] == ["skip", *["restart"] * 4, "skip", "odd batch"]


def test_tensorboard_keeps_a_hang_that_came_after_the_checkpoint():
    def train(hang_at=None):
        engine, _ = weight_engine(EventBus(TensorBoardSink("board")), Checkpoint("run", when=Every(steps=4)))

        @engine.on(Events.OPTIMIZER_STEPPED)
        def trouble():
            if engine.state.step == hang_at:
                for kind in ("hang", "hang_ended", "odd batch"):
                    run_of(engine).publish("incident", {"kind": kind, "text": "See https://me:pw@host."})
                raise KeyboardInterrupt

        engine.run([gradients(1)] * 12)

    for step in (6, 7, 10):
        with pytest.raises(KeyboardInterrupt):
            train(step)
        [kept] = Path("board").glob("*/incidents.jsonl")
        kept.write_text(kept.read_text() + '\n[7, {"torn')
    train()
    board = EventAccumulator(str(kept.parent)).Reload()
    for kind, steps in {"hang": [6, 7, 10], "hang_ended": [6, 7, 10], "odd batch": []}.items():
        assert [point.step for point in board.Scalars(f"incidents/{kind}")] == steps
    assert "me:pw" not in kept.read_text()


def test_what_is_on_standard_error_already_is_not_printed_in_full_again(capfd):
    apart, memory = io.StringIO(), MemorySink()
    with open(2, "w", closefd=False) as joined:
        engine, _ = weight_engine(bus := EventBus(ConsoleSink(apart), ConsoleSink(joined), memory))
        engine.run([gradients(1)])
        bus.publish("incident", HANG | {"printed": True})
        assert "stuck" not in capfd.readouterr().err and apart.getvalue().endswith("hang: Rank 1 is stuck in:\n")
        bus.publish("incident", HANG)
        assert HANG["text"] in capfd.readouterr().err
    assert not [name for row in memory.rows for name in row if "printed" in name]


def test_a_run_that_another_thread_has_ended_does_not_end_again():
    engine, _ = weight_engine(bus := EventBus(sink := Recorder()))
    bus.subscribe("run_ended", (endings := []).append)

    @engine.on(Events.OPTIMIZER_STEPPED)
    def fail_as_the_other_ranks_exit():
        thread = threading.Thread(target=run_of(engine).publish, args=("run_ended", {"status": "KILLED"}))
        thread.start()
        thread.join()
        raise ConnectionError

    with pytest.raises(ConnectionError):
        engine.run([gradients(1)])
    assert sink.of("run_ended") == endings and [each.values for each in endings] == [{"status": "KILLED"}]


def test_an_errors_notes_are_in_the_stop_reason():
    engine, _ = weight_engine(EventBus(sink := Recorder()))

    @engine.on(Events.OPTIMIZER_STEPPED)
    def fail():
        error = RuntimeError("Timed out")
        error.add_note("Rank 1 did not arrive.")
        raise error

    with pytest.raises(RuntimeError):
        engine.run([gradients(1)])
    assert sink.of("run_ended")[0].values["reason"] == "RuntimeError: Timed out\nRank 1 did not arrive."
