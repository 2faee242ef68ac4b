"""A module's weights, to and from a checkpoint."""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from camshaft.common.models import plain_key as plain_key
from camshaft.common.models import unwrapped
from camshaft.common.modes import holds_merged_weights as holds_merged_weights
from camshaft.storage.errors import CheckpointError
from camshaft.storage.left_out import LeftOut
from camshaft.storage.reading import Stored, materialize
from camshaft.storage.snapshot import identity
from camshaft.storage.subclasses import Flattened

_NAMES_SHOWN = 8


class LoadReport(NamedTuple):
    """The model's keys that were not in the file, the file's that the model lacks, and other shapes."""

    missing: list[str]
    unexpected: list[str]
    mismatched: list[str]

    def __str__(self) -> str:
        parts = [
            f"{label}: {', '.join(keys[:_NAMES_SHOWN])}"
            + (f" and {more} more" if (more := len(keys) - _NAMES_SHOWN) > 0 else "")
            for label, keys in zip(("missing", "unexpected", "of another shape"), self, strict=True)
            if keys
        ]
        return "; ".join(parts) or "all keys matched"


def weights_of(module: nn.Module) -> dict[str, Any]:
    """The model's state under the keys of the bare module, whatever wraps it."""
    return {plain_key(key): value for key, value in unwrapped(module).state_dict(keep_vars=True).items()}


def is_weight(key: str, value: Any) -> bool:
    """Whether an entry of a state_dict is a tensor to copy into. What `get_extra_state` returned is replaced whole."""
    return isinstance(value, Tensor) and key.rpartition(".")[2] != "_extra_state"


def load_weights(module: nn.Module, stored: Mapping[str, Any], *, strict: bool, source: str) -> LoadReport:
    """Load stored weights into the module. Weights that were left out stay as they are, for the caller to check."""
    module = unwrapped(module)
    own = module.state_dict(keep_vars=True)
    keys = {plain_key(key): key for key in own}
    stored = {plain_key(key): value for key, value in stored.items()}
    sized = {k: own[key] for k, key in keys.items() if is_weight(key, own[key]) and not is_lazy(own[key])}
    other_shapes = [k for k, tensor in sized.items() if k in stored and getattr(stored[k], "shape", ()) != tensor.shape]
    mismatched = [k for k in other_shapes if not _resizes_itself(module, keys[k], sized[k])]
    wrapped = {k: value for k, value in stored.items() if k in keys and isinstance(value, Flattened)}
    mismatched += [k for k, value in wrapped.items() if k not in mismatched and not value.fits(own[keys[k]])]
    if on_meta := [k for k, tensor in sized.items() if k in stored and tensor.is_meta]:
        raise CheckpointError(
            f"The model's {on_meta[0]} is on the meta device, so nothing can be loaded into it. Build the model on "
            "a real device, or attach Materialize(weights=...) to its engine."
        )
    # A bare file has a tied weight under one of its names only.
    present = {identity(tensor) for k, tensor in sized.items() if k in stored}
    missing = [k for k in keys if k not in stored and not (k in sized and identity(sized[k]) in present)]
    report = LoadReport(missing, [key for key in stored if key not in keys], mismatched)
    if strict and any(report):
        raise CheckpointError(f"The model does not match {source} ({report}). {_remedy(keys, stored)}")
    values: Any = OrderedDict()
    values._metadata = getattr(own, "_metadata", None)  # or BatchNorm takes the state for an old version's
    for plain, value in stored.items():
        if plain not in keys or plain in mismatched or isinstance(value, LeftOut):
            continue
        key = keys[plain]
        if plain in wrapped:
            value.copy_into(own[key])
        elif isinstance(value, Stored):
            values[key] = value.like(own[key], copy=plain not in sized)  # a module may keep its extra state
        else:
            values[key] = materialize(value)
    try:
        module.load_state_dict(values, strict=False)
    except RuntimeError as error:
        raise CheckpointError(
            f"{source} cannot be loaded into this model. If the model is quantized, load the weights first and "
            f"quantize afterwards. {error}"
        ) from error
    return report


def _remedy(keys: Collection[str], stored: Collection[str]) -> str:
    names = dict.fromkeys(key.partition(".")[0] for key in stored)
    fitting = [name for name in names if all(f"{name}.{key}" in stored for key in keys)]
    if not fitting:
        return "Build the model as it was when saved."
    calls = " or ".join(f"load_model({{{name!r}: model}}, ...)" for name in fitting)
    return f"It seems to hold several models. To load one of them, call {calls}."


def _resizes_itself(module: nn.Module, key: str, tensor: Tensor) -> bool:
    """As a quantization observer does with its buffers while it loads."""
    owner = dict(module.named_modules()).get(key.rpartition(".")[0])
    if owner is None or isinstance(tensor, nn.Parameter) or type(owner).__module__.startswith("torch.nn."):
        return False
    return type(owner)._load_from_state_dict is not nn.Module._load_from_state_dict
