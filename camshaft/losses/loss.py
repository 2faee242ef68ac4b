"""A mean, and how many targets it is over."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from camshaft.losses.means import Number

LossFunction = Callable[[Any, Any], Any]

IGNORED = -100
_SUM = 2  # torch's number for reduction="sum"
RETURN_A_COUNT = "return camshaft.Loss(mean, count=the number of targets that it is over)"


class Loss:
    """A mean with its number of targets, and further values to report. Return it from a loss function.

    Use it where the engine cannot read the count from the loss, or to report values that are not trained on.

    Args:
        value: The mean to train on, as a scalar tensor.
        count: The number of targets that the mean is over, which is the batch's weight. A batch with 0 adds nothing,
            even if its mean is NaN. By default the count is read from the reduction that made `value`.
        **terms: Scalars to report as `train/<name>`, or as `valid/<name>` in a validation. They are averaged over
            batches and ranks with the same weights as `value`.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, Loss, TrainStep
        >>> def masked_error(prediction, target):
        ...     known = target.isfinite()
        ...     errors = prediction[known] - target[known]
        ...     return Loss(errors.square().mean(), count=known.sum(), bias=errors.mean())
        >>> model = torch.nn.Linear(3, 2)
        >>> step = TrainStep(model, torch.optim.SGD(model.parameters()), masked_error)
        >>> state = Engine(step).run([(torch.ones(1, 3), torch.tensor([[1.0, torch.nan]]))])
        >>> state.window.count, sorted(state.metrics)
        (1.0, ['train/bias', 'train/loss', 'train/lr'])
    """

    __slots__ = ("count", "terms", "value")

    def __init__(self, value: Tensor, count: Number | None = None, **terms: Number) -> None:
        self.value = value
        self.count = count
        self.terms = terms


def check_loss_function(loss_fn: Any) -> None:
    """Refuse a loss function that cannot be called, or whose options show that it returns no mean.

    Args:
        loss_fn: What the user gave as the loss function.

    Raises:
        TypeError: It is a class, or cannot be called.
        ValueError: It has `reduction="sum"`, or is one of torch's and has `reduction="none"`.

    Examples:
        >>> import torch
        >>> from camshaft.kit import check_loss_function
        >>> check_loss_function(torch.nn.MSELoss(reduction="sum"))
        Traceback (most recent call last):
        ValueError: The loss has reduction='sum', ...
    """
    if isinstance(loss_fn, type) or not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function or an instance, such as nn.MSELoss(), not {loss_fn!r}.")
    options = loss_fn.keywords if isinstance(loss_fn, partial) else getattr(loss_fn, "__dict__", {})
    is_torchs = getattr(getattr(loss_fn, "func", loss_fn), "__module__", "").startswith("torch.")
    # Another library's loss may take the mean itself, of values that it did not have reduced.
    if options.get("reduction") == "sum" or (options.get("reduction") == "none" and is_torchs):
        raise _not_a_mean(options["reduction"])


def _not_a_mean(reduction: str) -> ValueError:
    return ValueError(
        f"The loss has reduction={reduction!r}, but batches are weighted as means. "
        f"Use reduction='mean', or {RETURN_A_COUNT}."
    )


def check_first_result(result: Any) -> None:
    """A lambda or a wrapper hides its options, but the autograd graph remembers them."""
    if isinstance(result, Mapping):
        result = result.get("loss")
    if isinstance(result, Loss) and result.count is not None:
        return
    last = getattr(result.value if isinstance(result, Loss) else result, "grad_fn", None)
    if getattr(last, "_saved_reduction", None) == _SUM:
        raise _not_a_mean("sum")


def own_loss(output: Any, target: Any) -> Any:
    """The loss function of a model that computes its own."""
    loss = output if isinstance(output, Tensor | Loss) else getattr(output, "loss", None)
    if loss is None and isinstance(output, Mapping):
        scalars = bool(output) and all(isinstance(value, Tensor) and value.ndim == 0 for value in output.values())
        loss = output if scalars else output.get("loss")
    if loss is None or (isinstance(loss, Tensor) and loss.numel() != 1):
        raise ValueError(
            f"With no loss_fn, the model must return a scalar, an output with a `loss`, or a dict of scalars, but its "
            f"{type(output).__name__} is none of these. Put the labels in the batch, or pass a loss_fn. If the model "
            "returns a loss only in train mode, validate with a ValidationSet(data, forward=...) that sets that mode."
        )
    return loss


def scalar(value: Any, what: str) -> Tensor:
    if isinstance(value, Tensor) and value.numel() == 1:
        if value.ndim == 0:
            return value
        with torch.enable_grad():  # in a validation too, the count is read from the graph
            return value.reshape(())
    found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise ValueError(f"{what} must be a scalar tensor, but it is {found}. Return a mean, or a camshaft.Loss.")


def as_it_is_now(value: Tensor) -> Tensor:
    """Detach a value that is read later. A weight or a buffer is copied, since it changes in place meanwhile."""
    is_a_result = value.grad_fn is not None and value._base is None
    return value.detach() if is_a_result else value.detach().clone()


def on_host(count: Number) -> Number:
    """A Python number, unless that would mean waiting for a device."""
    if isinstance(count, Tensor):
        if not count.is_cpu:
            return count.detach().reshape(())
        count = float(count.detach().double().numpy().item())
    if not 0 <= count < float("inf"):
        raise ValueError(f"A loss's count must be a number of at least 0, not {count!r}.")
    return count
