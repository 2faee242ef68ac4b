"""What of a run goes into a checkpoint, and how it is put back."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from camshaft.core.notices import warn
from camshaft.core.options import suggest
from camshaft.core.run import Run
from camshaft.core.summary import plain_numbers
from camshaft.core.trainee import modules_of, named_parameters
from camshaft.data import randomness
from camshaft.data.batches import fingerprint
from camshaft.data.readers import warn_inexact
from camshaft.storage import codec
from camshaft.storage.errors import CheckpointError
from camshaft.storage.modules import load_weights, weights_of
from camshaft.storage.optimizers import Options, load_optimizer, optimizer_state, options_of
from camshaft.storage.reading import Reader, materialize
from camshaft.storage.snapshot import Buffers, Snapshot


class Contents:
    """The parts `model` and `ema` are weights, `state` is what ranks share, and `local` is each rank's own."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._buffers: Buffers = {}
        self._chosen: list[Options] = []
        self._last_seen: list[Options] = []
        self._parts: set[str] = set()

    def ranks(self) -> list[int]:
        layout = self._run.state.layout
        return [layout.world_size, layout.ensemble_size, layout.tensor_size]

    def _holders(self) -> dict[str, Any]:
        wiring, loss_fn = self._run.wiring, self._run.state.loss_fn
        holders = {f"handler/{each.name}": each for each in wiring.handlers if hasattr(each, "state_dict")}
        holders |= {f"extra/{name}": each for name, each in wiring.extra.items()}
        # A loss's buffers are settings, such as class weights, and come from the program.
        learns = isinstance(loss_fn, nn.Module) and any(True for _ in loss_fn.parameters())
        return holders | ({"loss/loss": loss_fn} if learns else {})

    def begin(self) -> None:
        """Find out before the first step what would fail at the first save, and note the user's options."""
        holders, optimizers = self._holders(), self._run.state.optimizers
        for key, holder in holders.items():
            codec.encode(holder.state_dict(), lambda tensor, path: None, key)
        now = [options_of(optimizer) for optimizer in optimizers]
        codec.encode(now, lambda tensor, path: None, "optimizer")
        if not self._last_seen:
            self._chosen = now
        for groups in zip(self._chosen, now, self._last_seen, strict=False):  # changed by hand between two runs
            for chosen, new, old in zip(*groups, strict=False):
                chosen.update({option: value for option, value in new.items() if value != old.get(option)})
        parts = {"optimizer", "data", "random", *(key.split("/", 1)[1] for key in holders)}
        parts |= {option for groups in now for group in groups for option in group}
        self._parts = parts

    def end(self) -> None:
        self._last_seen = [options_of(optimizer) for optimizer in self._run.state.optimizers]
        self._buffers.clear()

    def snapshot(self) -> Snapshot:
        run, state = self._run, self._run.state
        snapshot = Snapshot(state.layout.rank, self._buffers)
        weights, names = weights_of(state.model), self._names()
        snapshot.add("model", weights)
        for name, tensor in snapshot.tensors["model"].items():  # a mask among the buffers may hold infinity
            snapshot.weights.append((name, tensor, not isinstance(weights.get(name), nn.Parameter)))
        for part, parameters in run.wiring.weights.items():
            other = parameters()
            snapshot.add(
                part,
                {k: other.get(names.get(v, ""), v) if isinstance(v, Tensor) else v for k, v in weights.items()},
            )
        shared: dict[str, Any] = {
            "counters": run.bookmark.counters(),
            "validated": sorted(run.wiring.validated),
            "optimizers": [optimizer_state(o, names, c) for o, c in zip(state.optimizers, self._chosen, strict=True)],
            "holders": {},
        }
        local: dict[str, Any] = {
            "random": randomness.capture(state.device) if run.active else run.bookmark.random,
            "data": run.feed.position(),
            "metrics": plain_numbers(state.metrics),
            "buffers": self._model_buffers() if run.wiring.own_buffers and state.layout.rank else [],
            "holders": {},
        }
        for key, holder in self._holders().items():
            same = isinstance(holder, nn.Module | Optimizer) or getattr(holder, "shared_state", False)
            (shared if same else local)["holders"][key] = holder.state_dict()
        snapshot.add("state", shared)
        snapshot.add("local", local)
        snapshot.finish()
        return snapshot

    def _names(self) -> dict[Tensor, str]:
        state = self._run.state
        return {parameter: name for name, parameter in named_parameters(state.model, state.loss_fn).items()}

    def _model_buffers(self) -> list[Tensor]:
        modules = modules_of(self._run.state)
        return [
            v
            for m in modules
            for v in weights_of(m).values()
            if isinstance(v, Tensor) and not isinstance(v, nn.Parameter)
        ]

    def restore(self, reader: Reader, leave_out: Collection[str]) -> None:
        run, state = self._run, self._run.state
        same_ranks = reader.manifest.ranks == self.ranks()
        shared, local = reader.tree("state"), reader.tree("local", state.layout.rank if same_ranks else 0)
        saved = {**shared["holders"], **local["holders"]}
        known = self._parts | {key.split("/", 1)[1] for key in saved}
        for part in set(leave_out) - known:
            raise ValueError(
                f"leave_out names {part!r}, which is none of: {', '.join(sorted(known))}.{suggest(part, known)}"
            )
        load_weights(state.model, reader.tree("model"), strict=True, source=str(reader.folder))
        with torch.no_grad():
            for buffer, stored in zip(self._model_buffers(), local["buffers"], strict=False):
                buffer.copy_(stored.read())
        if "optimizer" not in leave_out:
            with _fitting("The optimizer", "optimizer", reader):
                self._restore_optimizers(shared["optimizers"], leave_out)
        self._restore_holders(saved, reader, leave_out)
        state.metrics.update(local["metrics"])
        run.wiring.validated.update(shared["validated"])
        counters, bookmark = shared["counters"], run.bookmark
        if "data" in leave_out:  # the epoch starts again
            counters.update(epoch=counters["epoch"] - counters["in_epoch"], in_epoch=False)
            bookmark.feed = None
        bookmark.load_counters(counters)
        bookmark.position = None if "data" in leave_out else materialize(local["data"])
        bookmark.random = None if "random" in leave_out else self._own_random(materialize(local["random"]), reader)
        state.resumed = True

    def _restore_optimizers(self, saved: list[dict[str, Any]], leave_out: Collection[str]) -> None:
        optimizers, names = self._run.state.optimizers, self._names()
        if len(saved) != len(optimizers):
            raise ValueError(f"there were {len(saved)}, and are now {len(optimizers)}")
        for index, optimizer in enumerate(optimizers):
            self._chosen[index] = load_optimizer(optimizer, saved[index], names, self._chosen[index], leave_out)

    def _restore_holders(self, saved: dict[str, Any], reader: Reader, leave_out: Collection[str]) -> None:
        holders = self._holders()
        for key in sorted({*saved, *holders}):
            kind, name = key.split("/", 1)
            if name in leave_out:
                continue
            if key not in holders:
                warn(f"The checkpoint has state for the {kind} {name!r}, which this run lacks, so it is left unused.")
            elif key in saved:
                with _fitting(name, name, reader):
                    holders[key].load_state_dict(materialize(saved[key], holders[key].state_dict()))
            elif kind != "handler":
                warn(f"The checkpoint has no state for the {kind} {name!r}, so it starts afresh.")

    def _own_random(self, saved: randomness.RandomState, reader: Reader) -> randomness.RandomState:
        state = self._run.state
        if reader.manifest.ranks == self.ranks():
            if state.device.type != "cpu" and state.device.type not in saved:
                warn_inexact(f"it was saved on another kind of device than {state.device.type}.")
            return saved
        warn_inexact(f"it had {reader.manifest.ranks[0]} ranks in another layout, so random draws and sums differ.")
        if state.layout.replica == 0:
            return saved
        with randomness.preserved(state.device):
            seed = randomness.derive_seed(fingerprint(saved["torch"]), reader.manifest.step, state.layout.replica)
            randomness.seed_host(seed)
            torch.manual_seed(seed)
            return randomness.capture(state.device)


@contextmanager
def _fitting(what: str, part: str, reader: Reader) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, RuntimeError) as error:
        raise CheckpointError(
            f"{what} does not match {reader.folder}: {error}. To start it afresh, "
            f"pass Checkpoint(..., leave_out=[{part!r}])."
        ) from error
