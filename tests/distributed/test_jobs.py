"""Whole jobs: launchers, failures, and resuming on another number of ranks."""

import contextlib
import shutil
import subprocess
import sys

import torch
from safetensors.torch import load_file

from camshaft import Loader, load_model
from camshaft.cli import main
from camshaft.distributed.launch import launch
from tests.distributed import job
from tests.distributed.harness import environment, free_port, torchrun, torchrun_command
from tests.support import assert_same, plain_tokens, token_model

JOB = ["-m", "tests.distributed.job"]


def one_process(steps=None):
    return plain_tokens(list(Loader(job.SAMPLES, 6, shuffle=True))[:steps], optimizer=torch.optim.AdamW)


def assert_all_succeed(commands_and_environments):
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(subprocess.Popen(command, env=env)) for command, env in commands_and_environments]
        for each in jobs:
            stack.callback(each.terminate)
        assert [each.wait(200) for each in jobs] == [0] * len(jobs)


def test_two_sharded_ranks_are_resumed_by_one_and_by_three():
    first = torchrun(*JOB, "shard", 2)
    assert first.returncode == 0, first.stdout
    model = token_model(seed=5)
    load_model(model, "run")
    assert main(["export", "run", "exported.safetensors"]) == 0
    assert_same(model, one_process(2), 1e-11)
    assert_same(load_file("exported.safetensors"), model)
    shutil.copytree("run", "alone/run")
    with contextlib.chdir("alone"):
        job.train()
    assert_same(load_file("alone/result.safetensors"), one_process(), 1e-11)
    third = torchrun(*JOB, "shard", ranks=3)
    assert "resuming from" in third.stdout, third.stdout
    assert_same(load_file("result.safetensors"), one_process(), 1e-11)


def test_one_ranks_exception_ends_the_job_with_its_cause():
    result = torchrun(*JOB, "raise")
    assert result.returncode == 1 and "ValueError: the first cause" in result.stdout
    assert "SIGKILL" not in result.stdout  # so no rank waited out torchrun's 30 seconds


def test_after_a_ranks_death_torchrun_restarts_and_resumes():
    result = torchrun("--max-restarts=1", *JOB, "die")
    assert result.returncode == 0 and "step_00000003" in result.stdout, result.stdout
    assert "Another rank has failed" in result.stdout
    assert_same(load_file("result.safetensors"), one_process(), 1e-11)


def test_two_torchrun_agents():
    port = free_port()
    commands = [torchrun_command("--nnodes=2", f"--node-rank={node}", *JOB, ranks=1, port=port) for node in (0, 1)]
    assert_all_succeed((command, environment()) for command in commands)
    assert_same(load_file("result.safetensors"), one_process(), 1e-11)


def test_slurms_environment():
    shared = {"SLURM_NTASKS": "2", "SLURM_STEP_ID": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [environment(**shared, SLURM_PROCID=rank, SLURM_LOCALID=rank) for rank in "01"]
    assert_all_succeed(([sys.executable, *JOB], env) for env in ranks)
    assert_same(load_file("result.safetensors"), one_process(), 1e-11)


def test_a_batch_script_without_srun_is_one_process(monkeypatch):
    for name, value in {"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "ENVIRONMENT": "BATCH"}.items():
        monkeypatch.setenv(name, value)
    assert launch().world_size == 1
