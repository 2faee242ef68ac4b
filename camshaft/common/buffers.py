"""Taking back what passes have done to the buffers of a model."""

import operator
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from camshaft.common.snapshots import put_back_attributes


@contextmanager
def preserved_buffers(*modules: nn.Module) -> Iterator[None]:
    """Undo a block's changes to the buffers of these modules and of their parts, such as BatchNorm's statistics.

    A module whose own buffers have changed also gets its other attributes back, apart from `training`. It may have
    noted in them how much of a cache is filled. A sparse buffer or a subclass of `Tensor` always counts as changed.
    Two kinds of buffer stay as the block leaves them:

    - One that the block registers under a new name or in a new module, since it has no earlier value.
    - One with `persistent=False` that the block replaces with one of another shape, if it holds no NaN and no
      attribute of its module has changed. That is a cache, whose size may be noted elsewhere.

    A lazy norm layer that the block builds gets the statistics of a new one.

    Args:
        *modules: The modules.

    Yields:
        Nothing. Use it in a `with` statement.

    Examples:
        >>> import torch
        >>> from camshaft.kit import preserved_buffers
        >>> model = torch.nn.BatchNorm1d(1)
        >>> with preserved_buffers(model):
        ...     _ = model(torch.rand(8, 1))
        >>> model.running_mean
        tensor([0.])
    """
    buffers = Buffers(modules).take()
    try:
        yield
    finally:
        buffers.put_back()


class _Kept(NamedTuple):
    buffer: Tensor
    #: A plain buffer's memory, which `buffer.data = ...` swaps for another, perhaps a batch's.
    memory: Tensor | None
    values: Tensor

    def has_changed(self) -> bool:
        """Not every other kind of tensor can be compared, so those count as changed."""
        return self.memory is None or self._has_moved() or not torch.equal(_bits(self.buffer), _bits(self.values))

    def _has_moved(self) -> bool:
        is_in_place = self.buffer.shape == self.values.shape and self.buffer.dtype == self.values.dtype
        return not is_in_place or (self.memory is not None and not self.buffer.is_set_to(self.memory))

    def put_back(self) -> None:
        """For a buffer that has changed."""
        if self._has_moved() or self.buffer.is_sparse:
            self.buffer.data = self.values.clone() if self.memory is None else self.memory
            if self.memory is None or not self.has_changed():
                return
        if 0 not in self.buffer.stride():  # an expanded tensor cannot be written to, by us or by its module
            with torch.inference_mode(self.buffer.is_inference()):
                self.buffer.data.copy_(self.values)


class _Holder:
    """One module's own buffers."""

    def __init__(self, module: Any) -> None:
        self.module, self.buffers = module, dict(module._buffers.items())
        self.kept = {name: _keep(each) for name, each in self.buffers.items() if _has_values(each)}
        self.unsaved = set(getattr(module, "_non_persistent_buffers_set", ()))
        self.is_unbuilt = any(map(is_lazy, (*module._parameters.values(), *self.buffers.values())))

    def put_back(self, attributes: dict[str, Any], caches: bool) -> None:
        module, now = self.module, dict(self.module._buffers.items())
        replaced = [name for name, each in self.buffers.items() if name not in now or now[name] is not each]
        changed = [each for each in self.kept.values() if each.has_changed()]
        if not (replaced or changed):
            return
        attributes = {**attributes, "training": module.training} if "training" in attributes else attributes
        has_notes = vars(module).keys() != attributes.keys() or any(
            each is not attributes[name] for name, each in vars(module).items()
        )
        if not self.is_unbuilt:  # a lazy module cannot be made lazy again
            put_back_attributes(vars(module), attributes)
        for name in replaced:
            if name not in now:
                if not hasattr(module, name):  # or else the name now serves a parameter or a parametrization
                    module.register_buffer(name, self.buffers[name], persistent=name not in self.unsaved)
            elif caches or has_notes or not self._is_grown_cache(name, now[name]):
                module._buffers[name] = self.buffers[name]
        for each in changed:
            each.put_back()

    def _is_grown_cache(self, name: str, now: Tensor | None) -> bool:
        if name not in self.unsaved or now is None or _holds_nan(now):
            return False
        return name not in self.kept or now.shape != self.kept[name].values.shape


class Buffers:
    """Copies of the buffers of some modules and of all their parts. `preserved_buffers` says what is put back."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(modules)
        self._holders: list[_Holder] = []
        self._attributes: list[dict[str, Any]] = []
        #: The modules with all their parts, and the parts and named buffers that these had at the last search.
        self._parts: list[Any] = []
        self._found: list[Any] = []
        #: Only the copies of plain tensors can be written over.
        self._are_plain = False
        self._buffers: list[Tensor] = []
        self._memories: list[Any] = []
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []

    def take(self) -> "Buffers":
        """This runs in every step, so it searches the modules and makes new copies only when they have changed."""
        if self._is_as_before():
            for copies, memories in self._groups:
                torch._foreach_copy_(copies, memories)
        else:
            self._copy_anew()
        self._attributes = [vars(each.module).copy() for each in self._holders]
        return self

    def _contents(self) -> list[Any]:
        contents: list[Any] = []
        for part in self._parts:
            if part._modules:
                contents += part._modules.values()
            if part._buffers:
                contents += part, *part._buffers.keys(), *part._buffers.values()
        return contents

    def _is_as_before(self) -> bool:
        return (
            self._are_plain
            and len(found := self._contents()) == len(self._found)
            and all(map(operator.is_, found, self._found))
            and all(map(Tensor.is_set_to, self._buffers, self._memories))
        )

    def _copy_anew(self) -> None:
        self._parts = list(dict.fromkeys(part for module in self._modules for part in module.modules()))
        self._found = self._contents()
        self._holders = [_Holder(part) for part in self._parts if part._buffers]
        kept = [each for holder in self._holders for each in holder.kept.values()]
        self._buffers, self._memories = [each.buffer for each in kept], [each.memory for each in kept]
        self._are_plain = not any(each.is_unbuilt for each in self._holders) and all(
            _is_plain(each) for each in self._found if isinstance(each, Tensor)
        )
        # On a GPU, one kernel copies a whole list only if its tensors are of one type.
        groups: dict[Any, tuple[list[Tensor], list[Any]]] = {}
        for _, memory, values in kept:
            copies, memories = groups.setdefault((values.device, values.dtype), ([], []))
            copies.append(values)
            memories.append(memory)
        self._groups = list(groups.values())

    def put_back(self, *, caches: bool = False) -> list[str]:
        """Return the names of the buffers that hold NaN and had no earlier value. With `caches`, no cache stays."""
        for holder, attributes in zip(self._holders, self._attributes, strict=True):
            holder.put_back(attributes, caches)
        return self._settle_new_buffers()

    def _settle_new_buffers(self) -> list[str]:
        """They have no earlier values, but a norm layer knows its first ones."""
        holders, spoilt = {id(each.module): each for each in self._holders}, []
        for prefix, part in [pair for module in self._modules for pair in module.named_modules()]:
            holder = holders.get(id(part))
            new = [pair for pair in part._buffers.items() if holder is None or pair[0] not in holder.kept]
            with_nan = [f"{prefix}.{name}".lstrip(".") for name, each in new if each is not None and _holds_nan(each)]
            was_built = holder is not None and holder.is_unbuilt and not any(map(is_lazy, part.buffers()))
            if (with_nan or was_built) and hasattr(part, "reset_running_stats"):
                part.reset_running_stats()
            else:
                spoilt += with_nan
        return spoilt


def _keep(buffer: Tensor) -> _Kept:
    return _Kept(buffer, buffer.detach() if _is_plain(buffer) else None, buffer.detach().clone())


def _has_values(buffer: Tensor | None) -> bool:
    return (
        buffer is not None
        and not (is_lazy(buffer) or buffer.is_nested or buffer.is_meta)
        and buffer.layout in (torch.strided, torch.sparse_coo)
    )


def _is_plain(buffer: Tensor) -> bool:
    return (
        type(buffer) is Tensor
        and buffer.layout is torch.strided
        and not (buffer.is_nested or buffer.is_meta or buffer.is_quantized)
    )


def _holds_nan(buffer: Tensor) -> bool:
    return _is_plain(buffer) and buffer.is_floating_point() and bool(buffer.isnan().any())


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
