import json
import math
from pathlib import Path

import pytest

from camshaft.sinks import JsonlSink, Message
from tests.sinks.messages import ended, feed, figure, started, steps


def lines(path="m.jsonl", topic=None):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    parsed = [json.loads(line, parse_constant=refuse) for line in Path(path).read_text().splitlines()]
    return [line for line in parsed if topic in (None, line["topic"])]


def trained(path="m.jsonl"):
    return [line["step"] for line in lines(path, "training_step")]


def test_every_kind_of_value_is_valid_json():
    values = {"a": math.nan, "b": -math.inf, "h": [1, math.inf], "t": "x\ny\udcff", "step": 7, "f": figure()}
    feed(JsonlSink("out/m.jsonl"), started("a"), Message("mine", 3, values), ended(3))
    [line] = lines("out/m.jsonl", "mine")
    assert (line["step"], line["mine/step"], line["t"]) == (3, 7, "x\ny\udcff")
    assert (line["a"], line["b"], line["h"]) == ("NaN", "-Infinity", [1, "Infinity"])
    assert Path("out", line["f"]).read_bytes().startswith(b"\x89PNG")


def test_a_resume_cuts_later_and_torn_lines_and_keeps_a_late_checkpoint():
    validation = Message("validation", 4, {"valid/loss": 1.0})
    saved = Message("checkpoint", 4, {"path": "p", "score": None, "best": None})
    feed(JsonlSink("m.jsonl"), started("a"), *steps(1, 4), validation, *steps(5, 6), saved, *steps(7, 7))
    with open("m.jsonl", "a") as file:
        file.write('{"topic": "training_step", "st')
    again = Message("validation", 4, {"valid/loss": 1.0, "test/loss": 2.0})
    feed(JsonlSink("m.jsonl"), started("a", 4, resumed=True), again, *steps(4, 8), ended(8))
    assert trained() == list(range(1, 9))
    assert [line["step"] for line in lines(topic="checkpoint")] == [4]
    assert [list(line)[3:] for line in lines(topic="validation")] == [["valid/loss"], ["test/loss"]]


@pytest.mark.parametrize("resumed", [False, True])
def test_another_runs_file_is_set_aside(resumed, capsys):
    sink = JsonlSink("m.jsonl")
    feed(sink, started("a"), *steps(1, 3), ended(3))
    feed(sink, started("b"), *steps(1, 2), ended(2))
    feed(sink, started("c", resumed=resumed), *steps(1, 1), ended(1))
    assert (trained("m.1.jsonl"), trained("m.2.jsonl"), trained()) == ([1, 2, 3], [1, 2], [1])
    assert "m.2.jsonl" in capsys.readouterr().err


def test_a_rewind_keeps_the_old_file_and_carries_its_start_over():
    sink = JsonlSink("m.jsonl")
    feed(sink, started("a"), *steps(1, 6), ended(6))
    before = Path("m.jsonl").read_bytes()
    feed(sink, started("b", 2, rewound_from="a"), *steps(3, 4), ended(4))
    assert Path("m.1.jsonl").read_bytes() == before
    assert trained() == [1, 2, 3, 4]


def test_publishing_after_the_end_appends():
    sink = JsonlSink("m.jsonl")
    feed(sink, started("a"), *steps(1, 2), ended(2))
    feed(sink, started("a", 2, resumed=True), Message("mine", 2, {"score": 1}), ended(2))
    assert trained() == [1, 2]
    assert lines(topic="mine")[0]["score"] == 1


@pytest.mark.parametrize("room", [0, 10, 130])
def test_a_full_disk_for_a_moment_loses_nothing(room, full_disk, capsys):
    sink = JsonlSink("m.jsonl")
    feed(sink, started("a"))
    with full_disk(room):
        feed(sink, *steps(1, 5))
    feed(sink, *steps(6, 7), ended(7))
    assert trained() == list(range(1, 8))
    assert capsys.readouterr().err.count("No space left") == 1


def test_a_disk_that_stays_full_leaves_whole_lines_and_says_what_is_lost(full_disk, capsys):
    sink = JsonlSink("m.jsonl")
    feed(sink, started("a"))
    with full_disk(130):
        feed(sink, *steps(1, 5), ended(5))
    assert trained() == [1]
    assert "5 lines never reached" in capsys.readouterr().err


def test_credentials_are_hidden():
    start = started("a", params={"api_key": "hunter2"})
    late = [Message("params", 0, {"hub": hub}) for hub in ({"password": "hunter2"}, {"name": "mine"})]
    feed(JsonlSink("m.jsonl"), start, *late, ended(0, "FAILED", "no route to postgres://me:hunter2@db/x"))
    assert "hunter2" not in Path("m.jsonl").read_text()
    assert lines(topic="params")[1]["hub"] == {"name": "mine"}


def test_a_path_that_cannot_be_written_is_refused():
    with pytest.raises(ValueError, match="must name a file"):
        JsonlSink(".")
    Path("file").touch()
    with pytest.raises(OSError, match="another path"):
        feed(JsonlSink("file/m.jsonl"), started("a"))
