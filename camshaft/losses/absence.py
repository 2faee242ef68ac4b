"""Leaving out a mean over no targets. Such a mean is 0/0, and it and its gradient stay NaN at a weight of 0."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.fsdp import FSDPModule

from camshaft.data.batches import tensors_in


def _leaves(values: Iterable[Tensor]) -> dict[Any, Tensor]:
    """The tensors that a backward pass from these values would give gradients, by their nodes in the graph."""
    waiting = [value.grad_fn for value in values if value.grad_fn is not None]
    seen: set[Any] = set(waiting)
    while waiting:
        fresh = {parent for parent, _ in waiting.pop().next_functions if parent is not None} - seen
        seen |= fresh
        waiting += fresh
    return {node: node.variable for node in seen if hasattr(node, "variable")}


class _Nothing(torch.autograd.Function):
    """Zero. A backward pass goes on through `value` with no gradient at all, and gives the leaves zeros."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, *leaves: Tensor) -> Tensor:
        ctx.leaves = leaves  # not saved as tensors, since a sharded weight's memory is freed meanwhile
        return torch.zeros_like(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *map(torch.zeros_like, ctx.leaves)


def without_term(term: Tensor, others: Iterable[Tensor]) -> Tensor:
    """Return a zero in place of a term that has no targets. Weights that only this term uses get zero gradients."""
    shared = _leaves(others)
    own = [leaf for node, leaf in _leaves([term]).items() if node not in shared]
    zero: Tensor = _Nothing.apply(term, *own)  # type: ignore[no-untyped-call]
    return zero


def without_batch(objective: Tensor, prediction: Any, modules: list[nn.Module], hooks: ExitStack) -> Tensor:
    """Other ranks wait for this one's backward pass. So it runs, and whatever it computes reaches no weight."""
    if not objective.requires_grad:
        objective = sum((tensor.sum() for tensor in tensors_in(prediction) if tensor.requires_grad), objective)
    if not objective.requires_grad:
        return torch.zeros_like(objective)
    # The model's own list too, since reentrant activation checkpointing hides weights from the graph.
    trained = [parameter for module in modules for parameter in module.parameters() if parameter.requires_grad]
    nodes = {*_leaves([objective]), *(get_gradient_edge(parameter).node for parameter in trained)}
    # FSDP needs a gradient from every rank. DDP takes a missing one for a weight that this rank did not use.
    sharded = any(isinstance(part, FSDPModule) for module in modules for part in module.modules())

    def erase(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return tuple(torch.zeros_like(g) if g is not None and (sharded or g.is_sparse) else None for g in gradients)

    for node in nodes:
        hooks.callback(node.register_prehook(erase).remove)
    hooks.callback(nodes.clear)  # a node that no graph holds would be freed with its hook
    return torch.where(torch.tensor(False), objective, 0)


def unless_empty(objective: Tensor, count: Tensor, prediction: Any, loss_fn: Any, hooks: ExitStack) -> Tensor:
    """For a count that only the device knows: the objective and its gradients are zeros if that count is 0."""
    sources = [tensor for tensor in tensors_in(prediction) if tensor.requires_grad]
    if isinstance(loss_fn, nn.Module):
        sources += [parameter for parameter in loss_fn.parameters() if parameter.requires_grad]
    for source in sources:
        hooks.callback(source.register_hook(lambda gradient: torch.where(count > 0, gradient, 0)).remove)
    return torch.where(count > 0, objective, 0)
