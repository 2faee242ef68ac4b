"""Jobs that get stuck or write slowly: `python -m tests.handlers.stuck_jobs FOLDER JOB...`.

Each job is forked, so that torch is imported once, and gets a process group and a folder of its own.
A job tells the test how far it has come by making files.
"""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from camshaft import Events, Every
from camshaft.handlers import Checkpoint, GracefulStop, GradientSync
from camshaft.storage import choosing, writer
from tests.support import gradients, weight_engine

BATCHES = [gradients(1)] * 4


def tell(name, text=""):
    draft = Path(f"{name}.{os.getpid()}")
    draft.write_text(str(text))
    draft.rename(name)


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.02)


def deadlock(library=ctypes.CDLL):
    """Stay in a C call that no signal interrupts. With PyDLL, the call keeps Python's lock."""
    lock, mutex = library(None).pthread_mutex_lock, ctypes.create_string_buffer(128)
    lock(mutex)
    tell("stuck", os.getpid())
    lock(mutex)


def before(module, name, action):
    original = getattr(module, name)
    setattr(module, name, lambda *args: (action(), original(*args))[1])


def hold_the_write():
    before(writer, "save_file", lambda: (tell("writing"), wait_for("release")))


class StuckData(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return deadlock(ctypes.PyDLL) if index else (1.0, 1.0)


def holding_pythons_lock():
    engine, _ = weight_engine(GracefulStop())
    engine.add_event_handler(Events.FORWARD_STARTED, lambda: deadlock(ctypes.PyDLL))
    engine.run(BATCHES)


def stuck_worker():
    weight_engine(GracefulStop())[0].run(DataLoader(StuckData(), num_workers=1))


def error_beside_a_stuck_worker():
    engine, _ = weight_engine(GracefulStop())

    @engine.on(Events.FORWARD_STARTED)
    def fail():
        global batches  # so that the iterator is alive at the exit
        batches = iter(DataLoader(StuckData(), num_workers=1))
        wait_for("stuck")
        sys.exit(7)

    engine.run(BATCHES)


def killed_beside_a_stuck_worker():
    stuck_worker()


def waiting_for_the_last_write():
    hold_the_write()
    weight_engine(GracefulStop(), Checkpoint("run"))[0].run(BATCHES)


def failed_and_waiting_for_a_write():
    hold_the_write()
    engine, _ = weight_engine(GracefulStop(), Checkpoint("run"))
    engine.add_event_handler(Events.FORWARD_STARTED(once=5), lambda: 1 / 0)
    engine.run(BATCHES, max_epochs=2)


def copied_signal():
    os.environ["TORCHELASTIC_RUN_ID"] = "test"
    engine, _ = weight_engine(GracefulStop(), Checkpoint("run"))

    @engine.on(Events.FORWARD_STARTED(once=2))
    def send():
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)
        time.sleep(0.5)

    engine.run(BATCHES)


def ranks_with_a_stuck_peer(rank):
    if rank == 0:
        hold_the_write()
    engine, _ = weight_engine(GradientSync(), GracefulStop(), Checkpoint("run", Every(steps=2)))
    engine.add_event_handler(Events.FORWARD_STARTED(once=3), lambda: deadlock() if rank else tell("waiting"))
    engine.run(BATCHES)


def ranks_with_a_slow_disk(rank):
    """One write, and then one check of the files at a resume, each outlast the timeout."""
    weight_engine(GradientSync())[0].run(BATCHES)  # the ranks meet under the usual timeout
    for module, name in ((writer, "save_file"), (choosing, "verify")):
        delays = [] if rank else [4.5]
        before(module, name, lambda delays=delays: time.sleep(delays.pop() if delays else 0))
    for _ in range(2):
        engine, _ = weight_engine(GradientSync(timeout=3), Checkpoint("run"))
        assert engine.run(BATCHES).step == 4
    assert engine.state.resumed


def main(top, *jobs):
    from tests.distributed.harness import free_port

    torch.optim.SGD([torch.zeros(1)])  # its first use imports much
    children = {}
    for job in jobs:
        folder, port = Path(top, job), free_port()
        folder.mkdir()
        for rank in range(2 if job.startswith("ranks") else 1):
            if child := os.fork():
                children[child] = folder / f"status{rank}"
                continue
            os.setsid()
            os.chdir(folder)
            os.dup2(os.open(f"errors{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
            tell(f"pid{rank}", os.getpid())
            if not job.startswith("ranks"):
                return globals()[job]()
            os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            return globals()[job](rank)
    while children:
        child, status = os.wait()
        tell(children.pop(child), os.waitstatus_to_exitcode(status))
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
