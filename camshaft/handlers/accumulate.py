"""Gradient accumulation."""

from collections.abc import Callable

from camshaft import Handler
from camshaft.kit import Attachment, Claim, check_integer


class Accumulate(Handler):
    """Make one update from several batches, exactly as if they were one.

    Each batch is weighted by its count of targets. A window never crosses an epoch's end, and a
    short one has full weight.

    Args:
        n: the batches of an update, on each rank.
        samples: in place of `n`, the samples of an update, over all ranks. The data must be a `Loader`,
            whose `batch_size` is then the most that a rank takes at once, and nothing need divide. For
            a ramp, pass a function of the step, which counts from 0 and includes skipped updates.
            It is called ahead of time, so it must depend on the step alone.

    >>> import torch
    >>> from camshaft import Engine, Loader, TrainStep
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
