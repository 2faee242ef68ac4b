"""What of a run goes back, and how it is copied and put in place again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from camshaft.kit import Run, fingerprint, gather_json, named_parameters, warn
from camshaft.storage.modules import weights_of
from camshaft.storage.optimizers import is_split, kind_of, load_optimizer, optimizer_state
from camshaft.storage.snapshot import is_finite
from camshaft.storage.subclasses import plain_parts

from .copies import blank, copy_like, fill, map_state, on_host

#: "shared" holds what all ranks have alike or in shards. "own" holds what this rank alone has.
Copy = dict[str, Any]

_SIDES = ("shared", "own")
_TORCH = "torch.optim."
_UNCHANGED = "<the average of a frozen weight>"
_SCHEDULED = ("lr", "initial_lr", "momentum", "betas", "params")
_SECOND_MOMENTS = ("exp_avg_sq", "square_avg", "sum")
_LARGEST_COUNTER = 2**16  # a larger buffer of integers is a frozen, quantized weight
_ELEMENTS_COMPARED = 64


class Contents:
    """Frozen weights are left out, until they get a gradient or are seen to change, as a momentum teacher's do."""

    def __init__(self, run: Run) -> None:
        self._run = run
        #: The weights that are copied even while they are frozen.
        self.moving: set[str] = set()
        #: By optimizer, what it changes in its own groups, such as a count of steps. Its options go on.
        self.group_keys: list[set[str]] = [set() for _ in run.state.optimizers]
        # torch's own change nothing there, so a step need not pay for looking.
        self._watched = [
            index for index, each in enumerate(run.state.optimizers) if not type(each).__module__.startswith(_TORCH)
        ]
        self._left_out: list[tuple[str, Tensor]] = []
        self._marks: dict[str, int | None] = {}

    def begin(self) -> None:
        self._marks = self._mark_frozen()

    def follow(self, good: Copy) -> None:
        """Call it with each new good copy."""
        self._left_out = [(name, p) for name, p in self._parameters().items() if name not in good["shared"]["weights"]]
        self.moving.update(good["shared"]["weights"])  # one that is frozen later must still go back

    def misfit(self, copy: Copy, saved_ranks: int) -> str | None:
        """Say why a copy from a checkpoint cannot be put into this run."""
        state, saved = self._run.state, copy["shared"]["optimizers"] | copy["own"]["optimizers"]
        if {index: each["type"] for index, each in saved.items()} != dict(enumerate(map(kind_of, state.optimizers))):
            return "the run has other optimizers now"
        if copy["own"]["optimizers"] and saved_ranks != state.layout.world_size:
            return "its optimizer is split over another number of ranks"
        lacking = self._holders().keys() - copy["shared"]["holders"].keys() - copy["own"]["holders"].keys()
        return f"it lacks the {min(lacking).replace('/', ' ', 1)}" if lacking else None

    def _parameters(self) -> dict[str, nn.Parameter]:
        return named_parameters(self._run.state.model, self._run.state.loss_fn)

    def _weights(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The parameters and buffers to copy, and the frozen ones."""
        tensors: dict[str, Tensor] = {}
        for prefix, module in zip(("", "<loss>."), self._run.modules, strict=False):
            saved = weights_of(module).items()  # first, since it has a sharded model free what it has gathered
            tensors |= {prefix + k: v for k, v in saved if torch.is_tensor(v) and not isinstance(v, nn.Parameter)}
        kept: dict[str, Tensor] = {}
        frozen: dict[str, Tensor] = {}
        for name, tensor in (tensors | self._parameters()).items():
            if not is_lazy(tensor):
                (kept if name in self.moving or _may_change(tensor) else frozen)[name] = tensor
        return kept, frozen

    def _mark_frozen(self) -> dict[str, int | None]:
        frozen = self._weights()[1].items()
        return {name: fingerprint(plain_parts(tensor), sample=_ELEMENTS_COMPARED) for name, tensor in frozen}

    def _find_moving(self) -> None:
        if self._marks:
            before, self._marks = self._marks, self._mark_frozen()
            own = [name for name, mark in self._marks.items() if before.get(name, mark) != mark]
            self.moving.update(*gather_json(self._run.state.layout, own))

    def before_update(self, copies: dict[str, Copy]) -> None:
        """Add to the copies what is about to be trained for the first time, and note the optimizers' groups."""
        if self._left_out and any(parameter.grad is not None for _, parameter in self._left_out):
            self.moving.update(name for name, parameter in self._left_out if parameter.grad is not None)
            now = self.as_it_is()
            for copy in copies.values():
                _add_missing(copy, now)
            self.follow(copies["good"])
        for index in self._watched:
            for group in self._run.state.optimizers[index].param_groups:
                self._run.state.update_contexts.callback(_note_changes, self.group_keys[index], group, dict(group))

    def _holders(self) -> dict[str, Any]:
        holders = self._run.stateful().items()
        return {key: each for key, each in holders if getattr(each, "rolls_back", hasattr(each, "offered_weights"))}

    def _state(self, copied: Callable[[Tensor], Tensor]) -> Copy:
        run, (kept, frozen) = self._run, self._weights()
        state: Copy = {side: {"weights": {}, "optimizers": {}, "holders": {}} for side in _SIDES}
        for name, tensor in kept.items():
            state["shared" if isinstance(tensor, nn.Parameter) else "own"]["weights"][name] = tensor
        names: dict[Tensor, str] = {parameter: name for name, parameter in self._parameters().items()}
        for index, optimizer in enumerate(run.state.optimizers):
            side = "own" if is_split(optimizer) else "shared"
            state[side]["optimizers"][index] = optimizer_state(optimizer, names, [])
        for key, holder in self._holders().items():
            state["shared" if getattr(holder, "shared_state", False) else "own"]["holders"][key] = holder.state_dict()
        offers = [each.offered_weights() for each in run.handlers_with("offered_weights")]
        unchanged = {id(average) for offer in offers for name, average in offer.items() if name in frozen}
        result: Copy = map_state(state, lambda tensor: _UNCHANGED if id(tensor) in unchanged else copied(tensor))
        return result

    def take(self) -> Copy:
        """Collective."""
        self._find_moving()
        return self._state(on_host)

    def as_it_is(self) -> Copy:
        """Return a copy that shares its tensors with the run."""
        return self._state(lambda tensor: tensor)

    def template(self) -> Copy:
        """Return a copy without values, which shows a checkpoint how to shard what it loads."""
        return self._state(blank)

    def first_non_finite(self, copy: Copy, good: Copy) -> str | None:
        """Name what is not finite in `copy`, though it is in `good`. A loss need not show it. Collective."""
        found = [
            name
            for side in _SIDES
            for name, tensor in copy[side]["weights"].items()
            if not _is_finite(tensor, side) and _is_finite(good[side]["weights"].get(name, tensor), side)
        ]
        # One huge gradient makes Adam's second moment infinite, and that weight then never moves again.
        found += [
            f"the optimizer's {key} for {name}"
            for side in _SIDES
            for index, optimizer in copy[side]["optimizers"].items()
            for name, state in optimizer["state"].items()
            for key in _SECOND_MOMENTS
            if isinstance(state, dict) and torch.is_tensor(state.get(key)) and not _is_finite(state[key], "shared")
            if _is_finite(good[side]["optimizers"][index]["state"].get(name, {}).get(key, torch.zeros(())), "shared")
        ]
        return next((name for names in gather_json(self._run.state.layout, found[:1]) for name in names), None)

    def restore(self, copy: Copy) -> None:
        """Collective."""
        self._find_moving()
        kept = self._weights()[0]
        saved = copy["shared"]["weights"] | copy["own"]["weights"]
        for name, tensor in kept.items():
            if name in saved and saved[name].shape == tensor.shape:
                fill(tensor, saved[name])
            elif name in saved:  # as a quantization observer's buffers
                tensor.data = copy_like(saved[name], tensor)
        if lacking := sorted(self.moving & kept.keys() - saved.keys()):
            warn(
                f"{lacking[0]} is not rolled back, and keeps its current value. It is frozen and had not changed yet "
                "when the good state was copied, so the copy leaves it out."
            )
        holders = self._holders()
        for side in _SIDES:
            for index, state in copy[side]["optimizers"].items():
                self._restore_optimizer(index, state)
            for key in copy[side]["holders"].keys() & holders.keys():
                holders[key].load_state_dict(_revived(copy[side]["holders"][key], holders[key].state_dict()))

    def _restore_optimizer(self, index: int, saved: dict[str, Any]) -> None:
        optimizer: Any = self._run.state.optimizers[index]
        parameters = self._parameters()
        names: dict[Tensor, str] = {parameter: name for name, parameter in parameters.items()}
        groups = optimizer_state(optimizer, names, [])["groups"]
        for group, before in zip(groups, map_state(saved["groups"], Tensor.clone), strict=False):
            for key in self.group_keys[index]:
                now = group.pop(key, None)
                group.update({key: _revived(before[key], now)} if key in before else {})
        for holder in (optimizer, optimizer.optim) if is_split(optimizer) else (optimizer,):
            holder.state.clear()  # first, so that the device never holds two

        def placed(name: str) -> Callable[[Tensor], Tensor]:  # a count of steps stays on the host
            return lambda tensor: copy_like(tensor, parameters[name] if tensor.ndim else None)

        state = {name: map_state(each, placed(name)) for name, each in saved["state"].items() if name in parameters}
        rest = map_state({key: saved[key] for key in ("rest", "other_state")}, lambda tensor: copy_like(tensor, None))
        load_optimizer(optimizer, saved | rest | {"groups": groups, "state": state}, names, [], (), schedule="goes on")


def _note_changes(keys: set[str], group: dict[str, Any], before: dict[str, Any]) -> None:
    for key, value in group.items():
        if (key not in before or before[key] is not value or type(value) is Tensor) and key not in _SCHEDULED:
            keys.add(key)


def _may_change(tensor: Tensor) -> bool:
    if isinstance(tensor, nn.Parameter):
        return tensor.requires_grad
    return tensor.is_floating_point() or tensor.numel() <= _LARGEST_COUNTER


def _is_finite(tensor: Tensor, side: str) -> bool:
    """A buffer may reach infinity in good health, as a running minimum does."""
    return all(is_finite(part, allow_infinity=side == "own") for part in plain_parts(tensor))


def _add_missing(copy: Copy, now: Copy) -> None:
    for side in _SIDES:
        weights = copy[side]["weights"]
        weights.update({name: on_host(each) for name, each in now[side]["weights"].items() if name not in weights})
        copy[side]["holders"] = _with_averages(copy[side]["holders"], now[side]["holders"])


def _with_averages(saved: Any, now: Any) -> Any:
    if isinstance(saved, dict) and isinstance(now, dict):
        saved.update({key: _with_averages(item, now.get(key)) for key, item in saved.items()})
    return on_host(now) if isinstance(saved, str) and saved == _UNCHANGED and torch.is_tensor(now) else saved


def _revived(saved: Any, now: Any) -> Any:
    """Return a saved state for its holder to keep, with its tensors placed as those that it has now."""
    if isinstance(saved, str) and saved == _UNCHANGED:
        return now
    if isinstance(saved, dict) and isinstance(now, dict):
        revived = saved.copy()
        revived.update({key: _revived(item, now.get(key)) for key, item in saved.items()})
        return revived
    if isinstance(saved, list) and isinstance(now, list) and len(saved) == len(now):
        return [_revived(*pair) for pair in zip(saved, now, strict=True)]
    return map_state(saved, lambda tensor: copy_like(tensor, now if torch.is_tensor(now) else None))
