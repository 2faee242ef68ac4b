"""Which signals GracefulStop takes, and what it leaves to others."""

import asyncio
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from camshaft import Events
from camshaft.handlers import Checkpoint, GracefulStop
from camshaft.handlers.graceful_stop import workers
from tests.support import gradients, weight_engine

BATCHES = [gradients(1)] * 4


@pytest.mark.parametrize("signals", [[signal.SIGUSR2], "SIGUSR2", int(signal.SIGUSR2), ("SIGUSR2", signal.SIGUSR2)])
def test_chosen_signals_replace_the_default_ones(signals):
    before = signal.getsignal(signal.SIGTERM)
    engine, _ = weight_engine(GracefulStop(signals=signals), Checkpoint("run"))

    @engine.on(Events.FORWARD_STARTED(once=2))
    def send():
        assert signal.getsignal(signal.SIGTERM) is before
        signal.raise_signal(signal.SIGUSR2)

    with pytest.raises(SystemExit) as caught:
        engine.run(BATCHES)
    assert caught.value.code == 128 + signal.SIGUSR2 and Path("run/step_00000002").exists()


@pytest.mark.parametrize("signals", [[], None, "USR2", [0], [True], [15.0], [999], ["SIGKILL"], [signal.SIGCHLD]])
def test_signals_that_cannot_work_are_refused_at_once(signals):
    with pytest.raises(ValueError, match=r"^signals "):
        GracefulStop(signals=signals)


def test_a_repeated_sigterm_still_saves(capfd):
    engine, _ = weight_engine(GracefulStop(), Checkpoint("run"))
    engine.add_event_handler(Events.FORWARD_STARTED, lambda: [signal.raise_signal(signal.SIGTERM) for _ in range(2)])
    with pytest.raises(SystemExit):
        engine.run(BATCHES)
    assert Path("run/step_00000001").exists()
    assert capfd.readouterr().err.count("SIGTERM was received") == 1


def test_off_the_main_thread_the_remedy_works():
    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(RuntimeError, match=r"main thread.*request_stop"):
            pool.submit(weight_engine(GracefulStop())[0].run, BATCHES).result()
        engine, _ = weight_engine(Checkpoint("run"))
        before = signal.signal(signal.SIGUSR2, lambda *_: engine.request_stop())
        try:
            running = pool.submit(engine.run, BATCHES, max_epochs=10**6)
            while not engine.state.iteration:
                time.sleep(0.01)
            signal.raise_signal(signal.SIGUSR2)
            state = running.result(60)
        finally:
            signal.signal(signal.SIGUSR2, before)
    assert Path(f"run/step_{state.step:08d}").exists()


def test_asyncio_still_gets_its_own_signals():
    async def train():
        seen = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, seen.set)
        engine, _ = weight_engine(GracefulStop())
        engine.add_event_handler(Events.FORWARD_STARTED(once=1), lambda: signal.raise_signal(signal.SIGUSR2))
        assert engine.run(BATCHES).step == 4
        await asyncio.wait_for(seen.wait(), 60)

    asyncio.run(train())


@pytest.mark.parametrize("stateful", [False, True])
def test_a_workers_signals_neither_end_it_nor_count_as_its_parents(stateful, capfd):
    class Signalling(list):
        def __getitem__(self, index):
            os.kill(os.getpid(), signal.SIGTERM)
            return super().__getitem__(index)

    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader if stateful else DataLoader
    assert weight_engine(GracefulStop())[0].run(kind(Signalling([(1.0, 1.0)] * 4), num_workers=1)).step == 4
    assert "was received" not in capfd.readouterr().err


def test_a_forked_child_that_exits_does_not_end_the_run_for_the_workers():
    with ExitStack() as stack:
        stack.enter_context(workers.workers_ignoring([signal.SIGTERM]))
        if not (child := os.fork()):
            try:
                stack.close()  # as sys.exit would
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert workers._runs_under_way().value == 1  # noqa: SLF001
