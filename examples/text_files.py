"""Reading a text file, however an editor has saved it."""

import codecs
import sys
from pathlib import Path

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path) -> str:
    """Return the text with Unix line ends. If the file is not text, exit with the reason."""
    name = repr(str(path))
    try:
        raw = path.read_bytes()
    except OSError as error:
        sys.exit(f"{name} cannot be read: {error.strerror}.")
    marked = next((encoding for mark, encoding in BYTE_ORDER_MARKS.items() if raw.startswith(mark)), None)
    for encoding in [marked] if marked else ["utf-8", "cp1252"]:
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError as error:
            problem = f"byte {error.start} is not valid {encoding}"
            if not raw[: error.start].isascii():  # it was good UTF-8 so far, so it is damaged and not Windows-1252
                break
            continue
        if "\0" in text:
            problem = "it has NUL bytes, like a binary file or UTF-16 with no byte order mark"
            break
        if encoding == "cp1252":
            print(f"{name} is not UTF-8, so it is read as Windows-1252.", file=sys.stderr)
        return text.replace("\r\n", "\n").replace("\r", "\n")
    sys.exit(f"{name} cannot be read as text: {problem}. Save it as UTF-8.")


def printable(text: str) -> str:
    """Escape control characters. A model can write any that it has read, and the terminal would obey them."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
