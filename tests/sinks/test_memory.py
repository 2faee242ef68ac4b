from collections import deque

import numpy as np
import pandas as pd
import pytest

from camshaft import Events, Every
from camshaft.handlers import Checkpoint, EventBus, Validate
from camshaft.sinks import MemorySink
from tests.support import gradients, weight_engine

DATA = [gradients(1)] * 4


def build(sink, *handlers):
    bus = EventBus(sink, when=Every(steps=1))
    return weight_engine(bus, Validate([gradients(2)], Every(steps=2)), *handlers)[0], bus


def test_a_data_frame_has_a_row_for_each_step_of_each_run():
    sink = MemorySink()
    engine, bus = build(sink)
    engine.run(DATA)
    bus.publish("test", {"test/score": 0.5, "step": "mine", "note": "http://me:hunter2@host"})
    frame = pd.DataFrame(sink.rows).set_index("step")
    assert frame["train/loss"].to_dict() == {1: 0, 2: -1, 3: -2, 4: -3}
    assert frame["valid/loss"].dropna().to_dict() == {2: -4, 4: -8}
    assert frame.loc[4, ["test/score", "test/step", "note"]].tolist() == [0.5, "mine", "http://***@host"]
    build(sink)[0].run(DATA[:2])
    assert pd.DataFrame(sink.rows).groupby("run_id", sort=False)["step"].max().tolist() == [4, 2]


def test_a_resume_replaces_the_steps_that_it_trains_again():
    sink = MemorySink()
    engine, bus = build(sink, Checkpoint("run", Every(steps=2)))
    engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=3), lambda: bus.publish("note", {"lost": 1}))
    engine.add_event_handler(Events.STEP_STARTED(once=4), lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.run(DATA)
    assert sink.rows[-1]["lost"] == 1
    build(sink, Checkpoint("run", Every(steps=2)))[0].run(DATA)
    assert [(row["step"], row["train/loss"], "lost" in row) for row in sink.rows] == [
        (step, 1 - step, False) for step in (1, 2, 3, 4)
    ]


def test_later_changes_do_not_reach_what_was_published():
    engine, bus = build(sink := MemorySink())
    counts, seen, array, recent = [0], {0}, np.zeros(1), deque([0])
    values = {"list": counts, "nested": ({"counts": counts},), "set": seen, "arrays": {"a": array}, "deque": recent}
    bus.publish("early", values)
    counts[0] = array[0] = recent[0] = 1
    seen.add(1)
    engine.run(DATA)
    kept = [sink.rows[0][name] for name in values]
    assert kept == [[0], [{"counts": [0]}], {0}, {"a": 0}, deque([0])]
