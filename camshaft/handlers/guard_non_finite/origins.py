"""Following values that are not finite through a forward pass.

Many such values do no harm, as the -inf of an attention mask and a NaN that marks a missing target. So the first
one to appear proves nothing. Each tensor that holds some remembers where they came from, an operation's result
inherits that from its arguments, and only an origin that reaches a weight's gradient is blamed.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .values import MINUS_INFINITY, NAN, kind_in, readable

_UNINITIALISED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_")
_FILLING = ("fill", "full", "where", "tensor", "__setitem__", "scatter")


class Origin(NamedTuple):
    """Where values that are not finite first were."""

    #: "input", "weight", "forward", "loss", "listener" or "backward".
    place: str
    #: What the message calls it.
    label: str
    kind: str
    #: When it was, in terms that ranks which exchange values have in common.
    clock: tuple[int, ...]
    #: Whether the values were handed to the pass or written in as constants, and so may be meant.
    is_given: bool = False
    #: A sentence more for the message.
    remark: str = ""

    @property
    def is_mask(self) -> bool:
        return self.is_given and self.kind == MINUS_INFINITY


class _Source(NamedTuple):
    origin: Origin
    values: Tensor
    kind: str
    requires_grad: bool

    def suspicion(self) -> tuple[bool, ...]:
        """Of several arguments, a mask is the least likely cause, and what the model has computed the most likely."""
        return not self.origin.is_mask, self.requires_grad, self.kind == NAN, not self.origin.is_given


class Origins:
    """`made_here(operation, kind)` describes the present place, and `found(tensor, kind)` a tensor never seen."""

    def __init__(self, made_here: Callable[[str, str], Origin], found: Callable[[Tensor, str], Origin]) -> None:
        self._made_here, self._found = made_here, found
        #: By storage, so that views and detached tensors share their origin.
        self._known: Any = WeakIdKeyDictionary()

    def mark(self, tensor: Tensor, origin: Origin) -> None:
        if (values := readable(tensor)) is not None:
            self._known[values.untyped_storage()] = origin

    def of(self, tensors: Sequence[Tensor]) -> Origin | None:
        """Return the likeliest origin of the values in these tensors that are not finite, if there are any."""
        sources = self._sources(tensors)
        return max(sources, key=_Source.suspicion).origin if sources else None

    def _sources(self, tensors: Sequence[Tensor], written: Any = None) -> list[_Source]:
        sources = []
        for tensor in tensors:
            if (values := readable(tensor)) is None or (kind := kind_in(values)) is None:
                continue
            storage = values.untyped_storage()
            known = self._known.get(storage)
            if known is not None or storage is not written:
                sources.append(_Source(known or self._found(tensor, kind), values, kind, tensor.requires_grad))
        return sources

    def follow(self, name: str, tensors: list[Tensor], numbers: list[Any], result: Tensor, in_place: bool) -> None:
        """Give the result of an operation on these tensors and other arguments its origin."""
        for weight in (readable(each) for each in tensors if isinstance(each, nn.Parameter)):
            if weight is not None:  # it is its own origin, and not the operations that gathered its shards
                self._known.pop(weight.untyped_storage(), None)
        if name in _UNINITIALISED or (values := readable(result)) is None:
            return
        storage = values.untyped_storage()
        if not in_place and any(
            (each := readable(t)) is not None and each.untyped_storage() is storage for t in tensors
        ):
            return
        if (kind := kind_in(values)) is None:
            if values.nbytes == storage.nbytes():
                self._known.pop(storage, None)
            return
        sources, here = self._sources(tensors, storage), self._made_here(name, kind)
        is_filled = any(word in name for word in _FILLING) and (not tensors or any(map(_is_infinite, numbers)))
        if not sources:
            self._known[storage] = here._replace(is_given=is_filled)
            return
        origin = max(sources, key=_Source.suspicion).origin
        if origin.is_mask and kind != MINUS_INFINITY and not _spreads_its_input(name, origin):
            origin = here._replace(remark=f"That operation was given the -inf of {origin.label}.")
        elif origin.is_given and not is_filled and _adds_its_own(name, values, sources):
            origin = here._replace(remark=f"That operation was also given the {origin.kind} of {origin.label}.")
        elif kind == NAN != origin.kind and not origin.remark:
            origin = origin._replace(remark=f"It became NaN in {here.label}.")
        self._known[storage] = origin


def _is_infinite(number: Any) -> bool:
    return isinstance(number, float) and not math.isfinite(number)


def _spreads_its_input(name: str, origin: Origin) -> bool:
    """A -inf in the data or in a weight is a mask only to attention. To a linear layer it is a bad value."""
    return origin.place in ("input", "weight") and "softmax" not in name and "attention" not in name


def _adds_its_own(name: str, result: Tensor, sources: list[_Source]) -> bool:
    """Whether an operation that works element by element has made such a value from finite ones."""
    if not _is_pointwise(name):
        return False
    own = ~result.isfinite()
    try:
        for source in sources:
            own &= source.values.isfinite()
    except RuntimeError:  # the parts of sharded or sparse tensors need not line up
        return False
    return bool(own.any())


@cache
def _is_pointwise(name: str) -> bool:
    operator = getattr(torch.ops.aten, name, None) if not name.startswith("_") else None
    overloads = operator.overloads() if operator is not None and hasattr(operator, "overloads") else []
    return any(torch.Tag.pointwise in getattr(operator, overload).tags for overload in overloads)
