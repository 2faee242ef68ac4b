"""Giving a mean a graph of its last operations where no gradients are taken, so that its count can be read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from camshaft.common.torch_modes import with_lost_arguments
from camshaft.data.batches import tensors_in

_REDUCING = {"mean", "nanmean", "sum", "nansum", "cross_entropy", "kl_div"}
_REDUCING |= {"binary_cross_entropy", "binary_cross_entropy_with_logits"}
_OF_WEIGHTS = {"pow", "square", "abs", "exp", "norm", "vector_norm", "linalg_vector_norm", "getitem"}
_KEEPING = {"to", "float", "double", "type_as", "clone", "view", "reshape", "flatten", "where", "nan_to_num"}
_DIVIDING = {"div", "truediv", "true_divide"}
_LINEAR = _KEEPING | _DIVIDING | {"add", "sub", "mul", "neg", "squeeze", "unsqueeze", "stack"}
_LINEAR |= {prefix + name for prefix in "ri" for name in ("add", "sub", "mul", "div", "truediv")}
_READING = {"get", "item", "numpy", "tolist", "detach"}
_OF_THE_FIRST_ALONE = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


class Recorder(TorchFunctionMode):
    """Under `no_grad`, records reductions and the arithmetic on their results, and nothing of the model.

    It follows which tensors come from the model, as autograd would, to tell a mask's sum from a sum of errors.
    """

    def __init__(self) -> None:
        super().__init__()
        #: For each tensor that comes from the model, the data that it was last multiplied by, or None.
        self._from_model: Any = WeakIdKeyDictionary()
        self._whole_sums: Any = WeakIdKeyDictionary()
        #: The recorded scalars that were turned into Python numbers, by their values.
        self.numbers: dict[float, Tensor] = {}

    def begin(self, prediction: Any) -> None:
        self.numbers = {}
        for tensor in tensors_in(prediction):
            if tensor.is_floating_point():
                self._from_model.setdefault(tensor, None)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        kwargs, called = with_lost_arguments(func, kwargs), getattr(func, "__name__", "")
        if torch.is_grad_enabled() or "out" in kwargs:
            return func(*args, **kwargs)
        if "input" in kwargs and not args:
            args, kwargs = (kwargs["input"],), {key: value for key, value in kwargs.items() if key != "input"}
        name, tensors = called.strip("_"), _tensors_among(args)
        recorded_args = self._to_record(name, called, args, tensors)
        if recorded_args is None:
            result = func(*args, **kwargs)
        else:
            with torch.enable_grad():
                result = func(*recorded_args, **kwargs)
        self._follow(name, tensors + _tensors_among(kwargs.values()), args[0] if name == "setitem" else result)
        return result

    def _is_from_model(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or tensor in self._from_model

    def _to_record(self, name: str, called: str, args: Any, tensors: list[Tensor]) -> Any:
        """Return the arguments with which to record the operation, or None to leave it out."""
        if not tensors:
            return None
        first = args[0]
        if name in _REDUCING or name.endswith("_loss"):
            if first is not tensors[0] or not first.is_floating_point() or hasattr(first, "device_mesh"):
                return None
            if first.grad_fn is not None or isinstance(first, nn.Parameter):
                return args
            leaf = first.detach().requires_grad_()
            vars(leaf)["weighted_by"] = self._from_model.get(first)
            return leaf, *args[1:]
        if name in _DIVIDING and first is tensors[0] and first in self._whole_sums and not called.endswith("e_"):
            with torch.enable_grad():  # as in correct.sum() / total
                return first.to(torch.result_type(first / 1, args[1])).requires_grad_().sum(), *args[1:]
        if not _carries_on(name, called, tensors):
            return None
        if not any(map(self._is_from_model, tensors)):
            return args
        kept = args[:1] if _is_in_place(called) else ()
        return [*kept, *map(self._as_autograd_has_it, args[len(kept) :])]

    def _as_autograd_has_it(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if not self._is_from_model(value):
            return value.detach()
        return value if value.requires_grad or value.ndim else value.detach().requires_grad_()  # not a constant

    def _follow(self, name: str, tensors: list[Tensor], result: Any) -> None:
        if not tensors:
            return
        if isinstance(result, float) and name in ("item", "float") and tensors[0].grad_fn is not None:
            self.numbers[result] = tensors[0]
        if isinstance(result, Tensor) and not result.is_floating_point():
            if name in ("sum", "count_nonzero") and not result.ndim:
                self._whole_sums[result] = True
            return
        if name == "detach" or name.endswith("_like") or name.startswith("new_"):
            return
        sources = [t for t in (tensors[:1] if name in _OF_THE_FIRST_ALONE else tensors) if self._is_from_model(t)]
        if not sources:
            return
        weights = None
        scales = name in ("mul", "rmul", "imul") or (name in _DIVIDING and tensors[0] is sources[0])
        if scales and len(tensors) == 2 and len(sources) == 1:
            weights = tensors[tensors[0] is sources[0]]
        elif name in _KEEPING:
            weights = self._from_model.get(sources[-1])
        for each in _tensors_among([result]):
            if each.is_floating_point():
                self._from_model[each] = weights


def _tensors_among(values: Any) -> list[Tensor]:
    return [t for each in values for t in (each if isinstance(each, list | tuple) else [each]) if isinstance(t, Tensor)]


def _is_in_place(called: str) -> bool:
    return called.startswith("__i") or (called.endswith("_") and not called.endswith("__"))


def _carries_on(name: str, called: str, tensors: list[Tensor]) -> bool:
    """Whether an operation takes a recorded result further, without spreading it over a larger tensor."""
    recorded, in_place = [tensor for tensor in tensors if tensor.grad_fn is not None], _is_in_place(called)
    if not recorded:
        return name in _OF_WEIGHTS and not in_place and len(tensors) == 1 and type(tensors[0]) is nn.Parameter
    if in_place and tensors[0].grad_fn is None and (tensors[0].requires_grad or tensors[0].numel() > 1):
        return False
    largest = max(tensor.numel() for tensor in recorded)
    known = name in _LINEAR or (largest == 1 and name not in _READING)
    return known and all(tensor.numel() <= largest for tensor in tensors)
