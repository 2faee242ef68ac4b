"""An exit stack for the hot path."""

from contextlib import ExitStack
from typing import Any


class Contexts(ExitStack[Any]):
    """Most batches leave these stacks empty, and an `ExitStack` takes microseconds to find that out."""

    _exit_callbacks: Any

    def __exit__(self, *details: Any) -> Any:
        return super().__exit__(*details) if self._exit_callbacks else False
