"""Keeping optimizers pointed at parameters that get replaced."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from camshaft import State
from camshaft.kit import shard_like


@contextmanager
def optimizers_following(state: State) -> Iterator[None]:
    """Sharding makes new parameters, and an optimizer that kept the old ones would train nothing."""
    before = dict(state.model.named_parameters(remove_duplicate=False))
    devices = {name: parameter.device for name, parameter in before.items()}
    yield
    successors: dict[Any, Any] = {}
    for name, new in state.model.named_parameters(remove_duplicate=False):
        if successors.setdefault(before[name], new) is not new:
            raise ValueError(
                f"{name} is tied to another parameter, and splitting would untie them. Leave both out of the plan."
            )
        new.requires_grad_(before[name].requires_grad)
    has_moved = any(each.device != devices[name] for name, each in state.model.named_parameters())
    for optimizer in state.optimizers:
        for group in optimizer.param_groups:
            group["params"][:] = [successors.get(old, old) for old in group["params"]]
        for old in [old for old in optimizer.state if successors.get(old, old) is not old]:
            new = successors[old]
            optimizer.state[new] = {key: _cut_like(value, new) for key, value in optimizer.state.pop(old).items()}
        if has_moved and optimizer.state:  # loading moves what was not cut, such as a norm's state, to its weight
            optimizer.load_state_dict(optimizer.state_dict())


def _cut_like(value: object, parameter: Tensor) -> object:
    if not isinstance(value, Tensor) or not isinstance(parameter, DTensor) or value.shape != parameter.shape:
        return value
    whole = value.full_tensor() if isinstance(value, DTensor) else value
    return shard_like(whole, parameter)
