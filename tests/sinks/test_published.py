"""Images, matrices and files, from `publish` and from a validation to the sinks."""

import argparse
import datetime
import io
import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from ignite.metrics import Metric
from PIL import Image

from camshaft import Events
from camshaft.handlers import EventBus, Validate
from camshaft.kit import run_of
from camshaft.sinks import ConsoleSink, JsonlSink, MLflowSink
from camshaft.sinks.pictures import draw_matrix
from camshaft.sinks.values import sort_values
from tests.sinks.messages import figure
from tests.sinks.server import artifact, find_run
from tests.support import Recorder, gradients, weight_engine

RGB = np.random.default_rng(0).integers(256, size=(256, 6, 3), dtype=np.uint8)
CHANNELS_FIRST = torch.from_numpy(RGB).permute(2, 0, 1)


def published(value):
    bus, seen = EventBus(), []
    bus.subscribe("mine", seen.append)
    bus.publish("mine", {"it": value})
    return seen[0].values["it"]


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))


def shown(value):
    return pixels(sort_values({"it": published(value)}).figures["it"])


@pytest.mark.parametrize(
    "image",
    [
        RGB,
        Image.fromarray(RGB),
        Image.fromarray(RGB).convert("CMYK"),
        CHANNELS_FIRST,
        (CHANNELS_FIRST / 255).requires_grad_(),
        CHANNELS_FIRST / 127.5 - 1,
        CHANNELS_FIRST * 3.0 + 20,
        CHANNELS_FIRST[None],
    ],
    ids=["numpy", "PIL", "CMYK", "bytes", "0 to 1", "-1 to 1", "any range", "batch of one"],
)
def test_an_image_keeps_its_pixels(image):
    assert np.array_equal(shown(image), RGB)


@pytest.mark.parametrize("form", [lambda batch: batch, list, torch.Tensor.bfloat16])
def test_a_batch_of_images_becomes_a_grid(form):
    batch = torch.tensor([0, 0.2, 0.4, 0.6, math.nan]).view(5, 1, 1, 1).expand(5, 1, 8, 8)
    grid = shown(form(batch))
    assert grid.shape == (170, 260, 3)  # two rows of three, with a line between them, ten times enlarged
    middles = [grid[row * 90 + 40, column * 90 + 40].tolist() for row, column in map(divmod, range(5), [3] * 5)]
    assert middles == [*([value] * 3 for value in (0, 51, 102, 153)), [255, 0, 255]]


def test_a_matrix_is_a_heat_map_that_shows_its_numbers(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    picture = shown(torch.tensor([[7, 0], [-7, 1]]))
    side = len(picture) // 3
    assert [picture[side * r, side * c].tolist() for r, c in ((1, 1), (1, 2), (2, 1))] == [
        [8, 48, 107],
        [255, 255, 255],
        [153, 0, 13],
    ]
    ink = (picture[side : 2 * side : 6, side : 2 * side : 6] == 255).all(axis=2)
    assert ink[ink.any(axis=1)][:, ink.any(axis=0)].astype(int).tolist() == [[1, 1, 1], *[[0, 0, 1]] * 4]


def test_a_huge_matrix_is_only_a_picture():
    assert pixels(published(torch.zeros(1025, 1024)).png).shape == (1025, 1024, 3)


@given(
    arrays(st.sampled_from([np.float64, np.float32, np.int64, np.uint8, bool]), array_shapes(min_dims=2, max_dims=5))
)
def test_any_array_of_numbers_becomes_a_picture(array):
    assert shown(array).ndim == 3


class Confusion(Metric):
    def reset(self): ...

    def update(self, output): ...

    def compute(self):
        return torch.tensor([[3, 0], [1, 2]])


@pytest.mark.filterwarnings("error::UserWarning")
def test_every_sink_gets_images_matrices_and_files(uri, client, inline_sender):
    console = io.StringIO()
    bus = EventBus(ConsoleSink(console), JsonlSink("m.jsonl"), MLflowSink("e", uri))
    engine, _ = weight_engine(bus, Validate([gradients(1)], metrics={"confusion": Confusion()}))

    @engine.on(Events.EPOCH_COMPLETED)
    def publish():
        Path("table.csv").write_text("a,b")
        bus.publish("mine", {"sample": CHANNELS_FIRST, "table": Path("table.csv")})
        Path("table.csv").unlink()

    engine.run([gradients(1)])
    run, counts = find_run(client, run_of(engine).id), [[3, 0], [1, 2]]
    assert np.array_equal(pixels(artifact(client, run, "figures/sample/step_00000001.png")), RGB)
    assert artifact(client, run, "figures/valid/confusion/step_00000001.png") == draw_matrix(counts)
    assert json.loads(artifact(client, run, "matrices/valid/confusion/step_00000001.json")) == counts
    assert artifact(client, run, "files/table/step_00000001.csv") == b"a,b"
    assert not client.list_artifacts(run.info.run_id, "text")
    logged = {
        key: value for line in Path("m.jsonl").read_text().splitlines() for key, value in json.loads(line).items()
    }
    assert np.array_equal(pixels(Path(logged["sample"]).read_bytes()), RGB)
    assert Path(logged["valid/confusion/picture"]).read_bytes() == draw_matrix(logged["valid/confusion"])
    assert Path(logged["table"]).read_text() == "a,b"
    assert "valid/confusion (a 2 x 2 matrix)" in console.getvalue()
    assert "sample (a figure)  table table.csv" in console.getvalue()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "value",
    [None, True, "text", {"a": [1, "b"]}, ("a", "b"), [[1], [2, 3]], Path(), datetime.date(2020, 1, 2), torch.float32],
)
def test_plain_things_are_passed_on(value):
    assert published(value) == value


def test_tensors_within_containers_become_numbers_and_settings_become_text():
    assert published([torch.tensor(1.0), np.float32(2)]) == [1.0, 2.0]
    assert published({"a": torch.tensor(1)}) == {"a": 1}
    assert sort_values({"it": published(argparse.Namespace(lr=1))}).texts == {"it": "Namespace(lr=1)"}


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (object(), "type object"),
        (len, "publish takes"),
        ({"a": [iter(())]}, "type tuple_iterator"),
        (b"bytes", "type bytes"),
        (torch.ones(2, dtype=torch.complex64), "complex"),
        (torch.ones(2, device="meta"), "cannot be read"),
        ([Image.fromarray(RGB)], "its own name"),
    ],
)
def test_anything_else_is_refused_by_name(value, cause):
    with pytest.raises(TypeError, match=f"^it .*{cause}"):
        published(value)


def test_axes_are_refused_and_their_figure_is_not():
    drawing = figure()
    with pytest.raises(TypeError, match="type Axes"):
        published(drawing.axes[0])
    assert published(drawing) is drawing


def test_a_handlers_value_that_cannot_be_shown_is_left_out_with_one_warning():
    engine, _ = weight_engine(EventBus(sink := Recorder()))
    engine.add_event_handler(Events.OPTIMIZER_STEPPED, lambda: run_of(engine).publish("x", {"odd": object(), "n": 1}))
    with pytest.warns(UserWarning, match="odd is of the type object.*left out") as caught:
        engine.run([gradients(1)] * 2)
    assert len(caught) == 1 and [message.values for message in sink.of("x")] == [{"n": 1}] * 2


def test_of_a_missing_or_large_file_only_the_path_is_published():
    with Path("large.bin").open("wb") as file:
        file.truncate(65 * 2**20)
    for path, cause in ((Path("large.bin"), "over 64 MiB"), (Path("missing.csv"), "no file")):
        with pytest.warns(UserWarning, match=cause):
            assert sort_values({"it": published(path)}).texts == {"it": str(path)}
