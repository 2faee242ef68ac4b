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
    """Load weights into a model, from a checkpoint, a Hugging Face folder or a safetensors file.

    Only the weights are loaded. To go on with a run, attach `Checkpoint` instead. A sharded checkpoint can be loaded
    in one process. For a sharded model, every rank calls this function and reads its own share. A model on the meta
    device is refused, and needs `Materialize(weights=...)`. Pickled files are never read.

    A Hugging Face model's keys match with or without the base model's prefix, and under peft's wrappers. A model that
    changes its weights in `eval()`, as loralib's adapters do, must be saved and loaded in training mode, or there is
    a warning. A checkpoint made with `save_frozen=False` loads into a model that already has its base weights, and
    that base is checked first.

    Args:
        model: The model to load into. For a run that trained several models, a dict of those that you want, by name.
        path: A run's folder, one step's folder, a Hugging Face folder or a `.safetensors` file. It may be a URL in an
            object store, such as "s3://bucket/run".
        which: The checkpoint to take from a run's folder: "newest", "best" or a step. If the newest is damaged,
            "newest" warns and takes the one before. "best" needs a run that had `Checkpoint(score=...)`.
        weights: "raw" for the training weights. "ema" for the average of `EMA`, or else the eval weights of a
            schedule-free optimizer. "scored" for whichever of the two validation saw.
        strict: Whether the keys and shapes must all match. With False, the weights that fit are loaded, and a warning
            lists the others. False also accepts another base under a checkpoint made with `save_frozen=False`.

    Returns:
        A named tuple of three lists of keys, which are empty if everything fitted. `missing` has the model's keys that
        the source lacks, `unexpected` the source's keys that the model lacks, and `mismatched` those whose
        shapes differ.

    Raises:
        CheckpointError: The weights that were asked for do not exist, are damaged, or do not fit the model.
        TypeError: `model` is neither a module nor a dict of modules.
        ValueError: `which` or `weights` is none of its choices.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep, load_model
        >>> from camshaft.handlers import Checkpoint
        >>> trained, fresh = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(trained, torch.optim.SGD(trained.parameters()), torch.nn.MSELoss()))
        >>> state = engine.attach(Checkpoint("runs/demo")).run([(torch.ones(2, 4), torch.ones(2, 1))])
        >>> load_model(fresh, "runs/demo")
        LoadReport(missing=[], unexpected=[], mismatched=[])
        >>> torch.equal(fresh.weight, trained.weight)
        True
    """
    check_flags(strict=strict)
    stored, reader = open_weights(location("path", path).expanduser(), which, weights)
    if isinstance(model, Mapping):
        stored, model = _of_models(stored, list(model), path), _joined(model)
    elif not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, or a dict of them by name, not a {type(model).__name__}.")
    if reader is not None and holds_merged_weights(model):
        warn(
            "This model changes its weights in eval(), and is in eval mode now. The loaded weights will lack that "
            "change. Call model.train() before load_model, and model.eval() after it."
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
        raise CheckpointError(
            f"Shards go in a folder, but {target} names a file. Name a folder, or leave out --max-shard-size."
        )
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
            warn(f"{key} is not a plain dense tensor, so the exported file cannot hold it.")
        elif value not in seen:  # a tied weight goes under its first name
            seen.add(value)
            # The average is kept in at least float32.
            entries[key] = Entry(value, (raw[key] if isinstance(raw[key], Stored) else value).dtype)
    if most_bytes is None:
        write_file(target, entries, as_metadata(left_out))
    else:
        write_shards(target, entries, as_metadata(left_out), most_bytes)
