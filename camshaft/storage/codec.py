"""State as JSON, with its tensors kept aside. Decoding builds only the types listed here."""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from camshaft.storage import left_out, subclasses
from camshaft.storage.errors import CheckpointError, Damaged
from camshaft.storage.tensor_files import can_hold

MAX_DEPTH = 32

_SEQUENCES: dict[str, Any] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_SPARSE_LAYOUTS = {str(layout): layout for layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)}
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def encode(value: Any, put: Callable[[Tensor, str], Any], path: str = "", depth: int = 0) -> Any:
    """`put(tensor, path)` stores a tensor and returns a JSON reference to it."""
    if depth > MAX_DEPTH:
        raise CheckpointError(f"{path[:200]} is nested over {MAX_DEPTH} deep, or holds itself. Flatten it.")

    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) in subclasses.PLAIN and value.layout == torch.strided:
        if not can_hold(value.dtype) and value.dtype != torch.complex128:  # which is saved as pairs of floats
            raise CheckpointError(f"{path} has the dtype {value.dtype}, which cannot be saved. Keep it in another.")
        return {"tensor": put(value, path)}

    def inner(item: Any, key: object) -> Any:
        return encode(item, put, f"{path}/{key}" if path else str(key), depth + 1)

    def pairs() -> list[Any]:
        return [[key if type(key) is str else inner(key, "key"), inner(item, key)] for key, item in value.items()]

    if type(value) is dict:
        return {"dict": pairs()}
    if isinstance(value, Tensor) and value.layout != torch.strided:
        return {"sparse": _sparse_parts(value, put, path)}
    if isinstance(value, Tensor):
        parts = subclasses.as_parts(value, path, _is_saveable)
        return {"tensor": put(value, path)} if parts is None else encode(parts, put, path, depth + 1)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject and value.dtype.names is None:
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {"numpy": [value.dtype.str, shape, put(_as_tensor(value.tobytes()), path)]}
    if type(value) is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if isinstance(value, list):
        return [inner(item, index) for index, item in enumerate(value)]
    for tag, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return {tag: [inner(item, index) for index, item in enumerate(value)]}
    if isinstance(value, Mapping):
        tag = next((tag for tag, kind in _MAPPINGS.items() if isinstance(value, kind)), "dict")
        return {tag: pairs()}
    if isinstance(value, deque):
        return {"deque": [value.maxlen, inner(list(value), "items")]}
    if isinstance(value, bytes):
        return {"bytes": put(_as_tensor(value), path)}
    if isinstance(value, complex):
        return {"complex": [repr(value.real), repr(value.imag)]}
    for tag, kind in (("dtype", torch.dtype), ("device", torch.device), ("path", PurePath)):
        if isinstance(value, kind):
            return {tag: str(value)}
    raise CheckpointError(
        f"{path} is a {type(value).__name__}, which cannot be saved without pickle. A state_dict may hold tensors, "
        "arrays, numbers, text and bytes, in lists, tuples, sets and dicts."
    )


def _is_saveable(value: Any) -> bool:
    try:
        encode(value, lambda tensor, path: None)
    except CheckpointError:
        return False
    return True


def _as_tensor(raw: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(bytearray(raw), np.uint8))


def _sparse_parts(tensor: Tensor, put: Callable[[Tensor, str], Any], path: str) -> dict[str, Any]:
    if str(tensor.layout) not in _SPARSE_LAYOUTS:
        raise CheckpointError(f"{path} has the layout {tensor.layout}, which cannot be saved. Keep it as COO or CSR.")
    listed = tensor.detach().to_sparse()
    parts = {"indices": put(listed._indices(), f"{path}/indices"), "values": put(listed._values(), f"{path}/values")}
    return {**parts, "shape": list(tensor.shape), "coalesced": listed.is_coalesced(), "layout": str(tensor.layout)}


def _sparse(body: dict[str, Any], get: Callable[[Any], Any]) -> Tensor:
    indices, values = _read(get(body["indices"])), _read(get(body["values"]))
    listed = torch.sparse_coo_tensor(
        indices, values, body["shape"], is_coalesced=body["coalesced"], check_invariants=True
    )
    return listed.to_sparse(layout=_SPARSE_LAYOUTS[body["layout"]])


def _read(stored: Any) -> Tensor:
    tensor: Tensor = stored if isinstance(stored, Tensor) else stored.read()
    return tensor


def decode(node: Any, get: Callable[[Any], Any], depth: int = 0) -> Any:
    """`get(reference)` returns a tensor, or something whose `read()` gives one."""
    try:
        return _decode(node, get, depth)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        if isinstance(error, CheckpointError):
            raise
        raise Damaged(f"Its state cannot be decoded: {error!r}") from error


def _decode(node: Any, get: Callable[[Any], Any], depth: int) -> Any:
    if depth > MAX_DEPTH:
        raise Damaged(f"Its state is nested over {MAX_DEPTH} deep.")

    def inner(item: Any) -> Any:
        return _decode(item, get, depth + 1)

    if isinstance(node, list):
        return [inner(item) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, body),) = node.items()
    if tag in _SEQUENCES:
        return _SEQUENCES[tag]([inner(item) for item in body])
    if tag in _MAPPINGS:
        items = {inner(key): inner(item) for key, item in body}
        if left_out.MARK in items:
            return left_out.LeftOut.from_dict(items)
        return subclasses.Flattened(items) if subclasses.MARK in items else _MAPPINGS[tag](items)
    decoders: dict[str, Callable[[], Any]] = {
        "tensor": lambda: get(body),
        "numpy": lambda: _array(body[0], body[1], get(body[2])),
        "sparse": lambda: _sparse(body, get),
        "float": lambda: float(body),
        "deque": lambda: deque(inner(body[1]), body[0]),
        "bytes": lambda: _read(get(body)).numpy().tobytes(),
        "complex": lambda: complex(float(body[0]), float(body[1])),
        "dtype": lambda: _DTYPES[body],
        "device": lambda: torch.device(body),
        "path": lambda: Path(body),
    }
    return decoders[tag]()


def _array(dtype: str, shape: list[int] | None, data: Any) -> Any:
    raw = _read(data).numpy().tobytes()
    if not np.dtype(dtype).itemsize:  # an empty string
        return np.zeros(shape or (), dtype)[()]
    values = np.frombuffer(raw, np.dtype(dtype)).copy()
    return values[0] if shape is None else values.reshape(shape)
