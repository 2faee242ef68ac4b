import os
import resource
import sys

import pytest

from camshaft.distributed import network
from camshaft.distributed.launch import launch


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("ib", "ib0"),
        ("ib1,eth", "eth10"),
        ("=eth1", "eth1"),
        ("^docker", "eth10"),
        ("^=docker0,eth10", "eth1"),
        ("x", None),
    ],
)
def test_nccls_rule_for_interfaces(rule, expected):
    assert network.first_match(rule, ["lo", "docker0", "eth10", "eth1", "ib0", "ib1"]) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="NCCL runs only on Linux")
@pytest.mark.parametrize(
    ("nccl", "gloo", "expected"), [("=lo", None, "lo"), ("=lo", "own", "own"), ("=none", None, None)]
)
def test_gloo_follows_nccls_interface_unless_it_has_its_own(nccl, gloo, expected):
    with network.environment_with({"NCCL_SOCKET_IFNAME": nccl, "GLOO_SOCKET_IFNAME": gloo}):
        network.follow_nccls_interface()
        assert os.environ.get("GLOO_SOCKET_IFNAME") == expected


@pytest.mark.parametrize(
    ("soft", "hard", "raised_to"),
    [(1024, 2**19, 5120), (1024, 4096, 4096), (1024, resource.RLIM_INFINITY, 5120), (9000, 9000, 9000)],
)
def test_the_limit_of_open_files_is_raised_for_1024_ranks(soft, hard, raised_to, monkeypatch):
    limits = [(soft, hard)]
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: limits.append(new))
    network.allow_sockets_for(1024)
    assert limits[-1] == (raised_to, hard)


def test_a_hard_limit_that_is_too_low_is_refused(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
    with pytest.raises(RuntimeError, match=r"at most 1024 files.*raised to 5120"):
        network.allow_sockets_for(1024)
    network.allow_sockets_for(512)


def test_torchruns_local_rank_outlasts_ignites_overwriting_it():
    torchrun = {"RANK": "7", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4", "GROUP_WORLD_SIZE": "2"}
    with network.environment_with({**torchrun, "SLURM_JOB_ID": "1", "SLURM_LOCALID": "0", "LOCAL_RANK": "0"}):
        assert launch() == (7, 8, 3, 4)
