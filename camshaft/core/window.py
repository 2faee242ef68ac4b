"""The batches of one update. A window is opened, weighted, normalised and closed here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from camshaft.common.notices import warn
from camshaft.common.optimizers import drop_gradients, learning_rates, parameters_of, refuse_per_sample_gradients
from camshaft.core.events import CallCount, Events, Phase
from camshaft.data.batches import map_tensors
from camshaft.distributed import gradients
from camshaft.distributed.collectives import add_up
from camshaft.losses.loss import as_it_is_now, on_host, scalar
from camshaft.losses.means import Means, Number
from camshaft.losses.reading import Stated, count_window

if TYPE_CHECKING:
    from camshaft.core.controller import Controller
    from camshaft.core.state import State

_MANY_SKIPS = 16  # and each doubling of that
_MISCOUNTED = "train_batch must call passes.backward once for each batch, or n times with passes=n in each call."


@dataclass
class Inbox:
    """What handlers have told the window on this rank, and its keeper has not yet taken."""

    calls: CallCount = field(default_factory=CallCount)
    skip: str | None = None
    values: list[tuple[str, Number, Number | None]] = field(default_factory=list)
    #: A norm of the gradients, under the number of the one listener's call that may take it.
    norms: dict[int, Tensor] = field(default_factory=dict)
    #: Whether all ranks have the same listeners of GRADIENTS_READY.
    ranks_listen_alike: bool = False


class Window:
    """`state.window`. Handlers read it, work on its gradients, and may `skip` its update."""

    def __init__(self, state: State, inbox: Inbox) -> None:
        self._state, self._inbox = state, inbox
        #: The batches that make a full window.
        self.size = 1
        #: The batches so far, the current one included.
        self.batches = 0
        self.is_open = False
        #: Whether the current batch is the last.
        self.closes = False
        #: Whether the update was made; known from OPTIMIZER_STEPPED or STEP_SKIPPED on.
        self.applied = False
        #: Why the update will not be made, or None. It is the same on all ranks.
        self.skipped: str | None = None
        #: The targets and the samples in the window, over all ranks; known from GRADIENTS_READY on.
        self.count = self.samples = 0.0
        #: The name of the step whose window it is, where steps take turns, and what its metrics' names begin with.
        self.turn, self.prefix = "", "train/"
        #: The optimizers that this update is for.
        self.optimizers: Sequence[Optimizer] = ()
        #: This rank's loss, its terms, and the values that handlers have reported.
        self.means = Means()

    def skip(self, reason: str = "a handler asked for it") -> None:
        """Leave out this window's update, on every rank. `skipped` shows it once all ranks know."""
        reason = str(reason or "") or "a handler asked for it"  # an empty reason would read as no skip
        if not self.is_open:
            warn(
                "window.skip() has no effect between windows, since no update is under way. "
                "Call it on an event from STEP_STARTED to GRADIENTS_READY."
            )
        elif self._state.layout.world_size == 1:
            self.skipped = self.skipped or reason
        elif not self.skipped:
            self._inbox.skip = self._inbox.skip or reason

    def report(self, name: str, value: Number, count: Number | None = None) -> None:
        """Report a mean over the current batch as `train/<name>`, or in a validation's forward pass as `valid/<name>`.

        It is averaged over batches and ranks as a loss term is, weighted by `count` or else by the loss's count.
        """
        if name == "loss":
            raise ValueError("The name 'loss' is the loss function's. Report the value under another name.")
        value = as_it_is_now(scalar(value, f"The value {name!r}")) if isinstance(value, Tensor) else float(value)
        if not self._state.filler:
            self._inbox.values.append((name, value, None if count is None else on_host(count)))

    def gradients(self) -> list[Tensor]:
        """Return the gradients of this update's optimizers. Parameters that have none are left out."""
        return [gradient for parameter in parameters_of(self.optimizers) if (gradient := parameter.grad) is not None]

    def gradient_norm(self, *, share: bool = False) -> Tensor:
        """The global 2-norm, on the device. With sharded weights, every rank must call it.

        Args:
            share: Promises that the calling listener of GRADIENTS_READY changes the gradients only through
                `scale_gradients`, on all ranks or on none. If two such listeners run one right after the other, the
                norm is measured once.
        """
        call, layout = self._inbox.calls.begun, self._state.layout
        if share and call in self._inbox.norms:
            return self._inbox.norms.pop(call)
        own = self.gradients()
        norm = gradients.norm(own, layout)
        # A sharded norm is a collective, and ranks with other listeners would not all leave it out.
        if share and (self._inbox.ranks_listen_alike or not gradients.are_sharded(own, layout)):
            self._inbox.norms = {call + 1: norm}
        return norm

    def scale_gradients(self, factor: Number) -> None:
        """Multiply this update's gradients by a factor, in place."""
        refuse_per_sample_gradients(self.optimizers)
        self._inbox.norms.clear()
        gradients.scale(self.gradients(), factor)


class WindowKeeper:
    """Takes the window through its life.

    The update must use sum(count * gradient) / sum(count), over the batches of all ranks, but the
    sum of counts is known only at the end. So each batch is weighted by count / reference, where
    the reference is a guess of one rank's total, which keeps the objective the size of a mean.
    Ranks average their gradients, so multiplying by reference / (mean total per rank) at the end
    leaves exactly the wanted quotient. Ranks that hold copies of a batch cancel out of it.
    """

    def __init__(self, controller: Controller) -> None:
        self._controller, self._state, self.inbox = controller, controller.state, Inbox(controller.listeners.count)
        self.window = controller.state.window = Window(controller.state, self.inbox)
        self._turns = controller.turns
        #: This rank's targets in the window and in the current batch, and its samples in the window.
        self.own_count: Number = 0
        self.batch_count: Number = 0
        self.own_samples = 0.0
        #: Whether the means go into `state.metrics`.
        self.fills_metrics = True
        #: For a step that holds its batches: what was differentiated, when the window was last trained on.
        self.objectives: Means | None = None
        self._stated: list[Stated] = []
        self._held: list[tuple[Any, bool]] = []
        self._weighted = self._completed = self._offered = False
        self._skips_in_a_row = 0
        self._passes_left: int | None = None

    def abandon(self) -> None:
        self.window.is_open, self._held, self._stated, self._skips_in_a_row = False, [], [], 0

    def add_batch(self, *, last: bool) -> None:
        window = self.window
        if not window.is_open:
            window.is_open, window.batches, window.applied, window.skipped = True, 0, False, None
            window.means, self.inbox.skip, self._held, self._offered = Means(), None, [], False
            turn, step = self._turns.current()
            if turn:
                window.turn, window.prefix, window.optimizers = turn, f"train/{turn}/", step.optimizers
            self.objectives = Means() if step.holds_batches else None
            self.own_count, self.own_samples, self._weighted, self._completed = 0, 0.0, False, False
        window.batches, self.batch_count = window.batches + 1, 0
        window.closes = last or window.batches >= window.size

    def process(self) -> None:
        """Train on `state.batch`, and make the update if the batch is the window's last."""
        controller, window = self._controller, self.window
        if window.batches == 1:
            self.drop_gradients()
            controller.fire(Events.STEP_STARTED)
        self.add_gradients()
        if window.closes:
            self.update()

    def add_gradients(self) -> None:
        if self.objectives is not None:  # a copy, since listeners may change the batch in place
            self._held.append((map_tensors(self._state.batch, Tensor.clone), self._state.filler))
        self._train(self._controller.step.train_batch, self._state.batch)

    def _train(self, train_batch: Callable[[Any, Any], None], batch: Any) -> None:
        self._passes_left = None
        train_batch(self._controller.training, batch)
        if self._passes_left != 0:
            raise RuntimeError(_MISCOUNTED)

    def count_pass(self, passes: int) -> bool:
        """Returns whether this pass is the window's last."""
        if self._passes_left == 0:
            raise RuntimeError(_MISCOUNTED)
        self._passes_left = (self._passes_left or passes) - 1
        return self.window.closes and not self._passes_left

    def update(self) -> None:
        with self._state.update_contexts:
            self.offer_gradients()
            if not self.window.skipped:
                self._controller.step.apply_update(self._controller.training)
        self.close(applied=not self.window.skipped)

    def count_first(self, batches: list[tuple[Any, bool]]) -> None:
        """For a step with `counts`: count the window's batches and fillers. Collective."""
        counts = self._turns.current()[1].counts
        self._stated = [] if counts is None else count_window(counts, batches, self._state.layout)

    def stated_counts(self, batch: Any) -> Stated:
        if not self._stated:  # the window is this one batch
            self.count_first([(batch, self._state.filler)])
        return self._stated[self.window.batches - 1]

    def weigh(self, count: Number, passes: int) -> Number:
        """Return the weight of a backward pass over `count` targets, one of `passes` in its batch."""
        window, layout = self.window, self._state.layout
        self.own_count = self.own_count + count
        self.batch_count = count if passes == 1 else self.batch_count + count
        alone = layout.world_size == 1
        if alone and passes == 1 and window.batches == 1 and window.closes:
            return 1
        self._weighted = True
        refuse_per_sample_gradients(window.optimizers)
        references, turn = self._turns.references, window.turn
        if turn not in references:
            mean = float(count) if alone else add_up(layout, [float(count)])[0] / layout.world_size
            references[turn] = (mean or 1.0) * window.size * passes
        elif alone and not isinstance(count, Tensor) and count > references[turn]:
            # The guess was far too low, and the objective could overflow in fp16.
            larger = count * window.size * passes
            window.scale_gradients(references[turn] / larger)
            references[turn] = larger
        return count / references[turn]

    def weigh_gradients(self) -> None:
        """For a step function that made its own backward pass, on the mean over this rank's targets alone."""
        window, layout = self.window, self._state.layout
        if self.own_count:
            window.scale_gradients(float(self.own_count) * layout.data_size / window.count)
        else:
            self.drop_gradients()

    def normalize(self, engine: object) -> None:
        window = self.window
        if not self._weighted or not window.count:
            return
        reference, per_rank = self._turns.references[window.turn], window.count / self._state.layout.data_size
        if per_rank != reference and not window.skipped:
            window.scale_gradients(reference / per_rank)
        # The reference halves at most, or a short window would make the next full one's objective large.
        self._turns.references[window.turn] = max(per_rank, reference / 2)

    def complete_gradients(self) -> None:
        """Make the gradients those of the mean over all targets, and run no listener of a later phase."""
        if not self._completed:
            self._offer(range(Phase.NORMALIZE.position + 1))
            self._completed = True

    def offer_gradients(self) -> None:
        """Fire GRADIENTS_READY, or those of its phases that `complete_gradients` has left."""
        self._offer(range(Phase.NORMALIZE.position + 1, len(Phase)) if self._completed else None)
        self._completed = self._offered = True

    def _offer(self, phases: range | None) -> None:
        self._controller.agree(totals=True)
        self._controller.skips.fire_gradients_ready(phases)

    def repeat(self, train_batch: Callable[[Any, Any], None]) -> None:
        """Make the window's gradients anew. What is reported stays that of the first time."""
        state, window = self._state, self.window
        kept = window.means, self.batch_count, state.batch, state.output
        self.drop_gradients()
        window.means, self.objectives, self.own_count = Means(), Means(), 0
        self._weighted = self._completed = False
        for window.batches, (batch, state.filler) in enumerate(self._held, 1):
            window.closes = window.batches == len(self._held)
            self._train(train_batch, map_tensors(batch, Tensor.clone))
        window.means, self.batch_count, state.batch, state.output = kept
        if self._offered:  # the optimizer is at work, and needs these gradients treated as the first were
            self.offer_gradients()

    def drop_gradients(self) -> None:
        drop_gradients(self.window.optimizers)

    def close(self, *, applied: bool) -> None:
        state, window = self._state, self.window
        window.is_open, window.applied, self._held, self._stated = False, applied, [], []
        if not applied:
            state.skipped_steps, self._skips_in_a_row = state.skipped_steps + 1, self._skips_in_a_row + 1
            if self._skips_in_a_row % _MANY_SKIPS == 0 and self._skips_in_a_row.bit_count() == 1:
                warn(f"{self._skips_in_a_row} updates in a row were skipped, the last because {window.skipped}.")
            self._controller.fire(Events.STEP_SKIPPED)
            return
        if window.turn:
            self._turns.count_update(window.turn)
        state.step, state.epoch_of_step, self._skips_in_a_row = state.step + 1, state.epoch, 0
        state.clock.note_step()
        self.take_values()
        if state.optimizers:  # before a schedule moves on
            state.metrics.update(learning_rates(window.optimizers, window.prefix, state.metrics))
        self._controller.fire(Events.OPTIMIZER_STEPPED)

    def take_values(self) -> None:
        """Add what was reported since the last pass, and show the means of an update that was applied."""
        window, metrics = self.window, self._state.metrics
        if self.inbox.values:
            self.move_values(window.means, self.batch_count)
        for name, mean in window.means.on_device().items() if window.applied and self.fills_metrics else ():
            metrics[window.prefix + name] = mean

    def move_values(self, means: Means, count: Number) -> None:
        for name, value, own_count in self.inbox.values:
            means.add({name: value}, count if own_count is None else own_count)
        self.inbox.values.clear()
