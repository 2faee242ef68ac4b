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
    """Run a block as a validation: in eval mode, with no gradients, and between the validation's events.

    It yields a dict for the block's results, which are put in `state.metrics` before
    VALIDATION_COMPLETED fires. What listeners put in `state.metrics` is then added to that dict.
    Modes, weights and random states are left as they were found.
    """
    results: dict[str, Any] = {}
    written: dict[str, Any] = {}
    with run.collecting_metrics(written):
        with _leaving_no_trace(run), _without_gradients(), run.state.validation_contexts:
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
    """Within `validating`: yield what the step's `evaluate_batch` makes of each of this rank's batches.

    All ranks must call it. They go in step, and each sample is scored once. If that takes long, the first rank
    shows its progress on standard error.

    Args:
        forward: replaces the step's own.
        loss_fn: replaces the step's own.
        name: what messages call the data.
        max_batches: end after this many batches of all ranks together, which take one each in turn.
            Data that is the same on all ranks is dealt out for that.
        work: what messages call the pass.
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
    """Refuse data that cannot be validated on again and again. On STARTED, pass the run for further checks."""
    if isinstance(data, str | os.PathLike):
        raise ValueError(f"{os.fspath(data)!r} is a name, not data. Read it into a dataset, and pass a loader of that.")
    if inspection.is_one_shot(data) or not (hasattr(data, "__iter__") or hasattr(data, "__getitem__")):
        raise ValueError("Validation data is read many times. Pass a list or a DataLoader, not a one-shot iterator.")
    if run is not None and run.state.layout.world_size == 1 and inspection.length_of(data) == 0:
        raise _empty(name)
    if run is not None and data is run.state.dataloader and inspection.has_one_iterator(data):
        raise ValueError("This loader can be in one pass at a time, and is the training's. Make a second one.")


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
