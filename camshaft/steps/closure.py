"""The update of an optimizer that asks for the loss and its gradients again and again, as LBFGS does."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from camshaft.common.optimizers import parameters_of
from camshaft.core.passes import Passes


class _Skipped(Exception):
    """A handler has skipped the window while the optimizer was at work."""


def check_closure(optimizers: Sequence[Optimizer]) -> None:
    if len(optimizers) > 1:
        raise ValueError(
            "An optimizer that needs a closure, such as LBFGS, must be the step's only one. "
            "Give it all the parameters, or give each optimizer a TrainStep in an Alternate."
        )


def update_with_closure(optimizer: Optimizer, passes: Passes, train_batch: Callable[[Passes, Any], None]) -> None:
    """Each call of the closure but the first trains on the window again. A failure among them undoes the update."""
    window, calls = passes.state.window, 0
    if passes.state.layout.world_size > 1:
        raise ValueError(
            f"{type(optimizer).__name__} chooses its steps from one process's loss, so it cannot run on several "
            "ranks. Start the script with python, and attach Accumulate if the batch does not fit."
        )

    def closure() -> Any:
        nonlocal calls
        if calls:
            passes.repeat_window(train_batch)
        if window.skipped:
            raise _Skipped
        calls += 1
        return passes.window_objective()

    weights = {parameter: parameter.detach().clone() for parameter in parameters_of([optimizer])}
    states = {key: {name: _copy(value) for name, value in own.items()} for key, own in optimizer.state.items()}
    with suppress(_Skipped):
        try:
            optimizer.step(closure)
        except BaseException:
            for parameter, before in weights.items():
                parameter.data.copy_(before)
            optimizer.state.clear()
            optimizer.state.update(states)
            raise


def _copy(value: Any) -> Any:
    """The tensors in LBFGS's lists are its long history, and are never changed in place."""
    return value.clone() if isinstance(value, Tensor) else list(value) if isinstance(value, list) else value
