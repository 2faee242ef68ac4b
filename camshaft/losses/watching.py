"""Watching a forward pass and its loss, where the count could not be read from the graph afterwards."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from camshaft.data.batches import tensors_in
from camshaft.data.host_copies import FollowLabels
from camshaft.losses.recording import Recorder


class Watcher:
    """A validation has no graph, and in training the graph may hold labels that only the device knows.

    Watching slows every operation a little, so the model is watched only if it computes a loss itself.
    """

    def __init__(self, *, training: bool) -> None:
        self._mode: TorchFunctionMode | None = None if training else Recorder()
        #: None until a prediction has been seen.
        self._loss_in_model: bool | None = None

    def count_was_on_the_device(self) -> None:
        self._mode = self._mode or FollowLabels()

    def forward(self, forward: Callable[..., Any], model: nn.Module, batch: Any, loss_fn: Any) -> Any:
        if self._mode is None or self._loss_in_model is False or _needs_no_model(loss_fn):
            return forward(model, batch)
        with self._mode:
            pair = forward(model, batch)
        if self._loss_in_model is None:
            tensors = tensors_in(pair[0] if isinstance(pair, tuple | list) and pair else None)
            self._loss_in_model = not tensors or any(tensor.numel() == 1 for tensor in tensors)
        return pair

    def loss(self, loss_fn: Callable[..., Any], prediction: Any, target: Any) -> Any:
        if self._mode is None or hasattr(type(loss_fn), "count_targets"):
            return loss_fn(prediction, target)
        if isinstance(self._mode, Recorder):
            self._mode.begin(prediction)
        with self._mode:
            return loss_fn(prediction, target)


def _needs_no_model(loss_fn: Any) -> bool:
    return loss_fn is None or type(loss_fn).__module__.startswith("torch.") or hasattr(type(loss_fn), "count_targets")
