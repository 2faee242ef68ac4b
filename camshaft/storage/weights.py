"""Getting a model's weights out of a run."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from camshaft.common.models import unwrapped
from camshaft.common.modes import holds_merged_weights
from camshaft.common.notices import notify, warn
from camshaft.common.options import check_flags, suggest
from camshaft.common.paths import Location, local_path, location
from camshaft.storage.errors import CheckpointError
from camshaft.storage.exporting import Entry, size_in_bytes, write_file, write_shards
from camshaft.storage.keys import under_own_keys
from camshaft.storage.left_out import as_metadata, differing, left_out_of
from camshaft.storage.manifest import FILE_NAME, NAME
from camshaft.storage.modules import LoadReport, load_weights, weights_of
from camshaft.storage.reading import Stored
from camshaft.storage.sources import open_weights


def load_model(
    model: nn.Module | Mapping[str, nn.Module],
    path: str | os.PathLike[str],
    *,
    which: str | int = "newest",
    weights: str = "scored",
    strict: bool = True,
) -> LoadReport:
    """Load weights from a run's folder, a step's folder, a Hugging Face folder or any `.safetensors` file.

    `path` may be a URL in an object store, such as `s3://bucket/run`.
    `which` is "newest", "best" or a step. `weights` is "raw", "ema", or "scored": those that
    validation saw. Without `strict`, what fits is loaded, and the rest is warned of and returned.
    For a run that trained several models, `model` is a dict by name of those that are wanted.
    For a sharded model, every rank calls it, and reads its own share.
    """
    check_flags(strict=strict)
    stored, reader = open_weights(location("path", path), which, weights)
    if isinstance(model, Mapping):
        stored, model = _of_models(stored, list(model), path), _joined(model)
    elif not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, or a dict of them by name, not a {type(model).__name__}.")
    if reader is not None and holds_merged_weights(model):
        warn(
            "This model changes its weights in eval(), and is in eval mode, so that change is missing from the weights "
            "that are loaded. Call model.train() before load_model, and model.eval() after it."
        )
    stored = under_own_keys(model, stored)
    if other := differing(weights_of(model), left_out_of(stored)):
        if strict:
            raise CheckpointError(
                f"{path} leaves out the frozen weights, and the model's {other[0]} is not the one that was trained on. "
                "Load the same base weights first, and cast or quantize the model only afterwards. "
                "To put the trained weights on another base, pass strict=False."
            )
        stored = {key: value for key, value in stored.items() if key not in other}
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
    path: Location,
    target: Path,
    *,
    which: str | int = "newest",
    weights: str = "scored",
    model: str | None = None,
    max_shard_size: int | str | None = None,
) -> None:
    """Write one file that safetensors, or `from_pretrained`, loads. `model` picks one of several by its name.

    With `max_shard_size`, `target` is a folder, which gets files of at most that size and their index.
    """
    local_path("The exported file", target)
    most_bytes = None if max_shard_size is None else size_in_bytes(max_shard_size)
    if (FILE_NAME.fullmatch(target.name) and (target.parent / NAME).exists()) or (target / NAME).exists():
        raise CheckpointError(f"{target} would be part of a checkpoint. Export to another place.")
    if most_bytes is None and target.is_dir():
        raise CheckpointError(
            f"{target} is a folder. Name the file, such as {target / 'model.safetensors'}, or pass --max-shard-size."
        )
    if most_bytes is not None and (target.is_file() or target.suffix == ".safetensors"):
        raise CheckpointError(f"Shards go in a folder, and {target} names a file.")
    stored, reader = open_weights(path, which, weights, streaming=True)
    raw = stored if reader is None else reader.tree("model")
    if model is not None:
        parts = [_of_models(each, [model], path) for each in (stored, raw)]
        stored, raw = ({key.partition(".")[2]: value for key, value in each.items()} for each in parts)
    entries: dict[str, Entry] = {}
    seen: set[Stored] = set()
    if left_out := left_out_of(stored):
        notify("The checkpoint leaves out the frozen weights, so the export has only the others.")
    for key, value in stored.items():
        if key in left_out:
            continue
        if not isinstance(value, Stored):
            warn(f"{key} is no dense tensor, so the exported file cannot hold it.")
        elif value not in seen:  # a tied weight goes under its first name
            seen.add(value)
            # The average is kept in at least float32.
            entries[key] = Entry(value, (raw[key] if isinstance(raw[key], Stored) else value).dtype)
    if most_bytes is None:
        write_file(target, entries, as_metadata(left_out))
    else:
        write_shards(target, entries, as_metadata(left_out), most_bytes)
