"""Jobs that hang or are slow: `python -m tests.ecosystem.hanging_jobs FOLDER JOB...`.

As in tests/handlers/stuck_jobs.py, each rank is forked, and tells the test how far it has come by making files.
"""

import ctypes
import json
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from ignite.engine import Engine as StockEngine
from torch import nn
from torch.utils.data import DataLoader

from camshaft import Events, Every, Handler, Loader, evaluate, on
from camshaft.handlers import Checkpoint, EventBus, GracefulStop, GradientSync, Shard, Validate, Watchdog
from camshaft.storage import writer
from tests.distributed.harness import free_port
from tests.ecosystem.stuck_samples import StuckSamples
from tests.handlers.stuck_jobs import before, deadlock, tell, wait_for
from tests.support import Recorder, batched, token_engine, token_loss, token_samples

SECONDS = 3
SAMPLES = token_samples(48)
BATCHES = batched(SAMPLES, 8)
JOBS = {}


def job(ranks=2, *, agent=False, **variants):
    """With `agent`, a process apart hosts the store, as under torchrun. Otherwise rank 0 does, as under srun."""

    def register(function):
        named = {f"{function.__name__}_{name}": partial(function, value) for name, value in variants.items()}
        JOBS.update({name: (each, ranks, agent) for name, each in (named or {function.__name__: function}).items()})
        return function

    return register


def rank():
    return int(os.environ.get("RANK", 0))


class Incidents(Handler):
    def on_publish(self, topic, step, values):
        if topic == "incident":
            with open(f"incidents{rank()}", "a") as file:
                print(json.dumps(values), file=file)


class Trap(Handler):
    def __init__(self, action, on_rank=1):
        super().__init__()
        self.action, self.on_rank = action, on_rank

    @on(Events.FORWARD_STARTED(once=3))
    def spring(self, engine):
        if rank() == self.on_rank:
            self.action()


def watched(*handlers, sync=GradientSync, abort=True):
    return token_engine(sync(), Watchdog(SECONDS, abort=abort), Incidents(), *handlers)[0]


def freeze():
    tell("stuck", os.getpid())
    os.kill(os.getpid(), signal.SIGSTOP)


def hold_the_lock():
    deadlock(ctypes.PyDLL)


def sharded(**options):
    return Shard(nn.Linear, **options)


@job(3, ddp=GradientSync, fsdp=sharded)
def stuck_handler(sync):
    watched(Trap(deadlock), sync=sync).run(BATCHES)


@job(plain=0, workers=2)
def stuck_dataset(workers):
    watched(GracefulStop()).run(Loader(StuckSamples(SAMPLES, 20), 4, num_workers=workers))


@job(1)
def stuck_spawned_worker():
    batches = DataLoader(StuckSamples(SAMPLES, 20), 4, num_workers=1, multiprocessing_context="spawn")
    engine = token_engine(Watchdog(SECONDS), Incidents())[0]  # its worker's slow start may be told of too
    engine.run(batches)


@job(stopped=freeze, locked=hold_the_lock)
def silent(action):
    watched(Trap(action)).run(BATCHES)


@job(1)
def locked_alone():
    watched(Trap(hold_the_lock, 0)).run(BATCHES)


@job(1)
def locked_for_a_while():
    def wait_within_c():
        ctypes.PyDLL(None).system(b"until [ -e release ]; do sleep 0.1; done")

    watched(Trap(wait_within_c, 0), abort=False).run(BATCHES)


@job()
def frozen_host_of_the_store():
    watched(Trap(freeze, 0)).run(BATCHES)


@job(agent=True)
def frozen_first_rank():
    watched(Trap(freeze, 0), abort=False).run(BATCHES)


@job()
def blocked_in_the_store():
    watched(Trap(lambda: dist.group.WORLD.get_group_store().get("never set"))).run(BATCHES)


@job()
def stuck_beside_a_save():
    """Rank 0 waits for its writer, which waits for that of rank 1, which is never started."""
    engine = watched(Checkpoint("run"))
    if rank():
        before(writer.Writer, "start", lambda: deadlock() if engine.state.step == len(BATCHES) else None)
    engine.run(BATCHES)


@job()
def suspended():
    watched(Trap(lambda: (tell("stuck"), wait_for("release")))).run(BATCHES)


class Slow:
    """Each pass takes about this many seconds."""

    def __init__(self, seconds, batches=40):
        self.seconds, self.batches = seconds, batches

    def __len__(self):
        return self.batches

    def __iter__(self):
        for _ in range(self.batches):
            time.sleep(self.seconds / self.batches)
            yield BATCHES[0]


def at_step_2(action):
    engine = watched()
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: action(engine))
    engine.run(BATCHES)


@job()
def slow_validation():
    watched(Validate(Slow(2 * SECONDS))).run(BATCHES)


@job()
def slow_evaluator_on_one_rank():
    at_step_2(lambda engine: rank() or StockEngine(lambda *_: None).run(Slow(2 * SECONDS)))


@job(1)
def slow_evaluate():
    at_step_2(lambda engine: evaluate(engine.state.model, Slow(2 * SECONDS), token_loss))


@job()
def slow_save():
    delays = [] if rank() else [2 * SECONDS]
    before(writer, "save_file", lambda: time.sleep(delays.pop() if delays else 0))
    watched(Checkpoint("run")).run(BATCHES)


@job(1)
def slow_replay():
    first = watched(Checkpoint("run"))
    first.add_event_handler(Events.ITERATION_COMPLETED(once=39), first.request_stop)
    first.run(Slow(0))
    assert watched(Checkpoint("run")).run(Slow(4 * SECONDS)).resumed


@job(1)
def slow_compiler():
    def backend(graph, inputs):
        time.sleep(2 * SECONDS)
        return graph

    compiled = torch.compile(lambda x: x + 1, backend=backend)
    at_step_2(lambda engine: compiled(torch.ones(1)))


@job(1)
def slow_first_step():
    engine = watched()
    engine.add_event_handler(Events.FORWARD_STARTED(once=1), lambda: time.sleep(1.5 * SECONDS))
    engine.run(BATCHES)


@job(3, ddp=GradientSync, fsdp=sharded)
def straggler(sync):
    engine = watched(EventBus(sink := Recorder(), when=Every(steps=1)), sync=sync)
    engine.add_event_handler(Events.GET_BATCH_STARTED, lambda: time.sleep(0.5 * (rank() == 2)))
    engine.run(BATCHES, max_steps=12)
    reports = [each.values for each in sink.of("training_step") if "watchdog/slowest_rank" in each.values]
    tell(f"slowest{rank()}", json.dumps([[v["watchdog/slowest_rank"], v["watchdog/wait_seconds"]] for v in reports]))


def with_a_short_timeout(trap, sync=GradientSync):
    token_engine(sync())[0].run(BATCHES[:1])  # the ranks meet under the usual timeout
    token_engine(sync(timeout=2 * SECONDS), trap)[0].run(BATCHES)


@job(3, ddp=GradientSync, fsdp=sharded)
def timeout(sync):
    with_a_short_timeout(Trap(deadlock), sync)


@job(3)
def timeout_on_the_host():
    class AtTheEnd(Handler):
        @on(Events.EPOCH_COMPLETED)
        def stick(self, engine):
            return rank() == 2 and deadlock()

    with_a_short_timeout(AtTheEnd())


@job()
def timeout_of_the_stores_host():
    with_a_short_timeout(Trap(freeze, 0))


def host_the_store(port):
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    wait_for("status1")
    wait_for("status0")
    return store


def main(top, *names):
    # What the jobs would each import for themselves.
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    torch.optim.SGD([torch.zeros(1)])
    children = {}
    for name in names:
        (function, ranks, agent), folder, port = JOBS[name], Path(top, name), free_port()
        folder.mkdir()
        for number in range(ranks + agent):
            if child := os.fork():
                children[child] = folder / f"status{number}"
                continue
            os.setsid()
            os.chdir(folder)
            os.environ["TMPDIR"] = str(folder)
            sys.modules["tempfile"].tempdir = None
            os.dup2(os.open(f"errors{number}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
            tell(f"pid{number}", os.getpid())
            if number == ranks:
                return host_the_store(port)
            if ranks > 1:
                os.environ.update(RANK=str(number), WORLD_SIZE=str(ranks), TORCHELASTIC_USE_AGENT_STORE=str(agent))
                os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            return function()
    while children:
        child, status = os.wait()
        tell(children.pop(child), os.waitstatus_to_exitcode(status))
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
