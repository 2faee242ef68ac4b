"""Leaving out the weights that the program itself provides, such as the base model under an adapter."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from camshaft.kit import Run, gather_json, local_part, named_parameters, notify
from camshaft.storage.errors import CheckpointError
from camshaft.storage.left_out import LeftOut, describe, differing, left_out_of
from camshaft.storage.modules import weights_of


class Frozen:
    """A weight is left out for as long as it has the value that the program gave it.

    Its flags cannot tell that, since a teacher's weights change with no gradient. So each save compares fingerprints.
    """

    def __init__(self, run: Run, *, leaves_out: bool) -> None:
        self._run, self._leaves_out = run, leaves_out
        #: By name, the program's values. It is None until the first run has its weights.
        self._given: dict[str, LeftOut] | None = None
        self._to_check: tuple[dict[str, LeftOut], str] | None = None

    def _untrained(self) -> dict[str, Tensor]:
        if not self._leaves_out:
            return {}
        state, weights = self._run.state, weights_of(self._run.state.model)
        optimized = {p for optimizer in state.optimizers for group in optimizer.param_groups for p in group["params"]}
        saved = {name: each for name, each in named_parameters(state.model).items() if weights.get(name) is each}
        dense = {name: each for name, each in saved.items() if each.layout == torch.strided and not is_lazy(each)}
        return {name: each for name, each in dense.items() if not (each.requires_grad and each in optimized)}

    def before_loading(self, stored: dict[str, Any], source: str) -> None:
        """Call it with a checkpoint's weights, while the model still has the program's. Collective."""
        left_out = left_out_of(stored)
        self._to_check = left_out, source
        if self._given is None:
            saved = {name: each for name, each in self._untrained().items() if name not in left_out}
            # A weight of zeros may only be waiting for its value.
            self._given = {name: each for name, each in describe(saved).items() if each.fingerprint}
        if self._leaves_out:
            self._given |= left_out

    def settle(self, averages: dict[str, Tensor]) -> None:
        """Call it once every weight has its value. Collective."""
        state = self._run.state
        if self._to_check is not None:
            (left_out, source), self._to_check = self._to_check, None
            if left_out:
                self._check(left_out, source)
            weights = weights_of(state.model)
            for name in left_out.keys() & averages.keys():
                local_part(averages[name]).detach().copy_(local_part(weights[name]).detach())
        elif self._given is None:
            self._given = describe(self._untrained())
        if self._leaves_out and not self._given and state.layout.rank == 0:
            notify(
                "save_frozen=False leaves nothing out, since no weight of the model is both frozen and still at the "
                "value that the program gave it. A loss module and the objects in extra are always saved."
            )

    def _check(self, left_out: dict[str, LeftOut], source: str) -> None:
        state = self._run.state
        for other in filter(None, gather_json(state.layout, differing(weights_of(state.model), left_out)[:1])):
            self._given = None
            raise CheckpointError(
                f"{source} leaves out the frozen weights, and the model's {other[0]} is not the one that was trained "
                "on. Build the model as the saved run did, with the same base weights, dtype and seed. "
                "To train on another base, choose another directory."
            )

    def stand_ins(self, averages: dict[str, Tensor]) -> dict[Tensor, dict[str, Any]]:
        """What to save in place of each weight, and of its average, that is as the program gave it. Collective."""
        named = named_parameters(self._run.state.model)
        given = {name: each for name, each in (self._given or {}).items() if name in named}
        for tensors in (named, averages):
            now = describe({name: tensors[name] for name in given if name in tensors})
            given = {name: each for name, each in given.items() if now.get(name, each).fingerprint == each.fingerprint}
        self._given = given
        marks = {name: each.as_dict() for name, each in given.items()}
        return {tensors[name]: mark for tensors in (named, averages) for name, mark in marks.items() if name in tensors}
