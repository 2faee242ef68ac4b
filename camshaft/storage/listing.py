"""What `camshaft inspect` prints."""

import json
from pathlib import Path
from typing import Any

from camshaft.common.notices import notify, printable
from camshaft.common.paths import Location
from camshaft.storage.errors import CheckpointError
from camshaft.storage.manifest import Manifest, read_manifest, verify
from camshaft.storage.notes import read_protected
from camshaft.storage.places import folder_at, is_a_step
from camshaft.storage.reading import CheckpointReader
from camshaft.storage.retention import ranking


def inspect(directory: Location, *, as_json: bool) -> int:
    """Verify and list a folder's checkpoints, oldest first. Return the command's exit status."""
    entries = _entries(directory)
    if as_json:
        print(json.dumps(entries, indent=2))
    else:
        for entry in entries:
            summary = _problem(entry) if entry["damage"] else _summary(entry)
            print(printable(f"{Path(entry['path']).name}  {summary}"))
        for newest in [entry for entry in entries if entry.get("settings")][-1:]:
            print(f"\nThe settings of step {newest['step']}:")
            for name, value in newest["settings"].items():
                print(printable(f"  {name} = {value}".replace("\n", "\\n")))
    return int(any(entry["damage"] for entry in entries))


def _paths(directory: Location) -> list[Location]:
    folder = folder_at(directory)
    return [directory] if is_a_step(directory) else [folder.step_path(step) for step in folder.steps()[::-1]]


def _verified(path: Location) -> Manifest:
    manifest = read_manifest(path)
    try:
        verify(path, manifest, manifest.files)
    except CheckpointError:
        if read_manifest(path) == manifest:
            raise
        return _verified(path)  # its run has meanwhile saved it again, or kept only its weights
    return manifest


def _entries(directory: Location) -> list[dict[str, Any]]:
    paths = _paths(directory)
    if not paths:
        raise CheckpointError(f"{directory} holds no checkpoint.")
    whole: dict[int, Manifest] = {}
    entries: list[dict[str, Any]] = []
    for path in paths:
        try:
            manifest = _verified(path)
            entries.append({"path": str(path), "damage": None, **_facts(CheckpointReader(path, manifest))})
            whole[manifest.step] = manifest
        except CheckpointError as error:
            if path != directory and path not in _paths(directory):
                notify(f"{path} was removed while it was being checked.")
                continue
            entries.append(
                {"path": str(path), "damage": str(error), "unreadable": isinstance(error.__cause__, OSError)}
            )
    folder, unranked = folder_at(directory), read_protected(directory).unranked
    for step, problem in folder.hollow_newest().items():
        entries.append({"path": str(folder.step_path(step)), "damage": problem, "unreadable": False})
    whole = {step: each for step, each in whole.items() if step not in unranked}
    best = ranking(whole, next((each.ranked_by for each in reversed(whole.values()) if each.ranked_by), None))[:1]
    return [entry if entry["damage"] else {**entry, "best": entry["step"] in best} for entry in entries]


def _facts(reader: CheckpointReader) -> dict[str, Any]:
    manifest = reader.manifest
    shared = reader.tree("state") if reader.has("state") else {}
    settings = {**shared.get("settings", {}), **shared.get("optimizer_settings", {})}
    return {
        "step": manifest.step,
        "run_id": manifest.run_id,
        "resumable": not manifest.weights_only,
        "bytes": sum(entry["bytes"] for entry in manifest.files.values()),
        "ranks": manifest.ranks["world"],
        "scores": manifest.scores,
        "ranked_by": manifest.ranked_by[0] if manifest.ranked_by else None,
        "settings": {str(name): _as_json(value) for name, value in sorted(settings.items())},
    }


def _as_json(value: Any) -> Any:
    return value if isinstance(value, int | str) or (isinstance(value, float) and value - value == 0) else str(value)


def _problem(entry: dict[str, Any]) -> str:
    """Tell an unreadable step from a damaged one, since a file that cannot be opened may well be whole."""
    return f"{'UNREADABLE' if entry['unreadable'] else 'DAMAGED'}  {entry['damage']}"


def _summary(entry: dict[str, Any]) -> str:
    scores = [f"{name}={value:.6g}" for name, value in entry["scores"].items() if entry["ranked_by"] in (None, name)]
    kind = "resumable" if entry["resumable"] else "weights only"
    columns = ["ok", f"{kind:12}", f"{entry['bytes'] / 1e6:9.2f} MB", f"ranks={entry['ranks']}", *scores[:3]]
    return "  ".join([*columns, *(["best"] if entry["best"] else [])])
