"""Reading Hugging Face's folders, and exporting them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from camshaft import CheckpointError, load_model
from camshaft.cli import main
from camshaft.handlers import EMA, Checkpoint
from camshaft.storage.sources import open_weights
from camshaft.storage.weights import export
from tests.support import assert_same, batched, token_engine, token_model, token_samples

INDEX = Path("out/model.safetensors.index.json")
DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool]


@pytest.fixture
def scored():
    token_engine(Checkpoint("run"), EMA(0.5))[0].run(batched(token_samples(4), 2))
    load_model(model := token_model(), "run")
    assert main(["export", "run", "out", "--max-shard-size", "0.25KB"]) == 0
    return model


def test_shards_load_and_a_second_export_leaves_no_stale_file(scored):
    assert len(list(Path("out").iterdir())) == 4
    Path("out/config.json").write_text("{}")
    assert main(["export", "run", "out", "--max-shard-size", "1GiB"]) == 0
    names = {path.name for path in Path("out").iterdir()}
    assert names == {"config.json", INDEX.name, "model-00001-of-00001.safetensors"}
    load_model(model := token_model(seed=1), "out")
    assert_same(model, scored)


@settings(max_examples=20)
@given(
    st.lists(st.tuples(st.sampled_from(DTYPES), st.lists(st.integers(0, 3), max_size=3)), min_size=1, max_size=6),
    st.integers(1, 100),
)
def test_any_tensors_come_back_from_safetensors_own_reader(kinds, size):
    tensors = {f"é{index}": (9 * torch.rand(shape)).to(dtype) for index, (dtype, shape) in enumerate(kinds)}
    save_file(tensors, "given.safetensors")
    export(Path("given.safetensors"), Path("one.safetensors"))
    assert_same(load_file("one.safetensors"), tensors)
    export(Path("given.safetensors"), Path("out"), max_shard_size=size)
    files, index = {path.name: load_file(path) for path in Path("out").glob("model-*")}, json.loads(INDEX.read_text())
    assert_same({key: files[name][key] for key, name in index["weight_map"].items()}, tensors)
    assert all(len(each) == 1 or sum(t.nbytes for t in each.values()) <= size for each in files.values())
    assert index["metadata"]["total_size"] == sum(t.nbytes for each in files.values() for t in each.values())


def test_a_checkpoint_that_is_pruned_meanwhile_is_still_read(scored):
    stored = open_weights(Path("run"), streaming=True).stored
    shutil.rmtree("run")
    assert_same({key: each.read() for key, each in stored.items()}, scored)


def test_a_failed_export_leaves_the_earlier_one(scored, monkeypatch):
    def full_disk(path):
        if "00002" in path.name:
            raise OSError("No space left on device")

    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    monkeypatch.setattr("camshaft.storage.exporting.sync", full_disk)
    with pytest.raises(CheckpointError, match="No space"):
        export(Path("run"), Path("out"), weights="raw", max_shard_size=250)
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ("[", "not an index of weights"),
        ('{"weight_map": {"0.weight": "../run/model.safetensors"}}', "not a safetensors file in its folder"),
        ('{"weight_map": {"0.weight": "gone.safetensors"}}', "which is missing"),
        ('{"weight_map": {"other": "model-00001-of-00003.safetensors"}}', "which lacks it"),
    ],
)
def test_a_bad_index_is_refused(scored, index, message):
    INDEX.write_text(index)
    with pytest.raises(CheckpointError, match=message):
        load_model(scored, "out")


def test_slips_are_refused(scored, capsys):
    with pytest.raises(CheckpointError, match="nothing to choose"):
        load_model(scored, "out", which="best")
    INDEX.unlink()
    Path("out/config.json").write_text("{}")
    Path("out/pytorch_model.bin").touch()
    with pytest.raises(CheckpointError, match="only pickled"):
        load_model(scored, "out")
    export(Path("run"), Path("out/model.safetensors"))
    assert not any(load_model(scored, "out"))
    for target, size, message in (
        ("out", "1GB", "instead of the shards"),
        ("new.safetensors", "1GB", "names a file"),
        ("run/step_00000002", "1GB", "part of a checkpoint"),
        ("new", "5 apples", "such as 5GB"),
        ("new", "0", "such as 5GB"),
    ):
        assert main(["export", "run", target, "--max-shard-size", size]) == 1
        assert message in capsys.readouterr().err
