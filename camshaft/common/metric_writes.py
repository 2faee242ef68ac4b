"""Noticing each assignment to `state.metrics`. Comparing values cannot tell a number that is set again."""

from collections import OrderedDict
from typing import Any, Self

_assign, _update = dict.__setitem__, dict.update


class Metrics(dict[str, Any]):
    """`state.metrics`. It is as fast as a plain dict until it is observed, and stays the same object then."""

    __slots__ = ("_copies",)
    _copies: list[dict[str, Any]]

    def copy_writes_to(self, copies: list[dict[str, Any]]) -> None:
        """From now on, make each assignment in these dicts too."""
        self._copies, self.__class__ = copies, _ObservedMetrics if copies else Metrics

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy has no observers, and is of a type that torch.load accepts.
        return OrderedDict, (), None, None, iter(self.items())


class _ObservedMetrics(Metrics):
    __slots__ = ()

    def __setitem__(self, name: str, value: Any) -> None:
        _assign(self, name, value)
        for copy in self._copies:
            copy[name] = value

    def update(self, values: Any = (), /, **more: Any) -> None:
        if more or type(values) is not dict:
            values = dict(values, **more)
        _update(self, values)
        for copy in self._copies:
            copy |= values

    def setdefault(self, name: str, default: Any = None) -> Any:
        if name not in self:
            self[name] = default
        return self[name]

    def __ior__(self, values: Any) -> Self:  # type: ignore[override,misc]
        self.update(values)
        return self
