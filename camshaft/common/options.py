"""Checks on arguments, so that every option fails in the same words."""

import difflib
import importlib
import math
from collections.abc import Iterable
from numbers import Integral, Real
from types import ModuleType
from typing import Any


def check_integer(option: str, value: Any, *, minimum: int = 1, optional: bool = False) -> None:
    """Refuse an option that is not a whole number, or is too small.

    Args:
        option: The option's name, for the message.
        value: What the user gave. True and False do not count as numbers.
        minimum: The smallest value that is allowed.
        optional: Allow None too.

    Raises:
        ValueError: The value is not a whole number of at least `minimum`.

    Examples:
        >>> from camshaft.kit import check_integer
        >>> check_integer("patience", 2.5)
        Traceback (most recent call last):
        ValueError: patience must be a whole number of at least 1, not 2.5.
    """
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{option} must be a whole number of at least {minimum}, not {value!r}.")


def check_positive(option: str, value: Any, *, zero: bool = False, infinite: bool = False) -> None:
    """Refuse an option that is not a finite number above 0.

    Args:
        option: The option's name, for the message.
        value: What the user gave. True, False and NaN do not count as numbers.
        zero: Allow 0 too.
        infinite: Allow positive infinity too.

    Raises:
        ValueError: The value is not such a number.

    Examples:
        >>> from camshaft.kit import check_positive
        >>> check_positive("radius", 0)
        Traceback (most recent call last):
        ValueError: radius must be a number above 0, not 0.
    """
    number = isinstance(value, Real) and not isinstance(value, bool) and not math.isnan(value)
    if not number or value < 0 or (value == 0 and not zero):
        raise ValueError(f"{option} must be a number {'of at least' if zero else 'above'} 0, not {value!r}.")
    if math.isinf(value) and not infinite:
        raise ValueError(f"{option} must be finite, not {value!r}.")


def check_flags(**flags: Any) -> None:
    """Refuse a flag that Python would take for true by accident, such as the text "False".

    Args:
        **flags: What the user gave, by the option's name. True, False, None and single numbers are allowed.

    Raises:
        TypeError: A flag is anything else.

    Examples:
        >>> from camshaft.kit import check_flags
        >>> check_flags(shuffle="False")
        Traceback (most recent call last):
        TypeError: shuffle must be True or False, not 'False'.
    """
    for option, value in flags.items():
        if not (value is None or isinstance(value, Real) or getattr(value, "ndim", None) == 0):
            raise TypeError(f"{option} must be True or False, not {value!r}.")


def check_choice(option: str, value: Any, choices: Iterable[str]) -> None:
    """Refuse an option that is none of its choices, and suggest the closest one.

    Args:
        option: The option's name, for the message.
        value: What the user gave.
        choices: The names that are allowed.

    Raises:
        ValueError: The value is not among the choices.

    Examples:
        >>> from camshaft.kit import check_choice
        >>> check_choice("mode", "maxi", ["min", "max"])
        Traceback (most recent call last):
        ValueError: mode must be one of min, max, not 'maxi'. Did you mean 'max'?
    """
    names = list(choices)
    if value not in names:
        raise ValueError(f"{option} must be one of {', '.join(names)}, not {value!r}.{suggest(value, names)}")


def suggest(value: object, names: Iterable[str]) -> str:
    """Return a "Did you mean ...?" to put at the end of a message about a misspelt name.

    Args:
        value: What the user gave.
        names: The names that exist.

    Returns:
        The question with a space before it, or "" if no name is close.

    Examples:
        >>> from camshaft.kit import suggest
        >>> suggest("valid/los", ["valid/loss", "train/lr"])
        " Did you mean 'valid/loss'?"
    """
    close = difflib.get_close_matches(str(value), list(names), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'{module} is not installed. In a clone of camshaft, run: pip install ".[{extra}]"'
        ) from error
