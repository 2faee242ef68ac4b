"""Letting code that expects whole tensors initialise sharded ones, with few of them whole at a time."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from camshaft.kit import derive_seed, fingerprint, local_part, shard_like, tensors_in

from .allocating import own_tensors

#: Beyond this, the tensors that the present operation does not use go back to their shards.
BYTES_KEPT_WHOLE = 32 * 2**20
_ELEMENTS_COMPARED = 4096

_NEED_NO_VALUES = {
    *("data", "device", "dtype", "grad", "is_cpu", "is_cuda", "is_leaf", "is_meta", "ndim", "requires_grad", "shape"),
    *("__len__", "dim", "is_complex", "is_floating_point", "ndimension", "numel", "requires_grad_", "size"),
}
_OVERWRITE = {"constant_", "copy_", "fill_", "kaiming_uniform_", "normal_", "uniform_", "zero_"}


class _StandIn:
    """A whole tensor in place of a real one. Its storage, which its views share, is empty while it is not in use."""

    def __init__(self, real: Tensor, device: torch.device) -> None:
        self.real = real
        self.whole = torch.empty(real.shape, dtype=real.dtype, device=device)
        if isinstance(real, nn.Parameter):
            self.whole = nn.Parameter(self.whole, real.requires_grad)
        self.storage, self.nbytes = self.whole.untyped_storage(), self.whole.nbytes
        self.storage.resize_(0)
        # Bytes that show that an element was never written: NaN, or an unlikely integer.
        self._is_float = real.is_floating_point() or real.is_complex()
        self._mark = 0xFF if self._is_float else 0xA5
        self._is_begun = False

    def load(self, *, is_unset: bool, wants_values: bool) -> None:
        """Collective, for a sharded tensor whose values are wanted."""
        if self.storage.resizable():  # a storage that numpy has seen cannot be resized
            self.storage.resize_(self.nbytes)
        if not wants_values or (is_unset and not self._is_begun):
            self._bytes().fill_(self._mark)
        elif isinstance(self.real, DTensor):
            self.whole.copy_(self.real.detach().to(self.whole.device).full_tensor())  # type: ignore[attr-defined]
        else:
            self.whole.copy_(self.real)

    def store(self) -> bool:
        """Copy this rank's part to the real tensor. Returns whether every element has a value."""
        self._is_begun, whole = self._is_float, self.whole.detach()
        part = shard_like(whole, self.real) if isinstance(self.real, DTensor) else whole
        local_part(self.real).copy_(local_part(part))
        if self._is_float and isinstance(self.real, nn.Parameter):
            return not whole.isnan().any()
        marked = (self._bytes().view(-1, whole.itemsize) == self._mark).all(1)
        return not (marked.all() if whole.itemsize == 1 else marked.any())  # one byte may be the mark by chance

    def free(self) -> None:
        if self.storage.resizable():
            self.storage.resize_(0)

    def _bytes(self) -> Tensor:
        return self.whole.detach().view(-1).view(torch.uint8)


class StandIns(TorchFunctionMode):
    """Within `in_place()`, the modules hold whole tensors. What is written to the `wanted` ones reaches the real ones.

    All ranks must make the same calls. They then draw the same numbers, however the tensors are cut.
    """

    def __init__(self, modules: Mapping[str, nn.Module], wanted: Collection[Tensor], device: torch.device) -> None:
        super().__init__()
        self._modules, self._wanted = modules, set(wanted)
        #: Those of the wanted tensors that have an element with no value.
        self.unset = {tensor for tensor in wanted if tensor.numel()}
        #: It is the same on ranks that have written the same weights.
        self.checksum = 0
        self._places = {
            module: {name: each for name, each in own_tensors(module) if each.layout == torch.strided and each.numel()}
            for module in modules.values()
        }
        reals = dict.fromkeys(tensor for own in self._places.values() for tensor in own.values())
        self._of_real = {real: _StandIn(real, device) for real in reals}
        self._of_storage = {id(each.storage): each for each in self._of_real.values()}
        self._loaded: list[_StandIn] = []
        self._spared: Collection[Tensor] = ()

    @contextmanager
    def in_place(self) -> Iterator[None]:
        try:
            self._put(lambda real: self._of_real[real].whole)
            with torch.no_grad():
                yield
                self._take_assigned(self._modules.values())
                self._detach_views()
                self._unload(self._loaded)
        finally:
            self._put(lambda real: real)

    def _put(self, choose: Callable[[Tensor], Any]) -> None:
        for module, own in self._places.items():
            for name, real in own.items():
                _holder(module, name)[name] = choose(real)

    def call(self, function: Callable[[nn.Module], Any], module: nn.Module, spared: Collection[Tensor] = ()) -> None:
        """Call `function(module)`. What it writes to the `spared` tensors is dropped."""
        spared = set(spared)
        self._unload([each for each in self._loaded if each.real in spared])
        self._spared = spared
        with self:
            function(module)
        self._take_assigned(module.modules())
        self._unload([each for each in self._loaded if not self._is_kept(each)])
        self._spared = ()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        attribute = getattr(func.__self__, "__name__", "") if name in ("__get__", "__set__") else None
        if name == "__set__" and attribute == "data" and self._behind(args[0]) is not None:
            _check_fits("A tensor's data", args[1], args[0])
            func, name, attribute = Tensor.copy_, "copy_", None
        if (attribute or name) in _NEED_NO_VALUES:
            return func(*args, **kwargs)
        tensors = list(tensors_in([args, kwargs]))
        used = [each for each in map(self._behind, tensors) if each is not None]
        target = self._behind(tensors[0]) if name in _OVERWRITE else None
        is_replaced = target is not None and used.count(target) == 1 and tensors[0].numel() == target.whole.numel()
        self._load(used, replaced=target if is_replaced else None)
        return func(*args, **kwargs)

    def _behind(self, tensor: Tensor) -> _StandIn | None:
        is_plain = tensor.layout == torch.strided and type(tensor) in (Tensor, nn.Parameter)
        return self._of_storage.get(id(tensor.untyped_storage())) if is_plain else None

    def _is_kept(self, each: _StandIn) -> bool:
        return each.real in self._wanted and each.real not in self._spared

    @torch.no_grad()
    def _load(self, used: list[_StandIn], replaced: _StandIn | None = None) -> None:
        for each in used:
            if each not in self._loaded:
                if each.nbytes + sum(other.nbytes for other in self._loaded) > BYTES_KEPT_WHOLE:
                    self._unload([other for other in self._loaded if other not in used])
                each.load(is_unset=each.real in self.unset, wants_values=each is not replaced)
                self._loaded.append(each)

    def _unload(self, stand_ins: Iterable[_StandIn]) -> None:
        for each in list(stand_ins):
            if self._is_kept(each):
                (self.unset.discard if each.store() else self.unset.add)(each.real)
                if isinstance(each.real, nn.Parameter):
                    self.checksum = derive_seed(self.checksum, fingerprint(each.whole, sample=_ELEMENTS_COMPARED))
            each.free()
            self._loaded.remove(each)

    def _take_assigned(self, modules: Iterable[nn.Module]) -> None:
        """After `module.weight = ...`, the values are taken, and the tensor that the optimizer knows stays."""
        for module in modules:
            for name, real in self._places.get(module, {}).items():
                own, assigned = self._of_real[real], _holder(module, name)[name]
                if assigned is own.whole:
                    continue
                label = f"{type(module).__name__}.{name}"
                _check_fits(label, assigned, real)
                other = self._behind(assigned)
                if other is not None and other is not own and assigned is other.whole:
                    raise ValueError(f"{label} is tied to another tensor by init. Tie them where the model is built.")
                self._load([own] if other is None else [own, other], replaced=None if other is own else own)
                own.whole.copy_(assigned)
                _holder(module, name)[name] = own.whole

    def _detach_views(self) -> None:
        """A view that a module has kept would point at freed memory."""
        for module in self._modules.values():
            for holder in (vars(module), module._buffers):
                for name, value in holder.items():
                    if not isinstance(value, Tensor) or name in self._places[module]:
                        continue
                    if (behind := self._behind(value)) is not None:
                        self._load([behind])
                        holder[name] = value.clone()


def _holder(module: nn.Module, name: str) -> dict[str, Any]:
    return module._parameters if name in module._parameters else module._buffers


def _check_fits(label: str, value: Any, tensor: Tensor) -> None:
    if getattr(value, "shape", None) != tensor.shape:
        raise ValueError(
            f"{label} must keep the shape {tuple(tensor.shape)} that it was built with, and init changed it."
        )
