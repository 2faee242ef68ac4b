"""Hops and sockets at several sizes: `python -m tests.distributed.scale_job 2 4 8` writes and prints the counts.

The ranks are forked, since importing torch in each would take far longer than the work.
"""

import json
import multiprocessing
import os
import resource
import sys
import time
import warnings
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
import torch._dynamo
import torch.distributed as dist
from ignite.metrics import Accuracy

from camshaft import Events, Loader
from camshaft.distributed.collectives import add_up, gather_json, start_adding_up
from camshaft.handlers import Checkpoint, GradientSync, Shard, Validate
from tests.distributed.harness import environment, free_port
from tests.support import assert_same, batched, plain_tokens, token_engine, token_samples


def sockets():
    return sum(each.status == psutil.CONN_ESTABLISHED for each in psutil.Process().net_connections("tcp"))


@contextmanager
def counting_sockets(counts):
    """Notes the sockets of the rendezvous and the default group, and those of the group that ignite soon destroys."""
    init, new, destroy, before = dist.init_process_group, dist.new_group, dist.destroy_process_group, {}

    def joining(*args, **options):
        init(*args, **options)
        counts["default"] = sockets()

    def making(*args, **options):
        count, group = sockets(), new(*args, **options)
        before[group] = count
        return group

    def destroying(group):
        counts["ignite"] = sockets() - before.pop(group)
        destroy(group)

    with mock.patch.multiple(dist, init_process_group=joining, new_group=making, destroy_process_group=destroying):
        yield


def hops(collective):
    """Each hop is one send."""
    send, sent = dist.ProcessGroup.send, []
    with mock.patch.object(dist.ProcessGroup, "send", lambda *args: sent.append(None) or send(*args)):
        collective()
    return len(sent)


def train(size, sync):
    samples, checkpoint = token_samples(4 * size), Checkpoint(f"{size}_{sync.name}")
    accuracy = Accuracy(lambda output: (output["y_pred"][:, 0], output["y"][:, 0]))
    engine, model = token_engine(sync, checkpoint, Validate(Loader(samples, 3), metrics={"accuracy": accuracy}))
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: checkpoint.save())
    state = engine.run(Loader(samples, 2))
    assert_same(model, plain_tokens(batched(samples, 2 * size)), 1e-11)
    return state.layout


def check_results(layout):
    rank, size = layout.rank, layout.world_size
    rows = np.random.default_rng(0).normal(size=(size, 6)) * np.logspace(-8, 8, size)[:, None]  # the order matters
    assert add_up(layout, rows[rank].tolist()) == rows.sum(0).tolist()
    values = [str(each) * 1500 * (each % 3) for each in range(size)]  # some need a second gather
    wait = start_adding_up(layout, [rank])
    assert gather_json(layout, values[rank]) == values  # while another is under way
    assert wait() == [sum(range(size))]


def check_overlap(layout):
    """All ranks but one stay away, as in a backward pass, until that one has its sums."""
    wait, mark = start_adding_up(layout, [1.0]), Path(f"{layout.world_size}.done")
    while layout.rank and not mark.exists():
        time.sleep(0.01)
    assert wait() == [layout.world_size]
    mark.touch()


def check_failures(layout):
    """The last rank is silent, and then it dies. Every other must raise, though none of them has left."""
    last = layout.rank == layout.world_size - 1
    silent = partial(layout.host("on demand").gather, b"0", timedelta(seconds=0.3))
    for name, collective in (("silent", silent), ("dead", lambda: start_adding_up(layout, [1.0])())):
        if last and name == "dead":
            os._exit(0)
        if not last:
            with pytest.raises(RuntimeError, match="nother rank has failed") as caught:
                collective()
            assert name == "silent" or "Timed out" not in str(caught.value.__cause__)
            Path(f"{layout.world_size}.{name}.{layout.rank}").touch()
        while len(list(Path().glob(f"{layout.world_size}.{name}.*"))) < layout.world_size - 1:
            time.sleep(0.01)


def run_rank(rank, size, port):
    os.environ.update(environment(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)))
    limit = psutil.Process().num_fds() + 8  # too few for any job, as 1,024 are for a large one
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    counts = {}
    with counting_sockets(counts):
        train(size, GradientSync(timeout=200))
        layout = train(size, Shard(torch.nn.Linear, timeout=200))
    check_results(layout)
    check_overlap(layout)
    counts["others"] = sockets() - counts["default"]
    counts["hops"] = hops(lambda: start_adding_up(layout, [1.0])())
    assert hops(lambda: gather_json(layout, None)) == counts["hops"]
    everyones = gather_json(layout, counts)
    if rank == 0:
        Path(f"{size}.json").write_text(json.dumps(everyones))
        print(size, "ranks:", {name: max(each[name] for each in everyones) for name in counts}, flush=True)
    if size == int(sys.argv[-1]):
        check_failures(layout)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")
    for size in map(int, sys.argv[1:]):
        context, port = multiprocessing.get_context("fork"), free_port()
        ranks = [context.Process(target=run_rank, args=(rank, size, port), daemon=True) for rank in range(size)]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join()
        assert [each.exitcode for each in ranks] == [0] * size
