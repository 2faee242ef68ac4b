"""What made a checkpoint, and how the program differs from that now."""

from collections.abc import Sized
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from camshaft.kit import Run, fingerprint, plain_settings, warn
from camshaft.storage.optimizers import Options

CLAIM = "save and resume the run"
_NUMBERS_SHOWN = 8


def program_settings(run: Run) -> dict[str, Any]:
    """Those of the handlers, the loss and the data. The options of `Checkpoint` itself are meant to change."""
    settings = _of_loss(run.state.loss_fn, "loss") | _of_data(run.state.dataloader)
    for handler in run.handlers:
        if handler is not run.claimant(CLAIM):
            settings[handler.name] = "attached"
            settings |= {f"{handler.name}.{option}": value for option, value in handler.settings().items()}
    return plain_settings(settings)


def optimizer_settings(run: Run, chosen: list[Options]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for index, (optimizer, groups) in enumerate(zip(run.state.optimizers, chosen, strict=True)):
        prefix = f"optimizer{index or ''}"
        settings[prefix] = type(optimizer).__name__
        for option in optimizer.defaults:
            values = [group.get(option) for group in groups]
            settings[f"{prefix}.{option}"] = values[0] if all(value == values[0] for value in values) else values
    return plain_settings(settings)


def _of_loss(loss_fn: Any, prefix: str) -> dict[str, Any]:
    if isinstance(loss_fn, partial):
        return _of_loss(loss_fn.func, prefix) | {f"{prefix}.{k}": _values(v) for k, v in loss_fn.keywords.items()}
    options = {name: value for name, value in getattr(loss_fn, "__dict__", {}).items() if name != "training"}
    options = {name: value for name, value in options.items() if isinstance(value, int | float | str | tuple)}
    if isinstance(loss_fn, nn.Module) and type(loss_fn).__module__.startswith("torch."):
        options |= dict(loss_fn.named_buffers(recurse=False))  # class weights. Another loss's buffers may be state.
    settings = {prefix: loss_fn} | {f"{prefix}.{k}": _values(v) for k, v in options.items() if not k.startswith("_")}
    for name, part in loss_fn.named_children() if isinstance(loss_fn, nn.Module) else ():
        if not list(part.parameters()):  # not a whole network, such as a teacher
            settings |= _of_loss(part, f"{prefix}.{name}")
    return settings


def _values(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.numel() > _NUMBERS_SHOWN:
        return f"{value.numel()} numbers with the checksum {fingerprint(value):08x}"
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
    return settings


def compare(saved: dict[str, Any], built: dict[str, Any], restored: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """Warn of each difference. Return the settings in force, and whether the loss or the data has changed.

    `built` are the program's settings, and `restored` the same after the checkpoint has been loaded.
    One that loading has put back, such as a scheduler's, has not changed.
    """
    in_force = built | {name: saved[name] for name in saved if str(restored.get(name)) == str(saved[name])}
    changed = sorted(name for name in {*saved, *in_force} if not _same(saved.get(name), in_force.get(name)))
    attached_or_removed = tuple(f"{name}." for name in changed if "attached" in (saved.get(name), built.get(name)))
    for name in changed:
        if not name.startswith(attached_or_removed):
            absent = "not attached" if f"{name}." in attached_or_removed else None
            warn(f"{name} was {saved.get(name, absent)}, and is now {in_force.get(name, absent)}.")
    return in_force, any(name.split(".")[0] in ("loss", "data") for name in changed)


def _same(one: Any, other: Any) -> bool:
    return bool(one == other) or str(one) == str(other)  # NaN equals itself as text
