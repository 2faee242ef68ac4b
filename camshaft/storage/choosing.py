"""Finding the checkpoint to resume from."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from camshaft.common.notices import notify, warn
from camshaft.common.paths import Location
from camshaft.distributed.collectives import together
from camshaft.distributed.layout import Layout
from camshaft.storage import notes
from camshaft.storage.errors import CheckpointError, Damaged
from camshaft.storage.identity import applied_choice, identify
from camshaft.storage.manifest import Manifest, read_manifest, verify
from camshaft.storage.places import Folder
from camshaft.storage.reading import CheckpointReader

T = TypeVar("T")

_ONLY_WEIGHTS = "Only its weights were kept."


class Choice(NamedTuple):
    reader: CheckpointReader | None
    #: What is wrong with newer checkpoints, and the ones that the user's choice passes over.
    damaged: dict[int, str]
    passed_over: list[int]
    #: The value of `resume`, as text, if it is to apply only this once.
    once: str = ""
    #: The names that show that a folder with no checkpoint once had some.
    traces: tuple[str, ...] = ()


def on_first_rank(layout: Layout, work: Callable[[], T]) -> T:
    results = on_every_rank(layout, lambda: work() if layout.rank == 0 else None)
    return results[0]  # type: ignore[return-value]


def on_every_rank(layout: Layout, work: Callable[[], T]) -> list[T]:
    return together(layout, work, CheckpointError)


def choose(folder: Folder, layout: Layout, resume: bool | int, *, once: bool = False) -> Choice:
    """Find the checkpoint to resume from, without changing anything on disk. Collective."""
    if not once or resume is True:
        return _choose(folder, layout, resume)
    if not on_first_rank(layout, lambda: applied_choice(folder) == str(resume)):
        return _choose(folder, layout, resume)._replace(once=str(resume))
    if layout.rank == 0:
        notify(f"resume={resume} was applied at an earlier start. To apply it again, leave out resume_once.")
    return _choose(folder, layout, True)


def _choose(folder: Folder, layout: Layout, resume: bool | int) -> Choice:
    found, pairs = on_first_rank(layout, lambda: (folder.steps(), list(folder.hollow_steps().items())))
    hollow = dict(pairs)
    steps = sorted({*found, *hollow}, reverse=True)
    if resume is False:
        return Choice(None, {}, steps)
    if resume is not True and resume not in steps:
        there = ", ".join(map(str, reversed(found))) or "none"
        raise CheckpointError(f"{folder.path} has no checkpoint of step {resume}. It has: {there}.")
    damaged: dict[int, str] = {}
    problems = []
    for step in steps if resume is True else [resume]:
        check = partial(_problem, folder, step, layout)
        problem = hollow.get(step) or next(filter(None, on_every_rank(layout, check)), None)
        if problem is None:
            path = folder.step_path(step)
            later = [] if resume is True else [other for other in steps if other > step]
            return Choice(CheckpointReader(path, read_manifest(path)), damaged, later)
        if resume is not True:
            raise CheckpointError(
                f"Step {step} of {folder.path} cannot be resumed. {problem} "
                "Pass another step as resume, or resume=True for the newest whole checkpoint."
            )
        problems.append(f"{folder.step_path(step).name}: {problem}")
        damaged[step] = problem
    if problems:
        raise CheckpointError(
            f"No checkpoint in {folder.path} can be resumed. {' '.join(problems[:10])} "
            "Restore the files, or pass resume=False to set them aside and start over."
        )
    remains, traces = on_first_rank(layout, lambda: (folder.remains(), folder.traces()))
    if remains:
        raise CheckpointError(
            f"{folder.path} has no checkpoint, but has the remains of a run: {', '.join(remains[:5])}. "
            "Restore the files, or pass resume=False to start over."
        )
    return Choice(None, {}, [], traces=tuple(traces))


def _problem(folder: Folder, step: int, layout: Layout) -> str | None:
    """Return why a step cannot be resumed, or None. Each rank checks its share of the files."""
    path = folder.step_path(step)
    try:
        manifest = read_manifest(path)
        if manifest.step != step:
            raise Damaged(f"It holds step {manifest.step}, which is not the step in its name.")
        if manifest.weights_only:
            return _ONLY_WEIGHTS
        verify(path, manifest, sorted(manifest.files)[layout.rank :: layout.world_size])
    except Damaged as error:
        return str(error)
    return None


def settle(folder: Folder, choice: Choice) -> tuple[str | None, str | None]:
    """Set aside the steps that were not chosen. Return the run's id, and the id of the run that it branches off."""
    protected = notes.read_protected(folder.path)
    damaged = {step: problem for step, problem in choice.damaged.items() if problem != _ONLY_WEIGHTS}
    if choice.reader is None:
        note, origin = notes.new_note(folder.path, applied=applied_choice(folder)), None
    else:
        rewinds = bool(choice.passed_over)
        note, origin = identify(folder, choice.reader.manifest, rewinds=rewinds, lost_newer=bool(damaged))
        folder.keep_note(note)  # first, or a crash could leave an earlier step to pass for the old run's newest
    if choice.traces:
        warn(
            f"{folder.path} once had checkpoints, as {choice.traces[0]} shows, and has none now, so the run starts "
            "from step 0. If you did not remove them, stop the run and restore them."
        )
    if damaged:
        place = _set_aside(folder, list(damaged), "damaged")
        for step, problem in damaged.items():
            warn(f"The checkpoint of step {step} is damaged, and is now in {place}. {problem}")
    if later := sorted({*choice.passed_over, *choice.damaged} - set(damaged)):
        place = _set_aside(folder, later, "earlier")
        warn(f"The checkpoints of steps {later} are not resumed, and are now in {place}.")
    folder.keep_note(replace(note, applied=choice.once or note.applied))  # last, so that a crash repeats the choice
    folder.manifests = readable_manifests(folder)
    folder.protect(notes.Protected(*(steps & set(folder.steps()) for steps in protected)))
    return note.run_id or None, origin


def _set_aside(folder: Folder, steps: list[int], why: str) -> Location:
    try:
        return folder.set_aside(steps, why)
    except OSError as error:
        raise CheckpointError(
            f"The steps {steps} of {folder.path} could not all be moved to {why}_<n>: {error}. "
            "No step is lost: each is in its old place or its new one. Remove the cause and run again."
        ) from error


def readable_manifests(folder: Folder) -> dict[int, Manifest]:
    """Newest first. Another experiment's checkpoint comes without its scores, which mean something else."""
    manifests: dict[int, Manifest] = {}
    for step in folder.steps():
        try:
            manifests[step] = read_manifest(folder.step_path(step))
        except Damaged as error:
            warn(f"{folder.step_path(step)} is damaged, and is left out. {error}")
    unranked = notes.read_protected(folder.path).unranked
    return {step: replace(each, scores={}) if step in unranked else each for step, each in manifests.items()}
