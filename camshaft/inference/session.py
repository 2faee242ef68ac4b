"""An engine that trains nothing: set up as for a run, used for one pass, and taken down again."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ignite.engine import EventsList
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from camshaft import Engine, Events, Handler, Phase, Step
from camshaft.compat.adopt import prepare
from camshaft.distributed.joining import take_place
from camshaft.distributed.layout import Layout, current_layout, set_current_layout
from camshaft.ensemble.noise import keyed_by
from camshaft.kit import (
    Claim,
    Passes,
    Run,
    Scored,
    check_flags,
    is_distributed,
    launch,
    notify,
    preserved_randomness,
    run_of,
    validating,
)

from .buffers import buffers_replaced, first_ranks_buffers
from .meeting import meet
from .stand_ins import stand_in
from .weights import Loan, check_same_weights, is_split, reshard, tensor_size

ScoreBatch = Callable[[Passes, Any], Iterable[tuple[str, Scored]]]

_SETTING_UP = (Phase.PARTITION, Phase.DISTRIBUTE, Phase.ALLOCATE, Phase.COMPILE)


class _NoTraining(Step):
    def __init__(self, model: nn.Module, loss_fn: Any, score_batch: ScoreBatch) -> None:
        self.model, self.optimizers, self.loss_fn, self._score_batch = model, [], loss_fn, score_batch

    def evaluate_batch(self, passes: Passes, batch: Any, forward: Any, loss_fn: Any) -> Iterable[tuple[str, Scored]]:
        return self._score_batch(passes, batch)


class _PlacedAlready(Handler):
    """Keeps `ToDevice` from moving a model that is split over the ranks."""

    claims = (Claim.PLACE_MODEL,)


@contextmanager
def session(
    caller: str, model: nn.Module, loss_fn: Any, score_batch: ScoreBatch, handlers: Iterable[Handler], alone: bool
) -> Iterator[Run]:
    """Yield a run that is in the middle of a validation, and whose step calls `score_batch` on each batch."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    check_flags(alone=alone)
    handlers = _checked(handlers, caller)
    if alone and isinstance(model, DistributedDataParallel):  # its forward pass may wait for the other ranks
        model = model.module
    with ExitStack() as stack:
        # A run that is under way deals its Loader by the current layout, and needs its random state.
        earlier = current_layout()
        stack.callback(set_current_layout, earlier)
        stack.enter_context(preserved_randomness())
        reshard(model)
        stack.callback(reshard, model)
        stack.enter_context(keyed_by(None))
        needed = list(_still_needed(handlers, model, alone))
        for handler in needed:
            stack.callback(setattr, handler, "camshaft_attached", False)
        run = run_of(Engine(_NoTraining(model, loss_fn, score_batch)).attach(*needed))
        if run.claimant(Claim.SYNC_GRADIENTS) is not None:  # syncing overwrites the other ranks' buffers
            stack.enter_context(buffers_replaced(model, Tensor.clone))
        stack.enter_context(run.state.run_contexts)

        def join(engine: Engine) -> None:
            stack.enter_context(preserved_randomness(run.state.device))
            run.state.layout = _stay_alone() if alone else _join(run, caller, earlier.timeout)

        prepare(run.engine).listeners.add(Events.STARTED, join, Phase.PARTITION)
        _start(run, stack, caller, lends=bool(handlers))
        check_same_weights(model, run.state.layout)
        with first_ranks_buffers(run.state), validating(run):
            yield run


def _checked(handlers: Iterable[Handler], caller: str) -> list[Handler]:
    """Before any is attached, since attaching would take a handler such as `Checkpoint` from its own run."""
    if not isinstance(handlers, Iterable):
        raise TypeError(f"handlers must be a list, such as [ToDevice()], not {handlers!r}.")
    handlers = list(handlers)
    for handler in handlers:
        if not isinstance(handler, Handler):
            raise TypeError(f"handlers must be camshaft's handler instances, such as ToDevice(), not {handler!r}.")
        if hasattr(handler, "offered_weights") or not _takes_part(handler):
            raise ValueError(
                f"{handler.name} belongs to a training run, and would do nothing in {caller}. Leave it out. "
                f"To use saved weights, call load_model first. To use an average, call {caller} within ema.applied()."
            )
    return handlers


def _takes_part(handler: Handler) -> bool:
    methods = [member for kind in type(handler).__mro__ for member in vars(kind).values()]
    marks = [mark for method in methods for mark in getattr(method, "camshaft_events", ())]
    return hasattr(handler, "offered_seed") or any(
        event.name.startswith("VALIDATION_") or (event.name == "STARTED" and phase in _SETTING_UP)
        for events, phase in marks
        for event in (events if isinstance(events, EventsList) else [events])
    )


def _still_needed(handlers: list[Handler], model: nn.Module, alone: bool) -> Iterator[Handler]:
    """Leave out what an earlier run or call has done to the model, so that the same handlers serve twice."""
    split, distributed = is_split(model), is_distributed(model)
    if alone and split:
        raise ValueError(
            "This rank holds only a part of the model, so it cannot work alone. "
            "Leave out alone=True, and make the call on all ranks."
        )
    for handler in handlers:
        if Claim.SYNC_GRADIENTS in handler.claims:
            if not alone and not distributed:
                yield stand_in(handler)  # a copy, since these handlers keep a reference to their run
        elif Claim.SPLIT_LAYERS not in handler.claims or not split:
            yield stand_in(handler) if handler.camshaft_attached else handler
    if split and distributed:
        yield _PlacedAlready()


def _start(run: Run, stack: ExitStack, caller: str, *, lends: bool) -> None:
    """Call the listeners of STARTED, apart from the engine's own that plan the training."""
    listeners, model = prepare(run.engine).listeners, run.state.model
    loan, was_compiled = Loan(run.modules if lends else []), _is_compiled(model)
    stack.callback(loan.give_back)
    with loan.placing():
        for _, call in listeners.calls(Events.STARTED, range(Phase.PARTITION.position)):
            call()
    for listener, call in listeners.calls(Events.STARTED, range(Phase.PARTITION.position, len(Phase))):
        if listener.handler is not None or listener.phase is Phase.PARTITION:
            call()
    changes = [loan.lasting_change(), "compiled" if _is_compiled(model) and not was_compiled else None]
    if any(changes) and run.state.layout.rank == 0:
        notify(f"After {caller}, the model stays {' and '.join(filter(None, changes))}.")


def _is_compiled(model: nn.Module) -> bool:
    return model._compiled_call_impl is not None


def _join(run: Run, caller: str, timeout: float) -> Layout:
    state = run.state
    if launch().world_size == 1:
        return Layout()
    wanted = {"timeout": timeout, "tensor_size": tensor_size(state.model), **prepare(run.engine).needs.layout}
    meet(caller, state.device, wanted["timeout"])
    return take_place(state.device, wanted, synced=True)


def _stay_alone() -> Layout:
    # A Loader gives the first rank of one large ensemble group every batch.
    ranks = launch().world_size
    set_current_layout(Layout(0, ranks, ensemble_size=ranks))
    return Layout()
