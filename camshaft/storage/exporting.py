"""Writing weights as safetensors files, with one tensor in memory at a time."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError

from camshaft.storage.errors import CheckpointError
from camshaft.storage.folder import sync
from camshaft.storage.reading import Stored
from camshaft.storage.sources import INDEX, SINGLE, read_index
from camshaft.storage.tensor_files import bytes_of, header

_UNITS = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "KIB": 2**10, "MIB": 2**20, "GIB": 2**30}


class Entry(NamedTuple):
    """A tensor on disk, and the type to write it in."""

    stored: Stored
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def size_in_bytes(size: int | str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([A-Z]*)", str(size).upper(), re.ASCII)
    if match is None or match[2] not in _UNITS or float(match[1]) * _UNITS[match[2]] < 1:
        raise ValueError(f"max_shard_size must be a number of bytes, or a size such as 5GB or 500MiB, not {size!r}.")
    return int(float(match[1]) * _UNITS[match[2]])


def write_file(target: Path, entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> None:
    _write_all({target: entries}, metadata, None)


def write_shards(folder: Path, entries: Mapping[str, Entry], metadata: Mapping[str, str], most_bytes: int) -> None:
    """As `save_pretrained` lays them out. A tensor is never split, so a larger one gets a file of its own."""
    if (folder / SINGLE).exists():
        raise CheckpointError(
            f"from_pretrained would read {folder / SINGLE} instead of the shards. Remove it, or name another folder."
        )
    shards: list[dict[str, Entry]] = [{}]
    filled = 0
    for key, entry in entries.items():
        if shards[-1] and filled + entry.nbytes > most_bytes:
            shards.append({})
            filled = 0
        shards[-1][key] = entry
        filled += entry.nbytes
    files = {folder / f"model-{n:05d}-of-{len(shards):05d}.safetensors": each for n, each in enumerate(shards, 1)}
    earlier = {folder / name for name in read_index(folder / INDEX).values()} if (folder / INDEX).exists() else set()
    _write_all(files, metadata, folder / INDEX)
    for path in earlier - files.keys():
        path.unlink(missing_ok=True)


def _write_all(files: Mapping[Path, Mapping[str, Entry]], metadata: Mapping[str, str], index: Path | None) -> None:
    """Nothing is replaced before all is written, and no index ever names a mixture of old and new files."""
    drafts = {path: path.with_name(f".partial.{path.name}") for path in (*files, *filter(None, [index]))}
    path = next(iter(files))
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        for path, entries in files.items():
            _stream(drafts[path], entries, metadata)
        if index is not None:
            total = sum(entry.nbytes for entries in files.values() for entry in entries.values())
            places = {key: path.name for path, entries in files.items() for key in entries}
            drafts[index].write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2))
            sync(drafts[index])
            index.unlink(missing_ok=True)
        for path, draft in drafts.items():
            os.replace(draft, path)
        sync(path.parent)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} could not be written: {error}") from error
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def _stream(path: Path, entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> None:
    """safetensors' own writer needs all tensors at once."""
    start, keys, _ = header(entries, {"format": "pt", **metadata})
    with path.open("wb") as file:
        file.write(start)
        for entry in (entries[key] for key in keys if entries[key].nbytes):
            file.write(bytes_of(entry.stored.read(copy=False).to(entry.dtype)))
    sync(path)
