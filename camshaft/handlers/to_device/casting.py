"""Casting weights and inputs to 16 bits, and nothing else."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from camshaft.kit import map_tensors


def cast_module(module: nn.Module, device: torch.device | None, dtype: torch.dtype | None) -> None:
    """As `module.to`, but complex tensors stay complex, and tables of frequencies keep their precision."""
    if dtype is None and not any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
        module.to(device)
        return
    exact = {
        id(buffer)
        for part in (module.modules() if is_narrow(dtype) else ())
        for name, buffer in part.named_buffers(recurse=False)
        if "freq" in name or (buffer.ndim == 1 and name in part._non_persistent_buffers_set)
    }

    def cast(t: Tensor) -> Tensor:  # a meta tensor stays one until it is given values
        return t.to(None if t.is_meta else device, dtype if t.is_floating_point() and id(t) not in exact else None)

    module._apply(cast)


def is_narrow(dtype: torch.dtype | None) -> bool:
    return dtype is not None and dtype.itemsize < 4


class Originals:
    """Which tensor of a batch is a target is known only after the forward pass, so all are kept unrounded."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._by_copy: dict[Tensor, tuple[int, Tensor]] = {}

    def cast(self, batch: Any) -> Any:
        self._by_copy = {}
        return map_tensors(batch, self._cast)

    def _cast(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.dtype == self._dtype:
            return tensor
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            copy = tensor.to(self._dtype)  # an inference tensor would have no version
        self._by_copy[copy] = copy._version, tensor
        return copy

    def restore(self, tensor: Tensor) -> Tensor:
        """The unrounded values of a tensor that `cast` made, or of a view of one. Any other is returned as it is."""
        whole = tensor if tensor._base is None else tensor._base
        version, original = self._by_copy.get(whole, (None, None))
        if original is None or version != whole._version or tensor.dtype != whole.dtype:
            return tensor
        if whole is tensor:
            return original
        alike = torch.empty_like(whole, dtype=original.dtype).copy_(original)  # with the copy's strides
        return alike.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    @property
    def has_rounded(self) -> bool:
        return bool(self._by_copy)
