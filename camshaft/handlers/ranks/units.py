"""Choosing the parts of a model that are gathered one at a time."""

from collections import Counter
from collections.abc import Mapping

from torch import nn

DEFAULT_MIN_PARAMS = 10_000_000

#: These modules are never called, so they cannot be units: no hook would gather their weights.
_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def shard_units(model: nn.Module, layers: tuple[type[nn.Module], ...] | None, min_params: int) -> list[nn.Module]:
    """Return the units, inner ones first. The model itself, which holds the remaining weights, is left out."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    units: list[nn.Module] = []

    def visit(module: nn.Module) -> int:
        """Returns how many of the module's parameters no unit has taken."""
        children = () if isinstance(module, nn.MultiheadAttention) else module.children()  # it calls no child
        size = sum(visit(child) for child in children) + sum(p.numel() for p in module.parameters(recurse=not children))
        wanted = size >= min_params if layers is None else isinstance(module, layers)
        if module is model or not wanted or isinstance(module, _NEVER_CALLED) or module in units:
            return size
        inside = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
        if any(uses[parameter] > count for parameter, count in inside.items()):
            return size  # a tied weight belongs to a unit that holds all its uses
        units.append(module)
        return 0

    visit(model)
    return units


def check_layers(model: nn.Module, layers: tuple[type[nn.Module], ...] | None) -> None:
    if layers is not None and not all(isinstance(layer, type) for layer in layers):
        raise TypeError(f"layers must be module classes, such as TransformerBlock, not {layers!r}.")
    if layers is not None and not any(isinstance(module, layers) for module in model.modules()):
        present = sorted({type(module).__name__ for module in model.modules()})
        raise ValueError(f"The model has no {' or '.join(c.__name__ for c in layers)}. It has: {', '.join(present)}.")


def roots_of(models: Mapping[str, nn.Module]) -> list[nn.Module]:
    """The steps' models, each once. Each is sharded on its own, since each is called on its own."""
    owners: dict[nn.Parameter, str] = {}
    for name, model in models.items():
        for parameter in model.parameters():
            if models[other := owners.setdefault(parameter, name)] is not model:
                raise ValueError(
                    f"The models of {other!r} and {name!r} share only some of their weights, so they cannot be "
                    "sharded. Put both in one module that both steps take as their model, or use GradientSync."
                )
    return list(dict.fromkeys(models.values()))
