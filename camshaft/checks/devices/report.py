"""What `check_devices` found, and how it is printed."""

import itertools
import os
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from camshaft.kit import printable


@dataclass(frozen=True)
class Finding:
    """A fault, or a note on something that does no harm as the model stands.

    `file` and `line` are where the operation would fail; a note has neither. `path` leads to the
    tensor, as in `model.encoder.mask` or `batch['stats'].mean`, if something holds it.
    """

    problem: str
    fix: str
    path: str | None = None
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True, repr=False)
class DeviceReport:
    faults: tuple[Finding, ...]
    notes: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        """False only if an operation would fail on a GPU."""
        return not self.faults

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = "No operation would fail on a GPU" if self.ok else "This would fail on a GPU"
        summary = f"{verdict}: {_count(self.faults, 'fault')}, {_count(self.notes, 'note')}."
        rows = [
            (
                kind,
                "\n".join(filter(None, [_site(found), found.path])),
                _wrap(found.problem),
                _wrap(found.fix),
            )
            for kind, findings in (("FAULT", self.faults), ("note", self.notes))
            for found in findings
        ]
        return f"{table(('', 'where', 'problem', 'fix'), rows)}\n{summary}" if rows else summary


def short_site(file: str, line: int | None) -> str:
    return f"{file.removeprefix(os.getcwd() + os.sep)}:{line}"


def _site(finding: Finding) -> str | None:
    return None if finding.file is None else short_site(finding.file, finding.line)


def _count(findings: Sequence[Finding], noun: str) -> str:
    return f"{len(findings)} {noun}{'' if len(findings) == 1 else 's'}"


def _wrap(text: str) -> str:
    return textwrap.fill(text, 38, break_long_words=False, break_on_hyphens=False)


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Plain aligned text. If any cell has several lines, rules separate the rows."""
    cells = [[printable(cell).split("\n") for cell in row] for row in (header, *rows)]
    widths = [max(len(line) for cell in column for line in cell) for column in zip(*cells, strict=True)]
    tall = any(len(cell) > 1 for row in cells for cell in row)
    lines = []
    for index, row in enumerate(cells):
        for parts in itertools.zip_longest(*row, fillvalue=""):
            lines.append("  ".join(map(str.ljust, parts, widths)).rstrip())
        if index == 0 or tall:
            lines.append("  ".join("-" * width for width in widths))
    return "\n".join(lines)
