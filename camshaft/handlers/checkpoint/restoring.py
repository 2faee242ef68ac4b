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
    gather_json,
    one_warning,
    preserved_randomness,
    random_state,
    rate_claims,
    seed_all,
    warn,
)
from camshaft.storage.added_groups import groups_added_again
from camshaft.storage.errors import CheckpointError
from camshaft.storage.manifest import Manifest
from camshaft.storage.modules import load_weights, plain_key
from camshaft.storage.optimizers import is_split, load_optimizer
from camshaft.storage.reading import CheckpointReader, materialize

from .contents import LOSS, Contents
from .settings import Change, compare


def restore(contents: Contents, reader: CheckpointReader, leave_out: Collection[str]) -> tuple[Progress, Change]:
    """Load all but the run's progress. Return that, and how the experiment has changed."""
    run, state = contents.run, contents.run.state
    same_ranks = reader.manifest.ranks == contents.ranks()
    shared, local = reader.tree("state"), reader.tree("local", state.layout.rank if same_ranks else 0)
    saved = {**shared["states"], **local["states"]}
    keys = sorted((key for key in saved if key.startswith("optimizer/")), key=lambda key: int(key[10:]))
    optimizers = [saved.pop(key) for key in keys]
    for key, each, optimizer in zip(keys, optimizers, state.optimizers, strict=False):
        if is_split(optimizer) and key in local["states"] and not same_ranks:
            for rank in range(1, reader.manifest.ranks["world"]):
                each["state"] |= reader.tree("local", rank)["states"][key]["state"]
    for key in saved.keys() & {f"handler/{each.name}" for each in run.handlers_with("offered_weights")}:
        saved[key] = _with_plain_names(saved[key])
    holders = contents.holders(with_loss=LOSS in saved)
    parts = {"optimizer", "data", "random", "end", *(key.split("/", 1)[1] for key in (*saved, *holders))}
    parts |= {option for groups in contents.chosen for group in groups for option in group}
    for part in leave_out:
        check_choice("Each of leave_out", part, sorted(parts))

    weights = reader.tree("model")
    contents.frozen.before_loading(weights, str(reader.folder))
    # First, since a change of mode may change the weights.
    _restore_switches(contents, _with_plain_names(shared["switches"]) | shared["switches"])
    load_weights(state.model, weights, strict=True, source=str(reader.folder))
    buffers = contents.model_buffers()
    with torch.no_grad():
        for key, value in local["buffers"].items():
            buffers[plain_key(key)].copy_(materialize(value))
    with one_warning(f"The program differs from the one that saved {reader.folder}:"):
        afresh = {key for key in holders if key not in saved or key.split("/", 1)[1] in leave_out}
        with _fitting("The optimizer", "optimizer", reader):
            _restore_optimizers(contents, _with_plain_names(optimizers), leave_out, afresh)
        _restore_holders(holders, saved, reader, leave_out)
        change = Change()
        if "settings" in shared and state.layout.rank == 0:  # the other ranks' data and seeds may be their own
            contents.settings, change = compare(
                run, shared["settings"], contents.settings, loss_has_state=LOSS in saved
            )
    state.metrics.update(local["metrics"])
    run.validated.update(shared["validated"])
    end_is_void = "end" in leave_out or (shared.get("ended_by") and not contents.ended_by())
    contents.end_reason = shared.get("end_reason")
    progress = Progress(
        shared["counters"] | ({"stopped_early": False} if end_is_void else {}),
        None if "data" in leave_out else materialize(local["data"]),
        None if "random" in leave_out else _own_random(contents, materialize(local["random"]), reader),
    )
    return progress, Change(*gather_json(state.layout, list(change))[0])


def _with_plain_names(tree: Any) -> Any:
    """The first release kept checkpoint_wrapper's part in the names of parameters."""
    if type(tree) is dict:
        return {_with_plain_names(key): _with_plain_names(value) for key, value in tree.items()}
    if type(tree) is list:
        return [_with_plain_names(item) for item in tree]
    return plain_key(tree) if isinstance(tree, str) else tree


def _restore_switches(contents: Contents, flipped: dict[str, bool]) -> None:
    wanted = [(*switch, flipped.get(key, getattr(*switch))) for key, switch in contents.switches().items()]
    for owner, attribute, value in wanted:  # parents first
        if getattr(owner, attribute) != value:
            if attribute == "training":
                owner.train(value)
            setattr(owner, attribute, value)


def _restore_optimizers(
    contents: Contents, saved: list[dict[str, Any]], leave_out: Collection[str], afresh: set[str]
) -> None:
    """`afresh` has the keys of the holders whose state is not restored."""
    run, names = contents.run, contents.names()
    for optimizer, own in zip(run.state.optimizers, saved, strict=False):
        run.state.run_contexts.enter_context(groups_added_again(optimizer, own, names))
    if "optimizer" in leave_out:
        return
    if len(saved) != len(run.state.optimizers):
        raise ValueError(f"the number of optimizers was {len(saved)}, and is now {len(run.state.optimizers)}")
    for index, optimizer in enumerate(run.state.optimizers):
        setters = {f"handler/{each.name}" for each in map(run.claimant, rate_claims([index])) if each is not None}
        contents.chosen[index] = load_optimizer(
            optimizer,
            saved[index],
            names,
            contents.chosen[index],
            leave_out,
            schedule="none" if not setters else "new" if setters <= afresh else "goes on",
        )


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
    if manifest.ranks == contents.ranks() or state.layout.replica == 0:
        return saved
    with preserved_randomness(state.device):
        seed_all(derive_seed(fingerprint(saved["torch"]), manifest.step, state.layout.replica))
        return random_state(state.device)


def warn_if_inexact(contents: Contents, manifest: Manifest, random: dict[str, Any]) -> None:
    device, ranks = contents.run.state.device.type, manifest.ranks["world"]
    if manifest.ranks != contents.ranks():
        reason = (
            f"the checkpoint was saved by {ranks} rank{'s' * (ranks > 1)} in another layout than this run's, "
            "so random draws and the rounding of sums differ."
        )
    elif device != "cpu" and device not in random:
        reason = f"the checkpoint was saved on another kind of device than {device}."
    else:
        return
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
