"""Watching a forward pass and its loss, where the count could not be read from the graph afterwards."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from camshaft.data.batches import tensors_in
from camshaft.data.host_copies import FollowLabels
from camshaft.losses.counting import BATCHES_LOOKED_AT, guess_count
from camshaft.losses.loss import Loss
from camshaft.losses.recording import Recorder

_OVER_CLASSES, _OVER_VALUES = (nn.CrossEntropyLoss, nn.NLLLoss), (nn.MSELoss, nn.L1Loss)


class Watcher:
    """A validation has no graph, and in training the graph may hold labels that only the device knows.

    Watching slows every operation a little, so the model is watched only if it computes a loss itself.
    """

    def __init__(self, *, training: bool) -> None:
        self._mode: TorchFunctionMode | None = None if training else Recorder()
        #: None until a prediction has been seen.
        self._loss_in_model: bool | None = None
        self._batches = 0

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
            self._batches += 1
            if _is_over_its_target(loss_fn, prediction, target, has_been_checked=self._batches > BATCHES_LOOKED_AT):
                return Loss(loss_fn(prediction, target), guess_count(loss_fn, target, None))
            self._mode.begin(prediction)
        with self._mode:
            return loss_fn(prediction, target)


def _is_over_its_target(loss_fn: Any, prediction: Any, target: Any, *, has_been_checked: bool) -> bool:
    """Whether the target alone gives the exact count, which saves most of what a small validation batch costs."""
    kind = type(loss_fn)
    if kind not in (*_OVER_CLASSES, *_OVER_VALUES) or type(prediction) is not Tensor or type(target) is not Tensor:
        return False
    if (
        loss_fn.reduction != "mean"
        or loss_fn._forward_hooks
        or loss_fn._forward_pre_hooks
        or "forward" in vars(loss_fn)
    ):
        return False
    if kind in _OVER_CLASSES:
        return target.dtype == torch.int64
    return has_been_checked and target.is_floating_point() and prediction.shape == target.shape


def _needs_no_model(loss_fn: Any) -> bool:
    return loss_fn is None or type(loss_fn).__module__.startswith("torch.") or hasattr(type(loss_fn), "count_targets")
