"""A window's outputs, which wait until it is known whether the window's update is applied."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from camshaft import State
from camshaft.kit import batch_size, map_tensors, tensors_in

MOST_BYTES = 2**28


class Output(NamedTuple):
    iteration: int
    #: `y_pred`, `y` and the rest of what a metric is given.
    values: Mapping[str, Any]
    #: The loss's count, and the batch, whose shapes tell what a function's mean is over.
    count: Tensor | float  # type: ignore[assignment]
    batch: Any


def outputs_of_a_pass(state: State) -> list[Output]:
    """On BACKWARD_COMPLETED. A pass that pools several results lists them as `parts`."""
    if "parts" in state.output:
        return [Output(state.iteration, part.output, part.count, state.batch) for part in state.output["parts"]]
    count = None if state.loss is None else state.loss.count
    return [Output(state.iteration, state.output, _samples(state) if count is None else count, state.batch)]


def output_of_an_adopted_step(state: State) -> Output:
    output = state.output
    if not isinstance(output, Mapping) or not {"y_pred", "y"} <= output.keys():
        found = f"the keys {list(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
        raise TypeError(
            f"TrainMetrics needs each batch's prediction and target, but the step function returned {found}. "
            "Return {'y_pred': prediction, 'y': target, 'loss': loss}."
        )
    values = map_tensors({"criterion_kwargs": {}, **output}, Tensor.detach)
    return Output(state.iteration, values, _samples(state), state.batch)


class Held:
    def __init__(self) -> None:
        self._outputs: list[Output] = []
        self._bytes = 0
        #: Whether outputs were let go before the window's end.
        self.overflowed = False

    def hold(self, outputs: list[Output], *, last: bool) -> list[Output]:
        """Return what cannot wait, since the window's outputs are too large. The last pass needs no further room."""
        if not last:
            self._bytes += sum(t.numel() * t.element_size() for each in outputs for t in tensors_in(each.values))
            if self._bytes > MOST_BYTES:
                self.overflowed = True
                return self.take() + outputs
            outputs = list(map(_set_aside, outputs))
        self._outputs += outputs
        return []

    def take(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs


def _set_aside(output: Output) -> Output:
    """A later pass may write to the same memory. Of the batch, only the shapes are needed."""
    shapes = map_tensors(output.batch, lambda t: t if t.is_nested else torch.empty(t.shape, device="meta"))
    return output._replace(values=map_tensors(output.values, Tensor.clone), batch=shapes)


def _samples(state: State) -> int:
    return batch_size(state.batch) or 1
