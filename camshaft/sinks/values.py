"""The kinds of value that a message can carry."""

import io
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

from camshaft.sinks.pictures import draw_matrix

LARGEST_FILE = 64 * 2**20  # a file is copied on the training thread


@dataclass
class Contents:
    """A message's values, sorted by kind. Figures are rendered as PNG, and a matrix is among them too."""

    numbers: dict[str, float] = field(default_factory=dict)
    histograms: dict[str, list[float]] = field(default_factory=dict)
    figures: dict[str, bytes] = field(default_factory=dict)
    matrices: dict[str, Any] = field(default_factory=dict)
    #: Each file's suffix, without the dot, and its bytes.
    files: dict[str, tuple[str, bytes]] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)


def sort_values(values: Mapping[str, Any]) -> Contents:
    contents = Contents()
    for key, value in values.items():
        name = str(key)
        if isinstance(value, Real):
            contents.numbers[name] = float(value)
        elif is_figure(value):
            contents.figures[name] = render(value)
        elif len(shape := shape_of(value)) == 1:
            contents.histograms[name] = [float(v) for v in value]
        elif shape:
            contents.matrices[name], contents.figures[name] = value, draw_matrix(value)
        elif file := read_file(value):
            contents.files[name] = file
        elif value is not None:
            contents.texts[name] = encodable(str(value))
    return contents


def shape_of(value: object) -> tuple[int, ...]:
    """The sizes of a list of numbers, or of a list of such lists. Anything ragged or mixed has none."""
    if not isinstance(value, list | tuple) or not value:
        return ()
    if all(issubclass(kind, Real) for kind in set(map(type, value))):
        return (len(value),)
    inner, *others = set(map(shape_of, value))
    return (len(value), *inner) if inner and not others else ()


def read_file(value: object) -> tuple[str, bytes] | None:
    """The suffix and the bytes of a published file. A folder, or a file that is too large, is published as text."""
    if not isinstance(value, os.PathLike) or not os.path.isfile(value) or os.path.getsize(value) > LARGEST_FILE:
        return None
    suffix = Path(value).suffix[1:]
    return suffix if re.fullmatch(r"[A-Za-z0-9]{1,20}", suffix) else "bin", Path(value).read_bytes()


def step_path(name: str, step: int, suffix: str) -> str:
    """Where a value's file for one step goes, within a folder."""
    return f"{'/'.join(map(file_name, name.split('/', 3)))}/step_{step:08}.{suffix}"


def is_figure(value: object) -> bool:
    return hasattr(value, "savefig")


def render(figure: Any) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()


def encodable(text: str) -> str:
    """Escape what UTF-8 or a database cannot hold: lone surrogates, as in odd file names, and NUL."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def file_name(name: str) -> str:
    """One harmless path component. Different names stay different."""
    plain = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:100]
    return name if name and plain == name else f"{plain}-{fingerprint(name)}"


def fingerprint(name: str) -> str:
    return f"{zlib.crc32(name.encode(errors='backslashreplace')):08x}"
