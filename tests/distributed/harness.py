"""Runs many cases in one launch of real ranks, since starting ranks is what takes the time."""

import faulthandler
import importlib
import os
import socket
import subprocess
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[2]
MODULES = ["cases_updates", "cases_agreement", "cases_checkpoints", "cases_ensembles", "cases_extending"]
CASES = {}


def case(*worlds, **variants):
    """Registers a function for these world sizes: once, or once for each variant of its argument."""

    def register(function):
        named = {f"{function.__name__}[{name}]": partial(function, value) for name, value in variants.items()}
        for world in worlds:
            CASES.setdefault(world, {}).update(named or {function.__name__: function})
        return function

    return register


def all_cases():
    for name in MODULES:
        importlib.import_module(f"tests.distributed.{name}")
    return CASES


def rank():
    return int(os.environ["RANK"])


def world():
    return int(os.environ["WORLD_SIZE"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(**more):
    return {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        **more,
    }


def torchrun_command(*arguments, ranks=2, port=None):
    address = ["--master-addr", "127.0.0.1", "--master-port", str(port or free_port())]
    return [sys.executable, "-m", "torch.distributed.run", *address, f"--nproc-per-node={ranks}", *map(str, arguments)]


def torchrun(*arguments, ranks=2, cwd=None, timeout=280):
    command = torchrun_command(*arguments, ranks=ranks)
    with subprocess.Popen(
        command, cwd=cwd, env=environment(), text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as job:
        try:
            output, _ = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            job.terminate()  # torchrun passes it on to the ranks
            output, _ = job.communicate()
    return subprocess.CompletedProcess(command, job.returncode, output)


def run_cases(pattern=""):
    import torch
    import torch.distributed as dist

    top = Path.cwd()
    for name, function in all_cases()[world()].items():
        if pattern not in name:
            continue
        (top / name).mkdir(exist_ok=True)
        os.chdir(top / name)
        torch.manual_seed(0)
        outcome = "ok"
        faulthandler.dump_traceback_later(int(os.environ.get("CASE_SECONDS", 120)), exit=True)  # shows where it hangs
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", category=UserWarning, module="camshaft")
                function()
        except BaseException:
            outcome = traceback.format_exc()
        (top / f"{name}.{rank()}.txt").write_text(outcome)
        if dist.is_initialized():
            dist.barrier()
