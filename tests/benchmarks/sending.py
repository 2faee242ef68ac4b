"""What a user waits for MLflow's sender."""

import contextlib
import os
import subprocess
import sys
import time
from unittest.mock import Mock, patch

from camshaft import Events
from camshaft.sinks.delivery import process
from tests.benchmarks.small_step import engine_for, logging_bus, setup
from tests.benchmarks.timing import Row, interleave, ratios


def wait_after(seconds, bus):
    """Train for so long with a report on every step, and return how long the run's end takes."""
    model, optimizer, data = setup("cpu")
    engine, end = engine_for(model, optimizer, bus), time.perf_counter() + seconds
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: time.perf_counter() > end and engine.terminate())
    engine.run(data, max_epochs=10**6)
    return time.perf_counter() - end


def sender_waits(device):
    """Always on the host. The first run makes the sqlite store."""
    wait_after(0.1, logging_bus())
    waits = [wait_after(2, bus := logging_bus()) for _ in range(5)]
    yield Row("Seconds of waiting at the end of a 2 s run, on an existing sqlite store", waits, "<= 1.5")

    def publish(index):
        started = time.perf_counter()
        bus.publish("test", {f"score{index}": 1.0})
        return time.perf_counter() - started

    yield Row("Seconds for a `publish` after the run's end", list(map(publish, range(5))), "<= 0.3")

    def the_same_work():
        """`camshaft sync` would import torch first, so its sender is started directly."""
        spooled = []
        with patch.object(process, "sender_for", lambda *where: spooled.append(where) or Mock(ids={})):
            wait_after(0.1, logging_bus())
        started = time.perf_counter()
        assert process.SenderProcess(*spooled[0]).finish(urgent=False)
        return time.perf_counter() - started

    with busy_cores():
        seconds = interleave({"ours": lambda: wait_after(0.1, logging_bus()), "normal": the_same_work}, 3)
    work = "The wait after a short run on busy cores / sending its spool at normal priority"
    yield Row(work, ratios(seconds, "ours", "normal"), "<= 1.5", f"baseline {min(seconds['normal']):.1f} s")


@contextlib.contextmanager
def busy_cores():
    spin = "import time\nend = time.time() + 600\nwhile time.time() < end: pass"
    with contextlib.ExitStack() as stack:
        for _ in range(2 * os.cpu_count()):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", spin])).kill)
        yield
