"""The safetensors format, where its library cannot serve.

The library cannot stream a file or reach an object store, and takes several times as long for many small tensors.
A file is the length of a header, that header as JSON, and the tensors' bytes.
"""

import functools
import hashlib
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save
from torch import Tensor

from camshaft.common.paths import Location
from camshaft.common.remote_path import PIECE, RemoteFile, RemotePath
from camshaft.storage.errors import CheckpointError

_LONGEST_HEADER = 100_000_000  # as in safetensors
_SMALL_WRITES = 2**20


@functools.cache
def _described(dtype: torch.dtype) -> tuple[str, int]:
    """safetensors' name for a type, and how many of its numbers are packed into one of torch's elements."""
    try:
        sample = save({"x": torch.zeros(dtype.itemsize, dtype=torch.uint8, device="cpu").view(dtype)})
    except (KeyError, SafetensorError) as error:
        raise CheckpointError(f"A safetensors file cannot hold {dtype}. Use load_model on the checkpoint.") from error
    entry = json.loads(sample[8 : 8 + int.from_bytes(sample[:8], "little")])["x"]
    return entry["dtype"], entry["shape"][0]


@functools.cache
def can_hold(dtype: torch.dtype) -> bool:
    if not str(dtype).startswith(("torch.q", "torch.complex32")):
        with suppress(CheckpointError):
            return bool(_described(dtype))
    return False


@functools.cache
def _dtypes() -> dict[str, torch.dtype]:
    """By safetensors' names for them."""
    known = [each for each in vars(torch).copy().values() if isinstance(each, torch.dtype)]
    return {_described(dtype)[0]: dtype for dtype in known if can_hold(dtype)}


def header(tensors: Mapping[str, Any], metadata: Mapping[str, str]) -> tuple[bytes, list[str], int]:
    """For things with a `dtype` and a `shape`: a file's start, the order in which their bytes follow, and its size."""
    keys = sorted(tensors, key=lambda key: -tensors[key].dtype.itemsize)  # so that each is aligned
    # As text, since thousands of dicts would set off the garbage collector.
    fields, end = [f'"__metadata__":{json.dumps(metadata)}'], 0
    for key in keys:
        dtype, shape = tensors[key].dtype, list(tensors[key].shape)
        start, end, (name, packed) = end, end + math.prod(shape) * dtype.itemsize, _described(dtype)
        if shape:
            shape[-1] *= packed
        fields.append(f'{json.dumps(key)}:{{"dtype":"{name}","shape":{shape},"data_offsets":[{start},{end}]}}')
    text = f"{{{','.join(fields)}}}".encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LONGEST_HEADER:
        raise CheckpointError(
            f"The numbers, text and names in the state take {len(text) / 1e6:.0f} MB, and a file with over "
            f"{_LONGEST_HEADER / 1e6:.0f} MB of them could not be read back. In each state_dict, keep long lists and "
            "texts as tensors, arrays or bytes."
        )
    return len(text).to_bytes(8, "little") + text, keys, 8 + len(text) + end


def bytes_of(tensor: Tensor) -> memoryview:
    """For a contiguous tensor on the host, this is its own memory."""
    return tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())


def save_file(tensors: Mapping[str, Tensor], path: Location, metadata: Mapping[str, str]) -> dict[str, Any]:
    """Write them from where they are, with no copy of the whole. Returns the file's entry in the manifest."""
    (start, keys, size), digest = header(tensors, metadata), hashlib.sha256()

    def pieces() -> Iterator[memoryview]:
        nonlocal digest
        digest = hashlib.sha256()
        for view in itertools.chain([memoryview(start)], (bytes_of(tensors[key]) for key in keys)):
            for offset in range(0, len(view), PIECE):
                digest.update(piece := view[offset : offset + PIECE])
                yield piece

    if isinstance(path, RemotePath):
        path.upload(pieces, size)
    else:
        with path.open("wb", buffering=_SMALL_WRITES) as file:
            file.writelines(pieces())
    return {"sha256": digest.hexdigest(), "bytes": size}


class RemoteTensors:
    """Like the result of `safe_open`. It has read only the header, and downloads what it is asked for."""

    def __init__(self, path: RemotePath) -> None:
        self._file = file = RemoteFile(path)
        length = int.from_bytes(file.piece(0, 8), "little") if file.size > 8 else 0
        if not 0 < length <= min(_LONGEST_HEADER, file.size - 8):
            raise SafetensorError("it has no header")
        file.fill(memoryview(text := bytearray(length)), 8)
        try:
            fields = json.loads(text)
            self._metadata: dict[str, str] | None = fields.pop("__metadata__", None)
            self._tensors = {name: self._checked(name, entry, 8 + length) for name, entry in sorted(fields.items())}
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise SafetensorError(f"its header is invalid: {error!r:.200}") from error

    def _checked(self, name: str, entry: dict[str, Any], first_byte: int) -> tuple[torch.dtype, list[int], int]:
        dtype, shape, (start, stop) = _dtypes()[entry["dtype"]], list(entry["shape"]), entry["data_offsets"]
        shape[-1:] = (n // _described(dtype)[1] for n in shape[-1:])
        are_counts = all(type(n) is int and n >= 0 for n in (*shape, start, stop))
        if not are_counts or stop - start != math.prod(shape) * dtype.itemsize or first_byte + stop > self._file.size:
            raise ValueError(f"{name} does not fit its place in the file")
        return dtype, shape, first_byte + start

    def keys(self) -> list[str]:
        return list(self._tensors)

    def metadata(self) -> dict[str, str] | None:
        return self._metadata

    def get_slice(self, name: str) -> SimpleNamespace:
        return SimpleNamespace(get_shape=self._tensors[name][1].copy)

    def download(self, name: str, part: tuple[slice, ...]) -> Tensor:
        """Return `tensor[part]`. Only the rows that `part` touches are fetched, since those lie together."""
        dtype, shape, start = self._tensors[name]
        if part:
            start += part[0].start * math.prod(shape[1:]) * dtype.itemsize
            shape, part = [part[0].stop - part[0].start, *shape[1:]], (slice(None), *part[1:])
        rows = torch.empty(shape, dtype=dtype, device="cpu")
        self._file.fill(bytes_of(rows), start)
        return rows[part]
