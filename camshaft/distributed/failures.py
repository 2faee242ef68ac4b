"""Explaining a collective that has failed."""

from collections.abc import Iterator
from contextlib import contextmanager

from camshaft.distributed.roll_call import who_is_missing

_PEER_FAILED = "Another rank has failed or stopped answering. Its own error, if it printed one, is the cause."


@contextmanager
def blaming_the_first_failure() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(_explanation()) from error


def explain_lost_peer(error: BaseException) -> None:
    """For gloo's errors from within DDP or FSDP, which speak only of sockets."""
    if isinstance(error, RuntimeError) and "gloo/transport" in str(error):
        error.add_note(_explanation())


def _explanation() -> str:
    return f"{who_is_missing()} {_PEER_FAILED}".lstrip()
