"""Checkpoints in an object store, here obstore's own in memory. tests/ecosystem has the tests against MinIO."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load, save
from torch import nn

from camshaft import AutoTrainer, CheckpointError, Events, Every, load_model
from camshaft.cli import main
from camshaft.common import buckets
from camshaft.common import remote_path as remote_module
from camshaft.common.paths import remote_path
from camshaft.common.remote_path import RemoteFile, RemotePath
from camshaft.handlers import Checkpoint, EventBus, Materialize
from camshaft.storage import tensor_files
from camshaft.storage.sources import open_weights
from tests.storage import recipe, test_frozen
from tests.storage.stores import DATA, RUN, contents, fill, leftovers, steps, train, weight
from tests.storage.test_sources import DTYPES
from tests.support import Recorder, assert_same, token_engine, weight_engine

pytestmark = [pytest.mark.filterwarnings("error::UserWarning:camshaft"), pytest.mark.usefixtures("memory_store")]


@pytest.mark.parametrize("url", [RUN, "gs://bucket/a b/é%20/", "az://container"])
def test_a_resumed_run_equals_an_uninterrupted_one(url):
    engine, expected, _ = recipe.build("local")
    engine.run(recipe.data(), max_epochs=2)
    engine, _, _ = recipe.build(url, keep_last=1)
    engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=2), engine.request_stop)
    engine.run(recipe.data(), max_epochs=2)
    engine, result, _ = recipe.build(url, keep_last=1)
    assert engine.run(recipe.data(), max_epochs=2).resumed
    assert_same(result(), expected())
    assert os.listdir() == ["local"] and len(steps(url)) == 1 and not leftovers(url)


def test_retention_keeps_what_it_keeps_on_a_disk(capsys):
    listings = []
    for place in ("local", RUN):
        engine, _, _ = recipe.build(place, when=Every(steps=2), keep_last=1, keep_best_models=2, score="valid/loss")
        engine.run(recipe.data(), max_epochs=4)
        capsys.readouterr()
        assert main(["inspect", place, "--json"]) == 0
        listings.append([(e["step"], e["resumable"], e["best"]) for e in json.loads(capsys.readouterr().out)])
        assert main(["export", place, f"{len(listings)}.safetensors", "--which", "best"]) == 0
    assert listings[0] == listings[1] and {resumable for _, resumable, _ in listings[1]} == {True, False}
    assert Path("1.safetensors").read_bytes() == Path("2.safetensors").read_bytes() and not leftovers(RUN)


def test_the_users_own_files_stay():
    train(max_steps=1)
    fill(RUN, {"step_00000001/plot.png": b"x", "step_00000001/mine/model.safetensors": b"y"})
    assert train(keep_last=1)[:2] == (1, -15)
    assert leftovers(RUN) == {"step_00000001/plot.png", "step_00000001/mine/model.safetensors"} and steps(RUN) == [4]


def test_the_handler_names_its_checkpoints_by_url():
    checkpoint, sink = Checkpoint(RUN + "/"), Recorder()
    weight_engine(checkpoint, EventBus(sink))[0].run(DATA)
    url = f"{RUN}/step_00000004"
    assert checkpoint.save() == checkpoint.last_saved == sink.of("checkpoint")[0].values["path"] == url
    assert checkpoint.directory == RUN and weight(url) == -15 and not leftovers(RUN)
    with pytest.raises(CheckpointError, match=r"Checkpoint\('s3://bucket/run', resume=4\)"):
        train(url)


def test_auto_trainer_takes_a_url():
    samples = torch.utils.data.TensorDataset(torch.randn(8, 2), torch.randn(8, 1))
    data = torch.utils.data.DataLoader(samples, 4)
    AutoTrainer(nn.Linear(2, 1), torch.optim.SGD, data, loss=nn.MSELoss, checkpoint_dir=RUN).train(1)
    assert steps(RUN) == [2] and not Path("s3:").exists()


@pytest.mark.parametrize("damage", ["altered", "missing", "no manifest"])
def test_a_damaged_step_is_set_aside(monkeypatch, damage):
    monkeypatch.setattr(remote_module, "LARGEST_COPY", 1000)  # so that some files pass through this process
    train(max_steps=3)
    step = f"{RUN}/step_00000003"
    [(name, data)] = [item for item in contents(step).items() if item[0].endswith("/model.safetensors")]
    if damage == "altered":
        fill(step, {name: data[:-1] + b"!"})
    else:
        remote_path(step).delete([name if damage == "missing" else "manifest.json"])
    damaged = contents(step)
    assert main(["inspect", RUN]) == 1
    with pytest.warns(UserWarning, match="An older one is used"):
        assert weight(RUN) == -3
    with pytest.warns(UserWarning, match="step 3 is damaged, and is now in s3://bucket/run/damaged_1"):
        assert train()[:2] == (2, -15)
    assert contents(f"{RUN}/damaged_1/step_00000003") == damaged


def test_an_outage_is_no_proof_of_damage(monkeypatch):
    train(max_steps=2)
    piece = RemoteFile.piece

    def fail(file, *span):
        if file.path.suffix == ".safetensors":
            raise ConnectionError("no answer")
        return piece(file, *span)

    monkeypatch.setattr(RemoteFile, "piece", fail)
    with pytest.raises(CheckpointError, match="no answer"):
        train()
    assert steps(RUN) == [1, 2]


def test_starting_over_once():
    first = train(max_steps=2)[2]
    with pytest.warns(UserWarning, match="now in s3://bucket/run/earlier_1"):
        start, _, second = train(max_steps=1, resume=False, resume_once=True)
    later, _, third = train(resume=False, resume_once=True)
    assert (start, later) == (0, 1) and first["run_id"] != second["run_id"] == third["run_id"]
    assert weight(f"{RUN}/earlier_1") == -3


def test_a_copy_is_a_branch_and_a_move_is_not():
    original = train(max_steps=2)[2]["run_id"]
    fill("s3://bucket/whole", contents(RUN))
    fill("s3://bucket/one/step_00000001", contents(f"{RUN}/step_00000001"))
    fill("s3://bucket/moved", contents(RUN))
    for url, first in (("s3://bucket/whole", 2), ("s3://bucket/one", 1)):
        start, result, started = train(url)
        assert (start, result, started["rewound_from"]) == (first, -15, original) and started["run_id"] != original
    remote_path(RUN).delete(contents(RUN))
    assert train("s3://bucket/moved")[2]["run_id"] == original


def test_a_run_goes_from_a_disk_to_a_store_and_back(monkeypatch):
    train("local", 1)
    fill(
        RUN, {str(path.relative_to("local")): path.read_bytes() for path in Path("local").rglob("*") if path.is_file()}
    )
    assert train(max_steps=3, keep_last=2)[:2] == (1, -7) and not leftovers(RUN)
    for name, data in contents(RUN).items():
        Path("back", name).parent.mkdir(parents=True, exist_ok=True)
        Path("back", name).write_bytes(data)
    monkeypatch.setattr(RemotePath, "request", None)  # a local run never contacts a store
    assert train("back", keep_last_models=2)[:2] == (3, -15) and weight("back", which=3) == -7
    assert sorted(path.name for path in Path("back").glob("step_*/*/*")) == ["model.safetensors"]
    assert "upload" not in json.loads(Path("back/step_00000004/manifest.json").read_text())


@settings(max_examples=20)
@given(st.lists(st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(0, 4), max_size=3)), min_size=1, max_size=5))
def test_files_are_written_and_read_as_safetensors_does(kinds):
    tensors = {f"é{index}": (9 * torch.rand(shape)).to(dtype) for index, (dtype, shape) in enumerate(kinds)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(remote_module, "PIECE", 24)
        patch.setattr(tensor_files, "PIECE", 24)
        entry = tensor_files.save_file(tensors, path := remote_path(f"{RUN}/ours.safetensors"), {})
        assert_same(load(path.read_bytes()), tensors)
        assert entry["bytes"] == len(path.read_bytes())
        path.write_bytes(save(tensors))
        stored = open_weights(path).stored
        assert_same({key: each.read() for key, each in stored.items()}, tensors)
        for key, tensor in tensors.items():
            box = [(size // 2, size) for size in tensor.shape]
            assert_same({key: stored[key].read(box)}, {key: tensor[tuple(slice(*span) for span in box)]})


def test_a_file_that_is_replaced_or_is_no_safetensors_is_an_error():
    path, data = remote_path(f"{RUN}/w.safetensors"), save({"w": torch.ones(1)})
    path.write_bytes(data)
    stored = open_weights(path).stored
    for bad in (b"", data[:-1], b"\xff" * 40, data.replace(b"[1]", b"[9]")):
        path.write_bytes(bad)
        with pytest.raises(CheckpointError, match="not a safetensors file"):
            weight(str(path))
    with pytest.raises(buckets.Changed):
        stored["w"].read()
    with pytest.raises(CheckpointError, match="does not exist"):
        weight(f"{RUN}/other")


def test_materialize_reads_a_run_and_indexed_shards():
    engine, trained = token_engine(Checkpoint(RUN))
    engine.run(data := [(torch.randn(2, 3, 4).double(), torch.zeros(2, 3).long())])
    assert main(["export", RUN, "out", "--max-shard-size", "100"]) == 0
    fill("s3://bucket/hub", {path.name: path.read_bytes() for path in Path("out").iterdir()})
    for url in (RUN, "s3://bucket/hub"):
        with torch.device("meta"):
            engine, model = token_engine(Materialize(weights=url), lr=0)
        engine.run(data)
        assert_same(model, trained)


@pytest.mark.parametrize("make", [Checkpoint, lambda url: Materialize(weights=url), weight])
def test_a_bad_url_is_refused_with_a_remedy(make):
    bad = {
        "s3://me:hunter2@bucket/run": "environment variables",
        "az://container/run?sig=hunter2": "environment variables",
        "s3://bucket/../run": "must have the form",
        "s3://bucket//run": "must have the form",
        "s3://": "must have the form",
        Path("gs://bucket/run"): "Pass the URL as a str",
        "https://me:hunter2@host/run": "begin with s3://",
        "file:///run": "Give a local path",
        "simplecache::s3://bucket": "begin with s3://",
    }
    for url, remedy in bad.items():
        with pytest.raises(ValueError, match=remedy) as caught:
            make(url)
        assert "hunter2" not in str(caught.value)
    assert not os.listdir() and Checkpoint("runs/12:30/run").directory == Path("runs/12:30/run")


def test_without_obstore_the_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "obstore", None)
    monkeypatch.setattr("camshaft.common.paths.library", buckets.library.__wrapped__)
    with pytest.raises(ImportError, match=r'pip install "\.\[obstore\]"'):
        Checkpoint(RUN)
    assert main(["inspect", RUN]) == 1 and "[obstore]" in capsys.readouterr().err


def test_state_of_unusual_types_comes_back():
    def holder(fill):
        module = nn.Module()
        for index, dtype in enumerate((torch.complex128, torch.complex64, torch.float8_e4m3fn, torch.bool)):
            for shape in ((), (0, 2), (3, 2)):
                module.register_buffer(f"b{index}_{len(shape)}_{sum(shape)}", torch.full(shape, fill).to(dtype))
        return module

    train(max_steps=1, extra={"odd": holder(1.0)})
    train(max_steps=1, extra={"odd": (resumed := holder(0.0))})
    for name, tensor in holder(1.0).named_buffers():
        own = resumed.get_buffer(name)
        assert own.dtype == tensor.dtype and own.tolist() == tensor.tolist()


def test_a_steps_file_that_is_not_there_points_to_the_step():
    train(max_steps=1)
    with pytest.raises(CheckpointError, match=f"does not exist. For the weights of that step, pass {RUN}/step_0+1.$"):
        weight(f"{RUN}/step_00000001/model.safetensors")
    assert weight(f"{RUN}/step_00000001") == -1


def test_only_an_adapter_is_uploaded_and_its_base_is_checked():
    test_frozen.train(test_frozen.adapted(), folder=RUN, stop=2)
    names = {key for name, data in contents(RUN).items() if name.endswith(".safetensors") for key in load(data)}
    assert "4.weight" in names and not [name for name in names if name.endswith(("0.weight", "1.weight"))]
    with pytest.raises(CheckpointError, match="frozen"):
        test_frozen.train(test_frozen.adapted(seed=1), folder=RUN)
    expected = test_frozen.train(test_frozen.adapted(), folder="local", save_frozen=True)
    assert_same(test_frozen.train(test_frozen.adapted(), folder=RUN), expected)
    load_model(model := test_frozen.adapted(), RUN, weights="raw")
    assert_same(dict(model.state_dict()), {key: expected[key] for key in model.state_dict()})
