"""Holding a run's folder, so that no other run writes to it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from camshaft.kit import Run
from camshaft.storage.choosing import on_every_rank, on_first_rank
from camshaft.storage.errors import CheckpointError
from camshaft.storage.places import Folder


@contextmanager
def holding(folder: Folder, run: Run) -> Iterator[None]:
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
        on_every_rank(layout, folder.check_access)
        yield
