"""Jobs that stand for a cluster's: on a GPU where there is one, and at sizes that show how the costs grow."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.distributed.gpu_job import SYNCS
from tests.distributed.harness import environment, torchrun


@pytest.mark.parametrize(
    ("device", "backend", "ranks"),
    [
        ("cpu", "gloo", 1),
        ("cpu", "gloo", 2),
        pytest.param("cuda", "nccl", 1, marks=pytest.mark.gpu),
        pytest.param("cuda:0", "gloo", 2, marks=pytest.mark.gpu),
        pytest.param("cuda", "nccl", "gpu", marks=pytest.mark.gpu),
    ],
)
def test_ddp_and_fsdp(device, backend, ranks):
    if ranks == "gpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs several GPUs")
    seconds = 280 if device == "cpu" else 120  # so that a hang leaves `make gpu` time for the rest
    job = torchrun("-m", "tests.distributed.gpu_job", device, backend, ranks=ranks, timeout=seconds)
    assert job.returncode == 0 and all(f"passed: {name}" in job.stdout for name in SYNCS), job.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked")
def test_hops_and_sockets_grow_as_the_logarithm_of_the_ranks():
    expected = {2: (1, 1), 3: (2, 2), 4: (2, 3), 7: (3, 6), 8: (3, 5)}
    command = [sys.executable, "-m", "tests.distributed.scale_job", *map(str, expected)]
    subprocess.run(command, env=environment(), check=True, timeout=280)
    for size, (hops, neighbours) in expected.items():
        for counts in json.loads(Path(f"{size}.json").read_text()):
            assert counts["hops"] == hops
            assert counts["others"] == 3 * neighbours  # for the agreement, for saving, and for save() on demand
            assert counts["ignite"] <= 2
