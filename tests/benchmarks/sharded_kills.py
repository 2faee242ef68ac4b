"""Real `kill -9` at random moments of a sharded job on two ranks that saves and logs to MLflow on every step."""

import json
import multiprocessing
import os
import random
import sys
import time
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file, save_file

from camshaft import Every, Loader
from camshaft.handlers import EMA, Accumulate, Checkpoint, EventBus, Seed, Shard, Validate, WarmupCosine
from camshaft.sinks import MLflowSink
from tests.benchmarks.timing import Row
from tests.distributed.harness import ROOT, free_port
from tests.support import Augmented, token_engine, token_samples, weights

STEPS, KILLS_A_JOB = 120, 20
#: Ranks are forked from a process that has imported everything, or starting them would take most of the time.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__, "torch._dynamo"])


def job(folder, rank, port):
    os.chdir(folder)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.dup2(os.open("errors.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    samples, each_step = token_samples(13, torch.float32), Every(steps=1)
    engine, model = token_engine(dtype=torch.float32, dropout=0.2, optimizer=torch.optim.AdamW, lr=0.05)
    engine.attach(Shard(torch.nn.Linear, timeout=60), Seed(1), Accumulate(2), WarmupCosine(), EMA(0.9))
    engine.attach(Validate(Loader(samples, 4), Every(steps=5)), Checkpoint("run", each_step, keep_last=2))
    engine.attach(EventBus(MLflowSink(Path(folder).name, store_of(folder), system_metrics=False), when=each_step))
    engine.run(Loader(Augmented(samples), 2, shuffle=True), max_steps=STEPS)
    result = weights(model)
    if rank == 0:
        save_file(result, "result.safetensors")


def store_of(folder):
    return f"sqlite:///{Path(folder).parent}/mlflow.db"


def attempt(folder, seconds, moments):
    """Run the job for so long, and return whether it had to be killed."""
    port = free_port()
    ranks = [PROCESSES.Process(target=job, args=(folder, rank, port)) for rank in range(2)]
    for each in ranks:
        each.start()
    killed = not wait([each.sentinel for each in ranks], seconds)
    if killed:
        # Mostly the node fails, and takes MLflow's sender with it. Otherwise the sender lives on beside the next start.
        senders = psutil.Process(ranks[0].pid).children() if moments.random() < 0.8 else []
        for each in (*moments.sample(ranks, 2), *senders):
            with suppress(psutil.NoSuchProcess):
                each.kill()
            time.sleep(moments.uniform(0, 0.02))
    for each in ranks:
        each.join()
    assert killed or [each.exitcode for each in ranks] == [0, 0], Path(folder, "errors.log").read_text()[-3000:]
    return killed


def outcome(folder):
    """The weights and the points of the run that the checkpoints belong to, and the number of other runs."""
    from mlflow import MlflowClient

    client = MlflowClient(store_of(folder))
    runs = client.search_runs([client.get_experiment_by_name(Path(folder).name).experiment_id])
    run_id = json.loads(Path(folder, f"run/step_{STEPS:08}/manifest.json").read_text())["run_id"]
    own = [run for run in runs if run.data.tags.get("camshaft.run_id") == run_id]
    points = {
        (run.info.status, index, name): sorted(
            (p.step, p.value) for p in client.get_metric_history(run.info.run_id, name)
        )
        for index, run in enumerate(own)
        for name in ("train/loss", "train/lr", "valid/loss")
    }
    result = {name: tensor.tolist() for name, tensor in load_file(f"{folder}/result.safetensors").items()}
    return (result, points), len(runs) - len(own)


def sharded_kills(device, count=200):
    moments, exact, jobs, kills, in_a_save, abandoned = random.Random(0), 0, 0, 0, 0, 0
    os.environ["PYTHONPATH"] = str(ROOT)  # for the fork server
    straight = str(Path("straight").absolute())
    os.mkdir(straight)
    attempt(straight, None, moments)
    expected, _ = outcome(straight)
    assert [len(points) for points in expected[1].values()] == [STEPS, STEPS, STEPS // 5]
    while kills < count:
        folder, unsaved = str(Path(f"killed_{jobs}").absolute()), 0
        os.mkdir(folder)
        for _ in range(min(KILLS_A_JOB, count - kills)):
            if not attempt(folder, moments.uniform(0.05, 1.2), moments):
                break
            kills, in_a_save = kills + 1, in_a_save + any(Path(folder, "run").glob(".partial.*"))
            unsaved += not any(Path(folder, "run").glob("step_*"))
        attempt(folder, None, moments)
        found, others = outcome(folder)
        if found != expected:
            differing = [
                key for own, right in zip(found, expected, strict=True) for key in right if own.get(key) != right[key]
            ]
            print(f"Job {jobs} differs in {differing}", file=sys.stderr)
        # A start that was killed before the first checkpoint cannot be resumed, and is a run of its own.
        jobs, exact, abandoned = jobs + 1, exact + (found == expected and others <= unsaved), abandoned + others
    work = f"Of {jobs} sharded jobs with {kills} kill -9, ended on the same bits and points"
    yield Row(work, [exact], str(jobs), f"{in_a_save} hit a save; {abandoned} left a run with no checkpoint")
