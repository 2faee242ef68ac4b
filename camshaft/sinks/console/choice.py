"""The metrics that the user has asked to see."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from camshaft.common.options import suggest


class Choice:
    """Names and glob patterns, which may leave out `train/`, as the progress line does."""

    def __init__(self, metrics: str | Iterable[str]) -> None:
        is_list = isinstance(metrics, Iterable) and not isinstance(metrics, str | bytes | Mapping)
        self._patterns: list[str] = []
        for pattern in metrics if is_list else [metrics]:
            if not isinstance(pattern, str):
                raise TypeError(
                    "metrics takes the names of metrics to show, or glob patterns, such as "
                    f"['train/grad_norm', 'throughput/*'], not {pattern!r}."
                )
            if not pattern.strip():
                raise ValueError("metrics holds an empty name. Give a name such as 'train/grad_norm', or '*' for all.")
            self._patterns.append(pattern)
        self._unmatched = dict.fromkeys(self._patterns)
        self._wanted: dict[str, bool] = {}

    def note(self, names: Iterable[object]) -> None:
        """Take in the names that a message holds."""
        for name in map(str, names) if self._patterns else ():
            if name not in self._wanted:
                matching = [pattern for pattern in self._patterns if _matches(name, pattern)]
                self._wanted[name] = bool(matching)
                for pattern in matching:
                    self._unmatched.pop(pattern, None)

    def wants(self, name: str) -> bool:
        return self._wanted.get(name, False)

    def take_complaints(self) -> list[str]:
        """A notice for each pattern that has matched nothing. None is given twice."""
        unmatched, self._unmatched = self._unmatched, {}
        names = [name.removeprefix("train/") for name in self._wanted] + list(self._wanted)
        return [
            f"ConsoleSink(metrics=...) asks for {pattern!r}, but the run reported no such metric."
            + (suggest(pattern, names) or " To see all the names, pass metrics='*'.")
            for pattern in unmatched
        ]


def _matches(name: str, pattern: str) -> bool:
    # Equality too, since a name such as "recall[0]" does not match itself as a pattern.
    return any(each == pattern or fnmatchcase(each, pattern) for each in (name, name.removeprefix("train/")))
