"""Giving the ranks the same saved buffers for a while, such as a BatchNorm's statistics."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from camshaft import State
from camshaft.handlers.validate.exchange import Exchange
from camshaft.kit import fingerprint, gather_json

from .weights import held_in


@contextmanager
def first_ranks_buffers(state: State) -> Iterator[None]:
    """Collective. Ensemble and tensor-parallel peers may differ, so each follows its like in the first group."""
    layout, replacements = state.layout, {}
    if layout.data_size > 1:
        peers, own = layout.world_size // layout.data_size, _saved(state.model)
        marks = gather_json(layout, {name: [fingerprint(each), *each.shape] for name, each in own.items()})
        differing = {
            name
            for rank, theirs in enumerate(marks)
            for name in theirs
            if theirs[name] != marks[rank % peers].get(name)
        }
        if differing:
            sent = {name: each for name, each in own.items() if name in differing and layout.data_rank == 0}
            firsts = Exchange(state).gather(sent)[layout.rank % peers]
            replacements = {own[name]: each.to(own[name], copy=True) for name, each in firsts.items() if name in own}
    with buffers_replaced(state.model, replacements.get):
        yield


@contextmanager
def buffers_replaced(model: nn.Module, replace: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """The buffers themselves are not written to, since a backward pass that is still to come may need them."""
    replacements = {buffer: new for buffer in _saved(model).values() if (new := replace(buffer)) is not None}
    stores = [module._buffers for module in model.modules()]
    slots = [(store, name, each) for store in stores for name, each in store.items() if each in replacements]
    for store, name, buffer in slots:
        store[name] = replacements[buffer]
    try:
        yield
    finally:
        for store, name, buffer in slots:
            current = held_in(store, name)  # sharding may have moved the model for good
            store[name] = buffer if current is None else buffer.to(current)


def _saved(model: nn.Module) -> dict[str, Tensor]:
    return {
        f"{prefix}.{name}": buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set and type(buffer) is Tensor and not buffer.is_meta
    }
