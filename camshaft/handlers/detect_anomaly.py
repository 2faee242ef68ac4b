"""Finding the operation that makes a NaN."""

import torch

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import run_of


class DetectAnomaly(Handler):
    """Raise where a backward pass first gives NaN, and show the traceback of the forward operation.

    The handler turns on torch's anomaly detection during the run, which slows every step. Try `GuardNonFinite` first,
    and attach this if the guard's replay does not reproduce the failure. Under fp16 it also raises for a harmless
    overflow, which `MixedPrecision` would have skipped.

    Args:
        name: The handler's label in messages and params.

    Raises:
        RuntimeError: During the run, a function of the backward pass returned NaN. torch prints the forward
            operation's traceback as a warning.

    Examples:
        >>> import warnings
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import DetectAnomaly
        >>> model = torch.nn.Linear(4, 1)
        >>> step = TrainStep(model, torch.optim.SGD(model.parameters()), lambda y, _: (y - y).sqrt().mul(0).mean())
        >>> with warnings.catch_warnings(action="ignore"):
        ...     Engine(step).attach(DetectAnomaly()).run([(torch.ones(2, 4), torch.ones(2, 1))])
        Traceback (most recent call last):
        RuntimeError: Function 'SqrtBackward0' returned nan values in its 0th output...
    """

    reported_metrics = ()

    @on(Events.STARTED, phase=Phase.PLAN)
    def _enable(self, engine: Engine) -> None:
        run_of(engine).state.run_contexts.enter_context(torch.autograd.set_detect_anomaly(True))
