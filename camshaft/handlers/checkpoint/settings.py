"""What made a checkpoint, and how the program differs from that now."""

import re
from collections.abc import Sized
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, StackDataset, Subset

from camshaft import Loader, Mixture
from camshaft.kit import Claim, Run, fingerprint, plain_settings, warn
from camshaft.storage.optimizers import Options, kind_of

CLAIM = "save and resume the run"
_NUMBERS_SHOWN = 8
_DECIDES_SCORES = re.compile(r"^loss(\.|$)|\.loss_fn(\.|$)|\.data\.length$|\.max_batches$")


class Change(NamedTuple):
    """Whether the run has become another experiment, and whether its scores now mean something else."""

    of_experiment: bool = False
    of_scores: bool = False


def program_settings(run: Run) -> dict[str, Any]:
    """The settings of the handlers, the loss and the data. `Checkpoint`'s own options are free to change."""
    settings: dict[str, Any] = {}
    for name, step in run.steps.items():
        settings |= _of_loss(step.loss_fn, f"loss.{name}" if name else "loss")
    settings |= _of_data(run.state.dataloader) | {"turns": [name for name, _ in getattr(run.step, "cycle", ()) if name]}
    for handler in run.handlers:
        if handler is not run.claimant(CLAIM):
            settings[handler.name] = "attached"
            for option, value in handler.settings().items():
                settings |= _of_option(f"{handler.name}.{option}", value)
    return plain_settings(settings)


def _of_option(name: str, value: Any) -> dict[str, Any]:
    """A validator's loss and data decide what its scores mean."""
    if name.endswith(".loss_fn"):
        return _of_loss(value, name)
    if name.endswith(".data") and hasattr(value, "dataset"):  # a number of batches changes with their size
        return {f"{name}.length": _of_data(value).get("data.length")}
    return {name: value}


def optimizer_settings(run: Run, chosen: list[Options]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for index, (optimizer, groups) in enumerate(zip(run.state.optimizers, chosen, strict=True)):
        prefix = f"optimizer{index or ''}"
        settings[prefix] = kind_of(optimizer)
        for option in optimizer.defaults:
            values = [group.get(option) for group in groups]
            settings[f"{prefix}.{option}"] = values[0] if all(value == values[0] for value in values) else values
    return plain_settings(settings)


def _of_loss(loss_fn: Any, prefix: str) -> dict[str, Any]:
    if isinstance(loss_fn, partial):
        return _of_loss(loss_fn.func, prefix) | {f"{prefix}.{k}": _values(v) for k, v in loss_fn.keywords.items()}
    options = {name: value for name, value in getattr(loss_fn, "__dict__", {}).items() if name != "training"}
    options = {name: value for name, value in options.items() if isinstance(value, int | float | str | tuple)}
    if isinstance(loss_fn, nn.Module):
        options |= dict(loss_fn.named_buffers(recurse=False))  # such as class weights
    settings = {prefix: loss_fn} | {f"{prefix}.{k}": _values(v) for k, v in options.items() if not k.startswith("_")}
    for name, part in loss_fn.named_children() if isinstance(loss_fn, nn.Module) else ():
        if not list(part.parameters()):  # not a whole network, such as a teacher
            settings |= _of_loss(part, f"{prefix}.{name}")
    return settings


def _values(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.numel() > _NUMBERS_SHOWN or value.layout != torch.strided:
        return f"{value.numel()} numbers with the checksum {fingerprint(value) or 0:08x}"
    return [f"{number:g}" for number in value.flatten().tolist()]


def _of_data(data: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if isinstance(items := getattr(data, "dataset", data), Sized):
        with suppress(TypeError, NotImplementedError):  # a stream may have a __len__ that raises
            settings["data.length"] = len(items)
    for owner in (getattr(data, "sampler", None), getattr(data, "batch_sampler", None), data):
        for option in ("batch_size", "seed", "shuffle", "drop_last"):
            if isinstance(value := getattr(owner, option, None), int):
                settings[f"data.{option}"] = value
    if isinstance(data, Loader) and data.weights is not None:
        settings["data.weights"] = _values(torch.tensor(data.weights))
    return settings | _of_mixtures(items, "data")


def _of_mixtures(dataset: Any, prefix: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if isinstance(dataset, Subset):
        return _of_mixtures(dataset.dataset, prefix)
    if isinstance(dataset, Mixture):
        prefix += ".mixture"
        settings[f"{prefix}.weights"] = _values(torch.tensor(dataset.weights))
        settings[f"{prefix}.lengths"] = [len(source) for source in dataset.datasets]
        settings[f"{prefix}.seed"] = dataset.seed
    if isinstance(dataset, Mixture | ConcatDataset | StackDataset):
        parts = dataset.datasets
        for key, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
            settings |= _of_mixtures(part, f"{prefix}.{key}")
    return settings


def compare(
    run: Run, saved: dict[str, Any], built: dict[str, Any], *, loss_has_state: bool
) -> tuple[dict[str, Any], Change]:
    """Once the checkpoint has been loaded, warn of each difference, and return the settings in force.

    `built` are the program's settings from before. One that loading has put back has not changed.
    """
    restored, loss_fn = program_settings(run), run.state.loss_fn
    state = (
        [f"loss.{name}" for name, _ in loss_fn.named_buffers()]
        if loss_has_state and isinstance(loss_fn, nn.Module)
        else []
    )
    in_force = built | {
        name: value for name, value in saved.items() if name in state or _same(restored.get(name), value)
    }
    changed = sorted(name for name in {*saved, *in_force} if not _same(saved.get(name), in_force.get(name)))
    if "data.batch_size" in changed and run.claimant(Claim.COUNT_SAMPLES):
        changed.remove("data.batch_size")
    attached_or_removed = tuple(f"{name}." for name in changed if "attached" in (saved.get(name), built.get(name)))
    for name in changed:
        if not name.startswith(attached_or_removed):
            absent = "not attached" if f"{name}." in attached_or_removed else None
            warn(f"{name} was {saved.get(name, absent)}, and is now {in_force.get(name, absent)}.")
    kept = [name for name in changed if not name.startswith(attached_or_removed)]
    of_scores = any(_DECIDES_SCORES.search(name) for name in kept)
    if of_scores:
        warn(
            "Scores may now mean something else. From the next save on, the earlier checkpoints are kept but are never "
            "the best. To make an EarlyStopping forget its best score too, rename it, as in EarlyStopping(name='new')."
        )
    return in_force, Change(of_scores or any(name.startswith("data.") for name in kept), of_scores)


def _same(one: Any, other: Any) -> bool:
    return bool(one == other) or str(one) == str(other)  # NaN equals itself as text
