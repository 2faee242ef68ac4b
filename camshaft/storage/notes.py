"""The optional JSON files that say where a run lives, and which of its checkpoints are protected."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from camshaft.common.paths import Location, remote_path
from camshaft.storage.errors import CheckpointError
from camshaft.storage.manifest import MAX_BYTES, Manifest

RUN, PROTECTED, REWIND = ".run.json", ".protected.json", ".rewind.json"
#: Within a step's folder, so that it goes along when that folder alone is copied.
HOME = ".home.json"
#: Within a step's folder in a store. While it is there, a file that the manifest does not name is a leftover.
CHANGING = ".changing"


@dataclass
class RunNote:
    """Which run a folder holds, and where the folder was when that was written."""

    home: str
    inode: int
    #: Empty until a run that started afresh has a checkpoint.
    run_id: str = ""
    #: Whether this run has saved a checkpoint of its own.
    saved: bool = False
    #: The step at which a branch or a rewind began, and the ids in the checkpoints up to that step.
    first_step: int = -1
    inherited: list[str] = field(default_factory=list)
    #: The value of `resume`, as text, that was to apply once and has been applied.
    applied: str = ""

    def covers(self, manifest: Manifest) -> bool:
        inherited = manifest.step <= self.first_step and manifest.run_id in self.inherited
        return inherited or manifest.run_id == self.run_id

    def text(self) -> str:
        return json.dumps(asdict(self))


def new_note(folder: Location, **fields: Any) -> RunNote:
    return RunNote(str(folder.resolve()), folder.stat().st_ino if isinstance(folder, Path) else 0, **fields)


def has_inode(folder: Location, note: RunNote) -> bool:
    """Whether it is the folder that the note was written in, under any name. A store has no rename."""
    return isinstance(folder, Path) and folder.stat().st_ino == note.inode


def place_of(home: str) -> Location:
    return remote_path(home) or Path(home)


def read_run_note(folder: Location) -> RunNote | None:
    like = asdict(RunNote("", 0))
    fields = _read(folder / RUN, like)
    return None if fields is None else RunNote(**fields)


def read_home(step: Location) -> Location | None:
    """The run's folder in which a step was written. Older checkpoints do not say."""
    fields = _read(step / HOME, {"home": ""})
    return None if fields is None else place_of(fields["home"])


class Protected(NamedTuple):
    """The steps that are never pruned, and those of them whose scores cannot be compared with later ones."""

    steps: frozenset[int] = frozenset()
    unranked: frozenset[int] = frozenset()

    def text(self) -> str:
        return json.dumps({"steps": sorted(self.steps), "unranked": sorted(self.unranked)})


def read_protected(folder: Location) -> Protected:
    fields = _read(folder / PROTECTED, {"steps": [], "unranked": []}) or {}
    return Protected(*(frozenset(step for step in steps if type(step) is int) for steps in fields.values()))


def rewound_id(folder: Location, manifest: Manifest) -> str:
    """The id of a checkpoint's run in a folder that has no `RunNote`, where a rewind left the new id in REWIND."""
    fields = _read(folder / REWIND, {"from": [], "to": ""})
    return fields["to"] if fields and fields["from"] == [manifest.run_id, manifest.step] else manifest.run_id


def is_same_folder(one: Location | str, other: Location | str) -> bool:
    one, other = (place_of(each) if isinstance(each, str) else each for each in (one, other))
    if not (isinstance(one, Path) and isinstance(other, Path)):
        return one == other
    try:
        return os.path.samefile(one, other)
    except (OSError, ValueError):
        return False


def _read(path: Location, like: dict[str, Any]) -> dict[str, Any] | None:
    try:
        with path.open("rb") as file:
            fields = json.loads(file.read(MAX_BYTES))
        if all(type(fields[key]) is type(example) for key, example in like.items()):
            return {key: fields[key] for key in like}
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be opened: {error}") from error
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise CheckpointError(f"{path} is damaged. Restore it, or delete it to go on without it.")
