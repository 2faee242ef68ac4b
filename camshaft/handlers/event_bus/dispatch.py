"""Handing messages to sinks and subscribers, none of which can hurt the run."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from camshaft.kit import warn
from camshaft.sinks import Message, Sink

Receiver = Callable[[Message], Any]

#: The seconds for which another thread waits for a receiver, in which the training thread may be stuck.
PATIENCE = 5.0


class _Subscriber:
    """A function that gets one message at a time, whichever threads send them."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.lock = threading.RLock()
        self._failed = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())

    def send(self, message: Message) -> None:
        with self.lock:
            self._call(self.target, message)

    def _call(self, receiver: Receiver, message: Message) -> None:
        try:
            receiver(message)
        except Exception as error:
            if not self._failed:
                self._failed = True
                name = getattr(receiver, "__qualname__", type(receiver).__name__)
                warn(
                    f"{name} raised {error!r} on a {message.topic} message. "
                    "Training goes on, and its further errors are not shown."
                )


class _Outlet(_Subscriber):
    """A sink, which gets nothing outside a run. What comes then waits for the next one."""

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._is_open = False
        self._held_back: list[Message] = []

    def start(self, start: Message) -> None:
        with self.lock:
            self.target.receive(start)

    def open(self) -> None:
        with self.lock:
            self._is_open = True
            while self._held_back:
                self.send(self._held_back.pop(0))

    def send(self, message: Message) -> None:
        with self.lock:
            if self._is_open:
                self._call(self.target.receive, message)
            else:
                self._held_back.append(message)

    def close(self, end: Message) -> None:
        with self.lock:
            self._is_open = False
            self._call(self.target.receive, end)


class Dispatcher:
    def __init__(self, sinks: Sequence[Sink]) -> None:
        #: On all ranks but the first.
        self.silent = False
        self.is_open = False
        self._outlets = [_Outlet(sink) for sink in sinks]
        self._subscribers: list[_Subscriber] = []
        self._by_topic: dict[str, list[_Subscriber]] = {}
        self._training_thread = threading.get_ident()

    def subscribe(self, topic: str, receiver: Receiver) -> None:
        known = next((each for each in self._subscribers if each.target == receiver), None)
        if known is None:
            self._subscribers.append(known := _Subscriber(receiver))
        self._by_topic.setdefault(topic, []).append(known)

    def open(self, start: Message, ending: Callable[[BaseException], Message]) -> None:
        """A sink that cannot open raises, so that the run stops before its first step."""
        self._training_thread = threading.get_ident()
        started: list[_Outlet] = []
        try:
            for outlet in () if self.silent else self._outlets:
                outlet.start(start)
                started.append(outlet)
        except BaseException as error:
            for outlet in started:
                outlet.close(ending(error))
            raise
        self.is_open = True
        for outlet in started:
            outlet.open()
        for subscriber in () if self.silent else self._subscribers_of(start):
            subscriber.send(start)

    def send(self, message: Message) -> None:
        for receiver in self._receivers_of(message):
            receiver.send(message)

    def send_from_any_thread(self, message: Message) -> None:
        """Return when all receivers have the message. One that is blocked holds up no other, and gets it later."""
        self._deliver([receiver.send for receiver in self._receivers_of(message)], message)

    def _deliver(self, receivers: Sequence[Receiver], message: Message) -> None:
        if threading.get_ident() == self._training_thread:
            for receiver in receivers:
                receiver(message)
            return
        couriers = [
            threading.Thread(target=receiver, args=(message,), name="camshaft-incident", daemon=True)
            for receiver in receivers
        ]
        for courier in couriers:
            courier.start()
        deadline = time.monotonic() + PATIENCE
        for courier in couriers:
            courier.join(max(deadline - time.monotonic(), 0))

    def close(self, end: Message) -> None:
        """Only a run's first ending is sent."""
        for receiver in self._take_closers(end):
            receiver(end)

    def close_from_any_thread(self, end: Message) -> None:
        self._deliver(self._take_closers(end), end)

    def _take_closers(self, end: Message) -> list[Receiver]:
        was_open, self.is_open = self.is_open, False
        if self.silent or not was_open:
            return []
        return [*(outlet.close for outlet in self._outlets), *(each.send for each in self._subscribers_of(end))]

    def _receivers_of(self, message: Message) -> Sequence[_Subscriber]:
        if self.silent:
            return ()
        return [*self._outlets, *self._subscribers_of(message)] if self._by_topic else self._outlets

    def _subscribers_of(self, message: Message) -> list[_Subscriber]:
        return [*self._by_topic.get(message.topic, ()), *self._by_topic.get("*", ())]
