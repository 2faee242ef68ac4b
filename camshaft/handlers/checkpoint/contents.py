"""What of a run goes into a checkpoint."""

import json
import zlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from camshaft.kit import (
    Claim,
    Run,
    fingerprint,
    gather_json,
    map_tensors,
    named_parameters,
    plain_numbers,
    unwrapped,
    warn,
)
from camshaft.storage import codec
from camshaft.storage.errors import CheckpointError
from camshaft.storage.left_out import describe
from camshaft.storage.modules import holds_merged_weights, plain_key, weights_of
from camshaft.storage.optimizers import Options, optimizer_state, options_of
from camshaft.storage.snapshot import Buffers, Snapshot, collector_paused, is_finite
from camshaft.storage.subclasses import plain_parts

from .frozen import Frozen
from .settings import optimizer_settings, program_settings

LOSS = "loss/loss"
_ELEMENTS_COMPARED = 4096


class Contents:
    """The parts `model` and `ema` are weights, `state` is what ranks share, and `local` is each rank's own."""

    def __init__(self, run: Run, *, save_frozen: bool) -> None:
        self.run, self.frozen = run, Frozen(run, leaves_out=not save_frozen)
        #: The options that the program gave each optimizer, so that a later change can be told from a schedule.
        self.chosen: list[Options] = []
        self.settings: dict[str, Any] = {}
        #: Why the run that was restored had ended early, if it had.
        self.end_reason: str | None = None
        self._proved = True  # until a run begins
        self._last_seen: list[Options] = []
        self._buffers: Buffers = {}
        self._first_switches: dict[str, bool] = {}
        self._flipped: dict[str, bool] = {}
        self._first_loss: int | None = None
        self._never_finite: set[str] = set()
        self._keys: set[str] = set()

    def ranks(self) -> dict[str, int]:
        layout = self.run.state.layout
        return {"world": layout.world_size, "ensemble": layout.ensemble_size, "tensor": layout.tensor_size}

    def holders(self, *, with_loss: bool = False) -> dict[str, Any]:
        """Everything with a state_dict, apart from the model and its optimizers."""
        holders, loss_fn = self.run.stateful(), self.run.state.loss_fn
        # A loss's buffers that never change are settings, such as class weights, and come from the program.
        if isinstance(loss_fn, nn.Module):
            own = loss_fn.state_dict(keep_vars=True)
            only_buffers = all(isinstance(each, Tensor) and not isinstance(each, nn.Parameter) for each in own.values())
            if with_loss or not only_buffers or fingerprint(own) != self._first_loss:
                holders[LOSS] = loss_fn
        elif hasattr(loss_fn, "state_dict") and hasattr(loss_fn, "load_state_dict"):
            holders |= {} if any(each is loss_fn for each in holders.values()) else {LOSS: loss_fn}
        return holders

    def averages(self) -> dict[str, Tensor]:
        """By name, the weights that handlers have validation see in place of the model's."""
        averages: dict[str, Tensor] = {}
        for handler in self.run.handlers_with("offered_weights"):
            own = handler.offered_weights()
            if both := sorted(own.keys() & averages.keys()):
                raise ValueError(f"{handler.name} and another handler both offer an average of {both[0]}. Remove one.")
            averages |= own
        return averages

    def ended_by(self) -> list[str]:
        """The handlers whose present state and options call for the run's end."""
        return sorted(each.name for each in self.run.handlers_with("has_ended_run") if each.has_ended_run())

    def names(self) -> dict[Tensor, str]:
        state = self.run.state
        return {parameter: name for name, parameter in named_parameters(state.model, state.loss_fn).items()}

    def model_buffers(self) -> dict[str, Tensor]:
        weights = weights_of(self.run.state.model).items()
        return {key: v for key, v in weights if isinstance(v, Tensor) and not isinstance(v, nn.Parameter)}

    def switches(self) -> dict[str, tuple[Any, str]]:
        """What a listener may flip once, say to unfreeze a part, and would not flip again after a resume."""
        modules = unwrapped(self.run.state.model).named_modules()
        switches: dict[str, tuple[Any, str]] = {f"{plain_key(name)}.training": (m, "training") for name, m in modules}
        return switches | {f"{name}.requires_grad": (p, "requires_grad") for p, name in self.names().items()}

    def _switch_values(self) -> dict[str, bool]:
        return {key: getattr(*switch) for key, switch in self.switches().items()}

    def begin(self) -> None:
        """Note how the program has set things up, and find out now what would fail at the first save."""
        state, now = self.run.state, [options_of(optimizer) for optimizer in self.run.state.optimizers]
        self.averages()
        if not self.chosen:
            self.chosen, self._first_switches = now, self._switch_values()
            self._first_loss = fingerprint(state.loss_fn.state_dict()) if isinstance(state.loss_fn, nn.Module) else None
            fixed = {k: v for k, v in weights_of(state.model).items() if isinstance(v, Tensor) and not is_lazy(v)}
            fixed = {key: tensor for key, tensor in fixed.items() if not tensor.requires_grad}
            # Fixed tensors, such as masks, may hold NaN from the start.
            self._never_finite = {key for key, tensor in fixed.items() if not all(map(is_finite, plain_parts(tensor)))}
        for groups in zip(self.chosen, now, self._last_seen, strict=False):  # changed by hand between two runs
            for chosen, new, old in zip(*groups, strict=False):
                chosen.update({option: value for option, value in new.items() if value != old.get(option)})
        # A run may change its handlers' attributes, so only the data is looked at again for a second run.
        earlier = {name: value for name, value in self.settings.items() if "data" not in name.split(".")}
        self.settings = {name: earlier.get(name, value) for name, value in program_settings(self.run).items()}
        self._prove()
        self._proved, self._keys = False, set(weights_of(state.model))

    def prove_once(self) -> None:
        """Call it between windows. An optimizer makes its state in its first step, so that is looked at too."""
        if not self._proved and self.run.state.window.applied:
            self._proved = True
            # After an epoch's last batch, the data is asked for its position only once the epoch has ended.
            self._prove(None if self.run.state.last_in_epoch else self.run.progress().data)

    def _prove(self, position: Any = None) -> None:
        """Raise on all ranks if anything could not be saved. It copies nothing. Collective."""
        state, problem = self.run.state, None
        weights = {k: v for k, v in weights_of(state.model).items() if not (isinstance(v, Tensor) and is_lazy(v))}
        try:
            states = {key: holder.state_dict() for key, holder in self.holders().items()}
            states |= self._optimizer_states() | {"model": weights, "data": position}
            codec.encode(states, lambda tensor, path: None)
        except CheckpointError as error:
            problem = str(error)
        for each in filter(None, gather_json(state.layout, problem)):
            raise CheckpointError(each)

    def end(self) -> None:
        self._last_seen = [options_of(optimizer) for optimizer in self.run.state.optimizers]
        self._buffers.clear()

    @collector_paused()
    def snapshot(self) -> Snapshot:
        """Copy the run's state to the host. Collective."""
        run, state, progress = self.run, self.run.state, self.run.progress()
        if holds_merged_weights(state.model):
            warn(
                "This model changes its weights in eval(), and is being saved in eval mode. A model that loads these "
                "weights would apply that change twice. Call model.train() after your own evaluations."
            )
        snapshot = Snapshot(state.layout.rank, self._buffers)
        weights, names = weights_of(state.model), self.names()
        self._notice_other_keys(set(weights))
        stand_ins = self.frozen.stand_ins(self.averages())
        weights = {key: stand_ins.get(v, v) if isinstance(v, Tensor) else v for key, v in weights.items()}
        snapshot.add("model", weights)
        for name, tensor in snapshot.tensors["model"].items():
            if name not in self._never_finite:  # a buffer may reach infinity in good health, as a running minimum
                snapshot.weights.append((name, tensor, not isinstance(weights.get(name), nn.Parameter)))
        if other := self._scored_weights(names):
            swapped = {
                key: other[names[v]] for key, v in weights.items() if isinstance(v, Tensor) and names.get(v) in other
            }
            snapshot.add("ema", weights | swapped)
        if run.is_active:  # after the run, eval mode is no part of the training
            self._flipped = dict(sorted(self._switch_values().items() - self._first_switches.items()))
        shared, own = self._by_owner(stand_ins)
        snapshot.add(
            "state",
            {
                "counters": progress.counters,
                "validated": sorted(run.validated),
                "switches": self._flipped,
                "states": shared,
                "settings": self.settings,
                "optimizer_settings": optimizer_settings(run, self.chosen),
                "ended_by": self.ended_by(),
                "end_reason": state.stop_reason if state.stopped_early else None,
            },
        )
        local_state = {
            "random": progress.random,
            "data": progress.data,
            "metrics": plain_numbers(state.metrics),
            "buffers": self.model_buffers() if state.layout.rank and not run.claimant(Claim.SYNC_BUFFERS) else {},
            "states": own,
        }
        snapshot.add("local", local_state)
        snapshot.finish()
        return snapshot

    def _notice_other_keys(self, keys: set[str]) -> None:
        changed, self._keys = sorted(keys ^ self._keys), keys
        if changed and self.run.state.layout.rank == 0:
            warn(
                f"The model has gained or lost keys since the run started, such as {changed[0]}. To resume from this "
                "checkpoint, the program must give the model those keys before engine.run. For torch's pruning, "
                "call prune.identity there."
            )

    def _scored_weights(self, names: dict[Tensor, str]) -> dict[str, Tensor]:
        """By name, what validation sees in place of the parameters: averages, or an optimizer's eval weights."""
        averages = self.averages()
        with self.run.eval_weights() as parameters:
            return {names[p]: p.detach().clone() for p in parameters if names[p] not in averages} | averages

    def _optimizer_states(self) -> dict[str, Any]:
        pairs, names = zip(self.run.state.optimizers, self.chosen, strict=True), self.names()
        return {
            f"optimizer/{index}": optimizer_state(each, names, chosen) for index, (each, chosen) in enumerate(pairs)
        }

    def _by_owner(self, stand_ins: dict[Tensor, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The states that all ranks share, and this rank's own."""
        holders, layout = self.holders(), self.run.state.layout
        states = {key: holder.state_dict() for key, holder in holders.items()} | self._optimizer_states()
        for handler in self.run.handlers_with("offered_weights") if stand_ins else ():
            if (key := f"handler/{handler.name}") in states:
                states[key] = map_tensors(states[key], lambda tensor: stand_ins.get(tensor, tensor))
        shared = {key for key, holder in holders.items() if getattr(holder, "shared_state", False)}
        # Modules and optimizers are large and mostly the same everywhere, but a queue or a split optimizer is not.
        large = [key for key in states if key not in holders or isinstance(holders[key], nn.Module | Optimizer)]
        marks = {key: _mark(states[key], holders.get(key)) if layout.world_size > 1 else 0 for key in large}
        everyones = gather_json(layout, marks)
        shared |= {key for key in large if all(theirs.get(key) == marks[key] for theirs in everyones)}
        return {k: v for k, v in states.items() if k in shared}, {k: v for k, v in states.items() if k not in shared}


def _mark(state: Any, holder: Any) -> int:
    """A checksum by which the ranks tell whether they have the same state. Of most tensors it covers a sample."""
    whole: list[Tensor] = []
    tree = codec.encode(state, lambda tensor, path: None if isinstance(tensor, DTensor) else whole.append(tensor))
    mark = fingerprint(whole, sample=_ELEMENTS_COMPARED) or 0
    if not isinstance(holder, nn.Module):
        return mark
    # A memory bank may differ in only a few entries of a buffer, or in a number in its extra state.
    buffers = {name: each for name, each in holder.named_buffers() if name in state and each.layout == torch.strided}
    described = describe({name: each for name, each in buffers.items() if not isinstance(each, DTensor)})
    return zlib.crc32(json.dumps([tree, described]).encode(), mark)
