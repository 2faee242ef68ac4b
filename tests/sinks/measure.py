"""What MLflowSink costs. Run by hand: python -m tests.sinks.measure"""

import contextlib
import os
import random
import statistics
import tempfile
import time

import psutil

from camshaft.sinks import JsonlSink, Message, MLflowSink
from tests.sinks.messages import ended, feed, new_id, started

NAMES = ["train/loss", "train/loss_avg", "train/lr", "train/grad_norm", "train/extra"]


def report(sink, reports):
    """The median time of one `receive`, in microseconds."""
    times = []
    for step in range(1, reports + 1):
        message = Message("training_step", step, {name: random.random() for name in NAMES})
        before = time.perf_counter()
        sink.receive(message)
        times.append(time.perf_counter() - before)
    return statistics.median(times) * 1e6


def main():
    for reports in (1, 1, 2000, 20000):  # the first creates the database
        sink, before = MLflowSink(), time.perf_counter()
        feed(sink, started(new_id()))
        start = time.perf_counter() - before
        each = report(sink, reports)
        [sender] = [child for child in psutil.Process().children() if child.name() != "git"]
        peak = 0
        while peak == 0 or sender.cpu_percent(1.5) > 5:  # until it has caught up
            peak = max(peak, sender.memory_info().rss)
        feed(sink, ended(reports))
        cpu = sender.cpu_times()  # the sender stays after its run
        print(
            f"{reports} reports: start {start * 1e3:.1f} ms, receive {each:.1f} us, "
            f"sender {cpu.user + cpu.system:.1f} s of CPU and {peak / 1e6:.0f} MB"
        )
    sink = JsonlSink(os.path.abspath("metrics.jsonl"))
    feed(sink, started(new_id()))
    print(f"JsonlSink: receive {report(sink, 20000):.1f} us")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main()
