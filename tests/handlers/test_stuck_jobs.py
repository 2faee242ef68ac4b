"""Real signals to processes that are stuck. The jobs spend their time waiting, so they all run at once."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from safetensors.torch import load_file

from camshaft.handlers.graceful_stop.relay import COPY_SECONDS
from tests.distributed.harness import ROOT, environment


def eventually(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, "it hangs"
        time.sleep(0.02)


def read(path):
    eventually(path.exists)
    return path.read_text()


def send(job, *numbers, rank=0):
    for index, number in enumerate(numbers):
        time.sleep(2 * COPY_SECONDS if index else 0)
        os.killpg(int(read(job / f"pid{rank}")), number)


def status(job, rank=0):
    return int(read(job / f"status{rank}"))


def saved_weight(job, step):
    return load_file(job / f"run/step_{step:08d}/model.safetensors")["w"].item()


def has_ended(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return state.strip()[:1] in ("", "Z")


def holding_pythons_lock(job):
    read(job / "stuck")
    time.sleep(0.5)
    send(job, signal.SIGTERM, signal.SIGTERM)
    assert status(job) == -signal.SIGKILL
    assert "holds Python's lock" in read(job / "errors0")


def stuck_worker(job):
    worker = read(job / "stuck")
    send(job, signal.SIGTERM, signal.SIGTERM)
    assert status(job) == 143 and has_ended(worker)


def error_beside_a_stuck_worker(job):
    assert status(job) == 7 and has_ended(read(job / "stuck"))
    assert read(job / "errors0") == ""


def killed_beside_a_stuck_worker(job):
    worker = read(job / "stuck")
    os.kill(int(read(job / "pid0")), signal.SIGKILL)
    eventually(lambda: has_ended(worker) or sys.platform != "linux")


def waiting_for_the_last_write(job):
    read(job / "writing")
    send(job, signal.SIGINT, signal.SIGINT, signal.SIGINT)
    time.sleep(2)
    (job / "release").touch()
    assert status(job) == -signal.SIGINT and saved_weight(job, 4) == -4


def failed_and_waiting_for_a_write(job):
    read(job / "writing")
    time.sleep(1)
    waiting_for_the_last_write(job)


def copied_signal(job):
    assert status(job) == -signal.SIGINT and saved_weight(job, 2) == -2


def ranks_with_a_stuck_peer(job):
    for sign in ("stuck", "waiting", "writing"):
        read(job / sign)
    time.sleep(0.5)
    send(job, signal.SIGINT, signal.SIGINT)
    time.sleep(3)
    (job / "release").touch()
    assert status(job) in (130, -signal.SIGINT) and saved_weight(job, 2) == -2
    assert "SIGINT was received, so the run stops" in read(job / "errors0")


def ranks_with_a_slow_disk(job):
    assert [status(job, rank) for rank in (0, 1)] == [0, 0], read(job / "errors1")
    assert saved_weight(job, 4) == -4


CHECKS = {
    check.__name__: check
    for check in (
        holding_pythons_lock,
        stuck_worker,
        error_beside_a_stuck_worker,
        killed_beside_a_stuck_worker,
        waiting_for_the_last_write,
        failed_and_waiting_for_a_write,
        copied_signal,
        ranks_with_a_stuck_peer,
        ranks_with_a_slow_disk,
    )
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    top = tmp_path_factory.mktemp("stuck")
    command = [sys.executable, "-m", "tests.handlers.stuck_jobs", top, *CHECKS]
    with subprocess.Popen(command, cwd=ROOT, env=environment()):
        try:
            with ThreadPoolExecutor(len(CHECKS)) as pool:
                return {name: pool.submit(check, top / name) for name, check in CHECKS.items()}
        finally:
            for file in top.glob("*/pid?"):
                if not file.with_name(f"status{file.name[-1]}").exists():
                    with suppress(ProcessLookupError):
                        os.killpg(int(file.read_text()), signal.SIGKILL)


@pytest.mark.parametrize("name", CHECKS)
def test_the_job_ends_as_it_should(outcomes, name):
    outcomes[name].result()
