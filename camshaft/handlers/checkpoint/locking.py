"""Holding a run's folder, so that no other run writes to it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from camshaft.kit import Run, gather_json
from camshaft.storage.choosing import on_first_rank
from camshaft.storage.errors import CheckpointError
from camshaft.storage.folder import LOCK, RunFolder


@contextmanager
def holding(folder: RunFolder, run: Run) -> Iterator[None]:
    """Collective. The first rank takes the lock, and clears what a dead run has left."""
    layout = run.state.layout
    with ExitStack() as stack:

        def take() -> None:
            try:
                stack.enter_context(folder.locked())
                folder.recover()
            except OSError as error:
                raise CheckpointError(f"{folder.path} cannot be used for checkpoints: {error}") from error

        on_first_rank(layout, take)
        if not all(gather_json(layout, (folder.path / LOCK).exists())):
            raise CheckpointError(f"Not every rank sees {folder.path}. Choose a directory that all nodes share.")
        yield
