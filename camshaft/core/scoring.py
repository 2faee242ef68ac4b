"""A forward pass and its loss, in training and in validation."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from camshaft.core.events import Events
from camshaft.core.loss import Loss, check_first_result, on_host, scalar
from camshaft.core.means import Number
from camshaft.core.run import Run
from camshaft.data.batches import detach, tensors_in

Forward = Callable[[Any, Any], tuple[Any, Any]]


class Scored(NamedTuple):
    #: The mean to differentiate.
    objective: Tensor
    count: Number  # type: ignore[assignment]
    #: The loss and its terms, detached.
    values: dict[str, Number]
    output: dict[str, Any]


def unpack_and_call(model: nn.Module, batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        found = type(batch).__name__
        if isinstance(batch, Mapping | tuple | list):
            found += f" with keys {list(batch)}" if isinstance(batch, Mapping) else f" of {len(batch)}"
        raise TypeError(
            f"The default forward unpacks a batch as (x, y), but this one is a {found}. "
            "Pass forward=lambda model, batch: (prediction, target)."
        )
    return model(batch[0]), batch[1]


def score(run: Run, forward: Forward, loss_fn: Any, *, training: bool) -> Scored:
    state = run.state
    with state.forward_contexts:
        run.fire(Events.FORWARD_STARTED if training else Events.VALIDATION_FORWARD_STARTED)
        pair = forward(state.model, state.batch)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"forward must return (prediction, target), not a {type(pair).__name__}.")
        state.prediction, state.target = pair
        run.fire(Events.FORWARD_COMPLETED if training else Events.VALIDATION_FORWARD_COMPLETED)
        output = {"y_pred": detach(state.prediction), "y": detach(state.target), "criterion_kwargs": {}}
        if loss_fn is None:
            return Scored(torch.zeros(()), run.wiring.counter.count(None, state.target, state.batch), {}, output)
        result = loss_fn(state.prediction, state.target)
    if training and state.step == 0:
        check_first_result(loss_fn, result)
    loss = state.loss = _complete(run, loss_fn, result)
    count = 0 if state.filler else loss.count
    assert count is not None
    objective, values = loss.value, {"loss": loss.value.detach()}
    for name, term in loss.terms.items():
        values[name] = scalar(term, f"The term {name!r}").detach() if isinstance(term, Tensor) else term  # type: ignore[assignment]
    if isinstance(count, Tensor) or not count:
        objective, values = _without_empty_means(run, objective, values, count)
    elif training and not objective.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "The loss has no gradient. Look for .detach(), .item() or no_grad between the model and the loss, "
            "and check that some parameter has requires_grad."
        )
    output["loss"] = values["loss"]
    return Scored(objective, count, values, output)  # type: ignore[arg-type]


def _complete(run: Run, loss_fn: Any, result: Any) -> Loss:
    loss = result if isinstance(result, Loss) else Loss(result)
    loss.value = scalar(loss.value, "The loss")
    if loss.count is None:
        loss.count = run.wiring.counter.count(loss_fn, run.state.target, run.state.batch)
    else:
        loss.count = on_host(loss.count)
    return loss


def _without_empty_means(
    run: Run, objective: Tensor, values: dict[str, Any], count: Number
) -> tuple[Tensor, dict[str, Any]]:
    """A mean over no targets is 0/0, and a weight of zero would cure neither it nor its gradient."""
    state = run.state
    sources = [tensor for tensor in tensors_in(state.prediction) if tensor.requires_grad]
    if isinstance(state.loss_fn, nn.Module) and torch.is_grad_enabled():
        sources += [parameter for parameter in state.loss_fn.parameters() if parameter.requires_grad]
    counts = count > 0 if isinstance(count, Tensor) else torch.tensor(False)
    values = {name: torch.where(counts, value, 0) for name, value in values.items()}
    if not isinstance(count, Tensor) and state.layout.world_size == 1:
        return values["loss"], values
    # The other ranks wait for this one's backward pass, so it must run, and give zeros.
    for source in sources:
        hook = source.register_hook(lambda gradient: torch.where(counts, gradient, 0))
        state.batch_contexts.callback(hook.remove)
    if not objective.requires_grad:
        objective = sum((source.sum() for source in sources), objective)
    return torch.where(counts, objective, 0), values
