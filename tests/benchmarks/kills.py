"""Real `kill -9` at random moments of a job that saves on every step."""

import contextlib
import io
import itertools
import json
import random
import subprocess
import sys
import time
from pathlib import Path

from safetensors.torch import load_file

from tests.benchmarks.timing import Row
from tests.distributed.harness import environment
from tests.storage import recipe

EPOCHS = 40


def start(folder):
    command = [sys.executable, "-m", "tests.storage.recipe", folder, str(EPOCHS)]
    job = subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    assert job.stdout.readline() == b"started\n"
    return job


def outcome(folder):
    lines = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    result = {name: tensor.tolist() for name, tensor in load_file(f"{folder}/result.safetensors").items()}
    return result, [(line["step"], line["train/loss"]) for line in lines if line["topic"] == "training_step"]


def kills(device, count=50):
    job, started = start("straight"), time.perf_counter()
    while not Path("straight/result.safetensors").exists():
        time.sleep(0.005)
    seconds, moments, exact, in_a_save, killed = time.perf_counter() - started, random.Random(0), 0, 0, 0
    job.communicate()
    for attempt in itertools.count():
        folder = f"killed_{attempt}"
        job = start(folder)
        time.sleep(moments.uniform(0, seconds))
        job.kill()
        job.communicate()
        if Path(folder, "result.safetensors").exists():
            continue  # too late to count
        in_a_save += any(Path(folder).glob(".partial.*"))
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            recipe.job(folder, EPOCHS)
        exact, killed = exact + (outcome(folder) == outcome("straight")), killed + 1
        if killed == count:
            break
    yield Row(f"Of {count} kill -9, resumed to the same bits and log", [exact], str(count), f"{in_a_save} hit a save")
