"""Jobs for test_object_store.py. Each runs in a process, or on ranks, of its own."""

import json
import os
import resource
import signal
import sys
import warnings
from functools import partial

import pytest
import torch
from torch import nn

from camshaft import CheckpointError, Engine, Events, Every, Loader, TrainStep
from camshaft.common import buckets
from camshaft.common.paths import remote_path
from camshaft.common.remote_path import PIECE, RemoteFile, RemotePath
from camshaft.handlers import Checkpoint, Materialize, Shard
from camshaft.storage import lease, tensor_files
from tests.distributed.harness import rank
from tests.storage.stores import RUN, steps
from tests.support import assert_same, weight_engine

LEASE_SECONDS = 2.0
LARGE = 3 * PIECE // 4  # numbers, which take three parts
GENERATOR = torch.Generator().manual_seed(0)
SAMPLES = list(zip(*torch.randn(2, 24, 256, generator=GENERATOR, dtype=torch.float64), strict=True))


def network():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(256, 601), nn.Tanh(), nn.Linear(601, 256)).double()


def build(*handlers, model=None, lr=1e-3):
    model = model or network()
    return Engine(TrainStep(model, torch.optim.AdamW(model.parameters(), lr), nn.MSELoss())).attach(*handlers), model


def in_plain_torch(count):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for inputs, targets in list(torch.utils.data.DataLoader(SAMPLES, 4))[:count]:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return model


def on_ranks(url):
    """Each rank works in a folder of its own, and writes nothing there."""
    os.chdir(str(rank()))
    lease.SECONDS, downloaded, piece = LEASE_SECONDS, [], RemoteFile.piece
    RemoteFile.piece = lambda *args: (data := piece(*args), downloaded.append(len(data)))[0]

    def run(max_steps):
        engine, model = build(Shard(nn.Linear), Checkpoint(url, Every(steps=1), keep_last=2))
        return engine.run(Loader(SAMPLES, 2), max_steps=max_steps), model

    def share_of(part):
        folder = remote_path(f"{url}/step_00000003")
        files = json.loads((folder / "manifest.json").read_bytes())["files"]
        return sum(downloaded) / sum(entry["bytes"] for name, entry in files.items() if name.startswith(part))

    # One process has trained step 1.
    assert run(3)[0].resumed
    downloaded.clear()
    assert_same(run(3)[1], in_plain_torch(3), 1e-10)
    assert 0.9 < share_of("") < 1.1  # its half for the checksums, and its half again to load it
    downloaded.clear()
    with torch.device("meta"):
        engine, model = build(Shard(nn.Linear), Materialize(weights=url), lr=0)
    engine.run(Loader(SAMPLES, 2), max_steps=1)
    assert_same(model, in_plain_torch(3), 1e-10)
    assert 0.9 < share_of("model") < 1.1

    # One rank loses its way to the store.
    upload = RemotePath.upload

    def cut_off(*args):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("AWS_ENDPOINT", os.environ["CLOSED_ENDPOINT"])
            patch.setattr(buckets, "OUTAGE_SECONDS", 0.2)
            upload(*args)

    RemotePath.upload = cut_off if rank() else upload
    with pytest.raises(CheckpointError, match=r"Step 4 could not be saved.*has failed for over"):
        run(6)
    assert steps(url) == [1, 2, 3]  # step 1 had another batch size, so it is never pruned

    # One rank dies in its upload of step 5.
    def die(path, *args):
        upload(path, *args)
        if "step_00000005" in path.key:
            print("dying", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    RemotePath.upload = die if rank() else upload
    run(6)


def between_two_parts(patch, step, action):
    """Call `action` once, in the middle of the upload of that step's weights."""
    upload, actions = RemotePath.upload, [action]

    def interrupted(path, pieces, size):
        def own_pieces():
            for index, piece in enumerate(pieces()):
                if index == 3 and f"step_{step:08d}" in path.key and actions:
                    actions.pop()()
                yield piece

        upload(path, own_pieces, size)

    patch.setattr(RemotePath, "upload", interrupted)


def frozen_and_then_killed(first_url, second_url):
    lease.SECONDS = LEASE_SECONDS
    for url, number in ((first_url, signal.SIGSTOP), (second_url, signal.SIGKILL)):
        with pytest.MonkeyPatch.context() as patch:
            between_two_parts(patch, 2, partial(os.kill, os.getpid(), number))
            with pytest.raises(CheckpointError, match=r"Step 2 could not be saved.*has taken over"):
                train_large(url)


def train_large(url, max_steps=3, prepare=lambda engine: None):
    model = nn.Linear(LARGE, 1, bias=False)
    nn.init.zeros_(model.weight)
    step = TrainStep(model, torch.optim.SGD(model.parameters(), 1.0), lambda output, _: output.mean())
    engine, starts = Engine(step).attach(Checkpoint(url, Every(steps=1), keep_last=1)), []
    engine.add_event_handler(Events.STARTED, lambda: starts.append(engine.state.step))
    prepare(engine)
    engine.run([(torch.ones(1, model.in_features), torch.zeros(1))], max_steps=max_steps)
    return starts[0], model.weight.unique().tolist()


def memory_of_an_upload(url, megabytes):
    """What it adds to the process's peak memory, as a share of the file."""
    tensors = {str(index): torch.ones(megabytes * 2**17) for index in range(2)}
    remote_path(url).exists()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    size = tensor_files.save_file(tensors, remote_path(url), {})["bytes"]
    unit = 1 if sys.platform == "darwin" else 1024
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * unit / size


class ReadsTheStore:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        import obstore

        return torch.tensor(float(obstore.store.from_url(RUN).head(".camshaft.lock")["size"] > 0)), 0.0


def in_a_fresh_process():
    import obstore  # noqa: F401

    assert (share := memory_of_an_upload(f"{RUN}/large.safetensors", 256)) < 0.5, share
    # A program whose dataset may read from a store is warned at a fork, and the remedy works.
    engine, _ = weight_engine(Checkpoint(RUN))
    with pytest.warns(UserWarning, match="set_start_method"):
        engine.run(torch.utils.data.DataLoader([(torch.tensor(1.0), 0.0)], num_workers=1))
    torch.multiprocessing.set_start_method("forkserver", force=True)
    engine, model = weight_engine(Checkpoint(RUN + "2"))
    with warnings.catch_warnings(action="error", category=UserWarning):
        engine.run(Loader(ReadsTheStore(), 1, num_workers=1))
    assert model.w.item() == -2


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
