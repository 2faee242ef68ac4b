"""Putting a checkpoint back into a run."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from camshaft.kit import (
    Progress,
    check_choice,
    derive_seed,
    fingerprint,
    preserved_randomness,
    random_state,
    rate_claims,
    seed_all,
    warn,
)
from camshaft.storage.errors import CheckpointError
from camshaft.storage.modules import load_weights
from camshaft.storage.optimizers import load_optimizer
from camshaft.storage.reading import CheckpointReader, materialize

from .contents import LOSS, Contents


def restore(contents: Contents, reader: CheckpointReader, leave_out: Collection[str]) -> Progress:
    """Load all but the run's progress, and return that."""
    run, state = contents.run, contents.run.state
    same_ranks = reader.manifest.ranks == contents.ranks()
    shared, local = reader.tree("state"), reader.tree("local", state.layout.rank if same_ranks else 0)
    saved = {**shared["states"], **local["states"]}
    optimizers = [
        saved.pop(key) for key in sorted((k for k in saved if k.startswith("optimizer/")), key=lambda k: int(k[10:]))
    ]
    holders = contents.holders(with_loss=LOSS in saved)
    parts = {"optimizer", "data", "random", *(key.split("/", 1)[1] for key in (*saved, *holders))}
    parts |= {option for groups in contents.chosen for group in groups for option in group}
    for part in leave_out:
        check_choice("Each of leave_out", part, sorted(parts))

    _restore_switches(contents, shared["switches"])  # first, since a change of mode may change the weights
    load_weights(state.model, reader.tree("model"), strict=True, source=str(reader.folder))
    buffers = contents.model_buffers()
    with torch.no_grad():
        for key, value in local["buffers"].items():
            buffers[key].copy_(materialize(value))
    if "optimizer" not in leave_out:
        with _fitting("The optimizer", "optimizer", reader):
            _restore_optimizers(contents, optimizers, leave_out)
    _restore_holders(holders, saved, reader, leave_out)
    state.metrics.update(local["metrics"])
    run.validated.update(shared["validated"])
    return Progress(
        shared["counters"],
        None if "data" in leave_out else materialize(local["data"]),
        None if "random" in leave_out else _own_random(contents, materialize(local["random"]), reader),
    )


def _restore_switches(contents: Contents, flipped: dict[str, bool]) -> None:
    wanted = [(*switch, flipped.get(key, getattr(*switch))) for key, switch in contents.switches().items()]
    for owner, attribute, value in wanted:  # parents first
        if getattr(owner, attribute) != value:
            if attribute == "training":
                owner.train(value)
            setattr(owner, attribute, value)


def _restore_optimizers(contents: Contents, saved: list[dict[str, Any]], leave_out: Collection[str]) -> None:
    optimizers, names = contents.run.state.optimizers, contents.names()
    if len(saved) != len(optimizers):
        raise ValueError(f"there were {len(saved)}, and are now {len(optimizers)}")
    for index, optimizer in enumerate(optimizers):
        scheduled = any(contents.run.claimant(claim) for claim in rate_claims([index]))
        chosen = contents.chosen[index]
        contents.chosen[index] = load_optimizer(optimizer, saved[index], names, chosen, leave_out, scheduled=scheduled)


def _restore_holders(
    holders: dict[str, Any], saved: dict[str, Any], reader: CheckpointReader, leave_out: Collection[str]
) -> None:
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


def _own_random(contents: Contents, saved: dict[str, Any], reader: CheckpointReader) -> dict[str, Any]:
    state, manifest = contents.run.state, reader.manifest
    if manifest.ranks == contents.ranks():
        if state.device.type != "cpu" and state.device.type not in saved:
            _warn_inexact(f"it was saved on another kind of device than {state.device.type}.")
        return saved
    _warn_inexact(f"it had {manifest.ranks['world']} ranks in another layout, so random draws and sums differ.")
    if state.layout.replica == 0:
        return saved
    with preserved_randomness(state.device):
        seed_all(derive_seed(fingerprint(saved["torch"]), manifest.step, state.layout.replica))
        return random_state(state.device)


def _warn_inexact(reason: str) -> None:
    warn(f"The resumed run will not equal an uninterrupted one: {reason}")


@contextmanager
def _fitting(what: str, part: str, reader: CheckpointReader) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, RuntimeError) as error:
        raise CheckpointError(
            f"{what} does not match {reader.folder}: {error}. "
            f"To start it afresh, pass Checkpoint(..., leave_out=[{part!r}])."
        ) from error
