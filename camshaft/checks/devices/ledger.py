"""The record of a trial run: where each tensor would be, and what would have failed."""

from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from camshaft.checks.devices.origins import Origin, made_here, users_line
from camshaft.checks.devices.report import Finding
from camshaft.checks.devices.rules import HOST_LENGTHS, tensors_among

_OUTSIDE = Origin("outside")
_OPERATIONS = {"__getitem__": "Indexing", "__setitem__": "Assigning by index"}


class Ledger:
    def __init__(self) -> None:
        self._origins = WeakIdKeyDictionary()  # None stands for the device
        self.arrays: dict[Origin, np.ndarray[Any, Any]] = {}
        self.moved: set[Origin | None] = set()
        self.faults: dict[Finding, None] = {}  # an ordered set: a loop repeats its faults

    def mark(self, tensors: Any, origin: Origin | None) -> None:
        """Place new tensors on the CPU for a reason, or with None on the device. Views stay put."""
        for tensor in tensors_among(tensors):
            self._origins.setdefault(_memory(tensor), origin)

    def strand(self, tensor: Tensor, origin: Origin) -> bool:
        """If a tensor has not moved to the device, record this as the reason and return True."""
        if self.on_device(tensor):
            return False
        self._origins[_memory(tensor)] = origin
        return True

    def origin(self, value: Any) -> Origin | None:
        """Why a tensor, or one about to be made from `value`, is on the CPU. None if it is not."""
        if is_lazy(value):
            return None  # it has no memory yet, and gets it on the device
        if isinstance(value, Tensor):
            known: Origin | None = self._origins.setdefault(_memory(value), _OUTSIDE)
            return known
        return self.array_at(value) or made_here("numpy" if isinstance(value, np.ndarray) else "made")

    def on_device(self, tensor: Tensor) -> bool:
        return self.origin(tensor) is None

    def array_at(self, value: Any) -> Origin | None:
        """The batch's numpy array that `value` shares its memory with, if any."""
        if isinstance(value, Tensor | np.ndarray):
            address = value.data_ptr() if isinstance(value, Tensor) else value.ctypes.data
            for origin, array in self.arrays.items():
                if address in range(*byte_bounds(array)):
                    return origin
        return None

    def mixed(self, operation: str, tensor: Tensor) -> None:
        origin = self.origin(tensor)
        assert origin is not None
        name = _OPERATIONS.get(operation, f"{operation.strip('_')}()")
        self._fault(f"{name} mixes devices: {origin.cause}.", origin.fix, origin.path)

    def needs_host(self, operation: str) -> None:
        if operation in HOST_LENGTHS:
            problem = f"{operation.strip('_')}() needs its lengths or indices on the CPU, not on the device."
            self._fault(problem, "Pass them with .cpu().")
        elif operation in ("numpy", "__array__"):
            self._fault(
                "numpy cannot read a tensor that is on the device.",
                "Use torch's functions, do it in the collate function, or call .detach().cpu().numpy().",
            )
        else:
            self._fault(f"{operation}() works only on the CPU, but its tensor is on the device.", "Call .cpu() first.")

    def cpu_generator(self, operation: str) -> None:
        self._fault(
            f"{operation}() draws on the device from a generator of the CPU.",
            "Draw on the CPU and move the result with .to(x.device), or leave the generator out.",
        )

    def _fault(self, problem: str, fix: str, path: str | None = None) -> None:
        self.faults[Finding(problem, fix, path, *users_line())] = None


def _memory(tensor: Tensor) -> object:
    """The device belongs to the memory, so views, `.data` and `nn.Parameter(x)` need no rule."""
    tensor = torch.func.debug_unwrap(tensor)
    return tensor.untyped_storage() if tensor.layout == torch.strided and not is_lazy(tensor) else tensor
