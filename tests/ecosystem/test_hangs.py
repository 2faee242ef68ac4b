"""Real hangs on real ranks. The jobs spend their time waiting, so they all run at once."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest
from safetensors.torch import load_file

from tests.distributed.harness import ROOT, environment, torchrun
from tests.ecosystem.hanging_jobs import JOBS, SECONDS
from tests.handlers.test_stuck_jobs import eventually, has_ended, read, send, status
from tests.support import assert_same

ABORTED = 124
IN_THE_TRAP = "in Trap.spring, a listener of FORWARD_STARTED"


def incidents(job, rank=0):
    file = job / f"incidents{rank}"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def printed(job, words, rank=0):
    eventually(lambda: words in read(job / f"errors{rank}"))
    return read(job / f"errors{rank}")


def aborted(job, culprit, *words, speaker=0):
    """The job has exited, after one message on standard error and on the bus."""
    assert status(job, speaker) == ABORTED, read(job / f"errors{speaker}")
    (hang,) = incidents(job, speaker)
    assert (hang["kind"], hang["rank"]) == ("hang", culprit) and hang["seconds"] > SECONDS / 2, hang
    assert all(each in hang["text"] for each in words), hang["text"]
    assert read(job / f"errors{speaker}").count(hang["text"]) == 1
    return hang["text"]


def stuck_handler(job):
    aborted(job, 1, f"wait for rank 1. Rank 1 is {IN_THE_TRAP}, at step 2.", "in deadlock", "Ranks 0 and 2 are")
    assert status(job, 1) == ABORTED and status(job, 2) != 0
    assert "no progress" not in read(job / "errors1") + read(job / "errors2")
    assert not list(job.glob("camshaft-stacks-*"))


def stuck_dataset_plain(job):
    aborted(job, 1, "Rank 1 is reading a batch, after GET_BATCH_STARTED, at step 2.", "in read_from_a_dead_disk")


def stuck_dataset_workers(job):
    text, worker = aborted(job, 1, "Rank 1 is reading a batch"), read(job / "stuck")
    stack = text.split(f"Rank 1's worker (process {worker})")[1].split("Rank 1's")[0]
    assert "in read_from_a_dead_disk" in stack and "in stuck_dataset" not in stack
    assert status(job, 1) == ABORTED
    eventually(lambda: has_ended(worker))


def stuck_spawned_worker(job):
    assert f"Its worker (process {read(job / 'stuck')})" in printed(job, "in read_from_a_dead_disk")


def silent_stopped(job):
    aborted(job, 1, "wait for rank 1, which is silent")
    assert "Its latest event is FORWARD_STARTED." in printed(job, "Rank 1 was stopped by a signal", 1)


def silent_locked(job):
    aborted(job, 1, "wait for rank 1, which is silent")
    locked_alone(job, 1)


def locked_alone(job, rank=0):
    assert status(job, rank) == -signal.SIGKILL
    errors = read(job / f"errors{rank}")
    assert "holds Python's lock. Its latest event is FORWARD_STARTED." in errors and "in spring" in errors


def locked_for_a_while(job):
    printed(job, "in wait_within_c")
    (job / "release").touch()
    assert status(job) == 0
    hang, end = incidents(job)
    assert "in wait_within_c" in hang["text"] and end["kind"] == "hang_ended"


def frozen_host_of_the_store(job):
    aborted(job, 0, "wait for rank 0, which is silent: it hosts the ranks' store", speaker=1)


def frozen_first_rank(job):
    printed(job, "wait for rank 0, which is silent: frozen", 1)
    send(job, signal.SIGCONT)
    assert [status(job, rank) for rank in (0, 1)] == [0, 0]
    assert [(each["kind"], each.get("rank")) for each in incidents(job)] == [("hang", 0), ("hang_ended", None)]
    assert "has ended by itself" in read(job / "errors1")


def blocked_in_the_store(job):
    aborted(job, 1, f"Rank 1 is {IN_THE_TRAP}")


def stuck_beside_a_save(job):
    aborted(job, 1, "Rank 1 is in Checkpoint.start_writing, a listener of")


def no_alarm(job):
    for rank in range(JOBS[job.name][1]):
        assert status(job, rank) == 0 and not incidents(job, rank), read(job / f"errors{rank}")
        assert "Python's lock" not in read(job / f"errors{rank}")


def suspended(job):
    read(job / "stuck")
    for rank in (0, 1):
        send(job, signal.SIGSTOP, rank=rank)
    time.sleep(4 * SECONDS)
    (job / "release").touch()
    for rank in (1, 0):
        send(job, signal.SIGCONT, rank=rank)
        time.sleep(SECONDS / 5)
    no_alarm(job)


def straggler(job):
    no_alarm(job)
    reports = sorted(json.loads(read(job / "slowest0")), key=lambda report: report[1])
    rank, seconds = reports[len(reports) // 2]
    assert rank == 2 and 0.25 < seconds < 1, reports


def timeout(job, words="Rank 1 did not arrive.", ranks=(0, 2)):
    for rank in ranks:
        assert status(job, rank) != 0 and words in read(job / f"errors{rank}"), read(job / f"errors{rank}")


CHECKS = {
    "timeout_on_the_host": partial(timeout, words="RuntimeError: Rank 2 did not arrive.", ranks=(0, 1)),
    "timeout_of_the_stores_host": partial(timeout, words="Rank 0 has ended or is frozen", ranks=[1]),
}
for name in JOBS.keys() - CHECKS.keys():
    CHECKS[name] = no_alarm if name.startswith("slow_") else globals().get(name) or globals()[name.rpartition("_")[0]]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, request):
    top = tmp_path_factory.mktemp("hangs")
    items = [item for item in request.session.items if item.path == request.path and hasattr(item, "callspec")]
    names = [item.callspec.params["job"] for item in items]
    command = [sys.executable, "-m", "tests.ecosystem.hanging_jobs", top, *names]
    with subprocess.Popen(command, cwd=ROOT, env=environment()):
        try:
            with ThreadPoolExecutor(len(names)) as pool:
                return {name: pool.submit(CHECKS[name], top / name) for name in names}
        finally:
            for file in top.glob("*/pid?"):
                if not file.with_name(f"status{file.name[-1]}").exists():
                    with suppress(ProcessLookupError):
                        os.killpg(int(file.read_text()), signal.SIGKILL)


@pytest.mark.parametrize("job", JOBS)
def test_the_job_says_what_it_should(outcomes, job):
    outcomes[job].result()


def test_after_an_abort_torchrun_resumes_to_the_same_bits():
    result = torchrun("--max-restarts=1", "-m", "tests.ecosystem.stuck_samples")
    assert result.returncode == 0 and "Rank 1 is reading a batch" in result.stdout, result.stdout
    assert "restarted/step_00000002" in result.stdout and result.stdout.count("no progress") == 1
    assert_same(load_file("restarted.safetensors"), load_file("uninterrupted.safetensors"))
