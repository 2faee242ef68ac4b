"""`manifest.json`: what a checkpoint holds, and how to tell that it is whole."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from camshaft.common.paths import Location
from camshaft.storage.errors import CheckpointError, Damaged

NAME = "manifest.json"
FORMAT = "camshaft-checkpoint"
VERSION = 1
MAX_BYTES = 8 * 2**20
MAX_DEPTH = 8

WEIGHT_PARTS = ("model", "ema")
#: A part, and the rank that wrote this piece of it.
FILE_NAME = re.compile(r"(model|ema|state|local)(?:\.rank_(\d{5,8}))?\.safetensors", re.ASCII)
#: A store has no rename, so each save there puts its files in a subfolder of its own.
UPLOAD = re.compile(r"upload_[0-9a-f]{16}")


@dataclass
class Manifest:
    step: int
    run_id: str
    #: The sizes `world`, `ensemble` and `tensor`.
    ranks: dict[str, int]
    #: The finite metrics of this step's own validation.
    scores: dict[str, float]
    #: The metric and mode that checkpoints were ranked by, if any.
    ranked_by: list[str] | None
    scored_weights: str
    #: By name: `bytes` and `sha256`.
    files: dict[str, dict[str, Any]]
    weights_only: bool = False
    #: The subfolder that has the files, if they were written to an object store.
    upload: str = ""

    def text(self) -> str:
        fields = {"format": FORMAT, "version": VERSION, **asdict(self)}
        if not self.upload:
            del fields["upload"]
        return json.dumps({**fields, "sha256": _own_checksum(fields)}, indent=1)

    def files_in(self, folder: Location) -> Location:
        return folder / self.upload

    def weight_files(self) -> list[str]:
        return [name for name in self.files if name.split(".")[0] in WEIGHT_PARTS]


_TYPES = {
    "step": int,
    "run_id": str,
    "ranks": dict,
    "scores": dict,
    "ranked_by": list | None,
    "scored_weights": str,
    "files": dict,
    "weights_only": bool,
}


def _own_checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def read_manifest(folder: Location) -> Manifest:
    try:
        with _open_inside(folder, NAME) as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise Damaged(f"{NAME} is over the limit of {MAX_BYTES // 2**20} MiB.")
        fields = json.loads(raw)
    except RecursionError as error:
        raise Damaged(f"{NAME} is nested over {MAX_DEPTH} deep.") from error
    except ValueError as error:
        raise Damaged(f"{NAME} is not valid JSON.") from error
    if _too_deep(fields):
        raise Damaged(f"{NAME} is nested over {MAX_DEPTH} deep.")
    if not isinstance(fields, dict) or fields.get("format") != FORMAT or type(fields.get("version")) is not int:
        raise Damaged(f"{NAME} was not written by camshaft.")
    if fields["version"] > VERSION:
        raise CheckpointError(
            f"{folder} has format version {fields['version']}, which is newer than this camshaft's {VERSION}. "
            "Upgrade camshaft."
        )
    if not all(key in fields and isinstance(fields[key], kind) for key, kind in _TYPES.items()):
        raise Damaged(f"{NAME} lacks a field.")
    for name, entry in fields["files"].items():
        if not FILE_NAME.fullmatch(name) or not isinstance(entry, dict):
            raise Damaged(f"{NAME} names {name[:100]!r}, which is not a checkpoint's file within its folder.")
    upload = fields.get("upload", "")
    if upload != "" and (not UPLOAD.fullmatch(str(upload)) or (folder / upload).is_symlink()):
        raise Damaged(f"{NAME} names {str(upload)[:100]!r}, which is not an upload within its folder.")
    if fields.pop("sha256", None) != _own_checksum(fields):
        raise Damaged(f"{NAME} does not match its checksum.")
    return Manifest(**{key: fields[key] for key in _TYPES}, upload=upload)


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return any(isinstance(item, dict | list) for item in level)


@contextmanager
def _open_inside(folder: Location, name: str) -> Iterator[Any]:
    path = folder / name
    if path.is_symlink() and path.resolve().parent != folder.resolve():
        raise Damaged(f"{name} is a link that leaves the folder.")
    try:
        if not path.is_file():
            raise Damaged(f"{name} is missing.")
        with path.open("rb") as file:
            yield file
    except OSError as error:  # no proof of damage, so no reason to go back to an older checkpoint
        raise CheckpointError(f"{path} cannot be opened: {error}") from error


def describe_file(folder: Location, name: str) -> dict[str, Any]:
    with _open_inside(folder, name) as file:
        return {"sha256": hashlib.file_digest(file, "sha256").hexdigest(), "bytes": file.tell()}


def verify(folder: Location, manifest: Manifest, names: Iterable[str]) -> None:
    folder = manifest.files_in(folder)
    for name in names:
        expected = manifest.files[name]
        with _open_inside(folder, name) as file:
            size = file.seek(0, 2)
        if size != expected.get("bytes"):
            raise Damaged(f"{name} has {size} bytes, and should have {expected.get('bytes')}.")
        if describe_file(folder, name) != expected:
            raise Damaged(f"{name} does not match its checksum.")
