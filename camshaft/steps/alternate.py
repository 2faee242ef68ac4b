"""Several steps that take turns, as a GAN's do."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from camshaft.common.optimizers import parameters_of
from camshaft.common.options import check_choice, check_integer
from camshaft.core.passes import Forward, Passes, Scored
from camshaft.core.step import Step
from camshaft.losses.loss import LossFunction


class Alternate(Step):
    """Several steps that take turns at making updates, as a GAN's critic and generator do.

    Every update has its own batches. In a step's turn, only its optimizers move. Its forward function may call
    the other steps' models, whose weights are frozen meanwhile. Steps may also share a model or an optimizer.

    Each step's values are reported under its name, as `train/<name>/loss`, `train/<name>/lr` and so on. `state.step`
    counts the updates of all steps, `state.window.turn` names the current step, and `state.model` is an
    `nn.ModuleDict` of all models.

    Args:
        steps: The steps by name, in the order of their turns. A name may hold no "." or "/", and may not be an
            attribute of `nn.ModuleDict`.
        turns: By name, how many updates in a row a step gets. The default is one. A skipped update uses up its turn.

    Raises:
        TypeError: `steps` is not a dict of steps, or `turns` is not a dict.
        ValueError: A name is not allowed or not known, a number of turns is below 1, or a step is an `Alternate`.

    Examples:
        >>> import torch
        >>> from camshaft import Alternate, Engine, TrainStep
        >>> def step(model):
        ...     return TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss())
        >>> steps = {"first": step(torch.nn.Linear(2, 1)), "second": step(torch.nn.Linear(2, 1))}
        >>> state = Engine(Alternate(steps, turns={"first": 2})).run([(torch.ones(4, 2), torch.ones(4, 1))] * 3)
        >>> sorted(state.metrics)
        ['train/first/loss', 'train/first/lr', 'train/second/loss', 'train/second/lr']
    """

    def __init__(self, steps: Mapping[str, Step], turns: Mapping[str, int] | None = None) -> None:
        _check_steps(steps)
        if not isinstance(turns, Mapping | None):
            raise TypeError(f"turns must be a dict by name, such as {{{next(iter(steps))!r}: 2}}, not {turns!r}.")
        for name, count in (turns or {}).items():
            check_choice("Each name in turns", name, steps)
            check_integer(f"turns[{name!r}]", count)
        self.steps = dict(steps)
        self.turns = {name: (turns or {}).get(name, 1) for name in steps}
        self.model = nn.ModuleDict({name: step.model for name, step in steps.items()})
        self.optimizers = list(dict.fromkeys(optimizer for step in steps.values() for optimizer in step.optimizers))
        # This loss is never called. It lets handlers move, synchronise and save the steps' losses that are modules.
        losses = {name: step.loss_fn for name, step in steps.items() if isinstance(step.loss_fn, nn.Module)}
        self.loss_fn = nn.ModuleDict(losses) if losses else None
        self.counts = next((step.counts for step in steps.values() if step.counts is not None), None)

    @property
    def cycle(self) -> list[tuple[str, Step]]:
        """One round of turns, as a `(name, step)` pair for each update."""
        return [(name, step) for name, step in self.steps.items() for _ in range(self.turns[name])]

    def train_batch(self, passes: Passes, batch: Any) -> None:
        with self._taking_its_turn(passes) as (step, own_passes):
            step.train_batch(own_passes, batch)

    def apply_update(self, passes: Passes) -> None:
        with self._taking_its_turn(passes) as (step, own_passes):
            step.apply_update(own_passes)

    @contextmanager
    def _taking_its_turn(self, passes: Passes) -> Iterator[tuple[Step, Passes]]:
        """Freezing the others' weights saves computing their gradients, and keeps those from being synchronised."""
        name = passes.state.window.turn
        own = set(parameters_of(self.steps[name].optimizers))
        idle = [each for each in parameters_of(self.optimizers) if each.requires_grad and each not in own]
        try:
            for parameter in idle:
                parameter.requires_grad = False
            yield self.steps[name], passes.of(name)
        finally:
            for parameter in idle:
                parameter.requires_grad = True

    def evaluate_batch(
        self, passes: Passes, batch: Any, forward: Forward | None, loss_fn: LossFunction | None
    ) -> Iterable[tuple[str, Scored]]:
        """Every step scores the batch under its name. A set's own `forward` is given all the models instead."""
        if forward is not None:
            yield "", passes.score(batch, forward, loss_fn)
            return
        for name, step in self.steps.items():
            for label, scored in step.evaluate_batch(passes.of(name), batch, None, loss_fn):
                yield f"{name}/{label}", scored

    def _stateful(self) -> dict[str, Any]:
        losses = {f"{name}/loss": step.loss_fn for name, step in self.steps.items()}
        holders = self.steps | {name: each for name, each in losses.items() if not isinstance(each, nn.Module)}
        return {name: each for name, each in holders.items() if hasattr(each, "state_dict")}

    def state_dict(self) -> dict[str, Any]:
        return {name: holder.state_dict() for name, holder in self._stateful().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, holder in self._stateful().items():
            holder.load_state_dict(state[name])


def _check_steps(steps: Any) -> None:
    if not isinstance(steps, Mapping) or not steps:
        raise TypeError("Alternate needs a dict of steps by name, such as {'critic': TrainStep(...), ...}.")
    for name, step in steps.items():
        if not isinstance(name, str) or not name or "." in name or "/" in name or hasattr(nn.ModuleDict(), name):
            raise ValueError(
                f"A step cannot be called {name!r}, since its name becomes part of the weights' keys and the metrics' "
                "names. Choose text without '.' or '/' that is no attribute of nn.ModuleDict."
            )
        if not isinstance(step, Step):
            raise TypeError(f"The step {name!r} must be a TrainStep or another Step, not a {type(step).__name__}.")
        if step.cycle != [("", step)]:
            raise ValueError(f"The step {name!r} has turns of its own. Put its steps in this Alternate instead.")
