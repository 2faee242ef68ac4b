"""Requests to an object store, through obstore. An outage is retried, and every failure is an `OSError`."""

import functools
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from types import ModuleType
from typing import Any, TypeVar

from camshaft.common.credentials import scrub
from camshaft.common.notices import notify, warn
from camshaft.common.options import import_extra

T = TypeVar("T")
R = TypeVar("R")

#: For how long a request that has failed is tried again.
OUTAGE_SECONDS = 300.0
AT_ONCE = 4

_is_patient: ContextVar[Callable[[], bool]] = ContextVar("is_patient", default=lambda: True)
#: By bucket, until when the last notice of an outage holds.
_quiet_until: dict[str, float] = {}
_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
_STATUS = re.compile(r"status code: (\d{3})")
_SAID = re.compile(r"<(?:Code|Message)>([^<\n]{1,200})")
_TRANSIENT = re.compile(r"HTTP error: (?!builder)|<Code>RequestTimeout|status code: (408|409|429|5(?!01|07))")
_KINDS: dict[str, type[OSError]] = {"401": PermissionError, "403": PermissionError, "404": FileNotFoundError}
_FORK_REMEDY = "Start the processes afresh, as with torch.multiprocessing.set_start_method('forkserver')."


class Changed(OSError):
    """An object is not the version that a request was meant for."""


@functools.cache
def library() -> ModuleType:
    if sys.modules.get("obstore") is not None:  # so the program uses it too, perhaps in a dataset
        os.register_at_fork(before=_warn_of_a_fork)
    return import_extra("obstore", "obstore")


def _warn_of_a_fork() -> None:
    if _first_user.cache_info().currsize:
        warn(f"obstore will hang if it is used in a forked process, such as a loader's worker. {_FORK_REMEDY}")


@functools.cache
def _first_user() -> int:
    """The process in which obstore has started its threads. A fork has none of them."""
    return os.getpid()


@contextmanager
def impatiently() -> Iterator[None]:
    """Requests within it do not wait for the end of an outage."""
    token = _is_patient.set(lambda: False)
    try:
        yield
    finally:
        _is_patient.reset(token)


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """A request mostly waits, so a few are made at once. After an error or Ctrl-C, the others stop retrying."""
    items, is_patient, over = list(items), _is_patient.get(), threading.Event()
    if len(items) < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(
        AT_ONCE, "camshaft-request", _is_patient.set, (lambda: is_patient() and not over.is_set(),)
    ) as pool:
        try:
            return list(pool.map(work, items))
        finally:
            over.set()


def request(url: str, send: Callable[[Any], T], *, in_parts: bool = False) -> T:
    """Return `send(store)`, for the store of a bucket's URL. `send` may be called again, so it must be repeatable."""
    if _first_user() != os.getpid():
        raise OSError(f"An object store cannot be used in a fork of a process that has used one. {_FORK_REMEDY}")
    # Ctrl-C cannot interrupt obstore, so its own retries are brief, except where they spare sending all parts again.
    retry_seconds = OUTAGE_SECONDS / (4 if in_parts else 100)
    failed_at = None
    while True:
        try:
            return send(_store(url, retry_seconds, _settings()))
        except (library().exceptions.BaseError, FileNotFoundError) as error:
            failure = _translated(error)
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # it cannot be imported, and passes `except Exception`
                raise
            failure = PermissionError(f"obstore could not make a request for {url}: {scrub(str(error))}")
        if isinstance(failure, PermissionError):
            failure = PermissionError(". ".join([str(failure), *_slips(url)]))
        # Out here, the traceback leaves out obstore's error, which may quote a signed request.
        if not (isinstance(failure, ConnectionError) and _is_patient.get()()):
            raise failure
        failed_at = failed_at or time.monotonic()
        if time.monotonic() - failed_at >= OUTAGE_SECONDS:
            raise ConnectionError(f"The store has failed for over {OUTAGE_SECONDS:g} seconds. {failure}")
        _tell_of_an_outage(url, failure)
        time.sleep(OUTAGE_SECONDS / 100)


def _tell_of_an_outage(url: str, failure: OSError) -> None:
    """Otherwise a wrong endpoint would look like a hang. Many requests wait at once, and one notice does for all."""
    if time.monotonic() >= _quiet_until.get(url, 0):
        _quiet_until[url] = time.monotonic() + OUTAGE_SECONDS
        notify(f"A request to {url} has failed, and is tried again for {OUTAGE_SECONDS:g} s. {failure}.")


def _slips(url: str) -> Iterator[str]:
    """What looks wrong in the store's variables. It never quotes a value."""
    for name in sorted(name for name in os.environ if name.startswith(_PREFIXES[url.partition(":")[0]])):
        value = os.getenv(name, "")
        if value != value.strip() and not value.lstrip().startswith("{"):  # JSON may have them
            yield f"Take the space or line break off the ends of {name}"
        elif "ENDPOINT" in name and value and "://" not in value:
            yield f"Begin {name} with https:// or http://"


def _settings() -> int:
    """It changes with the variables that obstore reads, so that new keys are taken up."""
    return hash(tuple(os.getenv(name) for name in os.environ if name.startswith(tuple(_PREFIXES.values()))))


@functools.lru_cache(maxsize=16)
def _store(url: str, retry_seconds: float, settings: int) -> Any:
    # No client_options: they would replace those of the environment, such as a proxy.
    backoff = {"max_backoff": timedelta(seconds=max(retry_seconds / 5, 0.2))}
    retries = {"max_retries": 1000, "retry_timeout": timedelta(seconds=retry_seconds), "backoff": backoff}
    return library().store.from_url(url, retry_config=retries)


def _translated(error: Exception) -> OSError:
    whole, kinds = str(error).partition("Debug source:")[0], library().exceptions
    # Of a server's answer, only the code and the message: the rest may repeat the key and the token.
    first_line = re.sub(r"\?\S+", "", re.split(r"[<{\n]", whole, maxsplit=1)[0]).strip(" :")
    text = scrub(": ".join([first_line, *_SAID.findall(whole)[:2]])).rstrip(".")
    if isinstance(error, kinds.PreconditionError | kinds.AlreadyExistsError):
        return Changed(text)
    if isinstance(error, FileNotFoundError | kinds.NotFoundError):
        return FileNotFoundError(text)
    if "builder error" in whole:
        text += ". An endpoint that begins with http:// needs AWS_ALLOW_HTTP=true, or the like for its store"
    status = _STATUS.search(whole)
    return (ConnectionError if _TRANSIENT.search(whole) else _KINDS.get(status[1] if status else "", OSError))(text)
