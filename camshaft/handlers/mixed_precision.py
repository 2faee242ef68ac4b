"""Autocast, and loss scaling for fp16."""

from dataclasses import asdict, dataclass
from typing import Any

import torch

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import (
    check_choice,
    check_integer,
    check_positive,
    has_bf16,
    needs_closure,
    notify,
    run_of,
    same_on_all_ranks,
)

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class _Scale:
    """One step's fp16 loss scale. torch's GradScaler is not used, since it hides whether a step was skipped."""

    scale: float
    clean_steps: int = 0


class MixedPrecision(Handler):
    """Run the forward pass and the loss under autocast, in validation too.

    With fp16, the loss is multiplied by a scale before the backward pass, so that small gradients do not vanish. If the
    gradients overflow, the update is skipped, the scale is halved, and the overflow is kept out of BatchNorm's
    statistics. To look for an overflow, the handler waits for the device once per step. The scale is reported as
    `train/loss_scale`. Under `Alternate`, each step has its own scale.

    Args:
        precision: "bf16", "fp16" or "auto". "auto" is bf16 on a GPU that has it, fp16 on other GPUs, and full precision
            on a CPU.
        init_scale: The fp16 loss scale at the start.
        min_scale: The smallest fp16 loss scale with which the run goes on.
        growth_interval: After this many updates in a row with no overflow, the scale is doubled.
        name: The handler's label in messages and params, and the key of its state in a checkpoint.

    Raises:
        ValueError: An option is out of range. At the start of an fp16 run, also if a trained weight is float16, or an
            optimizer needs a closure, as LBFGS does.
        FloatingPointError: During the run, the scale fell below `min_scale`.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import MixedPrecision
        >>> model = torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> state = engine.attach(MixedPrecision("fp16")).run([(torch.ones(2, 4), torch.ones(2, 1))])
        >>> state.metrics["train/loss_scale"], model.weight.dtype
        (128.0, torch.float32)
    """

    needs = "step"
    claims = ("choose the precision",)
    shared_state = True
    rolls_back = True  # a spike drives the scale far too low for the weights from before it
    reported_metrics = ("train/loss_scale",)

    def __init__(
        self,
        precision: str = "auto",
        init_scale: float = 128,
        min_scale: float = 1e-4,
        growth_interval: int = 2000,
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        check_choice("precision", precision, ("bf16", "fp16", "auto"))
        check_positive("init_scale", init_scale)
        check_positive("min_scale", min_scale)
        check_integer("growth_interval", growth_interval)
        if init_scale < min_scale:
            raise ValueError(f"init_scale ({init_scale}) must not be below min_scale ({min_scale}).")
        self.precision = precision
        self.init_scale = init_scale
        self.min_scale = min_scale
        self.growth_interval = growth_interval
        self._scales = {"": _Scale(float(init_scale))}
        self._statistics: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._dtype: torch.dtype | None = None

    @property
    def scale(self) -> float:
        """The fp16 loss scale of an engine with one step."""
        return self._scales[""].scale

    @scale.setter
    def scale(self, scale: float) -> None:
        self._scales[""].scale = scale

    def _scale_of(self, turn: str) -> _Scale:
        return self._scales.get(turn) or self._scales.setdefault(turn, _Scale(float(self.init_scale)))

    def offered_dtype(self, device: torch.device) -> torch.dtype | None:
        """The type that the passes run in on this device, or None for full precision."""
        if self.precision == "auto" and device.type != "cpu":
            return torch.bfloat16 if has_bf16(device) else torch.float16
        return _DTYPES.get(self.precision)

    @on(Events.STARTED, phase=Phase.COMPILE)
    def _choose(self, engine: Engine) -> None:
        state = run_of(engine).state
        self._dtype = self.offered_dtype(state.device)
        if self._dtype is None and state.layout.rank == 0:
            notify("MixedPrecision('auto') keeps full precision on a CPU.")
        trained = (parameter for parameter in state.model.parameters() if parameter.requires_grad)
        if self._dtype == torch.float16 and any(parameter.dtype == torch.float16 for parameter in trained):
            raise ValueError("With fp16 loss scaling the trained weights must be float32. Call model.float().")
        if self._dtype == torch.float16 and any(map(needs_closure, state.optimizers)):
            raise ValueError(
                "fp16 does not work with an optimizer that needs a closure, since the closure would return the "
                "scaled loss. Use bf16, or leave MixedPrecision out."
            )

    @on(Events.FORWARD_STARTED | Events.VALIDATION_FORWARD_STARTED, phase=Phase.PLAN)
    def _autocast(self, engine: Engine) -> None:
        if self._dtype is not None:
            # The cache would hand casts made under no_grad to a later pass, which then gets no gradients.
            state = run_of(engine).state
            state.forward_contexts.enter_context(torch.autocast(state.device.type, self._dtype, cache_enabled=False))

    @on(Events.STEP_STARTED, phase=Phase.UNSCALE)
    def _remember_statistics(self, engine: Engine) -> None:
        if self._dtype == torch.float16:
            modules = run_of(engine).state.model.modules()
            norms = (m for m in modules if m.training and getattr(m, "track_running_stats", False))
            self._statistics = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers(recurse=False)]

    @on(Events.BACKWARD_STARTED, phase=Phase.SCALE)
    def _scale_objective(self, engine: Engine) -> None:
        state = run_of(engine).state
        if self._dtype == torch.float16 and (objective := state.objective) is not None:
            scale = self._scale_of(state.window.turn).scale
            state.objective = objective.to(torch.promote_types(objective.dtype, torch.float32)) * scale

    @on(Events.GRADIENTS_READY, phase=Phase.UNSCALE)
    @same_on_all_ranks
    def _unscale(self, engine: Engine) -> None:
        state = run_of(engine).state
        window = state.window
        if self._dtype != torch.float16 or window.skipped:
            return
        own = self._scale_of(window.turn)
        state.metrics[window.prefix + "loss_scale"] = own.scale
        window.scale_gradients(1 / own.scale)
        if window.gradient_norm().isfinite():
            return
        window.skip("the fp16 gradients overflowed")
        for buffer, before in self._statistics:  # an overflow in the forward pass would stay in them for good
            buffer.copy_(torch.where(buffer.isfinite(), buffer, before))
        own.scale, own.clean_steps = own.scale / 2, 0
        if own.scale < self.min_scale:
            raise FloatingPointError(
                f"The loss scale fell below min_scale ({self.min_scale}) at step {state.next_step}. No scale "
                f"gave finite gradients, so {window.prefix}loss itself is probably not finite. Check the data, lower "
                "the learning rate, or use bf16."
            )

    # Here and not in `_unscale`, which runs twice for a step that repeats its window.
    @on(Events.OPTIMIZER_STEPPED, phase=Phase.UNSCALE)
    def _grow(self, engine: Engine) -> None:
        if self._dtype == torch.float16:
            own = self._scale_of(run_of(engine).state.window.turn)
            own.clean_steps += 1
            if own.clean_steps >= self.growth_interval:
                own.scale, own.clean_steps = own.scale * 2, 0

    def state_dict(self) -> dict[str, Any]:
        named = {turn: asdict(each) for turn, each in self._scales.items() if turn}
        return asdict(self._scales[""]) | ({"turns": named} if named else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = {"": state, **state.get("turns", {})}
        self._scales = {turn: _Scale(each["scale"], each["clean_steps"]) for turn, each in saved.items()}
