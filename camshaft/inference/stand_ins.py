"""Using a run's own handlers without changing them."""

import copy
from typing import Any, TypeVar

Value = TypeVar("Value")

_PARTS_OF_HANDLERS = ("camshaft.handlers.", "camshaft.ensemble.")


def stand_in(handler: Value) -> Value:
    """Return a copy with its own attributes, lists, dicts and sets. Models, tensors and other objects are shared."""
    copies: dict[int, Any] = {}

    def copied(value: Any) -> Any:
        if id(value) in copies:
            return copies[id(value)]
        is_part = type(value).__module__.startswith(_PARTS_OF_HANDLERS) and hasattr(value, "__dict__")
        if value is not handler and not is_part and not isinstance(value, list | dict | set):
            return value
        twin = copies[id(value)] = copy.copy(value)
        if isinstance(value, list):
            twin[:] = map(copied, value)
        elif not isinstance(value, set):
            store = twin if isinstance(value, dict) else vars(twin)
            for key, item in list(store.items()):
                store[key] = copied(item)
        return twin

    twin: Value = copied(handler)
    return twin
