"""What the ranks' sockets need: enough open files, and the right network interface."""

import os
import socket
import struct
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress

#: For data, checkpoints and the host's groups, and the least that a rank gets by with.
_USUAL_FILES, _FEWEST_FILES = 1024, 128
#: The first rank serves the rendezvous, and on a CPU the default group and two meshes connect to every rank.
_MOST_SOCKETS_A_RANK = 4
_GET_IPV4_ADDRESS = 0x8915  # Linux's SIOCGIFADDR


@contextmanager
def environment_with(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Change environment variables for the length of a block. A value of None removes a variable."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in changes}
    apply(changes)
    try:
        yield
    finally:
        apply(before)


def connecting_on_demand() -> AbstractContextManager[None]:
    """A gloo group that is made in the block opens a socket only to the ranks that it talks to."""
    return environment_with({"TORCH_GLOO_LAZY_INIT": "1"})


def allow_sockets_for(ranks: int) -> None:
    """Raise this process's limit of open files, which is often 1,024."""
    import resource  # here, so that one process can run on Windows

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _USUAL_FILES + _MOST_SOCKETS_A_RANK * ranks
    if hard != resource.RLIM_INFINITY:
        if hard < ranks + _FEWEST_FILES:
            raise RuntimeError(
                f"A process may open at most {hard} files here, which is too few for the sockets of {ranks} ranks. "
                f"Have the hard limit (ulimit -Hn) raised to {wanted}, or launch fewer ranks."
            )
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def follow_nccls_interface() -> None:
    """gloo would listen on the address of the host's name, which the other nodes often cannot reach."""
    rule = os.environ.get("NCCL_SOCKET_IFNAME")
    if rule and not os.environ.get("GLOO_SOCKET_IFNAME") and (name := first_match(rule, _interfaces())):
        os.environ["GLOO_SOCKET_IFNAME"] = name


def first_match(rule: str, interfaces: Sequence[str]) -> str | None:
    """NCCL's rule lists prefixes. After `=` they are whole names, and after `^` they are the ones to leave out."""
    excludes, rule = rule.startswith("^"), rule.removeprefix("^")
    exact, entries = rule.startswith("="), tuple(filter(None, rule.removeprefix("=").split(",")))
    matches = [name for name in interfaces if (name in entries if exact else name.startswith(entries)) != excludes]
    return min(matches, key=lambda name: name == "lo", default=None)


def _interfaces() -> list[str]:
    """List the network interfaces that have an IPv4 address. Only on Linux, since NCCL runs nowhere else."""
    import fcntl

    found = []
    with socket.socket() as probe:
        for _, name in socket.if_nameindex() if sys.platform == "linux" else ():
            with suppress(OSError):
                fcntl.ioctl(probe, _GET_IPV4_ADDRESS, struct.pack("256s", name.encode()))
                found.append(name)
    return found


@contextmanager
def explaining_the_interface() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        error.add_note(
            "The ranks could not connect over gloo, which they need beside NCCL too. If all of them have started, "
            "set GLOO_SOCKET_IFNAME to the network interface over which the nodes reach each other."
        )
        raise
