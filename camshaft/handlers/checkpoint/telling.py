"""What Checkpoint tells the user and the sinks."""

from pathlib import Path
from typing import Any

from camshaft import State
from camshaft.kit import notify, warn
from camshaft.storage.manifest import Manifest
from camshaft.storage.places import Folder, Location


def description(folder: Folder, manifest: Manifest, score: str | None, best_step: int | None) -> dict[str, Any]:
    best = None if best_step is None else str(folder.step_path(best_step))
    return {"path": str(folder.step_path(manifest.step)), "score": manifest.scores.get(score or ""), "best": best}


def tell_of_resume(state: State, directory: Path | str, checkpoint: Location) -> None:
    ended = "was stopped early" if state.stopped_early else "has reached its maximum"
    finished = f"the run in {directory} {ended} at step {state.step}, so there is nothing to train."
    if state.stopped_early:
        finished += " To go on, give EarlyStopping more patience, or pass Checkpoint(..., leave_out=['end'])."
    notify(finished if state.finished else f"resuming from {checkpoint}.")


def tell_of_unsaved_ranking(manifest: Manifest, best_step: int) -> None:
    earlier = "no score" if manifest.ranked_by is None else "score={!r} and mode={!r}".format(*manifest.ranked_by)
    warn(
        f"This run was saved with {earlier}, and has nothing new to save, so which='best' still goes by that. "
        f"To load the best kept checkpoint by the new score and mode, pass which={best_step}."
    )


def tell_of_interruption(state: State, folder: Folder) -> None:
    last = max([*folder.manifests, *folder.protected.steps], default=None)
    saved = "No step is saved." if last is None else f"The last one saved is step {last}, in {folder.step_path(last)}."
    remedy = "" if last == state.step else " With GracefulStop() attached, a single Ctrl-C saves first."
    notify(f"interrupted at step {state.step}. {saved}{remedy}")
