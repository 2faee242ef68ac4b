"""Reading a checkpoint, each rank only the parts of each tensor that it needs."""

import json
import math
import os
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from camshaft.common.buckets import in_parallel
from camshaft.common.paths import Location
from camshaft.common.remote_path import RemotePath
from camshaft.distributed import shards
from camshaft.distributed.devices import available_devices
from camshaft.storage import codec
from camshaft.storage.errors import CheckpointError, Damaged
from camshaft.storage.left_out import LeftOut
from camshaft.storage.manifest import FILE_NAME, Manifest
from camshaft.storage.subclasses import Flattened
from camshaft.storage.tensor_files import RemoteTensors


@contextmanager
def utf8_name(path: Path) -> Iterator[str]:
    """Yield a name under which safetensors can open the file. It takes none that is not UTF-8."""
    if not any("\ud800" <= character <= "\udfff" for character in str(path)):
        yield str(path)
        return
    with path.open("rb") as file:
        yield f"/dev/fd/{file.fileno()}"


def open_file(path: Location, *, streaming: bool = False) -> Any:
    """Map a safetensors file. With `streaming`, a tensor's pages leave the process when that tensor is freed."""
    if isinstance(path, RemotePath):
        return RemoteTensors(path)
    if streaming:
        return _MappedAnew(path)
    with utf8_name(path) as name:
        return safe_open(name, "pt")


class _MappedAnew:
    """Pages that were read count as the process's memory for as long as their mapping lives."""

    def __init__(self, path: Path) -> None:
        self._path, self._file, self._identity = path, open_file(path), path.stat()
        self.keys, self.metadata, self.get_slice = self._file.keys, self._file.metadata, self._file.get_slice

    def get_tensor(self, name: str) -> Any:
        with suppress(OSError):  # a run may have pruned or replaced the file, and the first mapping still has it
            file = open_file(self._path)
            if os.path.samestat(self._identity, self._path.stat()):
                return file.get_tensor(name)
        return self._file.get_tensor(name)


class Stored:
    """A tensor that is still on disk, whole or in pieces."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._pieces: list[tuple[Any, dict[str, Any]]] = []

    def add_piece(self, file: Any, note: dict[str, Any]) -> None:
        self._pieces.append((file, note))

    @property
    def shape(self) -> tuple[int, ...]:
        file, note = self._pieces[0]
        return tuple(note.get("shape", self._piece_shape(file, note)))

    def _piece_shape(self, file: Any, note: dict[str, Any]) -> list[int]:
        own: list[int] = file.get_slice(self._name).get_shape()
        return own[:-1] if note.get("complex") else own

    @property
    def dtype(self) -> torch.dtype:
        return self._mapped(*self._pieces[0], (slice(0, 0),)[: len(self.shape)]).dtype

    @property
    def device(self) -> str:
        """The kind of device that it was on, if there is one here."""
        kind = self._pieces[0][1].get("device", "cpu")
        return kind if kind in available_devices() else "cpu"

    def read(self, box: shards.Box | None = None, *, copy: bool = True) -> Tensor:
        """Without `copy`, the result may be a view of the mapped file."""
        if box is None and "offset" not in self._pieces[0][1]:
            tensor = self._mapped(*self._pieces[0])
            return tensor.clone() if copy else tensor
        box = box or [(0, size) for size in self.shape]
        result, filled = torch.empty([stop - start for start, stop in box], dtype=self.dtype, device="cpu"), 0
        for file, note in self._pieces:
            shape = self._piece_shape(file, note)
            offset = note.get("offset", [0] * len(shape))
            spans = [
                (max(start, at), min(stop, at + size))
                for (start, stop), at, size in zip(box, offset, shape, strict=True)
            ]
            if all(low < high for low, high in spans):
                source = tuple(slice(low - at, high - at) for (low, high), at in zip(spans, offset, strict=True))
                place = tuple(slice(low - at, high - at) for (low, high), (at, _) in zip(spans, box, strict=True))
                result[place] = self._mapped(file, note, source)
                filled += math.prod(high - low for low, high in spans)
        if filled != result.numel():
            raise Damaged(f"The saved pieces of {self._name} do not make up the whole tensor.")
        return result

    def _mapped(self, file: Any, note: dict[str, Any], part: tuple[slice, ...] = ()) -> Tensor:
        remote = isinstance(file, RemoteTensors)
        tensor: Tensor = file.download(self._name, part) if remote else file.get_tensor(self._name)[part]
        # A copy, since complex128 needs an alignment that the file does not have.
        return torch.view_as_complex(tensor.clone()) if note.get("complex") else tensor

    def like(self, template: Any, *, copy: bool = True) -> Tensor:
        """Sharded as `template` is, or whole if that is no distributed tensor of this shape."""
        if isinstance(template, DTensor) and tuple(template.shape) == self.shape:
            return shards.like(self.read(shards.local_box(template)), template)
        return self.read(copy=copy)

    @torch.no_grad()
    def copy_into(self, tensor: Tensor) -> None:
        """Fill this rank's part of a tensor of the same shape, which keeps its type."""
        part = self.read(shards.local_box(tensor) if isinstance(tensor, DTensor) else None, copy=False)
        if isinstance(tensor, nn.Parameter) and part.itemsize == 1 < tensor.itemsize:
            raise CheckpointError(f"{self._name} is quantized to {part.dtype}. Load the model's unquantized weights.")
        own = shards.local_part(tensor)
        own.copy_(part.reshape(own.shape))


class CheckpointReader:
    def __init__(self, folder: Location, manifest: Manifest, *, streaming: bool = False) -> None:
        self.folder, self.manifest, self._streaming = folder, manifest, streaming
        self._parts: dict[str, tuple[Any, dict[str, Stored]]] = {}

    def has(self, part: str) -> bool:
        return any(name.split(".")[0] == part for name in self.manifest.files)

    def tree(self, part: str, rank: int = 0) -> Any:
        """The part's state, with `Stored` in place of tensors. `rank` chooses among the parts `local`."""

        def get(reference: list[str]) -> Stored:
            return self._open(reference[0], rank)[1][reference[1]]

        return codec.decode(self._open(part, rank)[0], get)

    def _open(self, part: str, rank: int) -> tuple[Any, dict[str, Stored]]:
        key = f"{part}.{rank}" if part == "local" else part
        if key in self._parts:
            return self._parts[key]
        tree = None
        tensors: dict[str, Stored] = {}
        matches = (match for match in map(FILE_NAME.fullmatch, self.manifest.files) if match and match[1] == part)
        names = [match[0] for match in matches if part != "local" or int(match[2] or 0) == rank]
        for file, own_tree, notes in (in_parallel if isinstance(self.folder, RemotePath) else map)(self._header, names):
            tree = tree if own_tree is None else own_tree
            for each, note in notes.items():
                tensors.setdefault(each, Stored(each)).add_piece(file, note)
        if tree is None:
            raise Damaged(f"{self.folder} lacks its part {part!r}.")
        self._parts[key] = tree, tensors
        return self._parts[key]

    def _header(self, name: str) -> tuple[Any, Any, dict[str, dict[str, Any]]]:
        """The opened file, its tree if it has one, and the note of each of its tensors."""
        path = self.manifest.files_in(self.folder) / name
        try:
            file = open_file(path, streaming=self._streaming)
            header = json.loads(file.metadata()["camshaft"])
            return file, header.get("tree"), {each: header["notes"].get(each, {}) for each in file.keys()}  # noqa: SIM118
        except (SafetensorError, KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise Damaged(f"{path} cannot be read: {error!r}") from error


def materialize(tree: Any, template: Any = None) -> Any:
    """Read every tensor, sharded and placed like the one at the same place in `template`."""
    if isinstance(tree, Stored):
        tensor = tree.like(template)
        return tensor.to(template.device if isinstance(template, Tensor) else tree.device)
    if isinstance(tree, LeftOut):  # the program has that value itself
        return template
    if isinstance(tree, Flattened):
        return tree.build(materialize, template)
    if isinstance(tree, dict):
        for key, item in tree.items():
            tree[key] = materialize(item, template.get(key) if isinstance(template, Mapping) else None)
        return defaultdict(template.default_factory, tree) if isinstance(template, defaultdict) else tree
    if isinstance(tree, list | deque) or type(tree) is tuple:
        fits = isinstance(template, list | tuple | deque) and len(template) == len(tree)
        items = [materialize(item, template[index] if fits else None) for index, item in enumerate(tree)]
        return deque(items, tree.maxlen) if isinstance(tree, deque) else type(tree)(items)
    return tree
