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
    """Tell camshaft what an engine with its own step function trains, so that handlers can work on it.

    An iteration in which any optimizer steps counts as one step. GRADIENTS_READY fires before each optimizer's step,
    and the forward and backward events do not fire. `Accumulate`, `MixedPrecision`, `Shard` and `TensorParallel`
    must control the passes, so they refuse an adopted engine.

    An ignite engine that runs a `TrainStep` needs no adopting. Call `adopt(trainer)` on it only to listen to
    camshaft's events before any handler is attached.

    Args:
        trainer: An ignite or camshaft engine.
        model: The module that the step function trains, or a list or dict of several.
        optimizer: The optimizer, or a list of several.
        loss_fn: The loss function for `Validate`.
        forward: For `Validate`, `forward(model, batch)` returns the prediction and the target.
            The default calls the model on the `x` of `(x, y)`.

    Returns:
        The same engine, which now has `attach`, `describe`, `request_stop` and `request_end`.

    Raises:
        ValueError: The model or the optimizer is missing, the two do not belong together, or the engine runs
            a `TrainStep` with another model.
        TypeError: An argument is of the wrong kind.

    Examples:
        >>> import torch
        >>> from ignite.engine import create_supervised_trainer
        >>> from camshaft import adopt
        >>> from camshaft.handlers import ClipGradients
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters())
        >>> trainer = adopt(create_supervised_trainer(model, optimizer, torch.nn.MSELoss()), model, optimizer)
        >>> state = trainer.attach(ClipGradients(1.0)).run([(torch.ones(8, 4), torch.ones(8, 1))] * 3)
        >>> state.step, "train/grad_norm" in state.metrics
        (3, True)
    """
    controller = prepare(trainer)
    step = controller.step
    if not isinstance(step, AdoptedStep):
        if model not in (None, step.model):
            raise ValueError(
                "This engine runs a TrainStep, which has its own model. Call adopt(trainer) with no model."
            )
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
