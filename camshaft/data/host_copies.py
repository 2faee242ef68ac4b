"""Knowing on the host what labels on a device hold, so that counting them waits for nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from camshaft.common.torch_modes import with_lost_arguments

#: For an integer tensor on a device: its version then, and a function that returns its values on the host.
_sources: Any = WeakIdKeyDictionary()
_ON_LABELS = {"flatten", "reshape", "contiguous", "clone", "pad", "roll", "long", "cat", "masked_fill", "where"}
_ON_LABELS |= {"eq", "ne", "__eq__", "__ne__", "__invert__", "__getitem__", "repeat_interleave"}


def _could_be_labels(tensor: Any) -> bool:
    plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return plain and not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_inference())


def remember_source(moved: Tensor, source: Tensor) -> None:
    if _could_be_labels(moved) and source.is_cpu and source.stride() == moved.stride():
        _sources[moved] = moved._version, lambda: source


def _recipe(tensor: Tensor) -> Callable[[], Tensor] | None:
    whole = tensor if tensor._base is None else tensor._base
    version, source = _sources.get(whole, (None, None))
    if source is None or whole._version != version or tensor.dtype != whole.dtype:
        return None
    shape, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset() - whole.storage_offset()
    return lambda: (on_host := source()).as_strided(shape, strides, on_host.storage_offset() + offset)


def host_copy(tensor: Tensor) -> Tensor:
    """Return the same values on the host if they are known there, and otherwise the tensor."""
    recipe = _recipe(tensor)
    return tensor if recipe is None else recipe()


class FollowLabels(TorchFunctionMode):
    """Notes how labels are shifted, padded and masked on the device, so that the host can do the same if asked."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        result = func(*args, **with_lost_arguments(func, kwargs))
        if getattr(func, "__name__", "") not in _ON_LABELS:
            return result
        if _could_be_labels(result) and not result.is_cpu:
            whole = result if result._base is None else result._base  # reshape returns a view of the copy that it makes
            is_new = all(whole is not arg and whole is not getattr(arg, "_base", None) for arg in args)
            if is_new and whole not in _sources and whole.numel() == result.numel() and result.is_contiguous():
                self._note(whole, func, args, kwargs or {})
        return result

    def _note(self, result: Tensor, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        leaves, structure = torch.utils._pytree.tree_flatten((args, kwargs))
        recipes = [_recipe(leaf) if isinstance(leaf, Tensor) else lambda leaf=leaf: leaf for leaf in leaves]
        if not result.is_contiguous() or None in recipes:
            return

        def on_host() -> Tensor:
            args, kwargs = torch.utils._pytree.tree_unflatten([recipe() for recipe in recipes], structure)  # type: ignore[misc]
            values: Tensor = func(*args, **kwargs).contiguous()
            return values

        _sources[result] = result._version, on_host
