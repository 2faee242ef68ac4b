"""torch.compile."""

from typing import Any

from torch import nn

from camshaft.core.engine import Engine
from camshaft.core.events import Events, Phase
from camshaft.core.handler import Handler, on
from camshaft.core.trainee import callable_parts


class Compile(Handler):
    """Compile the model in place, after any sharding, so that its state keys stay the same.

    Options go to `torch.compile`.
    """

    needs = "model"
    claims = ("compile the model",)

    def __init__(self, *, name: str | None = None, **options: Any) -> None:
        super().__init__(name=name)
        nn.Identity().compile(**options)  # a bad option fails here, and not at the first step
        self.options = options
        self._compiled: nn.Module | None = None

    def settings(self) -> dict[str, Any]:
        return {"backend": "inductor", **self.options}

    @on(Events.STARTED, phase=Phase.COMPILE)
    def compile(self, engine: Engine) -> None:
        if self._compiled is not engine.state.model:
            self._compiled = engine.state.model
            for module in callable_parts(engine.state.model):
                module.compile(**self.options)
