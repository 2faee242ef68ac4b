"""Clearing what FSDP keeps of a pass that has no finished backward pass, since it would reach the next one."""

# ruff: noqa: SLF001
from collections.abc import Iterable
from typing import Any


def _groups(units: Iterable[Any]) -> list[Any]:
    """FSDP's record of each unit that has weights of its own."""
    return [group for unit in units if (group := unit._get_fsdp_state()._fsdp_param_group) is not None]


def drop_prefetched(units: Iterable[Any]) -> None:
    """Forget weights that were gathered ahead and never used. They may be old by now, or an average."""
    for group in _groups(units):
        if group._all_gather_result is not None:
            group.finalize_backward()


def forget_failed_update(roots: Iterable[Any], units: Iterable[Any]) -> None:
    """End the pass in which a run failed, and drop the gradients that the ranks had not yet reduced."""
    for root in roots:
        fsdp = root._get_fsdp_state()
        if fsdp._is_root and hasattr(root, "reset_iter_state"):  # `_is_root` is set by the first pass
            root.reset_iter_state()
        elif fsdp._state_ctx.iter_forward_root is not None or fsdp._state_ctx.post_backward_final_callback_queued:
            raise RuntimeError(
                "The last run failed within a pass of the sharded model, and FSDP can go on from there only with "
                "torch 2.13 or later. Build the model and the engine again."
            )
    for weight in (weight for group in _groups(units) for weight in group.fsdp_params):
        weight.unsharded_accumulated_grad = None
        if hasattr(weight, "_unsharded_param"):
            weight.unsharded_param.grad = None
