"""Noticing each assignment to `state.metrics`. Comparing values cannot tell a number that is set again."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Self

Observer = Callable[[str, Any], None]
_assign = dict.__setitem__


class Metrics(dict[str, Any]):
    """`state.metrics`. It is as fast as a plain dict until it is observed, and stays the same object then."""

    __slots__ = ("_observers",)
    _observers: list[Observer]

    def observe(self, observers: list[Observer]) -> None:
        """Call each that is in the list at the time with the name and the value of every assignment."""
        self._observers, self.__class__ = observers, ObservedMetrics if observers else Metrics

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy has no observers, and is of a type that torch.load accepts.
        return OrderedDict, (), None, None, iter(self.items())


class ObservedMetrics(Metrics):
    __slots__ = ()

    def __setitem__(self, name: str, value: Any) -> None:
        _assign(self, name, value)
        for observer in self._observers:
            observer(name, value)

    def update(self, values: Any = (), /, **more: Any) -> None:
        for name, value in (values if type(values) is dict and not more else dict(values, **more)).items():
            _assign(self, name, value)
            for observer in self._observers:
                observer(name, value)

    def setdefault(self, name: str, default: Any = None) -> Any:
        if name not in self:
            self[name] = default
        return self[name]

    def __ior__(self, values: Any) -> Self:  # type: ignore[override,misc]
        self.update(values)
        return self
