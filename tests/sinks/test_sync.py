import json
import math
import shutil
from pathlib import Path

import pytest

from camshaft.sinks.mlflow_sync import sync
from tests.sinks.server import artifact, find_run, history, recorded_steps

pytestmark = pytest.mark.usefixtures("inline_sender")

# Written by the first release. Never regenerate it: users' disks hold spools like it.
VERSION_1 = Path(__file__).parents[1] / "formats" / "spool_v1"
RUN_ID = "0123456789abcdef0123456789abcdef"


@pytest.fixture
def spool():
    return Path(shutil.copytree(VERSION_1, "spool"))


def edit_first_segment(spool, change):
    segment = min(spool.glob("*/*.spool"))
    segment.write_bytes(b"".join(change(segment.read_bytes().splitlines(keepends=True))))


def test_a_version_1_spool_stays_readable(spool, uri, client):
    assert sync(spool, uri) == 0
    run = find_run(client, RUN_ID)
    assert client.get_experiment(run.info.experiment_id).name == "formats"
    assert (run.info.run_name, run.info.status) == ("version 1", "FINISHED")
    assert (run.info.start_time, run.info.end_time) == (1_700_000_000_000, 1_700_000_109_000)
    assert history(client, run, "train/loss") == [(n, 1 / n) for n in range(1, 9)]
    assert math.isnan(run.data.metrics["valid/loss"])
    assert run.data.params == {"lr": "0.1", "lr.from_step_4": "0.05"}
    assert run.data.tags["team"] == "formats"
    assert artifact(client, run, "text/sample/step_00000008.txt") == b"hello"
    assert sync(spool, uri) == 0
    assert not list(spool.iterdir())


def test_sending_a_copy_again_adds_nothing(spool, uri, client):
    assert sync(spool, uri) == sync(Path(shutil.copytree(VERSION_1, "again")) / RUN_ID, uri) == 0
    assert recorded_steps(client, RUN_ID) == list(range(1, 9))
    assert len(find_run(client, RUN_ID).data.params) == 2


def test_a_cursor_counts_only_for_its_own_store(spool, uri, client):
    first = min(spool.glob("*/*.spool"))
    cursor = {"store": uri, "offset": first.stat().st_size, "serial": 1, "names": [], "done": True}
    first.with_suffix(".sent").write_text(json.dumps(cursor))
    shutil.copytree(spool, "again")
    assert sync(spool, uri) == 0
    assert recorded_steps(client, RUN_ID) == [5, 6, 7, 8]
    assert sync(Path("again"), uri.replace("/store.db", "/./store.db")) == 0
    assert recorded_steps(client, RUN_ID) == list(range(1, 9))


def test_damaged_lines_are_skipped_and_counted(spool, uri, client, capsys):
    escape = json.dumps({"kind": "file", "path": "../../../out.txt", "data": ""}).encode()
    edit_first_segment(spool, lambda lines: [*lines[:5], b"\0\0\0\n{]\n", escape + b"\n", *lines[5:]])
    assert sync(spool, uri) == 0
    assert recorded_steps(client, RUN_ID) == list(range(1, 9))
    assert "Skipped 3 damaged lines" in capsys.readouterr().out
    assert not Path("out.txt").exists()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"version": 1', b'"version": 2', "Upgrade camshaft"),
        (b'"run_id": "', b'"run_id": "\' or ', "is damaged"),
        (b"{", b"", "is damaged"),
        (b"", b"", "Give --tracking-uri"),
    ],
)
def test_a_spool_that_cannot_be_sent_is_kept(spool, old, new, cause, capsys):
    edit_first_segment(spool, lambda lines: [lines[0].replace(old, new), *lines[1:]])
    assert sync(spool) == 1
    assert cause in capsys.readouterr().err
    assert len(list(spool.glob("*/*.spool"))) == 2


def test_a_missing_spool_is_an_error(capsys):
    assert sync(Path("nowhere")) == 1
    assert "There is no spool" in capsys.readouterr().err
