"""Gradient clipping."""

from camshaft.core.engine import Engine
from camshaft.core.events import Events, Phase
from camshaft.core.handler import Handler, on
from camshaft.core.options import check_positive


class ClipGradients(Handler):
    """Limit the gradients' global norm, or each element. `train/grad_norm` is the norm before."""

    needs = "model"
    claims = ("clip the gradients",)

    def __init__(
        self, max_norm: float | None = None, *, max_value: float | None = None, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        if (max_norm is None) == (max_value is None):
            raise ValueError("ClipGradients needs either max_norm or max_value.")
        check_positive("max_norm" if max_value is None else "max_value", max_value if max_norm is None else max_norm)
        self.max_norm = max_norm
        self.max_value = max_value

    @on(Events.GRADIENTS_READY, phase=Phase.CLIP)
    def clip(self, engine: Engine) -> None:
        window = engine.state.window
        if window.skipped:
            return
        norm = engine.state.metrics["train/grad_norm"] = window.gradient_norm()
        if self.max_norm is not None:
            # Clamped, since an `if` on the norm would make the host wait for the device.
            window.scale_gradients((self.max_norm / (norm + 1e-6)).clamp_(max=1.0))
        elif self.max_value is not None:
            for gradient in window.gradients():
                gradient.clamp_(-self.max_value, self.max_value)
