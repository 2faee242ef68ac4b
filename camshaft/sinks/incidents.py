"""Messages that tell of something that happened to a run, such as a skip or a hang."""

from collections.abc import Mapping
from typing import Any

from camshaft.sinks.base import Message
from camshaft.sinks.values import file_name, fingerprint

PREFIX = "incidents/"
#: These befall a process. Any other kind is a part of the training, and comes again when a resume repeats its step.
NEVER_REPEATED = ("hang", "hang_ended", "restart")


def is_incident(topic: str, values: Mapping[str, Any]) -> bool:
    """The topic was once free for users, so without a kind and a text it is an ordinary message."""
    return topic == "incident" and isinstance(values.get("kind"), str) and isinstance(values.get("text"), str)


def named_values(message: Message) -> Mapping[str, Any]:
    """A message's values, with an incident's as `incidents/<kind>` for its count and `incidents/<kind>.<name>`."""
    if not is_incident(message.topic, message.values):
        return message.values
    own = PREFIX + message.values["kind"]
    rest = {f"{own}.{k}": value for k, value in message.values.items() if k not in ("kind", "count", "printed")}
    return {own: message.values.get("count", 1), **rest}


def identity(step: int, time: float, values: Mapping[str, Any]) -> str:
    """A file name that is the same when a resumed run meets the incident again, and otherwise differs."""
    kind = values["kind"]
    details = [values.get("count"), values["text"], time if kind in NEVER_REPEATED else None]
    return f"step_{step:08}_{file_name(kind)}_{fingerprint(repr(details))}"
