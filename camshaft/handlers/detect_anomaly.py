"""Finding the operation that makes a NaN."""

import torch

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import run_of


class DetectAnomaly(Handler):
    """Raise where a backward pass first gives NaN, with the traceback of the forward operation.

    It is slow, so attach it only to look for a fault.
    """

    reported_metrics = ()

    @on(Events.STARTED, phase=Phase.PLAN)
    def _enable(self, engine: Engine) -> None:
        run_of(engine).state.run_contexts.enter_context(torch.autograd.set_detect_anomaly(True))
