"""Switching to eval mode and back, where that changes weights, without losing a bit of them.

A schedule-free optimizer moves the weights in `eval()`, and some adapters merge theirs. Their
`train()` undoes that only up to rounding, so the weights are put back from a copy.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.grad_mode import _unsafe_preserve_version_counter
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from camshaft.common.optimizers import parameters_of


def _memory(tensor: Tensor) -> Any:
    """What a tensor shares with its views."""
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return local.untyped_storage() if local.layout == torch.strided else None


class _CopyOnWrite(TorchDispatchMode):
    """Copies a parameter just before it is written to, so that a switch which writes nothing costs no memory."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._data = [(p, p.data) for p in parameters if not is_lazy(p) and p.layout == torch.strided]
        self._memories = {_memory(data) for _, data in self._data}
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._rebound: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for index, argument in enumerate(function._schema.arguments):
            if argument.is_write:
                value = args[index] if index < len(args) else (kwargs or {}).get(argument.name)
                for tensor in value if isinstance(value, list | tuple) else [value]:
                    if isinstance(tensor, Tensor) and _memory(tensor) in self._memories:
                        self._copies.append((tensor, tensor.clone()))
        return function(*args, **(kwargs or {}))

    def watch(self, switch: Callable[[], Any]) -> bool:
        """Call `switch`, and return whether any weights have been changed."""
        with self if self._data else nullcontext():
            switch()
        self._rebound = [
            (p, data) for p, data in self._data if type(data) is Tensor and _memory(p) is not _memory(data)
        ]
        return bool(self._copies or self._rebound)

    @contextmanager
    def versions_kept(self) -> Iterator[None]:
        """So that the versions still tell whether someone else has replaced the weights."""
        with ExitStack() as stack:
            for parameter, _ in self._data:
                if not parameter.is_inference():
                    stack.enter_context(_unsafe_preserve_version_counter(parameter))
            yield

    def undo(self) -> None:
        for parameter, data in self._rebound:
            parameter.data = data
        while self._copies:
            tensor, copy = self._copies.pop()
            tensor.data.copy_(copy)


@contextmanager
def modes_kept(roots: Sequence[nn.Module]) -> Iterator[None]:
    """Afterwards each module is in the mode that it had."""
    modes = [(module, module.training) for root in roots for module in root.modules()]
    try:
        yield
    finally:
        for module, training in modes:  # parents first, and through train(), which modules may override
            if module.training != training:
                module.train(training)


@contextmanager
def modules_in_mode(roots: Sequence[nn.Module], *, training: bool) -> Iterator[bool]:
    """Yields whether the switch has changed any weights."""
    may_write = any(_has_own_switch(module) for root in roots for module in root.modules())
    weights = _CopyOnWrite(parameter for root in roots if may_write for parameter in root.parameters())
    with ExitStack() as stack:
        stack.callback(weights.undo)
        stack.enter_context(weights.versions_kept())
        stack.enter_context(modes_kept(roots))
        yield weights.watch(lambda: [root.train() if training else root.eval() for root in roots])


def holds_merged_weights(model: nn.Module) -> bool:
    """Return whether the model is in eval mode, and has other weights than it has in training mode."""
    if model.training or not any(map(_has_own_switch, model.modules())):
        return False
    with modules_in_mode([model], training=True) as changed:
        return changed


def _has_own_switch(module: nn.Module) -> bool:
    return type(module).train is not nn.Module.train or type(module).eval is not nn.Module.eval


class OptimizerModes:
    """Drives those of a run's optimizers that have `train()` and `eval()`."""

    def __init__(self) -> None:
        self._versions_at_end: list[int] | None = None

    def start_training(self, optimizers: Sequence[Optimizer]) -> None:
        if any(parameter.is_meta for parameter in parameters_of(optimizers)):
            raise ValueError("The model is on the meta device, where it has no values. Attach Materialize().")
        self._versions_at_end = None
        for optimizer in _with_modes(optimizers):
            optimizer.train()

    def end_training(self, optimizers: Sequence[Optimizer]) -> None:
        self._versions_at_end = _versions(optimizers)

    @contextmanager
    def evaluating(self, optimizers: Sequence[Optimizer]) -> Iterator[list[Tensor]]:
        """Hold the eval weights for a while. Yields the parameters that have such weights."""
        # The optimizer's state says nothing about weights that were loaded after the run.
        switched = _with_modes(optimizers) if self._versions_at_end in (None, _versions(optimizers)) else []
        with ExitStack() as stack:
            for optimizer in switched:
                stack.enter_context(_in_eval_mode(optimizer))
            yield parameters_of(switched)


@contextmanager
def _in_eval_mode(optimizer: Any) -> Iterator[None]:
    weights, flags = _CopyOnWrite(parameters_of([optimizer])), _flags(optimizer)
    with weights.versions_kept():
        was_training = weights.watch(optimizer.eval) or _flags(optimizer) != flags
    try:
        yield
    finally:
        if was_training:
            with weights.versions_kept():
                optimizer.train()
            weights.undo()


def _flags(optimizer: Optimizer) -> list[Any]:
    """Optimizers have no common way to show their mode, but it is among these values."""
    places = (vars(optimizer), *optimizer.param_groups)
    return [value for place in places for value in place.values() if isinstance(value, int | str)]


def _with_modes(optimizers: Sequence[Optimizer]) -> list[Any]:
    return [each for each in optimizers if all(callable(getattr(each, name, None)) for name in ("train", "eval"))]


def _versions(optimizers: Sequence[Optimizer]) -> list[int]:
    return [parameter._version for parameter in parameters_of(_with_modes(optimizers))]
