"""Whose window comes next, where a step hands its windows on to other steps."""

from __future__ import annotations

from copy import deepcopy
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from camshaft.core.state import State
    from camshaft.core.step import Step


class Turns:
    """What is kept for each name in `Step.cycle`. A step that takes all windows itself has the name ""."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.cycle: list[tuple[str, Step]] = []
        #: The guess of a window's count, which `WindowKeeper` explains. Steps' counts may be far apart.
        self.references: dict[str, float] = {}
        self._updates: dict[str, int] = {}
        #: Each name's updates beyond its share, at the resume that last changed the cycle.
        self._ahead: dict[str, int] = {}

    def current(self) -> tuple[str, Step]:
        """The name and step of the open window, or else of the next one. A skipped window uses up its turn."""
        return self.cycle[(self._state.step + self._state.skipped_steps) % len(self.cycle)]

    def share(self, name: str, windows: int) -> int:
        """How many of the run's first `windows` windows go to this name."""
        cycles, rest = divmod(windows, len(self.cycle))
        return self._ahead.get(name, 0) + sum(
            cycles + (place < rest) for place, (own, _) in enumerate(self.cycle) if own == name
        )

    def updates(self) -> dict[str, int]:
        """The applied updates of each name."""
        if sum(self._updates.values()) != self._state.step:  # the counters were set from outside
            self._updates = {name: self.share(name, self._state.step) for name, _ in self.cycle}
        return self._updates

    def count_update(self, name: str) -> None:
        self._updates[name] = self.updates().get(name, 0) + 1

    def counters(self) -> dict[str, Any]:
        names = [name for name, _ in self.cycle]
        turns = {"cycle": names, "updates": self.updates(), "ahead": self._ahead, "references": self.references}
        return {"reference": self.references.get(""), **({"turns": deepcopy(turns)} if any(names) else {})}

    def load_counters(self, counters: dict[str, Any]) -> None:
        turns, reference = deepcopy(counters.get("turns", {})), counters.get("reference")
        self.references = turns.get("references", {} if reference is None else {"": reference})
        self._updates, self._ahead = turns.get("updates", {}), turns.get("ahead", {})
        if turns and turns["cycle"] != [name for name, _ in self.cycle]:
            self._ahead = {}
            self._ahead = {name: made - self.share(name, counters["step"]) for name, made in self._updates.items()}
