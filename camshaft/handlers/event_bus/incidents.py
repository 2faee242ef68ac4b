"""Counting incidents, and making those that tell of skips and restarts."""

import os
import re
import threading
from collections.abc import Mapping
from typing import Any

from camshaft import State
from camshaft.kit import Run
from camshaft.sinks import Message
from camshaft.sinks.incidents import PREFIX

_LAUNCHERS = {"torchrun": "TORCHELASTIC_RESTART_COUNT", "SLURM": "SLURM_RESTART_COUNT"}
_MOST_REASONS = 16
_COUNTING = threading.RLock()  # held only briefly, never around a call that could block


class Incidents:
    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        #: The skips for each reason, and all skips as of the last training report.
        self._skips: dict[str, int] = {}
        self._reported_skips = 0
        self._untold: Message | None = None
        self._has_run = False

    def counted(self, step: int, values: Mapping[str, Any]) -> Message:
        """Return an incident with its `count`, which is its number among the run's incidents of that kind."""
        with _COUNTING:
            count = self._counts[values["kind"]] = self._counts.get(values["kind"], 0) + 1
        return Message("incident", step, {**values, "count": count})

    def start(self, run: Run) -> Message | None:
        """Return the incident of a run that begins again, if this one does."""
        state, counts = run.state, {} if self._has_run else _restarts_by_launcher()
        self._untold, self._has_run = None, True
        if not state.resumed:
            self.load({})
        if state.finished or (run.resumed_from is None and not counts):
            return None
        text = f"The run starts again at step {state.step}, with no checkpoint."
        if run.resumed_from is not None:
            text = f"The run resumes from {run.resumed_from['path']}."
        text += "".join(f" This is restart {count} by {launcher}." for launcher, count in counts.items())
        numbers = {f"by_{launcher.lower()}": count for launcher, count in counts.items()}
        # The restarts since the last save are in no checkpoint.
        self._counts["restart"] = max(self._counts.get("restart", 0), sum(counts.values()) - 1)
        return self.counted(state.step, {"kind": "restart", "text": text, **numbers})

    def skip(self, state: State) -> Message | None:
        """Count a skip. Return its incident if it is the first, second, fourth, eighth and so on for its reason."""
        reason = state.window.skipped or "the optimizer did not step"
        key = re.sub(r"[-+.e\d]*\d", "#", reason)  # a reason may quote a number
        if key not in self._skips and len(self._skips) >= _MOST_REASONS:
            key = ""
        alike = self._skips[key] = self._skips.get(key, 0) + 1
        text = f"The update of step {state.next_step} (batch {state.iteration}) was skipped: {reason.rstrip('.')}."
        if alike > 1:
            text += f" That makes {alike} skips like it, and {state.skipped_steps} in all."
        values = {"kind": "skip", "text": text, "count": state.skipped_steps}
        message = Message("incident", state.next_step, values)
        self._untold = None if alike.bit_count() == 1 else message
        return None if self._untold else message

    def take_last_skip(self) -> list[Message]:
        """As the run ends: its last skip, if that was not told, so that the sinks end on the full count."""
        message, self._untold = self._untold, None
        return [message] if message else []

    def add_to_report(self, state: State, report: dict[str, Any]) -> None:
        if state.skipped_steps != self._reported_skips:
            report[PREFIX + "skip"] = self._reported_skips = state.skipped_steps

    def saved(self) -> dict[str, Any]:
        return {"counts": dict(self._counts), "skips": dict(self._skips), "reported_skips": self._reported_skips}

    def load(self, saved: Mapping[str, Any]) -> None:
        self._counts, self._skips = dict(saved.get("counts", {})), dict(saved.get("skips", {}))
        self._reported_skips = saved.get("reported_skips", 0)


def _restarts_by_launcher() -> dict[str, int]:
    texts = {launcher: os.environ.get(variable, "") for launcher, variable in _LAUNCHERS.items()}
    return {launcher: int(text) for launcher, text in texts.items() if text.isdecimal() and int(text)}
