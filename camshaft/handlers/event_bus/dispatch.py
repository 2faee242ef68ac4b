"""Handing messages to sinks and subscribers, none of which can hurt the run."""

from collections.abc import Callable, Sequence
from typing import Any

from camshaft.kit import warn
from camshaft.sinks import Message, Sink

Receiver = Callable[[Message], Any]


class Dispatcher:
    def __init__(self, sinks: Sequence[Sink]) -> None:
        self.sinks = sinks
        self.subscribers: dict[str, list[Receiver]] = {}
        #: On all ranks but the first.
        self.silent = False
        self.is_open = False
        self._held_back: list[Message] = []
        self._failed: list[Receiver] = []

    def open(self, start: Message, ending: Callable[[BaseException], Message]) -> None:
        """A sink that cannot open raises, so that the run stops before its first step."""
        opened: list[Receiver] = []
        try:
            for sink in () if self.silent else self.sinks:
                sink.receive(start)
                opened.append(sink.receive)
        except BaseException as error:
            self._call(opened, ending(error))
            raise
        self.is_open = True
        self._call(self._subscribers_of(start), start)
        held_back, self._held_back = self._held_back, []
        for message in held_back:
            self._call([sink.receive for sink in self.sinks], message)

    def send(self, message: Message) -> None:
        """Sinks that are not open yet get the message when they are."""
        if self.is_open:
            self._call([sink.receive for sink in self.sinks], message)
        else:
            self._held_back.append(message)
        if self.subscribers:
            self._call(self._subscribers_of(message), message)

    def close(self, end: Message) -> None:
        self.is_open = False
        self._call([*(sink.receive for sink in self.sinks), *self._subscribers_of(end)], end)

    def _subscribers_of(self, message: Message) -> list[Receiver]:
        return [*self.subscribers.get(message.topic, ()), *self.subscribers.get("*", ())]

    def _call(self, receivers: list[Receiver], message: Message) -> None:
        for receiver in () if self.silent else receivers:
            try:
                receiver(message)
            except Exception as error:
                if receiver not in self._failed:
                    self._failed.append(receiver)
                    name = getattr(receiver, "__qualname__", type(receiver).__name__)
                    warn(f"{name} raised {error!r} on {message.topic}. Training goes on, and this is said only once.")
