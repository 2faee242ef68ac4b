"""Long runs, and starting up."""

import contextlib
import io
import itertools
import statistics
import subprocess
import sys
from pathlib import Path

import torch

from camshaft import Events
from tests.benchmarks.resident import megabytes
from tests.benchmarks.small_step import engine_for, logging_bus, one_step, setup
from tests.benchmarks.timing import Alternating, Row, interleave, now
from tests.distributed.harness import free_port
from tests.sinks.server import Server


def long_run(device, steps=10_000):
    torch.set_num_threads(1)
    real = Server(Path("server.db").absolute())
    real.start()
    with contextlib.ExitStack() as stack:
        stack.callback(real.kill)
        for server, address in (("up", real.uri), ("down", f"http://127.0.0.1:{free_port()}")):
            yield from grow(device, steps, server, address)


def grow(device, steps, server, address):
    """A bare loop takes turns with it, a tenth as often, so that the machine's own drift cancels."""
    (model, optimizer, batches), (plain, its_optimizer, _) = setup(device), setup(device)
    turns = itertools.cycle(range(10))
    data = Alternating(
        batches,
        lambda batch: next(turns) or one_step(plain, its_optimizer, batch),
        device,
        block=steps // 20,
        blocks=200,
    )
    engine, memory = engine_for(model, optimizer, logging_bus(tracking_uri=address)), []
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=steps), lambda: memory.append(megabytes()))
    with contextlib.redirect_stderr(io.StringIO()):
        engine.run(data)
    ratios, sizes = data.ratios(), f"at {10 * steps:,} steps / at {steps:,}"
    yield Row(
        f"Server {server}: a step {sizes}", [statistics.median(ratios[-20:]) / statistics.median(ratios[10:30])], "flat"
    )
    yield Row(f"Server {server}: resident memory {sizes}", [memory[-1] / memory[0]], "flat")


def start_up(device):
    code = "import torch, ignite.engine, time; t = time.perf_counter(); import camshaft; print(time.perf_counter() - t)"
    yield Row(
        "Seconds that importing camshaft adds",
        [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)],
        "<= 0.3",
    )

    def until_the_first_step(*handlers):
        model, optimizer, data = setup(device, 4)
        engine, first = engine_for(model, optimizer, *handlers), []
        engine.add_event_handler(Events.ITERATION_STARTED(once=1), lambda: first.append(now(device)))
        started = now(device)
        engine.run(data)
        return first[0] - started

    seconds = interleave({"plain": until_the_first_step, "mlflow": lambda: until_the_first_step(logging_bus())}, 3)
    delays = [one - other for one, other in zip(seconds["mlflow"], seconds["plain"], strict=True)]
    yield Row("Seconds by which MLflow delays the first step", delays, "no wait")
