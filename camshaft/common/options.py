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


def check_positive(option: str, value: Any, *, zero: bool = False, infinite: bool = False) -> None:
    """Refuse all but a number above 0. `zero` and `infinite` allow those too."""
    number = isinstance(value, Real) and not isinstance(value, bool) and not math.isnan(value)
    if not number or value < 0 or (value == 0 and not zero):
        raise ValueError(f"{option} must be a number {'of at least' if zero else 'above'} 0, not {value!r}.")
    if math.isinf(value) and not infinite:
        raise ValueError(f"{option} must be finite, not {value!r}.")


def check_flags(**flags: Any) -> None:
    """Refuse a flag that is true for a reason other than its meaning, such as the text "False"."""
    for option, value in flags.items():
        if not (value is None or isinstance(value, Real) or getattr(value, "ndim", None) == 0):
            raise TypeError(f"{option} must be True or False, not {value!r}.")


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
