"""Names and values as the console shows them."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

from camshaft.common.credentials import scrub
from camshaft.common.notices import printable
from camshaft.sinks.values import is_figure, shape_of

WIDTH = 120
GAP = "  "
_VECTOR_WIDTH = 80


def one_line(name: object) -> str:
    return printable(name).replace("\n", "\\n")


def joined(parts: Iterable[str]) -> str:
    return GAP.join(filter(None, parts))


def is_broken(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def formatted(value: Any, digits: int = 5) -> str:
    if isinstance(value, int):
        return str(value)
    if isinstance(value, Real):
        return f"{float(value):.{digits}g}"
    if len(shape := shape_of(value)) > 1:
        return f"(a {' x '.join(map(str, shape))} matrix)"
    if isinstance(value, list | tuple):
        items = [formatted(item) for item in value[:20]]
        while shape and len(", ".join(items)) > _VECTOR_WIDTH:
            items.pop()
        rest = [f"+{len(value) - len(items)} more"] if len(items) < len(value) else []
        return f"[{', '.join([*items, *rest])}]"
    return "(a figure)" if is_figure(value) else printable(scrub(str(value)))
