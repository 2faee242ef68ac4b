"""An exponential moving average of the weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import Attachment, check_flags, check_positive, local_part, named_parameters, notify, run_of


class EMA(Handler):
    """Keep an exponential moving average of the parameters, and validate with the average.

    The average is updated after each applied update, and is kept in float32 at least. Buffers, such as a BatchNorm's
    statistics, are not averaged. A checkpoint holds the average beside the training weights, and `load_model` loads
    the weights that validation saw.

    Outside a validation, and after the run, the model holds the training weights. Use `applied()` to work with the
    average. If you load other weights after the run, `Validate.run` scores those and not the average.

    Args:
        decay: The share of the average that each update keeps. It is at least 0, and below 1.
        warmup: Whether update n uses the decay `min(decay, (1 + n) / (10 + n))`, so that the initial weights fade
            quickly.
        name: The handler's label in messages, params and checkpoints.
        step: Under `Alternate`, the name of the one step whose model is averaged. By default, each step's model is
            averaged after that step's updates.

    Raises:
        ValueError: `decay` is out of range.
        TypeError: `warmup` is not True or False.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import EMA
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> _ = torch.nn.init.zeros_(model.weight)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters(), lr=1), torch.nn.L1Loss()))
        >>> ema = EMA(0.75, warmup=False)
        >>> _ = engine.attach(ema).run([(torch.ones(1, 1), torch.ones(1, 1))])
        >>> model.weight.item()
        1.0
        >>> with ema.applied():
        ...     model.weight.item()
        0.25
    """

    needs = "model"
    shared_state = True
    reported_metrics = ()

    def __init__(
        self, decay: float = 0.999, *, warmup: bool = True, name: str | None = None, step: str | None = None
    ) -> None:
        super().__init__(name=name or (step and f"EMA({step})"))
        check_positive("decay", decay, zero=True)
        check_flags(warmup=warmup)
        if decay >= 1:
            raise ValueError(f"decay must be below 1, not {decay!r}.")
        self.decay = decay
        self.warmup = warmup
        self.step = step
        self.updates = 0
        #: By the name of the step: its updates, and the names of its model's parameters.
        self._updates_of: dict[str, int] = {}
        self._names_of: dict[str, list[str]] = {}
        self._parameters: dict[str, Tensor] = {}
        self._averages: dict[str, Tensor] = {}
        self._versions_at_end: list[int] = []
        self._sharded_units: list[FSDPModule] = []

    def on_attach(self, attachment: Attachment) -> None:
        self._names_of = {turn: [] for turn in attachment.aim(self.step, "average the weights")}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the averaged weights in the model for the length of a `with` block.

        Yields:
            Nothing. When the block ends, the model gets its own weights back from a copy.
        """
        self._drop_gathered_weights()
        pairs = self._pairs()
        originals = [parameter.clone() for parameter, _ in pairs]
        try:
            for parameter, average in pairs:
                parameter.copy_(average)
            yield
        finally:
            self._drop_gathered_weights()
            for (parameter, _), original in zip(pairs, originals, strict=True):
                parameter.copy_(original)

    def _drop_gathered_weights(self) -> None:
        """After a call with no backward pass, a sharded model keeps whole weights, and would use them again."""
        for unit in self._sharded_units:
            unit.reshard()

    def _pairs(self, names: Iterable[str] | None = None) -> list[tuple[Tensor, Tensor]]:
        # Through .data, so that a parameter's version changes only when someone else writes to it.
        return [
            (local_part(self._parameters[name]).data, local_part(self._averages[name]))
            for name in (self._averages if names is None else names)
        ]

    def averaged_weights(self) -> dict[str, Tensor]:
        """Give access to the averages without changing the model.

        Returns:
            The handler's own tensors, and not copies, by parameter name. The dict is empty before the first run.
        """
        return self._averages

    def offered_weights(self) -> dict[str, Tensor]:
        """What validation sees, and what a checkpoint keeps as its `ema` weights."""
        return self.averaged_weights()

    @on(Events.STARTED, phase=Phase.SEED)
    def _allocate(self, engine: Engine) -> None:
        run, self._versions_at_end = run_of(engine), []
        self._sharded_units = [module for module in run.state.model.modules() if isinstance(module, FSDPModule)]
        named = named_parameters(run.state.model)
        for turn in self._names_of:
            own = set(run.steps[turn].model.parameters())
            self._names_of[turn] = [name for name, p in named.items() if p in own and _is_averaged(name, p)]
        self._parameters = {name: named[name] for names in self._names_of.values() for name in names}
        if not self._averages:
            self._averages = {
                name: p.detach().to(torch.promote_types(p.dtype, torch.float32), copy=True)
                for name, p in self._parameters.items()
            }

    @on(Events.STARTED, phase=Phase.PLAN)
    @on(Events.STARTED, phase=Phase.SCALE)  # again, since a plain listener may have loaded weights
    def _begin(self, engine: Engine) -> None:
        if not run_of(engine).state.resumed or not self.updates:
            self.updates, self._updates_of = 0, {}
            for parameter, average in self._pairs():
                average.copy_(parameter)

    @on(Events.OPTIMIZER_STEPPED)
    def _update(self, engine: Engine) -> None:
        turn = run_of(engine).state.window.turn
        if turn not in self._names_of:
            return
        n = self.updates = self.updates + 1
        if turn:
            n = self._updates_of[turn] = self._updates_of.get(turn, 0) + 1
        decay = min(self.decay, (1 + n) / (10 + n)) if self.warmup else self.decay
        pairs = self._pairs(self._names_of[turn])
        torch._foreach_lerp_([average for _, average in pairs], [p.to(a.dtype) for p, a in pairs], 1 - decay)

    @on(Events.RUN_ENDING)
    def _note_versions(self, engine: Engine) -> None:
        self._versions_at_end = self._versions()

    @on(Events.EXCEPTION_RAISED)
    def _note_versions_after_a_failure(self, engine: Engine, error: BaseException) -> None:
        if run_of(engine).is_active and self.updates and not self._versions_at_end:
            self._note_versions(engine)

    @on(Events.VALIDATION_STARTED, phase=Phase.PLACE)
    def _swap_in(self, engine: Engine) -> None:
        has_ended = self._versions_at_end or not run_of(engine).is_active
        if self._averages and has_ended and self._versions() != self._versions_at_end:
            notify("The weights have been replaced since the run, so the new weights are validated, not EMA's average.")
        else:
            run_of(engine).state.validation_contexts.enter_context(self.applied())

    def _versions(self) -> list[int]:
        return [parameter._version for parameter in self._parameters.values()]

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "averages": self._averages, "updates_of": dict(self._updates_of)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates, self._updates_of = state["updates"], dict(state.get("updates_of", {}))
        if not self._averages:
            self._averages = {name: average.clone() for name, average in state["averages"].items()}
        for name, average in self._averages.items():
            local_part(average).copy_(local_part(state["averages"][name]))


def _is_averaged(name: str, parameter: Tensor) -> bool:
    if type(own := local_part(parameter)) not in (Tensor, torch.nn.Parameter):
        try:
            torch._foreach_lerp_([own.detach().clone()], [own.detach()], 0.5)
        except NotImplementedError as error:
            if not parameter.requires_grad:  # a frozen weight is its own average
                return False
            raise ValueError(f"{name} is a {type(own).__name__}, which cannot be averaged. Leave EMA out.") from error
    return parameter.is_floating_point() or parameter.is_complex()
