"""Tensors that wrap other tensors, as quantized ones do, through torch's flatten protocol."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from camshaft.distributed import shards
from camshaft.storage.errors import CheckpointError

#: The key that marks a dict as the parts of such a tensor.
MARK = "<tensor subclass>"
#: Most tensors are of these very types, which is quicker to ask than `isinstance`.
PLAIN = (Tensor, nn.Parameter)


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its values are not simply in its own memory."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not isinstance(tensor, DTensor)


def _flatten(tensor: Any, path: str = "A tensor") -> tuple[dict[str, Any], Any]:
    if not hasattr(tensor, "__tensor_flatten__"):
        raise CheckpointError(
            f"{path} is a {type(tensor).__name__}, which cannot be saved without pickle. "
            "Give that class __tensor_flatten__ and __tensor_unflatten__."
        )
    names, context = tensor.__tensor_flatten__()
    return {name: getattr(tensor, name) for name in names}, context


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """The ordinary tensors that hold this rank's values."""
    own = shards.local_part(tensor)
    if not is_wrapper(own):
        return [own]
    return [part for inner in _flatten(own)[0].values() if isinstance(inner, Tensor) for part in plain_parts(inner)]


def as_parts(tensor: Tensor, path: str, is_saveable: Callable[[Any], bool]) -> dict[str, Any] | None:
    """What to save in the tensor's place, or None if its values can be saved as they are."""
    own = shards.local_part(tensor)
    if not is_wrapper(own):
        return None
    inner, context = _flatten(own, path)
    is_weight = isinstance(tensor, nn.Parameter)  # it is loaded into the program's own, which has the context
    if (is_weight or own is not tensor) and [(t.shape, t.dtype) for t in plain_parts(own)] == [(own.shape, own.dtype)]:
        return None
    if own is not tensor:
        raise CheckpointError(
            f"{path} is a sharded {type(own).__name__}, whose pieces cannot be put together again. "
            "Use GradientSync in place of Shard, or keep it as an ordinary tensor."
        )
    parts = {MARK: _name(type(tensor)), "inner": inner, "shape": tensor.shape, "stride": tensor.stride()}
    return parts if is_weight and not is_saveable(context) else {**parts, "context": context}


@dataclass
class Flattened:
    """The saved parts of one such tensor. Those in `inner` and `context` may still be on disk."""

    parts: dict[str, Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.parts["shape"])

    def fits(self, tensor: Any) -> bool:
        if not isinstance(tensor, Tensor) or _name(type(tensor)) != self.parts[MARK]:
            return False
        own, saved = _flatten(tensor)[0], self.parts["inner"]
        return own.keys() == saved.keys() and all(
            each.fits(own[name])
            if isinstance(each, Flattened)
            else (each.shape, each.dtype) == (own[name].shape, own[name].dtype)
            for name, each in saved.items()
        )

    @torch.no_grad()
    def copy_into(self, tensor: Tensor) -> None:
        for name, each in self.parts["inner"].items():
            if isinstance(each, Flattened):
                each.copy_into(getattr(tensor, name))
            else:
                getattr(tensor, name).copy_(each.read(copy=False))

    def build(self, materialize: Callable[[Any], Any], template: Any) -> Tensor:
        """Only a class that the program has imported is used, so a file cannot have any code loaded."""
        kind: Any = next((kind for kind in _subclasses(Tensor) if _name(kind) == self.parts[MARK]), None)
        if kind is None or not hasattr(kind, "__tensor_unflatten__"):
            raise ValueError(f"it holds a {self.parts[MARK]}, and the program has not imported that class")
        if "context" not in self.parts and not self.fits(template):
            raise ValueError(f"it holds a {self.parts[MARK]}, and the program's tensor there is of another kind")
        context = materialize(self.parts["context"]) if "context" in self.parts else _flatten(template)[1]
        built: Tensor = kind.__tensor_unflatten__(
            materialize(self.parts["inner"]), context, self.parts["shape"], self.parts["stride"]
        )
        return built


def _subclasses(kind: type) -> Iterator[type]:
    children: list[type] = kind.__subclasses__()
    for child in reversed(children):  # the latest first, in case a class was defined again
        yield child
        yield from _subclasses(child)
