"""The kinds of value that a message can carry."""

import io
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any


@dataclass
class Contents:
    """A message's values, sorted by kind. Figures are rendered as PNG."""

    numbers: dict[str, float] = field(default_factory=dict)
    histograms: dict[str, list[float]] = field(default_factory=dict)
    figures: dict[str, bytes] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)


def sort_values(values: Mapping[str, Any]) -> Contents:
    contents = Contents()
    for key, value in values.items():
        name = str(key)
        if isinstance(value, Real):
            contents.numbers[name] = float(value)
        elif is_figure(value):
            contents.figures[name] = render(value)
        elif isinstance(value, list | tuple) and value and all(isinstance(v, Real) for v in value):
            contents.histograms[name] = [float(v) for v in value]
        elif value is not None:
            contents.texts[name] = encodable(str(value))
    return contents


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
