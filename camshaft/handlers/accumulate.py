"""Gradient accumulation."""

from camshaft import Handler
from camshaft.kit import Attachment, check_integer


class Accumulate(Handler):
    """Update once every `n` batches, exactly as if they were one.

    Each batch is weighted by its count of targets. A window never crosses an epoch's end, and a
    short one has full weight.
    """

    needs = "step"
    claims = ("set the number of batches in an update",)

    def __init__(self, n: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        check_integer("n", n)
        self.n = n

    def on_attach(self, attachment: Attachment) -> None:
        attachment.run.state.window.size = self.n
