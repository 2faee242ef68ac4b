"""Making any ignite engine ready for our handlers."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from ignite.engine import Engine as IgniteEngine
from torch import nn
from torch.optim import Optimizer

from camshaft.common.optimizers import as_optimizers, check_optimizers
from camshaft.compat.adopted_step import AdoptedStep
from camshaft.compat.ignite_internals import process_function
from camshaft.compat.stock_loop import StockLoop
from camshaft.core.controller import Controller, controller_of
from camshaft.core.passes import Forward
from camshaft.core.step import Step
from camshaft.losses.loss import LossFunction, check_loss_function

AnyEngine = TypeVar("AnyEngine", bound=IgniteEngine)


def prepare(engine: IgniteEngine, *, own_loop: bool = False) -> Controller:
    """Return the engine's controller, with its bookkeeping listening."""
    if not isinstance(engine, IgniteEngine):
        raise TypeError(f"Handlers attach to a camshaft or ignite Engine, not to a {type(engine).__name__}.")
    controller = controller_of(engine)
    if controller.listening:
        return controller
    controller.listen()
    if not own_loop:
        StockLoop(controller)
        vars(engine).update(
            attach=partial(attach_all, engine),
            describe=controller.listeners.describe,
            request_stop=controller.request_stop,
            request_end=controller.request_end,
        )
    step = process_function(engine)
    controller.use(step if isinstance(step, Step) else AdoptedStep(controller))
    return controller


def attach_all(engine: AnyEngine, *handlers: Any) -> AnyEngine:
    for handler in handlers:
        if isinstance(handler, type) or not hasattr(handler, "attach"):
            raise TypeError(
                f"attach takes handler instances, such as ClipGradients(1.0), not {handler!r}. "
                "Add a plain function with engine.add_event_handler(event, function)."
            )
        handler.attach(engine)
    return engine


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
    controller = prepare(trainer)
    step = controller.step
    if not isinstance(step, AdoptedStep):
        if model not in (None, step.model):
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
    step.model, step.optimizers, step.loss_fn, step.forward = model, optimizers, loss_fn, forward or step.forward
    controller.use(step)
    return trainer
