"""Runs many cases in one launch of real ranks, since starting ranks is what takes the time."""

import faulthandler
import gc
import importlib
import os
import socket
import subprocess
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MODULES = [f"tests.distributed.{path.stem}" for path in sorted(Path(__file__).parent.glob("cases_*.py"))]
CASES = {}


def case(*worlds, **variants):
    """Registers a function for these world sizes: once, or once for each variant of its argument."""

    def register(function):
        named = {f"{function.__name__}[{name}]": partial(function, value) for name, value in variants.items()}
        for world in worlds:
            CASES.setdefault(function.__module__, {}).setdefault(world, {}).update(
                named or {function.__name__: function}
            )
        return function

    return register


def all_cases(modules=MODULES):
    """By world size and name."""
    found = {}
    for module in modules:
        importlib.import_module(module)
        for size, cases in CASES[module].items():
            found.setdefault(size, {}).update(cases)
    return found


def as_test(modules, seconds=600, sizes=(1, 2, 3, 4)):
    """Returns a test with one row for each case of these modules. All cases of one world size share a launch."""
    launches = {}
    rows = [(size, name) for size, cases in sorted(all_cases(modules).items()) if size in sizes for name in cases]

    @pytest.mark.timeout(seconds + 20)
    @pytest.mark.parametrize(("size", "name"), rows)
    def test(tmp_path_factory, size, name):
        if size not in launches:
            folder = tmp_path_factory.mktemp(f"ranks{size}")
            job = torchrun("-m", "tests.distributed", "", *modules, ranks=size, cwd=folder, timeout=seconds)
            launches[size] = folder, job.stdout
        folder, output = launches[size]
        files = [folder / f"{name}.{rank}.txt" for rank in range(size)]
        failures = [file.read_text() for file in files if file.exists() and file.read_text() != "ok"]
        assert not failures, failures[0]
        assert all(file.exists() for file in files), output[-3000:]

    return test


def rank():
    return int(os.environ["RANK"])


def world():
    return int(os.environ["WORLD_SIZE"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(*, gpus=False, **more):
    """Without `gpus` a job sees none, or "auto" would put two ranks on a machine's only one."""
    return {
        **os.environ,
        **({} if gpus else {"CUDA_VISIBLE_DEVICES": ""}),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        **more,
    }


def torchrun_command(*arguments, ranks=2, port=None):
    address = ["--master-addr", "127.0.0.1", "--master-port", str(port or free_port())]
    return [sys.executable, "-m", "torch.distributed.run", *address, f"--nproc-per-node={ranks}", *map(str, arguments)]


def torchrun(*arguments, ranks=2, cwd=None, timeout=280):
    command = torchrun_command(*arguments, ranks=ranks)
    env = environment(gpus=any(str(argument).startswith("cuda") for argument in arguments))
    with subprocess.Popen(
        command, cwd=cwd, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as job:
        try:
            output, _ = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            job.terminate()  # torchrun passes it on to the ranks
            output, _ = job.communicate()
    return subprocess.CompletedProcess(command, job.returncode, output)


def run_cases(pattern="", *modules):
    import torch
    import torch.distributed as dist

    top, cases = Path.cwd(), all_cases(modules or MODULES)[world()]
    os.fsync = os.fstat  # as in conftest.py
    gc.freeze()  # or each full collection would walk through all that has been imported
    for name, function in cases.items():
        if pattern not in name:
            continue
        (top / name).mkdir(exist_ok=True)
        os.chdir(top / name)
        torch.manual_seed(0)
        outcome = "ok"
        faulthandler.dump_traceback_later(int(os.environ.get("CASE_SECONDS", 240)), exit=True)  # shows where it hangs
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", category=UserWarning, module="camshaft")
                function()
        except BaseException:
            outcome = traceback.format_exc()
        (top / f"{name}.{rank()}.txt").write_text(outcome)
        if dist.is_initialized():
            dist.barrier()
