"""Making any ignite engine ready for our handlers."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from ignite.engine import Engine as IgniteEngine
from torch import nn
from torch.optim import Optimizer

from camshaft.core import ignite_internals as internals
from camshaft.core.describe import describe
from camshaft.core.events import Events, Phase
from camshaft.core.foreign import ForeignStep
from camshaft.core.loss import LossFunction, check_loss_function
from camshaft.core.run import Run
from camshaft.core.scoring import Forward
from camshaft.core.step import TrainStep
from camshaft.core.stock import StockLoop
from camshaft.core.trainee import as_optimizers, check_optimizers, device_of

AnyEngine = TypeVar("AnyEngine", bound=IgniteEngine)


def prepare(engine: IgniteEngine, *, own_loop: bool = False) -> Run:
    if not isinstance(engine, IgniteEngine):
        raise TypeError(f"Handlers attach to a camshaft or ignite Engine, not to a {type(engine).__name__}.")
    run: Run = getattr(engine, "_camshaft_run", None) or Run(engine)
    if run.listening:
        return run
    internals.keep_in_phase_order(engine)
    run.listen()
    step = internals.process_function(engine)
    if isinstance(step, TrainStep):
        step._bind(run)
        internals.listen(engine, Events.GRADIENTS_READY, _normalize, Phase.NORMALIZE)
    else:
        ForeignStep(run)
    if not own_loop:
        StockLoop(run)
        patched: Any = engine
        patched.terminate, patched.terminate_epoch = run.terminate, run.terminate_epoch
        patched.request_stop, patched.describe = run.request_stop, partial(describe, engine)
        patched.request_end = run.request_end
        patched.attach, patched.set_data = partial(attach_all, engine), partial(lacking, "set_data")
    return run


def _normalize(engine: Any) -> None:
    engine.state.window._normalize()


def attach_all(engine: AnyEngine, *handlers: Any) -> AnyEngine:
    for handler in handlers:
        if isinstance(handler, type) or not hasattr(handler, "attach"):
            raise TypeError(
                f"attach takes handler instances, such as ClipGradients(1.0), not {handler!r}. "
                "Add a plain function with engine.add_event_handler(event, function)."
            )
        handler.attach(engine)
    return engine


def lacking(what: str, *args: Any) -> None:
    raise NotImplementedError(
        f"{what} is not available with camshaft, since a resumed run could not follow it. "
        "Call request_stop(), and then run() again, with other data if you like."
    )


def adopt(
    trainer: AnyEngine,
    model: nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module] | None = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    loss_fn: LossFunction | None = None,
    forward: Forward | None = None,
) -> AnyEngine:
    """Prepare an engine whose step function is not ours for camshaft's handlers, and return it.

    Give several models as a list or a dict. `loss_fn` and `forward` serve `Validate`. An engine
    that runs a `TrainStep` needs this only to listen to our events before any handler is attached.
    """
    run = prepare(trainer)
    if not isinstance(run.step, ForeignStep):
        if model not in (None, run.state.model):
            raise ValueError("This engine runs a TrainStep, which has its own model. Call adopt(trainer) alone.")
        return trainer
    if model is None or optimizer is None:
        raise ValueError("adopt needs to be told what the step trains: adopt(trainer, model=..., optimizer=...).")
    if isinstance(model, Mapping):
        model = nn.ModuleDict(model)
    elif isinstance(model, list | tuple):
        model = nn.ModuleList(model)
    optimizers = as_optimizers(optimizer)
    check_optimizers(model, optimizers, loss_fn)
    assert isinstance(model, nn.Module)
    if loss_fn is not None:
        check_loss_function(loss_fn)
    state = run.state
    state.model, state.loss_fn, state.device = model, loss_fn, device_of(model)
    state.optimizers = state.window._optimizers = optimizers
    run.step.forward = forward or run.step.forward
    return trainer
