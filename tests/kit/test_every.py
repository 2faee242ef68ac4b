from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from camshaft import Events, Every, Handler, on
from camshaft.handlers import Accumulate, Checkpoint, EventBus, Validate
from tests.support import Recorder, Stream, gradients, record, weight_engine


def firings(when, data, *handlers, **limits):
    engine, _ = weight_engine(Validate([gradients(1)], when), *handlers)
    steps = record(engine, Events.VALIDATION_COMPLETED)
    engine.run(data, **limits)
    return steps


@pytest.mark.parametrize("wrap", [list, Stream])
@pytest.mark.parametrize(
    ("when", "steps"),
    [
        (Every(steps=4, after_steps=5), [8, 10]),
        (Every(epochs=1), [3, 6, 9, 10]),
        (Every(epochs=1, after_epochs=2), [6, 9, 10]),
        (Every(steps=2, epochs=1), [2, 3, 4, 6, 8, 9, 10]),
    ],
)
def test_when_it_fires(wrap, when, steps):
    assert firings(when, wrap([gradients(1)] * 5), Accumulate(2), max_steps=10) == steps


def test_a_skipped_update_neither_repeats_a_step_nor_hides_the_last():
    data = [gradients(1), gradients(1), gradients(), gradients(1), gradients()]
    assert firings(Every(steps=2), data) == [2, 3]
    assert firings(Every(steps=1, epochs=1), data) == [1, 2, 3]


rules = st.builds(Every, st.integers(1, 4), after_steps=st.integers(0, 5)) | st.builds(
    Every, epochs=st.integers(1, 2), after_epochs=st.integers(0, 3)
)


@given(rules, rules)
def test_covers_never_promises_too_much(one, other):
    if one.covers(other):
        data = [gradients(1)] * 3
        assert set(firings(other, data, max_epochs=5)) <= set(firings(one, data, max_epochs=5))


@pytest.mark.parametrize("options", [{}, {"steps": 0}, {"epochs": -1}, {"steps": 1.5}, {"epochs": 1, "after_steps": 2}])
def test_bad_intervals(options):
    with pytest.raises(ValueError, match=r"steps|epochs"):
        Every(**options)


@pytest.fixture
def each_batch_takes_25_seconds(monkeypatch):
    class Ticking(Handler):
        seconds = 0

        @on(Events.FORWARD_STARTED)
        def tick(self, engine):
            self.seconds += 25

    ticking = Ticking()
    monkeypatch.setattr("camshaft.common.clock.time", SimpleNamespace(monotonic=lambda: ticking.seconds))
    return ticking


@pytest.mark.parametrize(
    ("when", "size", "steps"),
    [
        (Every(minutes=1), 1, [3, 5, 8, 10, 11]),
        (Every(minutes=2, steps=4), 1, [4, 5, 8, 10, 11]),
        (Every(minutes=2), 2, [3, 5, 8, 10, 11]),
        (Every(minutes=0.1), 2, list(range(1, 12))),
    ],
)
def test_minutes(each_batch_takes_25_seconds, when, size, steps):
    assert firings(when, [gradients(1)] * 30, Accumulate(size), each_batch_takes_25_seconds, max_steps=11) == steps


def test_a_minute_that_ends_in_a_skipped_update_fires_at_the_next_and_only_once(each_batch_takes_25_seconds):
    data = [gradients(1), gradients(1), gradients(), gradients(1), gradients(1), gradients()]
    assert firings(Every(minutes=1), data, each_batch_takes_25_seconds) == [3, 4]


def test_the_bus_and_a_checkpoint_keep_to_the_minutes(each_batch_takes_25_seconds):
    sink, when = Recorder(), Every(minutes=1)
    saving = Checkpoint("run", when, score="valid/loss", keep_every=1)
    handlers = EventBus(sink, when=when), Validate([gradients(1)], Every(minutes=2)), saving
    weight_engine(*handlers, each_batch_takes_25_seconds)[0].run([gradients(1)] * 7)
    assert [path.name[-1] for path in sorted(Path("run").glob("step_*"))] == ["3", "5", "7"]
    reports = [each for each in sink.messages if each.topic == "training_step"]
    assert [(each.step, "train/grad_norm" in each.values) for each in reports] == [(3, True), (5, True), (7, True)]
    assert not Every(minutes=2).covers(when)
    assert not Every(steps=2).covers(when)


@pytest.mark.parametrize("minutes", [0, -1, "5", True, float("nan"), float("inf")])
def test_bad_minutes(minutes):
    with pytest.raises((ValueError, TypeError), match="minutes"):
        Every(minutes=minutes)
