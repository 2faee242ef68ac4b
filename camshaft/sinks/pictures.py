"""Images and matrices as PNG, with numpy alone."""

import io
import math
import os
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_CHANNELS = (1, 3, 4)
_SMALLEST_SIDE = 4  # so that a stack of 2 x 2 confusion matrices is not taken for an image
_SHOWN_SIDE = 256  # viewers blur what they enlarge, so small pictures are enlarged here
_LARGEST_LABELLED = 24
_NOT_FINITE = (255, 0, 255)
_WHITE, _BLUE, _RED = np.array([[255, 255, 255], [8, 48, 107], [153, 0, 13]], dtype=float)
#: Three columns by five rows. Each row is an octal digit.
_FONT = {
    **dict(zip("01234", ("75557", "26227", "71747", "71717", "55711"), strict=True)),
    **dict(zip("56789", ("74717", "74757", "71111", "75757", "75717"), strict=True)),
    **dict(zip(".-+e", ("00002", "00700", "02720", "25743"), strict=True)),
    **dict(zip("naif", ("00655", "03553", "20222", "34644"), strict=True)),
}


@dataclass(frozen=True, repr=False)
class Picture:
    """A published image. It has `savefig`, so a sink treats it as it treats a figure."""

    png: bytes

    @classmethod
    def of_pil_image(cls, image: Any) -> "Picture":
        if image.mode in ("F", "I"):  # their numbers have no fixed range
            return cls.of_images(np.asarray(image, dtype=float)[None], channels_first=True)
        file = io.BytesIO()
        (image if image.mode in ("1", "L", "LA", "P", "RGBA", "I;16") else image.convert("RGB")).save(file, "PNG")
        return cls(file.getvalue())

    @classmethod
    def of_images(cls, array: np.ndarray, channels_first: bool) -> "Picture":
        """One image, or a grid of a batch. `channels_first` decides where the shape allows both orders."""
        images = array if array.ndim == 4 else array[None]
        if _fits(images.shape[1:]) and (channels_first or not _fits(images.shape[:0:-1])):
            images = images.transpose(0, 2, 3, 1)
        pixels = _as_bytes(images)
        pixels = pixels.repeat(3, axis=3) if pixels.shape[3] == 1 else pixels
        pixels[..., :3][~np.isfinite(images).all(axis=3)] = _NOT_FINITE
        return cls(_png(_enlarged(_grid(pixels, gap=1))))

    def savefig(self, target: Any, format: str = "png") -> None:
        """Write the picture to a path or a binary file."""
        if format != "png":
            raise ValueError(f"A published image is a PNG, and cannot be saved as {format!r}.")
        (Path(target).write_bytes if isinstance(target, str | os.PathLike) else target.write)(self.png)

    def _repr_png_(self) -> bytes:
        return self.png

    def __repr__(self) -> str:
        return "Picture({} x {})".format(*struct.unpack_from(">II", self.png, 16))


def is_pil_image(value: object) -> bool:
    return all(hasattr(value, name) for name in ("getbands", "convert", "save")) and not isinstance(value, type)


def is_image(array: np.ndarray) -> bool:
    """Whether an array is an image or a batch of them, with its channels first or last. Counts are no image."""
    if array.ndim not in (3, 4) or not array.size or not (array.dtype.kind in "fb" or array.dtype == np.uint8):
        return False
    return _fits(array.shape[-3:]) or _fits(array.shape[:-4:-1])


def _fits(shape: tuple[int, ...]) -> bool:
    return shape[0] in _CHANNELS and min(shape[1:]) >= _SMALLEST_SIDE


def _as_bytes(images: np.ndarray) -> np.ndarray:
    """Black and white are 0 and 1, or else -1 and 1, or else the smallest and the largest value."""
    if images.dtype == np.uint8:
        return images.copy()
    values = images.astype(float)
    finite = values[np.isfinite(values)]
    low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
    if low >= -1 and high <= 1:
        low, high = -1 if low < 0 else 0, 1
    elif finite.min() < finite.max():
        low, high = float(finite.min()), float(finite.max())
    # Halved, so that the differences cannot overflow.
    shares = (np.where(np.isfinite(values), values, high) / 2 - low / 2) / (high / 2 - low / 2)
    return np.asarray(np.rint(shares * 255), dtype=np.uint8)


def draw_matrix(matrix: Any) -> bytes:
    """A heat map: white is zero, blue is positive and red is negative. A stack of matrices becomes a grid."""
    values = np.asarray(matrix, dtype=float)
    values = values.reshape(-1, *values.shape[-2:])
    finite = np.isfinite(values)
    shares = np.where(finite, values, 0) / (np.abs(values[finite]).max(initial=0) or 1)
    colours = _WHITE + np.abs(shares)[..., None] * (np.where(shares[..., None] < 0, _RED, _BLUE) - _WHITE)
    pixels = np.rint(colours).astype(np.uint8)
    pixels[~finite] = _NOT_FINITE
    if max(values.shape[1:]) > _LARGEST_LABELLED or values.size > _LARGEST_LABELLED**2:
        return _png(_enlarged(_grid(pixels, gap=1)))
    side = 4 * max(3, *(len(_label(value)) for value in values.flat)) + 3
    tables = [_table(*each, side) for each in zip(values, pixels, np.abs(shares) > 0.5, strict=True)]
    return _png(_enlarged(_grid(np.stack(tables), gap=2), least=2))


def _label(value: Any) -> str:
    return str(int(value)) if float(value).is_integer() and abs(value) < 1e7 else f"{value:.3g}"


def _table(values: np.ndarray, colours: np.ndarray, is_dark: np.ndarray, side: int) -> np.ndarray:
    """Each cell with its number, below a row and beside a column of indices."""
    rows, columns = values.shape
    table = np.pad(colours, ((1, 0), (1, 0), (0, 0)), constant_values=225).repeat(side, 0).repeat(side, 1)
    cells = [(r + 1, c + 1, _label(values[r, c]), 255 * is_dark[r, c]) for r, c in np.ndindex(rows, columns)]
    cells += [(r + 1, 0, str(r), 90) for r in range(rows)] + [(0, c + 1, str(c), 90) for c in range(columns)]
    for row, column, text, ink in cells:
        bits = [[int(_FONT[c][line]) >> shift & 1 for c in text for shift in (3, 2, 1, 0)] for line in range(5)]
        top, left = row * side + (side - 5) // 2, column * side + (side - 4 * len(text) - 1) // 2
        table[top : top + 5, left : left + 4 * len(text)][np.array(bits, dtype=bool)] = ink
    return table


def _grid(tiles: np.ndarray, gap: int) -> np.ndarray:
    count, height, width, channels = tiles.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    grid = np.full((rows * (height + gap) - gap, columns * (width + gap) - gap, channels), 128, dtype=np.uint8)
    for index, tile in enumerate(tiles):
        top, left = index // columns * (height + gap), index % columns * (width + gap)
        grid[top : top + height, left : left + width] = tile
    return grid


def _enlarged(pixels: np.ndarray, least: int = 1) -> np.ndarray:
    factor = max(least, math.ceil(_SHOWN_SIDE / max(pixels.shape[:2])))
    return pixels.repeat(factor, 0).repeat(factor, 1)


def _png(pixels: np.ndarray) -> bytes:
    height, width, channels = pixels.shape
    lines = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # a PNG row begins with 0, for no filter
    header = struct.pack(">IIBBBBB", width, height, 8, 2 if channels == 3 else 6, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(lines.tobytes(), 3), b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
