"""TensorBoard and W&B, judged by the files that they write."""

import json
import struct
import sys
from pathlib import Path

import pytest

from camshaft.sinks import Message, TensorBoardSink, WandbSink
from camshaft.sinks.pictures import draw_matrix
from tests.sinks.messages import ended, feed, figure, started, steps


def train_and_resume(sink):
    Path("table.csv").write_text("a,b")
    values = {"sample": "<b>hi</b>", "plot": figure(), "ranks": [1, 5, 2], "score": 3}
    mine = Message("mine", 8, {**values, "confusion": [[3, 0], [1, 2]], "table": Path("table.csv")})
    feed(sink, started("abc", params={"lr": 0.1, "password": "hunter2"}), *steps(1, 6), ended(6, "KILLED"))
    feed(sink, started("abc", 4, resumed=True), *steps(5, 8, offset=1), mine, ended(8))


def test_tensorboard_continues_after_a_resume():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train_and_resume(TensorBoardSink("board"))
    events = EventAccumulator("board/abc").Reload()
    losses = events.Scalars("train/loss")
    assert [point.step for point in losses] == list(range(1, 9))
    assert [point.value for point in losses] == pytest.approx([1 / n + (n > 4) for n in range(1, 9)])
    assert events.Histograms("ranks")[0].histogram_value.bucket == [1, 5, 2]
    assert events.Images("plot")[0].width == 100
    assert events.Images("confusion")[0].encoded_image_string == draw_matrix([[3, 0], [1, 2]])
    assert (
        Path(events.Tensors("table/text_summary")[0].tensor_proto.string_val[0].decode().strip()).read_text() == "a,b"
    )
    assert Path("board/abc/files/table/step_00000008.csv").read_text() == "a,b"
    assert events.Tensors("sample/text_summary")[0].tensor_proto.string_val == [b"    <b>hi</b>"]
    params = events.Tensors("run/params/text_summary")[0].tensor_proto.string_val[0]
    assert json.loads(params) == {"lr": 0.1, "password": "***"}


def wandb_records(path):
    """The records of a .wandb file, which is a LevelDB log with a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, pieces = path.read_bytes(), 7, b""
    while offset + 7 <= len(data):
        if (left := -offset % 32768) and left < 7:
            offset += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        pieces += data[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""


def test_wandb_continues_after_a_resume(monkeypatch, tmp_path):
    import wandb

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    try:
        train_and_resume(WandbSink("tests", mode="offline"))
    finally:
        wandb.teardown()
    files = sorted(Path("wandb").glob("offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    assert {record.run.run_id for record in records if record.HasField("run")} == {"abc"}
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    losses = {row["trainer/step"]: row["train/loss"] for row in rows if "train/loss" in row}
    assert losses == {n: 1 / n + (n > 4) for n in range(1, 9)}
    assert (rows[-1]["score"], rows[-1]["ranks.values"]) == (3, [1, 5, 2])
    media = files[-1].parent / "files"
    assert (media / rows[-1]["plot.path"]).read_bytes().startswith(b"\x89PNG")
    assert (media / rows[-1]["confusion.path"]).read_bytes() == draw_matrix([[3, 0], [1, 2]])
    assert (media / rows[-1]["table"]).read_text() == "a,b"
    assert rows[-1]["table"] in [file.path for record in records for file in record.files.files]
    assert "&lt;b&gt;hi" in (media / rows[-1]["sample.path"]).read_text()
    config = {item.key: json.loads(item.value_json) for record in records for item in record.config.update}
    assert (config["lr"], config["password"]) == (0.1, "***")


@pytest.mark.parametrize(("sink", "extra"), [(TensorBoardSink, "tensorboard"), (WandbSink, "wandb")])
def test_a_missing_extra_names_its_install_command(sink, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ImportError, match=rf"pip install .*\[{extra}\]"):
        sink("name")
