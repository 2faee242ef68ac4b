"""Hangs in one process, and the watchdogs' talk through a store. tests/ecosystem/test_hangs.py has real ranks."""

import os
import threading
import time
from collections import Counter
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist
from ignite.engine import Engine as StockEngine

from camshaft import Engine, Events, Every, Handler, Phase, adopt, evaluate, on
from camshaft.handlers import Checkpoint, EventBus, Validate, Watchdog
from camshaft.handlers.watchdog import lateness, pulse, verdict
from camshaft.handlers.watchdog.board import Board
from camshaft.handlers.watchdog.stacks import Waiting
from camshaft.handlers.watchdog.verdict import Report
from camshaft.kit import note_progress
from camshaft.storage import writer
from tests.support import (
    Recorder,
    Weight,
    assert_same,
    batched,
    gradients,
    token_engine,
    token_samples,
    weight_engine,
)

BATCHES = [gradients(1)] * 4


class Incidents(Handler):
    def __init__(self):
        super().__init__()
        self.all, self._told = [], threading.Event()

    def on_publish(self, topic, step, values):
        if topic == "incident":
            self.all.append(values)
            if " in hang_until_told" in values["text"]:  # a loaded machine may cause others
                self.hang = values
                self._told.set()

    def hang_until_told(self):
        assert self._told.wait(60)


def test_a_hang_in_a_handler_is_told_and_so_is_its_end(capfd):
    incidents = Incidents()

    class Uploader(Handler):
        @on(Events.OPTIMIZER_STEPPED(once=3))
        def upload(self, engine):
            incidents.hang_until_told()

    engine, model = weight_engine(Uploader(name="\x1b[2JUp"), Watchdog(0.2), incidents)
    engine.run(BATCHES)
    hang, end = incidents.all[incidents.all.index(incidents.hang) :][:2]
    assert (hang["kind"], hang["rank"], end["kind"]) == ("hang", 0, "hang_ended") and hang["seconds"] >= 0.2
    assert "It is in \\x1b[2JUp.upload, a listener of OPTIMIZER_STEPPED, at step 3." in hang["text"]
    errors = capfd.readouterr().err
    assert hang["text"] in errors and end["text"] in errors and model.w.item() == -4


@pytest.mark.parametrize("event", [Events.VALIDATION_STARTED, Events.VALIDATION_FORWARD_STARTED(once=4)])
def test_a_listener_within_another_is_named_with_it(event):
    engine, _ = weight_engine(Watchdog(0.2), Validate(BATCHES[:1]), incidents := Incidents())
    engine.add_event_handler(event, partial(incidents.hang_until_told))
    engine.run(BATCHES)
    assert f"in Incidents.hang_until_told, a listener of {event.name}, within Validate." in incidents.hang["text"]


def test_a_function_that_is_no_listener_is_not_taken_for_one():
    engine, model = weight_engine(Watchdog(0.2), incidents := Incidents())
    engine.add_event_handler(Events.FORWARD_STARTED, lambda: None)
    model.register_forward_hook(lambda *_: incidents.hang_until_told())
    engine.run(BATCHES)
    assert "It is in the forward pass, after FORWARD_STARTED, at step 0." in incidents.hang["text"]


def test_the_end_of_a_hang_in_the_last_listener_still_reaches_the_sinks():
    engine, _ = weight_engine(Watchdog(0.2), EventBus(sink := Recorder()), incidents := Incidents())
    engine.add_event_handler(Events.COMPLETED, incidents.hang_until_told)
    engine.run(BATCHES)
    assert [each.values["kind"] for each in sink.of("incident")][-2:] == ["hang", "hang_ended"]


def test_a_hang_that_ends_in_an_error_has_not_healed():
    engine, _ = weight_engine(Watchdog(0.2), incidents := Incidents())
    engine.add_event_handler(Events.FORWARD_STARTED(once=2), lambda: (incidents.hang_until_told(), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        engine.run(BATCHES)
    assert incidents.all[-1] is incidents.hang


@pytest.mark.parametrize("named", ["Stuck.prepare", "prepare"])
def test_a_hang_at_the_start_names_its_listener(named):
    incidents = Incidents()

    class Stuck(Handler):
        @on(Events.STARTED, phase=Phase.RESTORE)
        def prepare(self, engine):
            incidents.hang_until_told()

    def prepare():
        incidents.hang_until_told()

    engine, _ = weight_engine(Watchdog(0.1), incidents)
    engine.add_event_handler(Events.STARTED, prepare) if named == "prepare" else engine.attach(Stuck())
    engine.run(BATCHES)
    assert f"{named}, a listener of STARTED" in incidents.hang["text"] and incidents.hang["seconds"] > 0.25


@pytest.mark.parametrize("adopted", [False, True])
def test_a_stock_engine_in_another_thread(adopted):
    incidents, model = Incidents(), Weight()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)

    def data():
        yield from BATCHES[:2]
        incidents.hang_until_told()
        yield from BATCHES[2:]

    engine = StockEngine(lambda _, batch: (optimizer.zero_grad(), model(batch[0]).mean().backward(), optimizer.step()))
    if adopted:
        adopt(engine, model=model, optimizer=optimizer)
    engine.register_events("own")
    engine.add_event_handler(Events.ITERATION_STARTED, lambda: engine.fire_event("own"))
    for handler in (Watchdog(0.2), incidents):
        handler.attach(engine)
    thread = threading.Thread(target=engine.run, args=(data(),), kwargs={"epoch_length": 4})
    thread.start()
    thread.join()
    assert "It is reading a batch, after GET_BATCH_STARTED" in incidents.hang["text"] and model.w.item() == -4


def test_an_engine_that_is_interrupted_does_not_hang():
    incidents, engine = Incidents(), StockEngine(lambda engine, batch: engine.interrupt() if batch == 2 else None)
    for handler in (Watchdog(1), incidents):
        handler.attach(engine)
    assert engine.run([1, 2, 3]).iteration == 2
    time.sleep(1.5)
    assert engine.run().iteration == 3 and not incidents.all


def test_a_listener_can_note_its_progress():
    def generate():
        for _ in range(30):
            time.sleep(0.05)
            note_progress()

    engine, _ = weight_engine(Watchdog(1), incidents := Incidents())
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), generate)
    engine.run(BATCHES)
    assert not incidents.all


def test_a_disk_that_never_answers_is_a_hang_in_the_end(monkeypatch):
    incidents, save_file = Incidents(), writer.save_file
    monkeypatch.setattr(pulse, "LONG_WORK_SECONDS", 0.5)
    monkeypatch.setattr(writer, "save_file", lambda *args: (incidents.hang_until_told(), save_file(*args))[1])
    weight_engine(Watchdog(0.1), Checkpoint("run"), incidents)[0].run(BATCHES)
    assert "Its checkpoint writer" in incidents.hang["text"] and incidents.hang["seconds"] > 0.5


def test_it_changes_nothing_and_leaves_nothing_behind():
    def left():
        return threading.active_count(), len(psutil.Process().children()), len(os.listdir("/dev/fd"))

    batches, validate = batched(token_samples(12), 3), Validate(batched(token_samples(3), 3))
    plain, expected = token_engine(dropout=0.5)
    engine, model = token_engine(Watchdog(), validate, dropout=0.5)
    described = engine.describe()
    for each in (plain, engine):
        torch.manual_seed(0)
        each.run(batches, max_epochs=2)
    assert_same(model, expected)
    before = left()
    engine.add_event_handler(Events.FORWARD_STARTED(once=2), failure := lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.run(batches)
    engine.remove_event_handler(failure, Events.FORWARD_STARTED)
    assert all(now <= then for now, then in zip(left(), before, strict=True)) and engine.describe() == described


def test_a_resume_may_be_watched_differently(recwarn):
    for watchdog, steps in ((Watchdog(100), 2), (Watchdog(200, abort=True), 4)):
        engine, model = weight_engine(watchdog, Checkpoint("run", Every(steps=2)))
        engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=steps), engine.request_stop)
        engine.run(BATCHES)
    assert engine.state.resumed and model.w.item() == -4 and not recwarn


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="seconds must be a number above 0"):
        Watchdog(0)
    with pytest.raises(ValueError, match="both would watch for hangs"):
        Engine(print).attach(Watchdog(), Watchdog(5))
    with pytest.raises(ValueError, match="Watchdog would do nothing in evaluate"):
        evaluate(Weight(), BATCHES, torch.nn.MSELoss(), handlers=[Watchdog()])


def report(rank, position=9, waiting=Waiting.YES):
    return Report(rank, 4, f"in place {position}", position, waiting, 300.0, [f"stack {position} {waiting}"])


@pytest.mark.parametrize(
    ("reports", "absent", "rank", "words"),
    [
        ([report(0), report(1, 9, Waiting.NO)], {}, 1, "wait for rank 1. Rank 1 is in place 9"),
        ([report(0, 9, Waiting.PERHAPS), report(1, 9, Waiting.NO)], {}, 1, "Rank 1's stack"),
        # Under NCCL a healthy rank waits wherever it next reads from its device.
        ([report(0, 12, Waiting.NO), report(1, 9, Waiting.PERHAPS)], {}, 1, "Rank 0 is in place 12"),
        ([report(0), report(1, 5), report(2)], {}, 1, "Ranks 0 and 2 are waiting for other ranks"),
        ([report(0, 9, Waiting.NO), report(1, 9, Waiting.NO)], {}, None, "No rank is behind"),
        ([report(0)], {1: "3", 2: verdict.LEFT}, 1, "Rank 1 was last heard from at step 3"),
        ([report(0)], {1: verdict.LEFT}, 1, "rank 1, which is not in the run"),
        ([report(1, 9, Waiting.NO)], {0: verdict.LEFT}, 1, "Rank 1's stack"),
        ([report(1, 9, Waiting.NO)], {0: verdict.LEFT}, 1, "The others have left the run. Rank 1 is in place 9"),
        ([report(0)], dict.fromkeys(range(1, 100), "3"), 1, "15, 16 and 83 more, which are silent"),
    ],
)
def test_the_verdict(reports, absent, rank, words):
    incident = verdict.of_ranks(reports, absent)
    assert incident.get("rank") == rank and words in incident["text"]


class Counting:
    def __init__(self, store):
        self.store, self.calls = store, Counter()

    def __getattr__(self, name):
        self.calls[name] += 1
        return getattr(self.store, name)


class Job:
    """Real boards on a real store, ticked by hand. The ranks' clocks are hours apart."""

    def __init__(self, store, size):
        self.store, self.pulses = Counting(store), [self._pulse(rank) for rank in range(size)]
        self.boards = [Board(self.store, rank, size, each) for rank, each in enumerate(self.pulses)]

    @staticmethod
    def _pulse(rank):
        clock, own = 3600.0 * (rank % 5), report(rank, waiting=Waiting.NO if rank == 7 else Waiting.YES)
        return SimpleNamespace(clock=clock, alive_at=clock, seconds=15, grace=20, report=lambda: own)

    def tick(self, times, *, moving=(), frozen=()):
        verdicts = {}
        for _ in range(times):
            for rank, (board, each) in enumerate(zip(self.boards, self.pulses, strict=True)):
                if rank not in frozen:
                    each.clock += 5
                    each.alive_at = each.clock if rank in moving else each.alive_at
                    if found := board.exchange(4):
                        assert rank not in verdicts
                        verdicts[rank] = found
        return verdicts


def test_a_thousand_ranks_each_make_a_few_calls_a_tick_and_one_speaks():
    job = Job(dist.HashStore(), 1024)
    job.store.calls.clear()
    assert not job.tick(5, moving=[3])
    assert job.store.calls.total() == 5 * 1024 * 3
    job.store.calls.clear()
    verdicts = job.tick(8)
    assert [each.incident["rank"] for each in verdicts.values()] == [7] * 1024
    assert [rank for rank, each in verdicts.items() if each.prints] == [0]
    assert job.store.calls["multi_get"] == 1 and job.store.calls.total() < 8 * 1024 * 5


def test_another_rank_speaks_for_a_frozen_first_one_which_learns_of_it_later():
    job = Job(dist.HashStore(), 8)
    job.tick(1, moving=range(8))
    verdicts = job.tick(12, frozen=[0])
    assert {each.incident["rank"] for each in verdicts.values()} == {0}
    assert sum(each.prints for each in verdicts.values()) == 1
    assert list(job.tick(2, moving=range(8))) == [0]


def test_the_keys_of_an_earlier_start_are_not_believed():
    store = dist.HashStore()
    (first := Job(store, 8)).tick(1)
    assert first.tick(12, frozen=[2])[0].incident["rank"] == 2
    again = Job(store, 8)
    assert not again.tick(3)
    assert again.tick(5)[0].incident["rank"] == 7
    assert not again.tick(20)  # each hang is told once


def test_a_hang_that_ends_while_the_ranks_report_is_no_hang():
    job = Job(dist.HashStore(), 8)
    assert not job.tick(6, frozen=[2]) and job.store.calls["append"] == 7
    assert not job.tick(12, moving=range(8))


def test_the_ranks_are_compared_over_the_same_windows(monkeypatch):
    store, now = dist.HashStore(), [0.0]
    monkeypatch.setattr(lateness, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    arrivals = [lateness.Arrivals() for _ in range(3)]
    comparisons = [lateness.Comparison(store, rank, 3, each) for rank, each in enumerate(arrivals)]

    def window(*seconds):
        start = now[0]
        for each, own in zip(arrivals, seconds, strict=True):
            now[0] = start + own
            each.reach(lateness.FORWARD)
        now[0] = start + max(seconds)
        for each in arrivals:
            each.end_window()

    for seconds in ([90, 1, 1], [1, 1, 3], [1, 1, 5]):
        window(*seconds)
    assert comparisons[0].exchange() is None
    window(60, 60, 60)  # a validation, which the first rank has not asked about
    assert [comparisons[rank].exchange() for rank in (1, 2, 0)] == [None, None, (2, 3.0)]
