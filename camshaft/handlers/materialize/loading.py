"""Reading each rank's share of the weights, one tensor at a time."""

from collections.abc import Collection

from torch import Tensor, nn

from camshaft import CheckpointError
from camshaft.kit import Run, notify, warn
from camshaft.storage.keys import under_own_keys
from camshaft.storage.left_out import differing, left_out_of
from camshaft.storage.modules import is_weight, load_weights, plain_key, weights_of
from camshaft.storage.places import Location
from camshaft.storage.reading import Stored
from camshaft.storage.sources import open_weights

from .initializing import listed


def load(run: Run, part: str, path: Location, wanted: Collection[Tensor], settled: tuple[str, ...]) -> set[Tensor]:
    """Fill those of the wanted tensors of a part of the model that `path` has, and return them. Collective.

    A module's extra state is loaded too, unless its key in the whole model begins with one of `settled`.
    """
    model = run.state.model.get_submodule(part)
    own = weights_of(model)
    tensors = {key: value for key, value in own.items() if isinstance(value, Tensor) and value in wanted}
    if not tensors:
        return set()
    stored = under_own_keys(model, open_weights(path, streaming=True, layout=run.state.layout).stored)
    found = {key: tensor for key, tensor in tensors.items() if key in stored}
    if not found:
        raise CheckpointError(
            f"{path} has none of the model's weights. The model's keys are like {next(iter(tensors))}, and the file's "
            f"like {next(iter(stored), 'nothing')}. To load one part of the model, pass weights={{'its name': path}}."
        )
    if other := [key for key, tensor in found.items() if getattr(stored[key], "shape", None) != tensor.shape]:
        raise CheckpointError(f"{path} has other shapes for {listed(other)}. Build the model as it was when saved.")
    if other := differing(found, left_out_of(stored)):
        raise CheckpointError(
            f"{path} leaves out frozen weights, such as {other[0]}. Give Materialize the base model's weights, "
            "and call load_model for the trained ones in a listener of STARTED, unless state.resumed."
        )
    loaded: set[Tensor] = set()
    for key, tensor in found.items():
        if tensor not in loaded and isinstance(stored[key], Stored):
            stored[key].copy_into(tensor)
            loaded.add(tensor)
    quantized_or_sparse = [key for key in found if not isinstance(stored[key], Stored)]
    extra = [key for key in stored if key in own and not is_weight(key, own[key])]
    extra = [key for key in extra if not plain_key(f"{part}.{key}".lstrip(".")).startswith(settled)]
    if rest := {key: stored[key] for key in (*quantized_or_sparse, *extra)}:
        unfit = load_weights(model, rest, strict=False, source=str(path)).mismatched
        loaded.update(found[key] for key in rest if key in found and key not in unfit)
    if run.state.layout.rank == 0:
        missing = {key: tensor for key, tensor in tensors.items() if tensor not in loaded}
        _tell(path, missing, [key for key in stored if key not in own])
    return loaded


def _tell(path: Location, missing: dict[str, Tensor], unused: list[str]) -> None:
    """A new head or adapter is normal. Warn if keys differ on both sides, or a frozen weight stays random."""
    parts = [f"It lacks {listed(list(missing))}, which will start afresh."] if missing else []
    parts += [f"The model has no {listed(unused)}."] if unused else []
    is_frozen = any(isinstance(each, nn.Parameter) and not each.requires_grad for each in missing.values())
    if parts:
        (warn if len(parts) > 1 or is_frozen else notify)(f"{path} does not match the model fully. {' '.join(parts)}")
