"""Checks on arguments, so that every option fails in the same words."""

import difflib
import importlib
import math
from collections.abc import Iterable
from numbers import Integral, Real
from types import ModuleType
from typing import Any


def check_integer(option: str, value: Any, *, minimum: int = 1, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{option} must be a whole number of at least {minimum}, not {value!r}.")


def check_positive(option: str, value: Any, *, zero: bool = False) -> None:
    number = isinstance(value, Real) and not isinstance(value, bool) and not math.isnan(value)
    if not number or value < 0 or (value == 0 and not zero):
        raise ValueError(f"{option} must be a number {'of at least' if zero else 'above'} 0, not {value!r}.")


def check_choice(option: str, value: Any, choices: Iterable[str]) -> None:
    names = list(choices)
    if value not in names:
        raise ValueError(f"{option} must be one of {', '.join(names)}, not {value!r}.{suggest(value, names)}")


def suggest(value: object, names: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(value), list(names), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'{module} is not installed. In a clone of camshaft, run: pip install ".[{extra}]"'
        ) from error
