"""A mean over no targets is 0/0, and a weight of zero would cure neither it nor its gradient."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from camshaft.data.batches import tensors_in
from camshaft.losses.means import Number


def without_empty_means(
    objective: Tensor,
    values: dict[str, Any],
    count: Number,
    prediction: Any,
    loss_fn: Any,
    until_backward_is_done: ExitStack,
    *,
    alone: bool,
) -> tuple[Tensor, dict[str, Any]]:
    """Return the objective and the reported values, as zeros with zero gradients where `count` is 0."""
    sources = [tensor for tensor in tensors_in(prediction) if tensor.requires_grad]
    if isinstance(loss_fn, nn.Module) and torch.is_grad_enabled():
        sources += [parameter for parameter in loss_fn.parameters() if parameter.requires_grad]
    counts = count > 0 if isinstance(count, Tensor) else torch.tensor(False)
    values = {name: torch.where(counts, value, 0) for name, value in values.items()}
    if not isinstance(count, Tensor) and alone:
        return values["loss"], values
    # The other ranks wait for this one's backward pass, so it must run, and give zeros.
    for source in sources:
        hook = source.register_hook(lambda gradient: torch.where(counts, gradient, 0))
        until_backward_is_done.callback(hook.remove)
    if not objective.requires_grad:
        objective = sum((source.sum() for source in sources), objective)
    return torch.where(counts, objective, 0), values
