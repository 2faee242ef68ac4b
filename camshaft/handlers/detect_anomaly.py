"""Finding the operation that makes a NaN."""

import torch

from camshaft.core.engine import Engine
from camshaft.core.events import Events, Phase
from camshaft.core.handler import Handler, on


class DetectAnomaly(Handler):
    """Raise where a backward pass first gives NaN, with the traceback of the forward operation.

    It is slow, so attach it only to look for a fault.
    """

    @on(Events.STARTED, phase=Phase.PLAN)
    def enable(self, engine: Engine) -> None:
        engine.state.run_contexts.enter_context(torch.autograd.set_detect_anomaly(True))
