"""Finding weights: in a run's folder, a step's folder, a Hugging Face folder or one file. No tensor is read yet."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError

from camshaft.common.notices import warn
from camshaft.common.options import check_choice, check_integer
from camshaft.common.paths import Location
from camshaft.distributed.collectives import together
from camshaft.distributed.layout import Layout
from camshaft.storage.choosing import readable_manifests
from camshaft.storage.errors import CheckpointError, Damaged
from camshaft.storage.folder import STEP
from camshaft.storage.left_out import from_metadata, left_out_of
from camshaft.storage.manifest import NAME, read_manifest, verify
from camshaft.storage.places import folder_at, is_a_step
from camshaft.storage.reading import CheckpointReader, Stored, open_file
from camshaft.storage.retention import ranking

SINGLE = "model.safetensors"
INDEX = f"{SINGLE}.index.json"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


class Source(NamedTuple):
    #: By key, with `Stored` in place of tensors.
    stored: dict[str, Any]
    #: None unless it is one of camshaft's checkpoints.
    reader: CheckpointReader | None


def open_weights(
    path: Location,
    which: str | int = "newest",
    weights: str = "scored",
    *,
    streaming: bool = False,
    layout: Layout = Layout(),  # noqa: B008
) -> Source:
    """`streaming` is as for `open_file`. The ranks of a `layout` all call it, and share the checking of checksums."""
    check_choice("weights", weights, ("scored", "raw", "ema"))
    if isinstance(which, str):
        check_choice("which", which, ("newest", "best"))
    else:
        check_integer("which", which, minimum=0)
    if not path.exists():
        is_in_a_step = STEP.fullmatch(path.parent.name) and (path.parent / NAME).is_file()
        hint = f" For the weights of that step, pass {path.parent}." if is_in_a_step else ""
        raise CheckpointError(f"{path} does not exist.{hint}")
    file = path if path.is_file() else _pretrained_file(path)
    if file is not None:
        if which != "newest" or weights == "ema":
            what = "is one file" if file is path else "holds one model"
            raise CheckpointError(
                f"{path} {what}, so there is nothing to choose from. Leave out which and weights, or pass a run's "
                "folder."
            )
        return Source((_of_index if file.name.endswith(".index.json") else _of_file)(file, streaming), None)
    folder = _verified(path, which, layout)
    reader = CheckpointReader(folder, read_manifest(folder), streaming=streaming)
    part = {"raw": "model", "ema": "ema"}.get(reader.manifest.scored_weights if weights == "scored" else weights, "")
    if not reader.has(part):
        raise CheckpointError(f"{reader.folder} has no EMA weights, since its run had no EMA. Ask for weights='raw'.")
    return Source(reader.tree(part), reader)


def _pretrained_file(folder: Location) -> Location | None:
    """The file or index that `from_pretrained` would read, unless the folder has checkpoints."""
    if (folder / NAME).exists() or folder_at(folder).steps():
        return None
    # Without its config, a lone model.safetensors may be what is left of a checkpoint.
    has_config = (folder / "config.json").exists()
    for name in (SINGLE, "diffusion_pytorch_model.safetensors"):
        if has_config and (folder / name).exists():
            return folder / name
        if (folder / f"{name}.index.json").exists():
            return folder / f"{name}.index.json"
    if has_config and any(file.suffix in _PICKLES for file in folder.iterdir()):
        raise CheckpointError(f"{folder} has only pickled weights, which are never read. Save them as safetensors.")
    return None


def _of_file(path: Location, streaming: bool) -> dict[str, Any]:
    try:
        file = open_file(path, streaming=streaming)
    except (ConnectionError, PermissionError) as error:
        raise CheckpointError(f"{path} cannot be opened: {error}") from error
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is not a safetensors file ({error}). Pickled files are never read.") from error
    stored = {key: Stored(key) for key in file.keys()}  # noqa: SIM118
    for each in stored.values():
        each.add_piece(file, {})
    return from_metadata(file.metadata()) | stored


def read_index(path: Location) -> dict[str, str]:
    """By key, the name of its file in the index's own folder."""
    try:
        names: dict[str, str] = dict(json.loads(path.read_bytes())["weight_map"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{path} is not an index of weights: it must be JSON with a weight_map.") from error
    for name in names.values():
        if not isinstance(name, str) or Path(name).name != name or not name.endswith(".safetensors"):
            raise CheckpointError(f"{path} names {str(name)[:100]!r}, which is not a safetensors file in its folder.")
    return names


def _of_index(path: Location, streaming: bool) -> dict[str, Any]:
    names, files = read_index(path), {}
    for key, name in names.items():
        if name not in files:
            if not (path.parent / name).is_file():
                raise CheckpointError(f"{path} names {name}, which is missing. Copy or download the folder again.")
            files[name] = _of_file(path.parent / name, streaming)
        if key not in files[name]:
            raise CheckpointError(f"{path} says that {key} is in {name}, which lacks it.")
    return left_out_of(next(iter(files.values()), {})) | {key: files[name][key] for key, name in names.items()}


def _verified(path: Location, which: str | int, layout: Layout) -> Location:
    """The folder of the step that is asked for."""
    if is_a_step(path):
        if which not in ("newest", _verify(path, layout)):
            raise CheckpointError(
                f"{path} is one step's folder, so there is nothing to choose from. Leave out which, or pass the run's "
                "folder."
            )
        return path
    folder = folder_at(path)
    steps = folder.steps()
    if not steps:
        hint = f" To read its {SINGLE}, name that file." if (path / SINGLE).exists() else ""
        raise CheckpointError(f"{path} holds no checkpoint.{hint}")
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
    else:
        for step, problem in folder.hollow_newest().items():
            warn(f"{folder.step_path(step)} is damaged: {problem} An older one is used.")
    for step in steps[:-1]:
        try:
            _verify(folder.step_path(step), layout)
            return folder.step_path(step)
        except Damaged as error:
            warn(f"{error} An older one is used.")
    _verify(folder.step_path(steps[-1]), layout)
    return folder.step_path(steps[-1])


def _verify(path: Location, layout: Layout) -> int:
    """Returns the checkpoint's step."""

    def own_share() -> int | str:
        try:
            manifest = read_manifest(path)
            verify(path, manifest, sorted(manifest.weight_files())[layout.rank :: layout.world_size])
        except Damaged as error:
            return str(error)
        return manifest.step

    outcomes = together(layout, own_share, CheckpointError)
    for problem in (outcome for outcome in outcomes if isinstance(outcome, str)):
        raise Damaged(f"{path} is damaged: {problem}")
    return int(outcomes[0])
