"""Checking the signals that a user has chosen."""

import signal
from collections.abc import Iterable
from signal import Signals
from typing import Any

from camshaft.kit import suggest

_REFUSED = {
    **dict.fromkeys((signal.SIGKILL, signal.SIGSTOP), "no process can catch it"),
    **dict.fromkeys(
        (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT),
        "a process that has crashed cannot finish an update",
    ),
    signal.SIGCHLD: "it arrives whenever a loader's worker ends",
}


def checked_signals(signals: Any) -> tuple[Signals, ...]:
    several = isinstance(signals, Iterable) and not isinstance(signals, str | bytes)
    chosen = tuple(dict.fromkeys(map(_one_signal, signals if several else [signals])))
    if not chosen:
        raise ValueError("signals must name at least one signal. To handle none, leave GracefulStop out.")
    return chosen


def _one_signal(value: Any) -> Signals:
    if isinstance(value, str) and value in Signals.__members__:
        number = Signals[value]
    elif isinstance(value, int) and not isinstance(value, bool) and value in list(Signals):
        number = Signals(value)
    else:
        raise ValueError(
            f"signals must hold signals, such as signal.SIGUSR2 or 'SIGUSR2', not {value!r}."
            f"{suggest(value, Signals.__members__)}"
        )
    if number in _REFUSED:
        raise ValueError(f"signals cannot hold {number.name}, since {_REFUSED[number]}.")
    return number
