"""Getting a model's weights out of a run."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from camshaft.common.models import unwrapped
from camshaft.common.modes import holds_merged_weights
from camshaft.common.notices import warn
from camshaft.common.options import check_choice, check_flags, check_integer, suggest
from camshaft.common.paths import local_path
from camshaft.storage.choosing import readable_manifests
from camshaft.storage.errors import CheckpointError, Damaged
from camshaft.storage.folder import RunFolder, sync
from camshaft.storage.manifest import FILE_NAME, NAME, read_manifest, verify
from camshaft.storage.modules import LoadReport, load_weights
from camshaft.storage.reading import CheckpointReader, Stored, utf8_name
from camshaft.storage.retention import ranking
from camshaft.storage.writer import write_tensors


def load_model(
    model: nn.Module | Mapping[str, nn.Module],
    path: str | os.PathLike[str],
    *,
    which: str | int = "newest",
    weights: str = "scored",
    strict: bool = True,
) -> LoadReport:
    """Load weights from a run's folder, a step's folder or any `.safetensors` file.

    `which` is "newest", "best" or a step. `weights` is "raw", "ema", or "scored": those that
    validation saw. Without `strict`, what fits is loaded, and the rest is warned of and returned.
    For a run that trained several models, `model` is a dict by name of those that are wanted.
    """
    check_flags(strict=strict)
    stored, reader = _stored_weights(local_path("path", path), which, weights)
    if isinstance(model, Mapping):
        stored, model = _of_models(stored, list(model), path), _joined(model)
    elif not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, or a dict of them by name, not a {type(model).__name__}.")
    if reader is not None and holds_merged_weights(model):
        warn(
            "This model changes its weights in eval(), and is in eval mode, so that change is missing from the weights "
            "that are loaded. Call model.train() before load_model, and model.eval() after it."
        )
    report = load_weights(model, stored, strict=strict, source=str(path))
    if any(report):
        warn(f"Only part of the model was loaded from {path} ({report}).")
    return report


def _joined(models: Mapping[str, nn.Module]) -> nn.Module:
    if not models or not all(isinstance(each, nn.Module) for each in models.values()):
        raise TypeError("A dict of models needs a torch.nn.Module under each name, as in {'generator': generator}.")
    return nn.ModuleDict({name: unwrapped(each) for name, each in models.items()})


def _of_models(stored: dict[str, Any], names: Collection[str], path: object) -> dict[str, Any]:
    """The weights of the named models, under the keys that they have in a ModuleDict."""
    present = dict.fromkeys(key.partition(".")[0] for key in stored if "." in key)
    for name in (name for name in names if name not in present):
        raise CheckpointError(
            f"{path} has no model called {name!r}. Its keys begin with: {', '.join(present) or 'no name'}. "
            f"If it holds a single model, give no name.{suggest(name, present)}"
        )
    return {key: value for key, value in stored.items() if key.partition(".")[0] in names}


def export(
    path: Path, target: Path, *, which: str | int = "newest", weights: str = "scored", model: str | None = None
) -> None:
    """Write one file that safetensors, or `from_pretrained`, loads. `model` picks one of several by its name."""
    local_path("The exported file", target)
    if FILE_NAME.fullmatch(target.name) and (target.parent / NAME).exists():
        raise CheckpointError(f"{target} would be part of a checkpoint. Export to another place.")
    if target.is_dir():
        raise CheckpointError(f"{target} is a folder. Name the file, such as {target / 'model.safetensors'}.")
    stored, reader = _stored_weights(path, which, weights)
    raw = stored if reader is None else reader.tree("model")
    if model is not None:
        parts = [_of_models(each, [model], path) for each in (stored, raw)]
        stored, raw = ({key.partition(".")[2]: value for key, value in each.items()} for each in parts)
    tensors: dict[str, Tensor] = {}
    seen: set[int] = set()
    for key, value in stored.items():
        if not isinstance(value, Stored) and getattr(value, "layout", None) != torch.strided:
            warn(f"{key} is no dense tensor, so the exported file cannot hold it.")
        elif id(value) not in seen:  # a tied weight goes under its first name
            seen.add(id(value))
            tensors[key] = value.read(copy=False) if isinstance(value, Stored) else value
            if raw[key] is not value:  # the average is kept in at least float32
                tensors[key] = tensors[key].to(raw[key].dtype)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".partial.{target.name}")
    try:
        write_tensors(draft, tensors, {"format": "pt"})
        os.replace(draft, target)
        sync(target.parent)
    except (OSError, SafetensorError) as error:
        draft.unlink(missing_ok=True)
        raise CheckpointError(f"{target} could not be written: {error}") from error


def _stored_weights(path: Path, which: str | int, weights: str) -> tuple[dict[str, Any], CheckpointReader | None]:
    check_choice("weights", weights, ("scored", "raw", "ema"))
    if isinstance(which, str):
        check_choice("which", which, ("newest", "best"))
    else:
        check_integer("which", which, minimum=0)
    if not path.exists():
        raise CheckpointError(f"{path} does not exist.")
    if path.is_file():
        if which != "newest" or weights == "ema":
            raise CheckpointError(f"{path} is one file, so there is nothing to choose from. Pass the run's folder.")
        try:
            with utf8_name(path) as name:
                return dict(load_file(name)), None
        except (SafetensorError, OSError) as error:
            raise CheckpointError(
                f"{path} is not a safetensors file ({error}). Pickled files are never read."
            ) from error
    reader = _verified(path, which)
    part = {"raw": "model", "ema": "ema"}.get(reader.manifest.scored_weights if weights == "scored" else weights, "")
    if not reader.has(part):
        raise CheckpointError(f"{reader.folder} has no EMA weights, since its run had no EMA. Ask for weights='raw'.")
    return reader.tree(part), reader


def _verified(path: Path, which: str | int) -> CheckpointReader:
    if (path / NAME).exists():
        reader = _open(path)
        if which not in ("newest", reader.manifest.step):
            raise CheckpointError(f"{path} is one step's folder, so there is nothing to choose from. Pass the run's.")
        return reader
    folder = RunFolder(path)
    steps = folder.steps()
    if not steps:
        raise CheckpointError(f"{path} holds no checkpoint.")
    if which == "best":
        manifests = readable_manifests(folder)
        ranked_by = next((each.ranked_by for each in manifests.values() if each.ranked_by), None)
        steps = ranking(manifests, ranked_by)[:1]
        if not steps:
            raise CheckpointError(
                f"No checkpoint in {path} has a score. That needs Checkpoint(..., score='valid/loss')."
            )
    elif which != "newest":
        if which not in steps:
            raise CheckpointError(
                f"{path} has no checkpoint of step {which}. It has: {', '.join(map(str, steps[::-1]))}."
            )
        steps = [int(which)]
    for step in steps[:-1]:
        try:
            return _open(folder.step_path(step))
        except Damaged as error:
            warn(f"{error} An older one is used.")
    return _open(folder.step_path(steps[-1]))


def _open(path: Path) -> CheckpointReader:
    try:
        manifest = read_manifest(path)
        verify(path, manifest, manifest.weight_files())
    except Damaged as error:
        raise Damaged(f"{path} is damaged: {error}") from error
    return CheckpointReader(path, manifest)
