"""Finding the checkpoint to resume from."""

import uuid
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from camshaft.common.notices import warn
from camshaft.distributed.collectives import together
from camshaft.distributed.layout import Layout
from camshaft.storage.errors import CheckpointError, Damaged
from camshaft.storage.folder import RunFolder
from camshaft.storage.manifest import Manifest, read_manifest, verify
from camshaft.storage.reading import CheckpointReader

T = TypeVar("T")

_ONLY_WEIGHTS = "Only its weights were kept."


class Choice(NamedTuple):
    reader: CheckpointReader | None
    #: What is wrong with newer checkpoints, and the ones that the user's choice passes over.
    damaged: dict[int, str]
    passed_over: list[int]


def on_first_rank(layout: Layout, work: Callable[[], T]) -> T:
    results = together(layout, lambda: work() if layout.rank == 0 else None, CheckpointError)
    return results[0]  # type: ignore[return-value]


def choose(folder: RunFolder, layout: Layout, resume: bool | int) -> Choice:
    """Changes nothing on disk. Collective."""
    steps = on_first_rank(layout, folder.steps)
    if resume is False:
        return Choice(None, {}, steps)
    if resume is not True and resume not in steps:
        there = ", ".join(map(str, reversed(steps))) or "none"
        raise CheckpointError(f"{folder.path} has no checkpoint of step {resume}. It has: {there}.")
    damaged: dict[int, str] = {}
    problems = []
    for step in steps if resume is True else [resume]:
        problem = next(filter(None, together(layout, partial(_problem, folder, step, layout), CheckpointError)), None)
        if problem is None:
            path = folder.step_path(step)
            later = [] if resume is True else [other for other in steps if other > step]
            return Choice(CheckpointReader(path, read_manifest(path)), damaged, later)
        problems.append(f"{folder.step_path(step).name}: {problem}")
        damaged[step] = problem
    if problems:
        raise CheckpointError(
            f"No checkpoint in {folder.path} can be resumed. {' '.join(problems[:10])} "
            "Restore the files, or pass resume=False to set them aside and start over."
        )
    return Choice(None, {}, [])


def _problem(folder: RunFolder, step: int, layout: Layout) -> str | None:
    """Each rank checks its share of the files."""
    path = folder.step_path(step)
    try:
        manifest = read_manifest(path)
        if manifest.step != step:
            raise Damaged(f"It holds step {manifest.step}.")
        if manifest.weights_only:
            return _ONLY_WEIGHTS
        verify(path, manifest, sorted(manifest.files)[layout.rank :: layout.world_size])
    except Damaged as error:
        return str(error)
    return None


def settle(folder: RunFolder, choice: Choice) -> tuple[str | None, str | None]:
    """Clear the way once the choice has loaded. Returns the run's id, and the one it is rewound from."""
    manifest = None if choice.reader is None else choice.reader.manifest
    run_id = None if manifest is None else folder.run_id_of(manifest)
    rewound_from = None
    damaged = {step: problem for step, problem in choice.damaged.items() if problem != _ONLY_WEIGHTS}
    if damaged:
        place = folder.set_aside(list(damaged), "damaged")
        for step, problem in damaged.items():
            warn(f"The checkpoint of step {step} is damaged, and is now in {place}. {problem}")
    if manifest is not None and choice.passed_over:
        run_id, rewound_from = uuid.uuid4().hex, run_id
        folder.note_rewind(manifest, run_id)
    if later := sorted({*choice.passed_over, *choice.damaged} - set(damaged)):
        place = folder.set_aside(later, "earlier")
        warn(f"The checkpoints of steps {later} are not resumed, and are now in {place}.")
    folder.manifests = readable_manifests(folder)
    return run_id, rewound_from


def readable_manifests(folder: RunFolder) -> dict[int, Manifest]:
    manifests: dict[int, Manifest] = {}
    for step in folder.steps():
        try:
            manifests[step] = read_manifest(folder.step_path(step))
        except Damaged as error:
            warn(f"{folder.step_path(step)} is damaged, and is left out. {error}")
    return manifests
