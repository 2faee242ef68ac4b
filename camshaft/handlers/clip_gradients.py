"""Gradient clipping."""

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import Attachment, check_positive, run_of, same_on_all_ranks


class ClipGradients(Handler):
    """Limit the gradients before each update, by their global norm or element by element.

    The norm is that of the whole update, over all accumulated batches and all ranks. It is taken
    before clipping, and reported as `train/grad_norm`.

    Args:
        max_norm: The largest 2-norm of all gradients together. Larger gradients are scaled down to it.
        max_value: The largest size of a single element. Give this or `max_norm`.
        name: The handler's label in messages and params.
        step: Under `Alternate`, the name of the one step to clip. By default, each step is clipped on its own.

    Raises:
        ValueError: Both limits are given, or neither, or the limit is not positive.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import ClipGradients
        >>> model = torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> state = engine.attach(ClipGradients(1.0)).run([(torch.ones(2, 4), torch.full((2, 1), 50.0))])
        >>> bool(state.metrics["train/grad_norm"] > 1)
        True
    """

    needs = "model"
    reported_metrics = ("train/grad_norm",)

    def __init__(
        self,
        max_norm: float | None = None,
        *,
        max_value: float | None = None,
        name: str | None = None,
        step: str | None = None,
    ) -> None:
        super().__init__(name=name or (step and f"ClipGradients({step})"))
        if (max_norm is None) == (max_value is None):
            raise ValueError(
                "ClipGradients needs either max_norm or max_value, and not both, as in ClipGradients(1.0)."
            )
        option, limit = ("max_norm", max_norm) if max_value is None else ("max_value", max_value)
        check_positive(option, limit, infinite=True)
        self.max_norm = max_norm
        self.max_value = max_value
        self.step = step

    def on_attach(self, attachment: Attachment) -> None:
        attachment.aim(self.step, "clip the gradients")

    @on(Events.GRADIENTS_READY, phase=Phase.CLIP)
    @same_on_all_ranks
    def _clip(self, engine: Engine) -> None:
        state = run_of(engine).state
        window = state.window
        if window.skipped or self.step not in (None, window.turn):
            return
        norm = state.metrics[window.prefix + "grad_norm"] = window.gradient_norm(share=self.max_value is None)
        if self.max_norm is not None:
            # On a CPU the norm costs nothing to read. The first update is always scaled, since that may be refused.
            if norm.is_cpu and state.step and norm.item() < 0.99 * self.max_norm - 1e-6:
                return
            # Clamped, since an `if` on the norm would make the host wait for the device.
            window.scale_gradients(norm.add(1e-6).reciprocal_().mul_(self.max_norm).clamp_(max=1.0))
        elif self.max_value is not None:
            for gradient in window.gradients():
                # Taking the norm has summed a sparse gradient's entries for each index.
                (gradient._values() if gradient.is_sparse else gradient).clamp_(-self.max_value, self.max_value)
