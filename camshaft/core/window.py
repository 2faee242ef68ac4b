"""The batches of one update, and the weight of each."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from camshaft.core import gradients
from camshaft.core.means import Means, Number
from camshaft.distributed.collectives import add_up
from camshaft.distributed.layout import Layout


class Window:
    """`state.window`. Handlers read it, work on its gradients, and may `skip` its update.

    The update must use sum(count * gradient) / sum(count), over the batches of all ranks, but the
    sum of counts is known only at the end. So each batch is weighted by count / reference, where
    the reference is a guess of one rank's total, which keeps the objective the size of a mean.
    Ranks average their gradients, so multiplying by reference / (mean total per rank) at the end
    leaves exactly the wanted quotient. Ranks that hold copies of a batch cancel out of it.
    """

    def __init__(self) -> None:
        #: The batches that make a full window.
        self.size = 1
        #: The batches so far, the current one included.
        self.batches = 0
        self.is_open = False
        #: Whether the current batch is the last.
        self.closes = False
        #: Whether the update was made; known from OPTIMIZER_STEPPED or STEP_SKIPPED on.
        self.applied = False
        #: Why the update will not be made, or None.
        self.skipped: str | None = None
        #: The targets in the window, over all ranks; known from GRADIENTS_READY on.
        self.count = 0.0
        self._optimizers: Sequence[Optimizer] = ()
        self._layout = Layout()
        self._losses = Means()
        self._own_count: Number = 0
        self._own_samples = self._samples = 0.0
        self._reference: float | None = None
        self._weighted = False

    def skip(self, reason: str = "a handler asked for it") -> None:
        """Leave out this window's update, on every rank."""
        self.skipped = self.skipped or reason

    def gradients(self) -> list[Tensor]:
        parameters = [p for optimizer in self._optimizers for group in optimizer.param_groups for p in group["params"]]
        once = dict.fromkeys(parameters) if len(self._optimizers) > 1 else parameters  # two may share one
        return [parameter.grad for parameter in once if parameter.grad is not None]

    def gradient_norm(self) -> Tensor:
        """The global 2-norm, on the device. With sharded weights, every rank must call it."""
        return gradients.norm(self.gradients(), self._layout)

    def scale_gradients(self, factor: Number) -> None:
        gradients.scale(self.gradients(), factor)

    def _add_batch(self, *, last: bool) -> None:
        if not self.is_open:
            self.is_open, self.batches, self.applied, self.skipped = True, 0, False, None
            self._losses, self._own_count, self._own_samples, self._weighted = Means(), 0, 0.0, False
        self.batches += 1
        self.closes = last or self.batches >= self.size

    def _drop_gradients(self) -> None:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None

    def _weigh(self, count: Number, passes: int) -> Number:
        """The weight of a backward pass over `count` targets, one of `passes` in its batch."""
        self._own_count = self._own_count + count
        alone = self._layout.world_size == 1
        if alone and passes == 1 and self.batches == 1 and self.closes:
            return 1
        self._weighted = True
        if self._reference is None:
            mean = float(count) if alone else add_up(self._layout, [float(count)])[0] / self._layout.world_size
            self._reference = (mean or 1.0) * self.size * passes
        elif alone and not isinstance(count, Tensor) and count > self._reference:
            # The guess was far too low, and the objective could overflow in fp16.
            larger = count * self.size * passes
            self.scale_gradients(self._reference / larger)
            self._reference = larger
        return count / self._reference

    def _set_totals(self, count: float, samples: float) -> None:
        """Take the sums over all ranks."""
        copies = self._layout.world_size // self._layout.data_size
        self.count, self._samples = count / copies, samples / copies

    def _normalize(self) -> None:
        if not self._weighted or not self.count:
            return
        assert self._reference is not None
        per_rank = self.count / self._layout.data_size
        if per_rank != self._reference and not self.skipped:
            self.scale_gradients(self._reference / per_rank)
        # It falls slowly, or a short window would make the next full one's objective large.
        self._reference = max(per_rank, self._reference / 2)
