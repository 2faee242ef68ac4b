"""Firing GRADIENTS_READY so that no listener sees a skip that the ranks have not agreed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from camshaft.core.events import Events
from camshaft.distributed.collectives import gather_json

if TYPE_CHECKING:
    from camshaft.core.controller import Controller

_SKIP, _NEW_LISTENERS = "camshaft: skip", "camshaft: new listeners"


class Skips:
    """`window.skip()` on one of several ranks takes effect only once an agreement has told all ranks of it.

    A listener may skip on its own rank alone unless it is marked `same_on_all_ranks`, so the ranks
    agree after each unmarked listener. Where ranks have different listeners, they cannot pair them
    up, and agree at the end of each phase in which some rank has an unmarked one. Nor can they
    share a sharded norm between listeners, since they would not all leave out its collective.
    """

    def __init__(self, controller: Controller) -> None:
        self._controller, self._window, self._inbox = controller, controller.keeper.window, controller.keeper.inbox
        #: This rank's listeners, as the other ranks know them.
        self._announced: list[Any] = []
        self._all_alike = False
        self._phases_of_any_rank: list[int] | None = None

    def _own_listeners(self) -> list[Any]:
        listeners = self._controller.listeners.of(Events.GRADIENTS_READY)
        return [[each.phase.position, each.label, each.same_on_all_ranks] for each in listeners]

    def ask(self) -> None:
        """Add this rank's skip, and any change of its listeners, to the next agreement."""
        if self._inbox.skip is not None and self._window.is_open:
            self._controller.agreement.ask(_SKIP, self._inbox.skip)
        self._inbox.skip = None
        if self._own_listeners() != self._announced:
            self._controller.agreement.ask(_NEW_LISTENERS, "")

    def take(self) -> None:
        """Act on the skips and the changes of listeners that the last agreement brought."""
        agreed = self._controller.agreement.agreed
        if _SKIP in agreed:
            reason = agreed.pop(_SKIP)
            self._window.skipped = self._window.skipped or reason
        if agreed.pop(_NEW_LISTENERS, None) is not None:
            self._announced = self._own_listeners()
            everyones = gather_json(self._controller.state.layout, self._announced)
            self._all_alike = all(own == self._announced for own in everyones)
            unmarked = [[(phase, label) for phase, label, is_marked in own if not is_marked] for own in everyones]
            alike = all(own == unmarked[0] for own in unmarked)
            self._phases_of_any_rank = None if alike else sorted({phase for own in unmarked for phase, _ in own})

    def fire_gradients_ready(self, phases: range | None = None) -> None:
        controller, window, inbox = self._controller, self._window, self._inbox
        controller.state.metrics.pop(window.prefix + "grad_norm", None)
        inbox.norms.clear()
        inbox.ranks_listen_alike = self._all_alike  # a change from here on is for the next firing
        if not window.count:
            window.skipped = window.skipped or "the window has no targets"
        if controller.state.layout.world_size == 1 and phases is None:
            controller.fire(Events.GRADIENTS_READY)
            return
        if inbox.skip is not None:
            raise RuntimeError(
                "window.skip() was called while the ranks were already agreeing on this update, so the others "
                "cannot learn of it. Call it from a listener of BACKWARD_COMPLETED or GRADIENTS_READY that is not "
                "marked with same_on_all_ranks."
            )
        after_each = self._phases_of_any_rank is None
        waiting = [phase for phase in self._phases_of_any_rank or () if phases is None or phase in phases]
        for listener, call in controller.listeners.calls(Events.GRADIENTS_READY, phases):
            while waiting and waiting[0] < listener.phase.position:
                controller.agree(point=waiting.pop(0))
            if listener.same_on_all_ranks:
                wish, inbox.skip = inbox.skip, None
                call()
                window.skipped, inbox.skip = window.skipped or inbox.skip, wish
            else:
                call()
                if after_each:
                    controller.agree(point=listener.phase.position)
        for phase in waiting:
            controller.agree(point=phase)
