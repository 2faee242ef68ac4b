"""Going through held-out data without disturbing the training."""

import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import torch

from camshaft.common.models import is_distributed
from camshaft.common.modes import modes_kept, modules_in_mode
from camshaft.common.notices import notify
from camshaft.compat.adopt import prepare
from camshaft.core.events import Events, Phase
from camshaft.core.passes import Forward, Passes, Scored
from camshaft.data import inspection, randomness
from camshaft.data.feed import whole_pass
from camshaft.data.loader import Loader
from camshaft.data.shares import share_of
from camshaft.distributed.collectives import gather_json
from camshaft.kit.run import Run
from camshaft.losses.loss import LossFunction

_LACKS_GRADIENTS = re.compile("requires?[ _]grad|not have been used in the graph")
_FIRST_NOTICE_SECONDS, _MOST_SECONDS_BETWEEN_NOTICES = 10.0, 60.0


@contextmanager
def validating(run: Run) -> Iterator[dict[str, Any]]:
    """Run a block of code as a validation, without disturbing the training.

    The block runs in eval mode and under `torch.no_grad()`, between `VALIDATION_STARTED` and `VALIDATION_COMPLETED`.
    The model holds the weights that validation sees, such as those of `EMA`. Afterwards the modes, the weights and
    the random generators are as they were. To have other handlers act on the results, pass the results to
    `Run.report_validation` after the block.

    Args:
        run: The engine's `Run`.

    Yields:
        A dict for the block's results. They are put in `state.metrics` before `VALIDATION_COMPLETED` fires. What
        listeners put in `state.metrics` during the validation is added to the dict when the block ends.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.kit import run_of, validating
        >>> model = torch.nn.Linear(1, 1)
        >>> run = run_of(Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss())))
        >>> with validating(run) as results:
        ...     results["was_training"] = model.training
        >>> run.state.metrics["was_training"], model.training
        (False, True)
    """
    results: dict[str, Any] = {}
    written: dict[str, Any] = {}
    with run.collecting_metrics(written):
        with _leaving_no_trace(run), _own_reports(run), _without_gradients(), run.state.validation_contexts:
            _start_validation(run)
            yield results
        run.state.metrics.update(results)
        run.validated.update(results)
        with _leaving_no_trace(run):
            run.fire(Events.VALIDATION_COMPLETED)
    results.update(written)


def _start_validation(run: Run) -> None:
    """The weights are put in place before the modules go into eval mode, in which an adapter may merge them."""
    listeners, contexts = prepare(run.engine).listeners, run.state.validation_contexts
    placed = Phase.DISTRIBUTE.position + 1
    contexts.enter_context(run.eval_weights())
    for _, call in listeners.calls(Events.VALIDATION_STARTED, range(placed)):
        call()
    contexts.enter_context(modules_in_mode(run.modules, training=False))
    for _, call in listeners.calls(Events.VALIDATION_STARTED, range(placed, len(Phase))):
        call()


@contextmanager
def _own_reports(run: Run) -> Iterator[None]:
    """Keep the values that `window.report` was given in training apart from those that it is given in validation."""
    inbox = prepare(run.engine).keeper.inbox
    of_the_training, inbox.values = inbox.values, []
    try:
        yield
    finally:
        inbox.values = of_the_training


@contextmanager
def _without_gradients() -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except RuntimeError as error:
        if _LACKS_GRADIENTS.search(str(error)):
            error.add_note(
                "Validation runs under torch.no_grad(). If the forward pass, the loss or a metric takes gradients, "
                "decorate that function with @torch.enable_grad()."
            )
        raise


def scored_batches(
    run: Run,
    data: Any,
    forward: Forward | None = None,
    loss_fn: LossFunction | None = None,
    *,
    name: str = "",
    max_batches: int | None = None,
    work: str = "validation",
) -> Iterator[tuple[str, Scored]]:
    """Go through held-out data as `Validate` does, and yield the result of each of this rank's batches.

    Iterate it within `validating`, on all ranks. The ranks go through the data together, and each sample is scored
    once. If that takes more than ten seconds, the first rank shows its progress on standard error.

    Args:
        run: The engine's `Run`.
        data: The batches, such as a `Loader`.
        forward: A forward function to use in place of the step's own.
        loss_fn: A loss function to use in place of the step's own.
        name: What messages call the data.
        max_batches: End after this many batches of all ranks together. The ranks take one each in turn, so data
            that is the same on all ranks is dealt out among them.
        work: What messages call the pass.

    Yields:
        The `(label, scored)` pairs of the step's `evaluate_batch`. `TrainStep` yields one for each batch, with the
        label "". `RolloutStep` yields one for each lead.

    Raises:
        ValueError: No rank has a batch.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.kit import run_of, scored_batches, validating
        >>> model = torch.nn.Linear(1, 1)
        >>> run = run_of(Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss())))
        >>> data = [(torch.ones(size, 1), torch.ones(size, 1)) for size in (4, 3)]
        >>> with validating(run):
        ...     print([int(scored.count) for label, scored in scored_batches(run, data)])
        [4, 3]
    """
    controller, state, batches = prepare(run.engine), run.state, 0
    passes = Passes(controller, training=False)
    may_idle = not is_distributed(state.model)  # a sharded model needs every rank in every forward pass
    layout, limit = state.layout, math.inf if max_batches is None else max_batches
    rounds = None if max_batches is None else math.ceil(max_batches / layout.data_size)
    progress = _Progress(f"{work} {name!r}" if name else work, data, rounds, shown=layout.rank == 0)
    with ExitStack() as stack:
        stack.enter_context(inspection.without_padding(data))
        for generator in inspection.own_generators(data):
            stack.callback(randomness.set_state, generator, randomness.state_of(generator))
        if max_batches is not None and layout.data_size > 1 and not isinstance(data, Loader):
            data = stack.enter_context(share_of(data, layout, most=max_batches)).batches
        for done, (batch, filler) in enumerate(whole_pass(data, layout, may_idle=may_idle, rounds=rounds)):
            state.batch, state.filler = batch, filler or done * layout.data_size + layout.data_rank >= limit
            controller.fire(Events.VALIDATION_BATCH_READ)
            batches += not state.filler
            for result in controller.step.evaluate_batch(passes, state.batch, forward, loss_fn):
                if not state.filler:
                    yield result
            progress.show(done + 1)
    if not any(gather_json(layout, batches)):
        raise _empty(name, work)


class _Progress:
    """Plain lines, so that they suit a log as well, at growing intervals. Short work shows none."""

    def __init__(self, label: str, data: Any, rounds: int | None, *, shown: bool) -> None:
        self._label, self._data, self._rounds = label, data, rounds
        self._started = time.monotonic()
        self._due = _FIRST_NOTICE_SECONDS if shown else math.inf

    def show(self, done: int) -> None:
        if (seconds := time.monotonic() - self._started) < self._due:
            return
        self._due = seconds + min(2 * self._due, _MOST_SECONDS_BETWEEN_NOTICES)
        total = min((each for each in (inspection.length_of(self._data), self._rounds) if each), default=0)
        if done > total:
            notify(f"{self._label}: batch {done}, after {timedelta(seconds=round(seconds))}")
        else:
            left = timedelta(seconds=round(seconds * (total - done) / done))
            notify(f"{self._label}: batch {done} of {total}, {left} left")


def check_validation_data(data: Any, run: Run | None = None, *, name: str = "") -> None:
    """Refuse data that cannot be validated on again and again.

    Call it in a validator's constructor. Call it again on `STARTED` with the run, for the checks that need one.

    Args:
        data: The validation's batches.
        run: The engine's `Run`, once the run has started.
        name: What messages call the data.

    Raises:
        ValueError: The data is a path, cannot be iterated, or can be iterated only once. With `run`, also if the
            data is empty in a run of one process, or is the training's loader and allows only one pass at a time.

    Examples:
        >>> from camshaft.kit import check_validation_data
        >>> check_validation_data(iter([1, 2]))
        Traceback (most recent call last):
        ValueError: Validation data is read many times. Pass a list or a DataLoader, not a one-shot iterator.
    """
    if isinstance(data, str | os.PathLike):
        raise ValueError(f"{os.fspath(data)!r} is a name, not data. Read it into a dataset, and pass a loader of that.")
    if inspection.is_one_shot(data) or not (hasattr(data, "__iter__") or hasattr(data, "__getitem__")):
        raise ValueError("Validation data is read many times. Pass a list or a DataLoader, not a one-shot iterator.")
    if run is not None and run.state.layout.world_size == 1 and inspection.length_of(data) == 0:
        raise _empty(name)
    if run is not None and data is run.state.dataloader and inspection.has_one_iterator(data):
        raise ValueError(
            "The validation's loader is the same object as the training's, and allows only one pass at a time. "
            "Make a second one for the validation."
        )


def _empty(name: str, work: str = "validation") -> ValueError:
    return ValueError(f"The {work} data{f' {name!r}' if name else ''} is empty. Check its source, and drop_last.")


@contextmanager
def _leaving_no_trace(run: Run) -> Iterator[None]:
    state = run.state
    values = {name: getattr(state, name) for name in ("batch", "filler", "prediction", "target", "loss")}
    try:
        with modes_kept(run.modules), randomness.preserved_randomness(state.device):
            yield
    finally:
        for name, value in values.items():
            setattr(state, name, value)
