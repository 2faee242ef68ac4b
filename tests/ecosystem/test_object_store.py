"""Checkpoints in a real MinIO on loopback, with kills during uploads and with the server stopped."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient
from safetensors.torch import load_file

from camshaft import CheckpointError, Events, Loader, load_model
from camshaft.cli import main
from camshaft.common import buckets
from camshaft.common import remote_path as remote_module
from camshaft.common.paths import remote_path
from camshaft.handlers import Checkpoint, EventBus
from camshaft.sinks import JsonlSink, MLflowSink
from camshaft.storage import lease
from tests.distributed.harness import environment, free_port, torchrun
from tests.ecosystem import store_jobs as jobs
from tests.storage import recipe, stores
from tests.storage.stores import DATA, EVERY_STEP, contents, leftovers, steps, train, weight
from tests.support import Recorder, assert_same, weight_engine

pytestmark = pytest.mark.skipif(stores.MINIO is None, reason="needs minio, as from conda-forge's minio-server")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    minio = stores.Minio(tmp_path_factory.mktemp("minio"))
    minio.start()
    yield minio
    minio.stop()


@pytest.fixture(autouse=True)
def url(server, monkeypatch, tmp_path):
    stores.use_endpoint(monkeypatch, server.port)
    monkeypatch.setattr(lease, "SECONDS", jobs.LEASE_SECONDS)
    if server.process.poll() is not None:
        server.start()
    return f"s3://bucket/{tmp_path.name}/a run"


def start(*arguments):
    command = [sys.executable, "-m", jobs.__name__, *map(str, arguments)]
    return subprocess.Popen(command, env=environment(), text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def test_a_run_with_forked_workers_resumes_bit_for_bit(url):
    engine, expected, _ = recipe.build("local")
    engine.run(recipe.data(workers=1), max_epochs=2)
    for stop in (2, 99):
        engine, result, _ = recipe.build(url, keep_last=1, keep_last_models=2)
        engine.add_event_handler(Events.OPTIMIZER_STEPPED(once=stop), engine.request_stop)
        state = engine.run(recipe.data(workers=1), max_epochs=2)
    assert state.resumed and len(steps(url)) == 2 and not leftovers(url) and main(["inspect", url]) == 0
    assert_same(result(), expected())


def test_from_one_process_to_two_ranks_with_no_shared_disk_and_back_after_a_kill(url, monkeypatch):
    jobs.build(Checkpoint(url))[0].run(Loader(jobs.SAMPLES, 4), max_steps=1)
    monkeypatch.setenv("CLOSED_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    for rank in "01":
        os.mkdir(rank)
    job = torchrun("-m", jobs.__name__, "on_ranks", url)
    assert "dying" in job.stdout and job.returncode != 0, job.stdout
    assert steps(url) == [1, 3, 4] and not os.listdir("0") and not os.listdir("1")
    assert main(["export", url, "model.safetensors"]) == 0
    assert_same(load_file("model.safetensors"), jobs.in_plain_torch(4), 1e-10)
    engine, model = jobs.build(Checkpoint(url))
    with pytest.warns(UserWarning, match="another layout|program differs"):
        assert engine.run(Loader(jobs.SAMPLES, 4), max_steps=6).resumed
    assert_same(model, jobs.in_plain_torch(6), 1e-10)
    assert not leftovers(url)


@pytest.mark.filterwarnings("error::UserWarning:camshaft")
def test_a_job_that_freezes_between_two_parts_changes_nothing_and_one_that_is_killed_there_is_resumed(url):
    with start("frozen_and_then_killed", url, killed := url + "2") as job:
        try:
            assert os.WIFSTOPPED(os.waitpid(job.pid, os.WUNTRACED)[1]), job.stdout.read()
            assert jobs.train_large(url, max_steps=2) == (1, [-2])
            before = contents(url)
        finally:
            job.send_signal(signal.SIGCONT)
        output = job.stdout.read()
    assert job.returncode == -signal.SIGKILL and contents(url) == before, output
    assert steps(killed) == [1] and b"holder" in remote_path(f"{killed}/.camshaft.lock").read_bytes()
    assert jobs.train_large(killed) == (1, [-3]) and steps(killed) == [3] and not leftovers(killed)


def test_a_second_run_is_refused_while_the_first_lives(url, monkeypatch):
    monkeypatch.setattr(lease, "SECONDS", 30)
    monkeypatch.setattr(lease, "_RENEWALS", 60)
    engine, _ = weight_engine(Checkpoint(url, EVERY_STEP), EventBus(Recorder()))

    @engine.on(Events.STEP_STARTED(once=2))
    def start_another():
        with pytest.raises(CheckpointError, match="Another run is using"):
            train(url)

    assert engine.run(DATA).step == train(url)[0] == 4


@pytest.mark.parametrize("earlier", [None, b"{}"], ids=["new", "freed"])
def test_one_of_eight_runs_that_start_at_once_gets_the_lease(url, monkeypatch, earlier):
    path, write, together = remote_path(f"{url}/.camshaft.lock"), lease.Lease._write, threading.Barrier(8)  # noqa: SLF001
    if earlier:
        path.write_bytes(earlier)
    monkeypatch.setattr(lease.Lease, "_write", lambda self: (together.wait(60), write(self))[1])
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda _: lease.Lease(path).take(), range(8))) == 1


def test_a_short_outage_is_waited_out_while_training_goes_on(url, server, monkeypatch):
    """The server is killed between two parts of an upload, and comes back only after the next step has begun."""
    monkeypatch.setattr(buckets, "OUTAGE_SECONDS", 60)
    stopped = threading.Event()
    jobs.between_two_parts(monkeypatch, 1, lambda: (server.stop(), stopped.set()))

    def bring_it_back(engine):
        engine.add_event_handler(Events.STEP_STARTED(once=2), lambda: stopped.wait(60) and server.start())

    assert jobs.train_large(url, max_steps=2, prepare=bring_it_back) == (0, [-2]) and stopped.is_set()
    assert steps(url) == [2] and not leftovers(url) and main(["inspect", url]) == 0


def test_a_long_outage_fails_as_a_full_disk_does_and_the_run_resumes(url, server, monkeypatch):
    engine, _ = weight_engine(Checkpoint(url, EVERY_STEP), EventBus(Recorder()))
    engine.add_event_handler(Events.CHECKPOINT_SAVED, lambda: server.stop())
    with monkeypatch.context() as patch:
        patch.setattr(buckets, "OUTAGE_SECONDS", 1)
        with pytest.raises(CheckpointError, match=r"Step 2 could not be saved.*failed for over 1 seconds.*are whole"):
            engine.run(DATA)
        with pytest.raises(CheckpointError, match="cannot be used for checkpoints"):
            train(url)
    server.start()
    assert train(url)[:2] == (1, -15)


@pytest.mark.parametrize("largest_copy", [2**29, 0], ids=["by the server", "through the process"])
def test_a_large_step_is_set_aside(url, monkeypatch, largest_copy):
    jobs.train_large(url, max_steps=1)
    monkeypatch.setattr(remote_module, "LARGEST_COPY", largest_copy)
    with pytest.warns(UserWarning, match="are not resumed"):
        assert train(url, 1, resume=False)[:2] == (0, -1)
    load_model(model := torch.nn.Linear(jobs.LARGE, 1, bias=False), f"{url}/earlier_1")
    assert model.weight.unique().tolist() == [-1] and weight(url) == -1


def test_a_copy_that_fails_half_way_loses_nothing(url, monkeypatch):
    jobs.train_large(url, max_steps=1)
    monkeypatch.setattr(remote_module, "LARGEST_COPY", 0)
    piece = remote_module.RemoteFile.piece

    def fail(file, start, length):
        if start:
            raise OSError("no answer")
        return piece(file, start, length)

    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match=r"all be moved.*no answer"):
        patch.setattr(remote_module.RemoteFile, "piece", fail)
        train(url, 1, resume=False)
    assert main(["inspect", url]) == 0 and not steps(f"{url}/earlier_1")


def test_an_uploads_memory_and_a_dataset_that_uses_obstore():
    with start("in_a_fresh_process") as job:
        output = job.stdout.read()
    assert job.returncode == 0, output


def test_a_fork_that_reads_a_checkpoint_gets_an_error_and_does_not_hang(url):
    train(url, 1)
    with pytest.raises(OSError, match="cannot be used in a fork"):
        next(iter(torch.utils.data.DataLoader([url], num_workers=1, collate_fn=lambda urls: weight(*urls), timeout=60)))


@pytest.mark.parametrize(
    ("variable", "bucket", "cause"),
    [
        ("AWS_SECRET_ACCESS_KEY", "bucket", "SignatureDoesNotMatch"),
        ("AWS_ACCESS_KEY_ID", "bucket", "InvalidAccessKeyId"),
        ("AWS_ALLOW_HTTP", "bucket", "needs AWS_ALLOW_HTTP=true"),
        ("UNUSED", "another", "NoSuchBucket"),
    ],
)
def test_a_wrong_setting_is_named_before_the_first_step(monkeypatch, variable, bucket, cause):
    monkeypatch.setenv(variable, "false")
    engine, _ = weight_engine(Checkpoint(f"s3://{bucket}/run"))
    with pytest.raises(CheckpointError, match=cause):
        engine.run(DATA)
    assert engine.state.step == 0


def test_mlflow_gets_the_model_and_no_file_has_the_keys(url, capfd):
    sink = MLflowSink(log_model="last", system_metrics=False)
    engine, model = weight_engine(Checkpoint(url), EventBus(sink, JsonlSink("metrics.jsonl")))
    engine.run(DATA)
    written = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    assert main(["sync"]) == 0  # on a slow machine, the run's end does not wait for all of it
    client = MlflowClient(f"sqlite:///{Path('mlflow.db').absolute()}")
    [run], [logged] = client.search_runs(["0"]), client.search_logged_models(["0"])
    assert run.data.tags["camshaft.checkpoint.last"] == f"{url}/step_00000004" and logged.tags["camshaft.step"] == "4"
    assert_same(load_file(client.download_artifacts(run.info.run_id, "model/model.safetensors", ".")), model)
    written += [*contents(url).values(), "".join(capfd.readouterr()).encode()]
    assert not any(key.encode() in data for data in written for key in (stores.KEY_ID, stores.SECRET))
