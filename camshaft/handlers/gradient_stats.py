"""Each layer's gradient norm, and how far an update moves its weights."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from camshaft import Engine, Events, Every, Handler, Phase, on
from camshaft.kit import (
    Run,
    average_over_ranks,
    check_integer,
    check_when,
    local_part,
    named_parameters,
    run_of,
    same_on_all_ranks,
)

#: A larger copy of the weights waits on the host, so that a report cannot make the device run out of memory.
_MOST_BYTES_ON_DEVICE = 256 * 2**20
_GRADIENT, _UPDATE, _WEIGHT = range(3)


class GradientStats(Handler):
    """Report each layer's gradient norm, and how far an update moves the layer's weights.

    The values go to the sinks under the topic `gradient_stats`, whatever the schedule of the `EventBus`.

    - `grad_norm/<layer>` is the norm of the layer's gradient, over all accumulated batches and all ranks. It is taken
      before clipping, and without the fp16 loss scale. A layer that was not used has a norm of 0.
    - `update_ratio/<layer>` is the norm of the change that the optimizer made, weight decay included, divided by the
      norm of the weights before the change. It is left out while those weights are all zero.

    Frozen weights are left out, and a tied weight counts under its first name. With `Shard` or `TensorParallel`, a
    report takes one collective, and otherwise none. To measure an update, each rank copies its part of the trained
    weights. A copy of up to 256 MiB stays on the device, and a larger one goes to the host's memory.

    Args:
        when: The updates to measure. If one of them is skipped, the next update is measured. Under `Alternate`, the
            next update of each step is measured.
        depth: How many parts of a module's name make a layer. With 2, all of `blocks.0` is one layer. By default, each
            module that has parameters of its own is a layer.
        name: The handler's label in messages and params, and the key of its state in a checkpoint.

    Raises:
        TypeError: `when` is not an `Every`.
        ValueError: `depth` is not a positive integer.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, Every, TrainStep
        >>> from camshaft.handlers import EventBus, GradientStats
        >>> model, bus = torch.nn.Sequential(torch.nn.Linear(2, 1)), EventBus()
        >>> bus.subscribe("gradient_stats", lambda message: print(list(message.values)))
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> state = engine.attach(GradientStats(Every(steps=1)), bus).run([(torch.ones(4, 2), torch.ones(4, 1))])
        ['grad_norm/0', 'update_ratio/0']
    """

    needs = "model"
    claims = ("report the layers' gradients",)
    shared_state = True
    reported_metrics = ()

    def __init__(self, when: Every = Every(steps=100), *, depth: int | None = None, name: str | None = None) -> None:
        super().__init__(name=name)
        check_when(when)
        check_integer("depth", depth, optional=True)
        self.when = when
        self.depth = depth
        #: The steps, by name, whose next update is to be measured.
        self._waiting: set[str] = set()
        #: For the update that is under way, by parameter: its gradient's norm, and its weights beforehand.
        self._norms: dict[Tensor, Tensor | None] = {}
        self._before: dict[Tensor, Tensor] = {}

    @on(Events.STARTED, phase=Phase.PLAN)
    def _start(self, engine: Engine) -> None:
        state = run_of(engine).state
        self._waiting = self._waiting if state.resumed else set()
        state.run_contexts.callback(self._forget, engine)

    @on(Events.GRADIENTS_READY, phase=Phase.GUARD)
    @same_on_all_ranks
    def _measure_gradients(self, engine: Engine) -> None:
        run = run_of(engine)
        window = run.state.window
        if self.when.due_after_update(run.state):
            self._waiting |= run.steps.keys()
        if window.turn in self._waiting and not window.skipped:
            # LBFGS offers gradients many times in an update, and the first are those of the weights beforehand.
            new = [each for each in _trained(run) if each not in self._norms]
            norms = iter(_norms([local_part(each.grad) for each in new if each.grad is not None]))
            self._norms |= {each: None if each.grad is None else next(norms) for each in new}

    @on(Events.GRADIENTS_READY, phase=Phase.FINISH)
    @same_on_all_ranks
    def _copy_weights(self, engine: Engine) -> None:
        run = run_of(engine)
        if self._norms and not run.state.window.skipped:
            parts = {
                each: _own_part(each) for each in _trained(run) if each in self._norms and each not in self._before
            }
            fits = sum(part.nbytes for part in parts.values()) <= _MOST_BYTES_ON_DEVICE
            self._before |= {each: part.clone() if fits else part.to("cpu", copy=True) for each, part in parts.items()}

    # First, before a listener changes the weights again.
    @on(Events.OPTIMIZER_STEPPED, phase=Phase.PLACE)
    def _report(self, engine: Engine) -> None:
        run = run_of(engine)
        if self._before:
            self._waiting.discard(run.state.window.turn)
            layers, squares = self._sums_of_squares(run)
            gradients, updates, weights = squares.sqrt().tolist()
            values = {f"grad_norm/{layer}": norm for layer, norm in zip(layers, gradients, strict=True)}
            for layer, update, weight in zip(layers, updates, weights, strict=True):
                if weight:  # weights that start as zeros have no ratio yet
                    values[f"update_ratio/{layer}"] = update / weight
            run.publish("gradient_stats", values)
        self._forget(engine)

    @on(Events.STEP_SKIPPED, phase=Phase.PLACE)
    def _forget(self, engine: Engine) -> None:
        self._norms, self._before = {}, {}

    def _sums_of_squares(self, run: Run) -> tuple[list[str], Tensor]:
        """The layers' names, and a row each for the gradients, the updates and the weights."""
        state, layers, cells, norms, factors = run.state, dict[str, int](), [], [], []
        is_sharded = any(isinstance(each, DTensor) for each in self._before)
        for name, parameter in named_parameters(state.model, state.loss_fn).items():
            if (before := self._before.pop(parameter, None)) is None:
                continue
            column, after = layers.setdefault(self._layer_of(name), len(layers)), _own_part(parameter)
            before = before.to(after.device)
            measured = {_GRADIENT: self._norms[parameter], _WEIGHT: _norms([before])[0]}
            measured[_UPDATE] = _norms([before.to(_wide(before.dtype)).sub_(after)])[0]
            for row, norm in measured.items():
                if norm is not None:
                    cells.append((row, column))
                    norms.append(norm.to(state.device))
                    factors.append(_parts(parameter))
        squares = torch.zeros(3, len(layers), dtype=torch.float64, device="cpu")
        own = torch.stack(norms).cpu().double().square() * torch.tensor(factors, device="cpu")
        squares.index_put_(tuple(torch.tensor(cells, device="cpu").T), own, accumulate=True)
        if is_sharded and state.layout.world_size > 1:
            # Each of a weight's n parts is on as many ranks as any other, so n times their mean is their sum.
            squares = squares.to(state.layout.device_type)  # too long for the host, which gathers every rank's row
            average_over_ranks([squares])
        return list(layers), squares

    def _layer_of(self, parameter: str) -> str:
        """A parameter of the model itself is a layer of its own."""
        parts = parameter.replace("<loss>", "loss function").split(".")
        return ".".join((parts[:-1] or parts)[: self.depth])

    def state_dict(self) -> dict[str, Any]:
        return {"waiting": sorted(self._waiting)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._waiting = set(state["waiting"])


def _trained(run: Run) -> list[Tensor]:
    groups = (group for optimizer in run.state.window.optimizers for group in optimizer.param_groups)
    return list(dict.fromkeys(each for group in groups for each in group["params"] if each.requires_grad))


def _own_part(parameter: Tensor) -> Tensor:
    return local_part(parameter.detach())


def _parts(parameter: Tensor) -> int:
    """Into how many different parts the ranks have cut a weight."""
    if not isinstance(parameter, DTensor):
        return 1
    cuts = [axis for axis, place in enumerate(parameter.placements) if not place.is_replicate()]
    return math.prod(map(parameter.device_mesh.size, cuts))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _norms(tensors: list[Tensor]) -> list[Tensor]:
    dense = (each.coalesce().values() if each.is_sparse else each for each in tensors)
    return [torch.linalg.vector_norm(each.detach(), dtype=_wide(each.dtype)) for each in dense]
