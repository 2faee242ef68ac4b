"""Watching a forward pass and its loss, where the count could not be read from the graph afterwards."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from camshaft.data.batches import tensors_in
from camshaft.data.host_copies import FollowLabels

_REDUCING = {"mean", "nanmean", "sum", "nansum", "cross_entropy", "kl_div"}
_REDUCING |= {"binary_cross_entropy", "binary_cross_entropy_with_logits"}
_OF_WEIGHTS = {"pow", "square", "abs", "exp", "norm", "vector_norm", "linalg_vector_norm", "getitem"}
_LINEAR = {"add", "sub", "mul", "div", "truediv", "true_divide", "neg", "to", "float", "double", "type_as", "clone"}
_LINEAR |= {"view", "reshape", "flatten", "squeeze", "unsqueeze", "stack", "where", "nan_to_num"}
_LINEAR |= {prefix + name for prefix in "ri" for name in ("add", "sub", "mul", "div", "truediv")}


class Watcher:
    """A validation has no graph, and in training the graph may hold labels that only the device knows.

    Watching slows every operation a little, so the model is watched only if it computes a loss itself.
    """

    def __init__(self, *, training: bool) -> None:
        self._mode: TorchFunctionMode | None = None if training else _RecordReductions()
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
        with self._mode:
            return loss_fn(prediction, target)


def _needs_no_model(loss_fn: Any) -> bool:
    return loss_fn is None or type(loss_fn).__module__.startswith("torch.") or hasattr(type(loss_fn), "count_targets")


class _RecordReductions(TorchFunctionMode):
    """Under `no_grad`, records reductions and the arithmetic on their results, and nothing of the model."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or torch.is_grad_enabled():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "").strip("_")
        if "input" in kwargs and not args:
            args, kwargs = (kwargs["input"],), {key: value for key, value in kwargs.items() if key != "input"}
        first = args[0] if args else None
        if name in _REDUCING or name.endswith("_loss"):
            if type(first) not in (Tensor, nn.Parameter) or not first.is_floating_point() or "out" in kwargs:  # type: ignore[union-attr]
                return func(*args, **kwargs)
            if first.grad_fn is None and not isinstance(first, nn.Parameter):  # type: ignore[union-attr]
                args = (first.detach().requires_grad_(), *args[1:])  # type: ignore[union-attr]
        elif not _carries_on(name, func, args) or "out" in kwargs:
            return func(*args, **kwargs)
        with torch.enable_grad():
            return func(*args, **kwargs)


def _carries_on(name: str, func: Any, args: Any) -> bool:
    """Whether an operation takes a recorded result further, without spreading it over a larger tensor."""
    tensors = [t for arg in args for t in (arg if type(arg) in (list, tuple) else [arg]) if isinstance(t, Tensor)]
    recorded = [tensor for tensor in tensors if tensor.grad_fn is not None]
    in_place = func.__name__.startswith("__i") or (func.__name__.endswith("_") and not func.__name__.endswith("__"))
    if not recorded:
        return name in _OF_WEIGHTS and not in_place and len(tensors) == 1 and type(tensors[0]) is nn.Parameter
    if in_place and tensors[0].grad_fn is None and (tensors[0].requires_grad or tensors[0].numel() > 1):
        return False
    largest = max(tensor.numel() for tensor in recorded)
    known = name in _LINEAR or (largest == 1 and name not in ("get", "item", "numpy", "tolist", "detach"))
    return known and all(tensor.numel() <= largest for tensor in tensors)
