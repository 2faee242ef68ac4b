"""How a model's weights lie over the ranks, and lending them to handlers that move or cast them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from camshaft.distributed.layout import Layout
from camshaft.kit import fingerprint, gather_json

_TENSOR_AXES = ("tensor", "tp")
_ELEMENTS_COMPARED = 64


def reshard(model: nn.Module) -> None:
    """With no backward pass to free them, a sharded model would keep whole weights that soon go stale."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def is_split(model: nn.Module) -> bool:
    """Return whether a rank holds only a part of some weight."""
    return any(isinstance(parameter, DTensor) for parameter in model.parameters())


def tensor_size(model: nn.Module) -> int:
    """Return how many ranks compute one copy of the model together, and so need the same batches."""
    sharded = any(isinstance(module, FSDPModule) for module in model.modules())
    for mesh in {parameter.device_mesh for parameter in model.parameters() if isinstance(parameter, DTensor)}:
        axes: list[Any] = [name for name in mesh.mesh_dim_names or () if name in _TENSOR_AXES]
        if axes or not sharded:
            ranks = dist.get_process_group_ranks(mesh.get_group(axes[0] if axes else mesh.ndim - 1))
            if ranks != list(range(ranks[0], ranks[0] + len(ranks))):
                raise ValueError("Tensor-parallel peers must be neighbouring ranks. Use the TensorParallel handler.")
            return len(ranks)
    return 1


def check_same_weights(model: nn.Module, layout: Layout) -> None:
    """Collective. Ensemble peers may be different models, but ranks that share out the data may not."""
    if layout.data_size == 1:
        return
    whole = [parameter for parameter in model.parameters() if type(parameter) is nn.Parameter]
    marks, peers = (
        gather_json(layout, fingerprint(whole, sample=_ELEMENTS_COMPARED)),
        layout.world_size // layout.data_size,
    )
    if marks != marks[:peers] * layout.data_size:
        raise ValueError(
            "The ranks have different weights, so the result would mix several models. Load the same weights on "
            "every rank, or pass handlers=[GradientSync()], which gives them all the first rank's."
        )


class _Slot(NamedTuple):
    store: dict[str, Any]
    name: str
    original: Tensor
    place: tuple[torch.device, torch.dtype]


class Loan:
    """Lets handlers move and cast stand-ins, so that the user's tensors, and any hooks on them, stay untouched."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        stores: list[Any] = [
            store for module in modules for part in module.modules() for store in (part._parameters, part._buffers)
        ]
        self._slots = [
            _Slot(store, name, tensor, _place(tensor))
            for store in stores
            for name, tensor in store.items()
            if tensor is not None
        ]
        self._placed: list[Tensor | None] = []

    @contextmanager
    def placing(self) -> Iterator[None]:
        """The stand-ins share the weights' memory, and stay only if the block moves something."""
        stand_ins: dict[Tensor, Tensor] = {
            slot.original: nn.Parameter(slot.original.data, slot.original.requires_grad)
            for slot in self._slots
            if type(slot.original) is nn.Parameter and not slot.original.is_meta
        }
        for original, stand_in in stand_ins.items():
            vars(stand_in).update(vars(original))
        for store, name, original, _ in self._slots:
            store[name] = stand_ins.get(original, original)
        try:
            yield
        finally:
            self._placed = [held_in(store, name) for store, name, _, _ in self._slots]
            pairs = zip(self._placed, self._slots, strict=True)
            if all(placed is None or _place(placed) == slot.place for placed, slot in pairs):
                self.give_back()

    def lasting_change(self) -> str | None:
        """Once the handlers are done: say what cannot be undone, and then let go of the originals."""
        change = None
        for store, name, original, place in self._slots:
            if isinstance(held_in(store, name), DTensor) and not isinstance(original, DTensor):
                change = "split over the ranks, with new parameters"
            elif original.is_meta or _place(original) != place:
                change = change or "where the handlers have put it"
        if change is not None:
            self._slots, self._placed = [], []
        return change

    def give_back(self) -> None:
        for placed, (store, name, original, place) in zip(self._placed, self._slots, strict=False):
            current = held_in(store, name)
            if current is placed and current is not None:
                store[name] = original
            elif current is not None and not isinstance(current, nn.Parameter):  # a cache that has been rebuilt
                store[name] = current.to(*place)
        self._placed = []


def held_in(store: Any, name: str) -> Tensor | None:
    """Look in a module's `_parameters` or `_buffers`. Those of a TorchScript module have no `get`."""
    return store[name] if name in store else None  # noqa: SIM401


def _place(tensor: Tensor) -> tuple[torch.device, torch.dtype]:
    return tensor.device, tensor.dtype
