"""Gradient accumulation."""

from collections.abc import Callable

from camshaft import Handler
from camshaft.kit import Attachment, Claim, check_integer


class Accumulate(Handler):
    """Make one update from several batches, as if they were one large batch.

    The batches of one update are called a window. Each batch is weighted by its count of targets, so batches of
    unequal sizes or token counts give the large batch's gradient. A window never crosses the end of an epoch. A short
    window at an epoch's end is a whole update, and its gradient is not scaled down.

    Args:
        n: The number of batches in an update, on each rank.
        name: The handler's label in messages and params.
        samples: In place of `n`, the number of samples in an update, over all ranks together. The data must be a
            `Loader`, whose `batch_size` is then the most that a rank takes at once. `samples` need not be a multiple
            of `batch_size` or of the number of ranks. To change the size during the run, pass a function of the step.
            That step counts from 0 and includes skipped updates. The function is called ahead of time, also for
            steps beyond the run's end, so it must depend on the step alone.

    Raises:
        ValueError: Both `n` and `samples` are given, or neither, or a number is not a whole number of at least 1.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, Loader, TrainStep
        >>> from camshaft.handlers import Accumulate
        >>> model = torch.nn.Linear(1, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> data = Loader(torch.utils.data.TensorDataset(torch.ones(30, 1), torch.ones(30, 1)), 4)
        >>> engine.attach(Accumulate(samples=10)).run(data).step
        3
    """

    needs = "step"
    claims = ("set the number of batches in an update",)

    def __init__(
        self, n: int | None = None, *, name: str | None = None, samples: int | Callable[[int], int] | None = None
    ) -> None:
        super().__init__(name=name)
        if n is not None and samples is not None:
            raise ValueError("Accumulate takes n, which counts batches, or samples, but not both.")
        if samples is None:
            check_integer("n", n)
        elif not callable(samples):
            check_integer("samples", samples)
            samples = int(samples)
        self.n = n
        self.samples = samples

    def on_attach(self, attachment: Attachment) -> None:
        attachment.run.state.window.size = self.n or 1
        if self.samples is not None:
            attachment.claim(Claim.COUNT_SAMPLES)
            attachment.need_data(window_samples=self.samples)
