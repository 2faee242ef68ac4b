"""Scoring a model on a set of data."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from camshaft import Handler
from camshaft.data.calling import call_with_labels, unpack_and_call
from camshaft.data.shares import check_data, share_of
from camshaft.handlers.validate.tally import Tally, check_metrics
from camshaft.kit import Passes, Scored, check_loss_function, scored_batches
from camshaft.losses.loss import own_loss

from .session import session


def evaluate(
    model: nn.Module,
    data: Iterable[Any],
    loss_fn: Callable[[Any, Any], Any] | None = None,
    *,
    metrics: Mapping[str, Any] | None = None,
    forward: Any = None,
    handlers: Iterable[Handler] = (),
    alone: bool = False,
) -> dict[str, Any]:
    """Score a model on a set of data, with no optimizer and no engine.

    On several ranks, every rank must make the call, with the same weights. The ranks share the data out, so that each
    sample counts once, and all get the same result. The model's modes, device and dtype and the random state are left
    as they were found. Work that takes more than ten seconds shows its progress on standard error.

    Without a `loss_fn`, the call of the model and the loss depend on the other arguments:

    - With no metrics, the model is called with all of the batch's items, and returns its own loss.
    - With metrics and batches `(x, y)`, the model is called with `x`, and there is no loss.
    - With metrics and batches that are mappings, the model is called with the mapping as keywords. The loss is the
      model's own if the batch has "labels", and otherwise there is none.
    - With metrics and a `forward`, there is no loss.

    Args:
        model: The model. It runs in eval mode, under `torch.no_grad()`.
        data: The batches, such as a `Loader`, a `DataLoader`, a list or a stream.
        loss_fn: `loss_fn(prediction, target)`, as for `TrainStep`.
        metrics: Metrics by name, of any kind that `Validate` takes.
        forward: `forward(model, batch)` returns the prediction and the target. With a `loss_fn`, the default calls
            the model with `x` of a batch `(x, y)`. It may also be a `Forecast`, which scores a rollout lead by lead.
        handlers: Handlers that set the model up or act on a validation, such as `ToDevice`, `MixedPrecision`,
            `Seed`, `Shard` and `EnsembleGather`. `Shard`, `TensorParallel` and `Compile` change the model for good.
        alone: Whether this rank goes through all of the data by itself, and waits for no other rank.

    Returns:
        A dict with "loss", which is the mean over all targets, and each metric by its name.

    Raises:
        TypeError: An argument is of the wrong kind, such as a metric's class in place of an instance.
        ValueError: The data is empty, a handler acts only on training, the ranks have different weights, or `alone`
            is given with a sharded model.
        RuntimeError: Another rank did not make the call in time.

    Examples:
        >>> import torch
        >>> from camshaft import evaluate
        >>> batches = [(torch.tensor([1.0, 2.0]), torch.zeros(2)), (torch.tensor([6.0]), torch.zeros(1))]
        >>> evaluate(torch.nn.Identity(), batches, torch.nn.L1Loss())
        {'loss': 3.0}
    """
    check_data(data, "evaluate")
    check_metrics(metrics)
    if loss_fn is not None:
        check_loss_function(loss_fn)
    if forward is not None and not callable(forward) and not hasattr(forward, "evaluate_batch"):
        raise TypeError(f"forward must be a function of the model and a batch, not {forward!r}.")

    def score_batch(passes: Passes, batch: Any) -> Iterable[tuple[str, Scored]]:
        has_labels = forward is None and isinstance(batch, Mapping) and "labels" in batch
        loss = own_loss if loss_fn is None and (not metrics or has_labels) else loss_fn
        if hasattr(forward, "evaluate_batch"):
            return forward.evaluate_batch(passes, batch, None, loss)  # type: ignore[no-any-return]
        as_arguments = loss is own_loss or (loss is None and isinstance(batch, Mapping))
        default = call_with_labels if as_arguments else unpack_and_call
        return [("", passes.score(batch, default if forward is None else forward, loss))]

    with session("evaluate", model, loss_fn, score_batch, handlers, alone) as run:
        tally = Tally(metrics or {}, run.state)
        with share_of(data, run.state.layout) as share:
            for label, scored in scored_batches(run, share.batches, work="evaluation"):
                tally.add(label, scored)
        return tally.results()
