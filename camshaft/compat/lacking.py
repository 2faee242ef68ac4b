"""What ignite's engine can do and camshaft's cannot."""

from collections.abc import Callable, Iterable
from typing import Any

from ignite.engine import Engine as IgniteEngine
from ignite.engine import Events


class EngineWithRefusals(IgniteEngine):
    """The base of camshaft's `Engine`, whose own loop would ignore these calls."""

    def interrupt(self) -> None:
        raise _lacking("interrupt")

    def set_data(self, data: Iterable[Any]) -> None:
        raise _lacking("set_data")

    def add_event_handler(self, event_name: Any, handler: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if event_name in (Events.INTERRUPT, Events.DATALOADER_STOP_ITERATION):
            raise NotImplementedError(
                f"camshaft's loop never fires {event_name.name}. Use TERMINATE or EPOCH_COMPLETED."
            )
        return super().add_event_handler(event_name, handler, *args, **kwargs)


def _lacking(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"camshaft's Engine has no {what}, since a resumed run could not follow it. "
        "Call request_stop(), and then run() again, with other data if you like."
    )
