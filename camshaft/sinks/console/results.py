"""The lines for what is not progress: metrics, published values, gradient statistics and saves."""

import math
import os
import statistics
from collections.abc import Mapping
from numbers import Real
from typing import Any

from camshaft.sinks.console.choice import Choice
from camshaft.sinks.console.text import GAP, formatted, is_broken, joined, one_line

_MOST_IN_A_LINE, _MOST_IN_A_TABLE = 4, 30
_COLUMN_GAP = 2 * GAP


def value_lines(position: str, topic: str, values: Mapping[str, Any], choice: Choice, width: int) -> list[str]:
    """One line for a few values, and a table for many."""
    if len(values) <= _MOST_IN_A_LINE:
        line = joined([position, *(f"{one_line(name)} {formatted(value)}" for name, value in values.items())])
        if len(line) <= width or (len(values) <= 1 and all(isinstance(value, str) for value in values.values())):
            return [line]
    numbers = [name for name, value in values.items() if isinstance(value, Real)]
    urgent = [name for name in numbers if is_broken(values[name])]
    urgent += [name for name in numbers if name.rpartition("/")[2] == "loss"]
    surplus = list(dict.fromkeys([*urgent, *numbers]))[_MOST_IN_A_TABLE:]
    hidden = {name for name in surplus if not choice.wants(name)}
    cells = [(one_line(name), formatted(values[name])) for name in numbers if name not in hidden]
    rows = _table(cells, width - len(GAP))
    if hidden:
        rows.append(f"+{len(hidden)} more, which ConsoleSink(metrics=...) can show")
    rows += [f"{one_line(name)} {formatted(value)}" for name, value in values.items() if not isinstance(value, Real)]
    return [joined([position, one_line(topic)]), *(GAP + row for row in rows)]


def _table(cells: list[tuple[str, str]], width: int) -> list[str]:
    """Names and numbers in as many columns as fit, up to four, to be read downwards."""
    rows: list[str] = []
    for count in range(min(len(cells), 4), 0, -1):
        height = math.ceil(len(cells) / count)
        columns = [_column(cells[start : start + height]) for start in range(0, len(cells), height)]
        rows = [_COLUMN_GAP.join(each[row] for each in columns if row < len(each)).rstrip() for row in range(height)]
        if max(map(len, rows)) <= width:
            break
    return rows


def _column(cells: list[tuple[str, str]]) -> list[str]:
    names, numbers = (max(map(len, texts)) for texts in zip(*cells, strict=True))
    return [f"{name:{names}}{GAP}{number:{numbers}}" for name, number in cells]


def range_lines(position: str, values: Mapping[str, Any], width: int) -> list[str]:
    """A summary of each measure among numbers that are named `<measure>/<layer>`. Other values get none."""
    measures: dict[str, dict[str, float]] = {}
    for name, value in values.items():
        measure, _, layer = one_line(name).partition("/")
        if not layer or not isinstance(value, Real):
            return []
        measures.setdefault(measure, {})[layer] = float(value)
    lines = []
    for measure, by_layer in measures.items():
        lines.append(joined([position, f"{measure}:"]))
        for phrase in _range(by_layer):
            if len(f"{lines[-1]} {phrase}") <= width:
                lines[-1] += f" {phrase}"
            else:
                lines.append(GAP + phrase)
    return lines


def _range(by_layer: dict[str, float]) -> list[str]:
    if broken := [layer for layer, value in by_layer.items() if is_broken(value)]:
        return [f"not finite in {len(broken)} of {len(by_layer)} layers,", f"first in {broken[0]}"]
    low, high = min(by_layer, key=by_layer.__getitem__), max(by_layer, key=by_layer.__getitem__)
    if len(by_layer) == 1:
        return [f"{by_layer[low]:.3g} ({low})"]
    median = statistics.median(by_layer.values())
    return [f"median {median:.3g},", f"from {by_layer[low]:.3g} ({low})", f"to {by_layer[high]:.3g} ({high})"]


def save_line(position: str, values: Mapping[str, Any]) -> str:
    path = str(values.get("path")).removeprefix(os.getcwd() + os.sep)
    return joined([position, f"saved {one_line(path)}", "(best so far)" if values.get("is_best") else ""])
