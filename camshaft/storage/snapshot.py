"""A copy of the state on the host, which can be written while training goes on."""

import gc
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from camshaft.distributed import shards
from camshaft.storage import codec
from camshaft.storage.subclasses import PLAIN, is_wrapper, plain_parts

#: By part and name. They are used again by the next snapshot, since new pages cost more than the copy.
Buffers = dict[tuple[str, str], Tensor]


@contextmanager
def collector_paused() -> Iterator[None]:
    """A snapshot makes a few short-lived containers for each tensor, and collecting would take most of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Snapshot:
    """This rank's share of a checkpoint.

    The first rank keeps what all ranks share, each keeps its own part `local`, and each piece of a
    sharded tensor is kept by one of the ranks that hold it. Tied tensors are kept once.
    """

    def __init__(self, rank: int, buffers: Buffers) -> None:
        self.rank = rank
        self.tensors: dict[str, dict[str, Tensor]] = defaultdict(dict)
        #: The parameters and buffers to check before writing, and whether infinity is allowed in each.
        self.weights: list[tuple[str, Tensor, bool]] = []
        self._buffers, self._spare = buffers, dict(buffers)
        buffers.clear()
        self._trees: dict[str, str] = {}
        self._notes: dict[str, dict[str, Any]] = defaultdict(dict)
        self._names: set[tuple[str, str]] = set()
        self._seen: dict[Any, tuple[Tensor, list[str]]] = {}
        self._sharded: set[str] = set()
        self._devices: set[torch.device] = set()

    def add(self, part: str, tree: Any) -> None:
        self._trees[part] = json.dumps(codec.encode(tree, lambda tensor, path: self._put(part, tensor, path)))

    def has(self, part: str) -> bool:
        return part in self._trees

    def finish(self) -> None:
        for device in self._devices:
            torch.cuda.synchronize(device)
        self._seen.clear()
        self._names.clear()
        self._spare.clear()

    def files(self) -> dict[str, tuple[dict[str, Tensor], dict[str, str]]]:
        """By file name: the tensors and the metadata."""
        files = {}
        for part, tree in self._trees.items():
            has_tree = part == "local" or self.rank == 0
            if has_tree or self.tensors[part]:
                split = part == "local" or part in self._sharded
                name = f"{part}.rank_{self.rank:05d}.safetensors" if split else f"{part}.safetensors"
                fields = f'"notes": {json.dumps(self._notes[part])}' + (f', "tree": {tree}' if has_tree else "")
                files[name] = self.tensors[part], {"format": "pt", "camshaft": f"{{{fields}}}"}
        return files

    def _put(self, part: str, tensor: Tensor, path: str) -> list[str]:
        is_plain = type(tensor) in PLAIN
        is_sharded = not is_plain and isinstance(tensor, DTensor)
        if is_sharded and part == "local":
            part = "state"
        key = identity(tensor), part == "local"
        if key in self._seen:
            return self._seen[key][1]
        name = path if path.isascii() else path.encode(errors="backslashreplace").decode()  # a header is UTF-8
        while (part, name) in self._names or name == "__metadata__":
            name += "'"
        self._names.add((part, name))
        self._seen[key] = tensor, [part, name]  # the tensor too, or its address could be used again
        if is_sharded:
            assert isinstance(tensor, DTensor)
            self._sharded.add(part)
            if shards.is_first_copy(tensor, self.rank):
                box = shards.local_box(tensor)
                piece = plain_parts(tensor)[0].reshape([stop - start for start, stop in box])
                self._keep(part, name, piece, shape=list(tensor.shape), offset=[start for start, _ in box])
        elif part == "local" or self.rank == 0:
            self._keep(part, name, tensor if is_plain else plain_parts(tensor)[0])
        return [part, name]

    def _keep(self, part: str, name: str, tensor: Tensor, **note: Any) -> None:
        tensor = tensor.detach() if tensor.requires_grad else tensor
        if not tensor.is_cpu and part in ("state", "local"):
            note["device"] = tensor.device.type
        if tensor.dtype == torch.complex128:  # safetensors has no such type
            tensor, note["complex"] = torch.view_as_real(tensor.resolve_conj()), True
        buffer = self._spare.pop((part, name), None)
        if buffer is None or buffer.shape != tensor.shape or buffer.dtype != tensor.dtype:
            buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        buffer.copy_(tensor, non_blocking=tensor.is_cuda)
        if tensor.is_cuda:
            self._devices.add(tensor.device)
        self.tensors[part][name] = self._buffers[part, name] = buffer
        if note:
            self._notes[part][name] = note


def identity(tensor: Tensor) -> Any:
    """Equal for two names of one tensor, and different for two views into one storage."""
    has_no_memory = type(tensor) not in PLAIN and (isinstance(tensor, DTensor) or is_wrapper(tensor))
    if has_no_memory or tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    signs = tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), signs


def is_finite(tensor: Tensor, *, allow_infinity: bool = False) -> bool:
    values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if values.layout != torch.strided or not values.is_floating_point() or not values.numel() or values.itemsize == 1:
        return True
    if math.isfinite(values.detach().sum()):
        return True
    extremes = torch.stack(torch.aminmax(values))  # a NaN shows in the extremes, and they need no large buffer
    return not extremes.isnan().any() and (allow_infinity or not extremes.isinf().any())


def first_non_finite(snapshot: Snapshot) -> str | None:
    return next((name for name, tensor, allow in snapshot.weights if not is_finite(tensor, allow_infinity=allow)), None)
