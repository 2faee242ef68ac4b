"""Gathering weights in 16 bits, while the model computes as it does under autocast alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from camshaft.kit import Run

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
#: A vector that is longer than this does not belong to a norm layer, and is worth sharding.
_LONGEST_VECTOR = 2**16


def check_dtypes(**dtypes: Any) -> None:
    for option, dtype in dtypes.items():
        if dtype is not None and dtype not in _DTYPES:
            raise ValueError(f"{option} must be torch.float32, torch.bfloat16 or torch.float16, not {dtype!r}.")


def policy_for(run: Run, gather: torch.dtype | None, reduce: torch.dtype | None) -> MixedPrecisionPolicy:
    """Build FSDP's policy. A type that the user has not chosen follows from the run's autocast type."""
    offers = (each.offered_dtype(run.state.device) for each in run.handlers_with("offered_dtype"))
    autocast = next(filter(None, offers), None)
    if gather not in (None, torch.float32, autocast):
        precision = "bf16" if gather == torch.bfloat16 else "fp16"
        raise ValueError(f"gather_dtype={gather} needs autocast to that type. Attach MixedPrecision({precision!r}).")
    if any(weight.dtype == torch.float64 or weight.is_complex() for weight in run.state.model.parameters()):
        autocast = None  # autocast does not cast such weights
    return MixedPrecisionPolicy(
        param_dtype=None if gather == torch.float32 else autocast,
        reduce_dtype=reduce or (None if autocast is None else torch.float32),
        cast_forward_inputs=False,  # they may be targets, times or positions, which autocast would not round
    )


def weights_of_norms(model: nn.Module) -> set[nn.Parameter]:
    """Return the weights of modules with only vectors. Autocast keeps them wide, and BatchNorm refuses 16 bits."""
    found: set[nn.Parameter] = set()
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        if isinstance(module, nn.LayerNorm) or all(each.ndim < 2 and each.numel() <= _LONGEST_VECTOR for each in own):
            found.update(each for each in own if type(each) is nn.Parameter)
    return found


def keep_embeddings_wide(model: nn.Module) -> None:
    """An embedding's output starts the residual sum, which would otherwise be carried in 16 bits throughout."""
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.weight.dtype == torch.float32:
            module.register_forward_hook(_widen, prepend=True)


def _widen(module: nn.Module, inputs: Any, output: Any) -> Any:
    return output.float() if isinstance(output, Tensor) else output


class Dtypes:
    """FSDP learns a unit's gradient types from the weights that are trainable at the model's first pass.

    A unit that is frozen then would later hand 16-bit gradients to float32 weights.
    """

    def __init__(self) -> None:
        self._trainable: dict[nn.Module, list[bool]] = {}

    def follow(self, unit: Any, gathered: Sequence[Tensor]) -> None:
        trainable = [weight.requires_grad for weight in gathered]
        if any(trainable) and trainable != self._trainable.get(unit):
            self._trainable[unit] = trainable
            unit.unshard()  # gathers nothing, but makes FSDP read the types again
