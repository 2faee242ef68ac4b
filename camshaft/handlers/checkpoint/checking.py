"""What Checkpoint checks before it touches its folder."""

from collections.abc import Mapping
from typing import Any

from camshaft import Every
from camshaft.kit import Run, Score, check_flags, check_integer


def check_resume(resume: bool | int, resume_once: bool) -> None:
    check_flags(resume_once=resume_once)
    if not isinstance(resume, bool):
        check_integer("resume, unless True or False,", resume, minimum=0)


def check_extra(extra: Mapping[str, Any] | None) -> None:
    stateful = isinstance(extra or {}, Mapping) and all(
        hasattr(each, "state_dict") and hasattr(each, "load_state_dict") for each in (extra or {}).values()
    )
    if not stateful:
        raise TypeError("extra must be a dict of objects that have state_dict and load_state_dict.")


def check_schedules(run: Run, score: Score, saved_when: Every, name: str) -> None:
    score.check(run, name)
    for when in score.schedules(run):
        if not saved_when.covers(when):
            raise ValueError(
                f"{score.metric} is measured {when} but checkpoints are saved {saved_when}, so the best could go "
                f"unsaved. Save whenever you validate, as with Checkpoint(..., when={when})."
            )


def scored_within_a_window(score: Score, name: str) -> ValueError:
    return ValueError(
        f"{score.metric} was measured while gradients were being accumulated, when {name} cannot save the weights "
        "that it belongs to. Run the evaluator on Events.OPTIMIZER_STEPPED(every=...) or on EPOCH_COMPLETED."
    )


def is_rate_search(run: Run) -> bool:
    """Whether ignite's rate finder drives the engine. It undoes the search afterwards, but not on disk."""
    return any(listener.label.startswith("FastaiLRFinder.") for listener in run.listeners())
