"""Reading from a loss's autograd graph which means it is made of, and how many values each is over."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from camshaft.data.host_copies import host_copy
from camshaft.losses.means import Number

_MEAN, _SUM = 1, 2  # torch's numbers for `reduction`
_MOST_NODES = 4000
_DEEPEST_LOOK = 4
_NARROWER = {torch.float64: torch.tensor(0.0, dtype=torch.half), torch.int64: torch.tensor(0, dtype=torch.int8)}

_SAME_VALUES = {"ToCopy", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Clone", "Alias", "Expand"}
_LINEAR = _SAME_VALUES | {"Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Where", "NanToNum"}
_OF_ONE_TENSOR = _SAME_VALUES | {"Pow", "Abs", "Exp", "Log", "Neg", "Sqrt", "Sigmoid", "Softplus", "Select", "T"}
_OF_ONE_TENSOR |= {"Sum", "Mean", "Norm", "LinalgVectorNorm"}

_PLAIN_MEANS = {"NllLoss", "MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropy"}

#: For each tensor of class weights: its version, and its values on the host.
_class_weights: Any = WeakIdKeyDictionary()
_operations: dict[type, str] = {}


class Part(NamedTuple):
    """One addend of a loss."""

    #: "classes" and "mean" are torch's means, "quotient" a sum that is divided by a count, and "sum" one that is
    #: not. "zero" is one that is multiplied by 0, and "unknown" anything else.
    kind: str
    count: Number  # type: ignore[assignment]
    #: What a mean is divided by, and the tensors that it is multiplied by. If they vary, they may be its true count.
    factors: tuple[Any, ...] = ()
    #: What the values were multiplied or divided by before their mean was taken.
    weights: Tensor | None = None


_UNKNOWN = Part("unknown", 0)


class Samples(NamedTuple):
    number: int | None
    #: Whether the batch lists them one by one, as for detection, so that a loss is likely to loop over them.
    listed: bool


def operation(node: Any) -> str:
    """Such as "Mean" for a MeanBackward0."""
    kind = type(node)
    if kind not in _operations:
        _operations[kind] = kind.__name__.rstrip("0123456789").removesuffix("Backward")
    return _operations[kind]


def _inputs(node: Any) -> list[Any]:
    return [parent for parent, _ in node.next_functions if parent is not None]


def count_of_one_mean(value: Tensor) -> Number | None:
    """A short way for the commonest losses, which are one of torch's own means. None means that a walk is needed."""
    node: Any = value.grad_fn
    name = _operations.get(type(node))
    if name not in _PLAIN_MEANS or node._saved_reduction != _MEAN:
        return None
    return _classes_count(node) if name == "NllLoss" else node._saved_self.numel()


def parts_of(value: Tensor, samples: Callable[[], Samples]) -> list[Part]:
    """The addends of a scalar. `samples` is a function, since most losses need not ask."""
    try:
        return [_UNKNOWN] if value.grad_fn is None else _Walk(samples).parts(value.grad_fn)
    except (AttributeError, RuntimeError, ValueError):  # a node that keeps other things, as a custom function may
        return [_UNKNOWN]


class _Walk:
    """Walks down from one scalar. A term of the weights alone, such as a penalty, is the same in every batch."""

    def __init__(self, samples: Callable[[], Samples]) -> None:
        self._samples, self._nodes_left = samples, _MOST_NODES

    def parts(self, node: Any) -> list[Part]:
        self._nodes_left -= 1
        name = operation(node)
        if name in ("NllLoss", "NllLoss2D"):
            return [Part("classes", _classes_count(node))] if node._saved_reduction == _MEAN else [Part("sum", -1)]
        if hasattr(node, "_saved_reduction"):
            shape = node._saved_self.shape
            count = math.prod(shape[:-1] if name in ("MultiMarginLoss", "MultilabelMarginLoss") else shape)
            return [Part("mean", count) if node._saved_reduction == _MEAN else Part("sum", -1)]
        if self._nodes_left < 0:
            return [_UNKNOWN]
        if _is_of_weights_alone(node):
            return []
        if name in ("Mean", "Sum", "Nansum"):
            return self._reduced(node, name)
        if name in ("Mul", "Div"):
            return self._scaled(node, name)
        if name in _LINEAR:
            return [part for addend in _addends(node)[0] for part in self.parts(addend)]
        return [_UNKNOWN]

    def _reduced(self, node: Any, name: str) -> list[Part]:
        sizes, (source,) = node._saved_self.shape if name == "Nansum" else node._saved_self_sym_sizes, _inputs(node)
        size = math.prod(sizes)
        if (scalars := _scalars_in(source, size)) is not None:
            if name == "Mean" and sizes and size == len(scalars) == self._samples().number and scalars != [source]:
                return [Part("mean", size)]
            return [part for item in scalars for part in self.parts(item)]
        earlier = _earlier_means(source, _DEEPEST_LOOK, self._samples)
        if -1 in earlier and name == "Mean":
            return [_UNKNOWN]
        if name == "Mean":
            return [Part("mean", size * (rows or 1), (), _weights_of(source)) for rows in earlier]
        # A sum with the samples along its first axis grows with the batch. Its size is noted to see if another does.
        own = Part("sum", -1 if sizes and sizes[0] == self._samples().number else size)
        return [own if rows in (None, -1) else Part("mean", rows or 1) for rows in earlier]

    def _scaled(self, node: Any, name: str) -> list[Part]:
        factors = [[] if parent is None else self.parts(parent) for parent, _ in node.next_functions]
        if sum(map(bool, factors)) > 1 or (name == "Div" and factors[1:] and factors[1]):
            return [_UNKNOWN]
        parts = [part for factor in factors for part in factor]
        if not parts or len(_inputs(node)) > 1:
            return parts
        if name == "Mul":
            if not _was_a_number(factor := _constant_of(node)):
                return [part._replace(factors=(*part.factors, factor)) for part in parts]
            return parts if factor.item() else [Part("zero", 0)]
        divisor = node._saved_other
        if isinstance(divisor, Tensor):
            divisor = divisor.reshape(()) if not divisor.is_cpu else divisor.item()
        addends, from_zero = _addends(_inputs(node)[0])
        if not isinstance(divisor, Tensor) and divisor == len(addends):
            samples = self._samples()
            if divisor == samples.number and (from_zero or samples.listed):  # sum(per_sample) / len(per_sample)
                return [Part("mean", divisor)]
        repeated = operation(addends[0]) == "Div" and len(addends) == 1  # as in x.sum() / rows / columns
        return [
            Part("quotient", abs(divisor) * (part.count if part.kind == "quotient" else 1))
            if part.kind == "sum" or (part.kind == "quotient" and repeated)
            else part._replace(factors=(*part.factors, divisor))
            for part in parts
        ]


def _addends(node: Any) -> tuple[list[Any], bool]:
    """What a chain of additions adds up, in order, and whether it starts from a constant as Python's `sum` does."""
    if operation(node) != "Add":
        return (_inputs(node) if operation(node) in _LINEAR - {"Mul", "Div"} else [node]), False
    found, waiting, from_zero = [], [node], False
    while waiting:
        node = waiting.pop()
        if operation(node) == "Add":
            from_zero |= len(_inputs(node)) == 1
            waiting += reversed(_inputs(node))
        else:
            found.append(node)
    return found, from_zero


def _is_of_weights_alone(node: Any) -> bool:
    while operation(node) in _OF_ONE_TENSOR and len(inputs := _inputs(node)) == 1:
        node = inputs[0]
    return isinstance(getattr(node, "variable", None), nn.Parameter)


def _scalars_in(node: Any, size: int) -> list[Any] | None:
    """The nodes of the finished scalars that a tensor of this size consists of, if it does."""
    if size > _MOST_NODES:
        return None
    if size == 1 and _is_total(node, _DEEPEST_LOOK):
        return [node]
    for _ in range(_DEEPEST_LOOK):
        name, inputs = operation(node), _inputs(node)
        if name in ("Stack", "Cat"):
            are_scalars = name == "Stack" or all(_is_total(each, _DEEPEST_LOOK) for each in inputs)
            return inputs if are_scalars and size == len(node.next_functions) else None
        if name not in _LINEAR or len(inputs) != 1:
            return None
        node = inputs[0]
    return None


def _is_total(node: Any, depth: int) -> bool:
    """Whether it comes from a reduction over everything, and is not the only row of a batch of one."""
    name = operation(node)
    if hasattr(node, "_saved_reduction"):
        return node._saved_reduction in (_MEAN, _SUM)
    if name in ("Mean", "Sum", "Nansum"):
        return not getattr(node, "_saved_dim", None)
    return bool(depth) and name in _LINEAR and any(_is_total(each, depth - 1) for each in _inputs(node))


def _constant_of(node: Any) -> Any:
    """The operand of a product or a quotient that has no graph."""
    return node._saved_self if node.next_functions[0][0] is None else node._saved_other


def _was_a_number(value: Any) -> bool:
    """autograd keeps a Python number as a tensor, which still gives way to any other tensor's dtype."""
    if not isinstance(value, Tensor) or value.ndim or value.dtype not in _NARROWER:
        return False
    return torch.result_type(value, _NARROWER[value.dtype]) != value.dtype


def _weights_of(node: Any) -> Tensor | None:
    for _ in range(_DEEPEST_LOOK):
        name = operation(node)
        if name == "AccumulateGrad":
            return getattr(node.variable, "weighted_by", None)  # as the recorder has noted
        if name not in _LINEAR or len(inputs := _inputs(node)) != 1:
            return None
        if name == "Mul" or (name == "Div" and node.next_functions[0][0] is not None):
            factor = _constant_of(node)
            return factor if isinstance(factor, Tensor) and not _was_a_number(factor) else None
        node = inputs[0]
    return None


def _earlier_means(node: Any, depth: int, samples: Callable[[], Samples]) -> list[int | None]:
    """Over how many rows each addend of a tensor has been averaged already, as by `mean(0)`.

    None means no earlier mean. -1 means that the samples have been summed, as for a ratio of each channel.
    """
    name = operation(node)
    if name in ("Mean", "Sum") and hasattr(node, "_saved_dim"):
        sizes = node._saved_self_sym_sizes
        axes = {_signed(axis) % len(sizes) for axis in node._saved_dim or range(len(sizes))} if sizes else set()
        if 0 in axes and name == "Mean":
            return [math.prod(sizes[axis] for axis in axes)]
        kept = [size for axis, size in enumerate(sizes) if axis not in axes]
        if 0 in axes and sizes[0] == samples().number != 1 and sizes[0] not in kept:
            return [-1]
    if depth and (name in _LINEAR or name in ("Mean", "Sum")):
        inputs = [each for each in _inputs(node) if not _is_of_weights_alone(each)]
        earlier = [rows for each in inputs for rows in _earlier_means(each, depth - 1, samples)]
        return list(dict.fromkeys(earlier)) or [None]
    return [None]


def _signed(number: int) -> int:
    return number - 2**64 if number >= 2**63 else number  # autograd gives a negative number without its sign


def _classes_count(node: Any) -> Number:
    total = node._saved_total_weight
    if total.is_cpu and total.dtype == torch.float64:
        return float(total)
    return count_classes(node._saved_target, _signed(node._saved_ignore_index), node._saved_weight)


def count_classes(target: Tensor, ignored: int, weights: Tensor | None) -> Number:
    """Count on the host where the labels came from there, and never in 16 bits."""
    if not target.is_cpu:
        target = host_copy(target)
    if weights is None:
        return int(np.count_nonzero(target.numpy() != ignored)) if target.is_cpu else (target != ignored).sum()
    kept = target != ignored
    if not target.is_cpu:
        return (weights.float()[target.long() * kept] * kept).sum()
    if weights.is_cpu:
        on_host = weights.detach().double()
    else:
        if _class_weights.get(weights, [None])[0] != weights._version:
            _class_weights[weights] = weights._version, weights.detach().to("cpu", torch.float64)
        on_host = _class_weights[weights][1]
    return float((on_host[target.long() * kept] * kept).sum())
