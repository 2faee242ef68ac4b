"""Counting the targets that a loss function's mean is over."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from camshaft.data.batches import batch_size, host_copy
from camshaft.losses.loss import IGNORED, RETURN_A_COUNT, on_host
from camshaft.losses.means import Number

#: For each tensor of class weights: its version, and its values on the host.
_class_weights: Any = WeakIdKeyDictionary()


def count_targets(loss_fn: Any, target: Any, batch: Any) -> Number:
    if hasattr(type(loss_fn), "count_targets"):
        return on_host(loss_fn.count_targets(target))
    if not isinstance(target, Tensor):
        size = batch_size(target) or batch_size(batch)
        if size is None and not isinstance(target, list | tuple):
            raise ValueError(f"The batch holds no tensor whose size could be counted: {RETURN_A_COUNT}.")
        return len(target) if size is None else size
    classes = isinstance(loss_fn, (nn.CrossEntropyLoss, nn.NLLLoss))
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        return target.numel() // target.shape[1] if classes and target.ndim > 1 else target.numel()
    ignored = loss_fn.ignore_index if classes else IGNORED
    if not target.is_cpu:
        target = host_copy(target)
    if classes and loss_fn.weight is not None:
        kept = target != ignored
        weights = _host_weights(loss_fn.weight) if target.is_cpu else loss_fn.weight
        return on_host((weights[target.long() * kept] * kept).sum())
    if target.is_cpu:
        return int(np.count_nonzero(target.numpy() != ignored))
    return torch.count_nonzero(target != ignored)


def _host_weights(weights: Tensor) -> Tensor:
    if _class_weights.get(weights, [None])[0] != weights._version:
        _class_weights[weights] = weights._version, weights.detach().to("cpu", torch.float64, copy=True)
    copy: Tensor = _class_weights[weights][1]
    return copy
