"""Telling whether a run has ended on weights that are not finite."""

from torch import Tensor
from torch.nn.parameter import is_lazy

from camshaft.kit import Run, gather_json, local_part, named_parameters
from camshaft.storage.modules import weights_of
from camshaft.storage.snapshot import is_finite


class DivergenceCheck:
    """It looks at the trained parameters, and for NaN in the saved buffers, such as BatchNorm's statistics."""

    def __init__(self) -> None:
        #: The name of a tensor that was not finite at the run's end.
        self.non_finite: str | None = None
        self._masks: set[str] | None = None

    def start(self, run: Run) -> None:
        self.non_finite = None
        if self._masks is None:  # buffers that hold NaN by design
            self._masks = set(_non_finite(_buffers(run), allow_infinity=True))

    def check(self, run: Run) -> None:
        """Collective, since each rank may hold another part of the weights."""
        state = run.state
        held = {p for optimizer in state.optimizers for group in optimizer.param_groups for p in group["params"]}
        named = named_parameters(state.model, state.loss_fn).items()
        found = _non_finite({name: p for name, p in named if p.requires_grad or p in held}, allow_infinity=False)
        found += [name for name in _non_finite(_buffers(run), allow_infinity=True) if name not in (self._masks or ())]
        self.non_finite = next((name for names in gather_json(state.layout, found[:1]) for name in names), None)


def _buffers(run: Run) -> dict[str, Tensor]:
    weights = weights_of(run.state.model).items()
    return {key: value for key, value in weights if type(value) is Tensor}


def _non_finite(tensors: dict[str, Tensor], *, allow_infinity: bool) -> list[str]:
    parts = {
        name: local_part(each).detach() for name, each in tensors.items() if not is_lazy(each) and not each.is_meta
    }
    # A quantized tensor lacks most operations.
    values = ((name, part if type(part) is Tensor else part.dequantize()) for name, part in parts.items())
    return [name for name, value in values if not is_finite(value, allow_infinity=allow_infinity)]
