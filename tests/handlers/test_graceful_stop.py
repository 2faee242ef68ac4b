import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from camshaft import CheckpointError, Events
from camshaft.handlers import Accumulate, Checkpoint, EventBus, GracefulStop
from tests.storage import recipe
from tests.support import Recorder, assert_same, gradients, weight_engine

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("number", "raised", "arguments"),
    [
        (signal.SIGTERM, SystemExit, (143,)),
        (signal.SIGUSR1, SystemExit, (128 + signal.SIGUSR1,)),
        (signal.SIGINT, KeyboardInterrupt, ()),
    ],
)
def test_a_signal_finishes_the_window_saves_flushes_and_exits(number, raised, arguments):
    sink, before = Recorder(), signal.getsignal(number)
    engine, _ = weight_engine(GracefulStop(), Accumulate(2), Checkpoint("run"), EventBus(sink))
    engine.add_event_handler(Events.FORWARD_STARTED(once=3), lambda: signal.raise_signal(number))
    with pytest.raises(raised) as caught:
        engine.run([gradients(1)] * 9)
    assert caught.value.args == arguments
    assert [(message.topic, message.step) for message in sink.messages[-2:]] == [("checkpoint", 2), ("run_ended", 2)]
    assert signal.getsignal(number) is before


def test_a_second_ctrl_c_stops_at_once():
    engine, _ = weight_engine(GracefulStop(), Checkpoint("run"))
    engine.add_event_handler(Events.FORWARD_STARTED, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        engine.run([gradients(1)] * 9)
    assert engine.state.step == 0 and not list(Path("run").glob("step_*"))


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, -2), (signal.SIGKILL, -9)])
def test_a_signal_to_a_real_job_and_its_loader_workers(number, status):
    command = [sys.executable, "-m", "tests.storage.recipe", Path("run").absolute(), "3", "2", "2"]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as job:
        assert [job.stdout.readline() for _ in range(2)] == ["started\n", "holding\n"]
        with pytest.raises(CheckpointError, match="Another run"):
            recipe.job("run", 3)
        os.killpg(job.pid, number)
        job.communicate("\n" * 9, timeout=60)
    assert job.returncode == status
    assert Path("run/step_00000002").exists() == (number != signal.SIGKILL)
    for folder in ("run", "straight"):
        recipe.job(folder, 3, 2)
    assert_same(load_file("run/result.safetensors"), load_file("straight/result.safetensors"))


def test_persistent_workers_from_before_the_run_survive_too():
    loader = DataLoader([(1.0, 1.0)] * 9, num_workers=1, persistent_workers=True, prefetch_factor=1)
    next(iter(loader))
    engine, _ = weight_engine(GracefulStop())
    engine.add_event_handler(
        Events.ITERATION_STARTED, lambda: os.kill(loader._iterator._workers[0].pid, signal.SIGUSR1)
    )
    assert engine.run(loader).step == 9
    loader._iterator = None
