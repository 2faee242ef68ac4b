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
    """Return the loss and each metric by name, over all of the data, with the same values on any number of ranks.

    Every rank must call it. The model's modes, device and dtype and the random state are left as they were found.

    Args:
        model: it runs in eval mode, under `torch.no_grad()`.
        data: batches, such as a `Loader`, a `DataLoader`, a list or a stream. Data that is the same on all ranks
            is dealt out, so that each sample counts once.
        loss_fn: as for `TrainStep`. Without it, the model returns its own loss. With metrics and no `loss_fn` there
            is a loss only if the default forward is used on a mapping that has "labels".
        metrics: a dict by name, as for `Validate`.
        forward: `forward(model, batch)` returns the prediction and the target. The default unpacks `(x, y)`. It may
            also be a `Forecast`, which scores a rollout lead by lead.
        handlers: such as `ToDevice`, `MixedPrecision`, `Shard`, `EnsembleGather` and `Seed`.
        alone: go through all of the data on this rank, and wait for no other.

    >>> import torch
    >>> batches = [(torch.tensor([1.0, 2.0]), torch.zeros(2)), (torch.tensor([6.0]), torch.zeros(1))]
    >>> evaluate(nn.Identity(), batches, nn.L1Loss())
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
