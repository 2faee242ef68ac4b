"""What ignite's engine can do and camshaft's cannot."""

from collections.abc import Callable, Iterable
from typing import Any

from ignite.engine import Engine as IgniteEngine
from ignite.engine import Events


class EngineWithRefusals(IgniteEngine):
    """The base of camshaft's `Engine`, whose own loop would ignore these calls."""

    def interrupt(self) -> None:
        """Refuse ignite's way to pause a run. Call `request_stop` instead.

        Raises:
            NotImplementedError: Always.
        """
        raise _lacking("interrupt")

    def set_data(self, data: Iterable[Any]) -> None:
        """Refuse ignite's way to change the data. Call `request_stop`, and then `run` with the new data.

        Args:
            data: Not used.

        Raises:
            NotImplementedError: Always.
        """
        raise _lacking("set_data")

    def add_event_handler(self, event_name: Any, handler: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Have a plain function called on an event, at `Phase.DEFAULT`, as ignite does.

        Args:
            event_name: A member of `Events`. It may have a filter, and several may be joined with `|`.
            handler: The function. Its first argument is the engine, if it takes one.
            *args: Further arguments for the function.
            **kwargs: Keyword arguments for the function.

        Returns:
            A handle whose `remove()` takes the function off the event again.

        Raises:
            NotImplementedError: The event is INTERRUPT or DATALOADER_STOP_ITERATION, which this loop never fires.
        """
        if event_name in (Events.INTERRUPT, Events.DATALOADER_STOP_ITERATION):
            raise NotImplementedError(
                f"camshaft's loop never fires {event_name.name}. Use TERMINATE or EPOCH_COMPLETED."
            )
        return super().add_event_handler(event_name, handler, *args, **kwargs)


def _lacking(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"camshaft's Engine has no {what}, since a run that used it could not be resumed from a checkpoint. "
        "Call request_stop(), and then run() again, with other data if you like."
    )
