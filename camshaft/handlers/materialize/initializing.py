"""Running a model's own initialisation, and then the user's."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from camshaft.kit import Run, derive_seed, gather_json, preserved_randomness, seed_all

from .allocating import named_modules, own_tensors, recurrent_layers_relinked
from .stand_ins import StandIns

Init = Callable[[nn.Module], Any]
_NAMES_SHOWN = 8


def initialize(run: Run, wanted: Collection[Tensor], init: Init | None, seed: int) -> None:
    """Give the wanted tensors what building the model, and then `model.apply(init)`, would. Collective."""
    modules, wanted = named_modules(run), set(wanted)
    tensors = {module: dict(own_tensors(module)) for module in modules.values()}
    lacking = {m for m in tensors if any(each in wanted for each in tensors[m].values()) or _meta_attributes(m)}
    if not lacking:
        return
    names = {module: name for name, module in modules.items()}
    schemes = {m: own for root in run.modules for m, own in _own_schemes(root, None, {}) if m in names}
    order = [module for module in schemes if not lacking.isdisjoint(module.modules())]
    owners = {tensor: module for module in reversed(tensors) for tensor in tensors[module].values()}
    stand_ins = StandIns(modules, wanted, run.state.device)

    def call(function: Init, module: nn.Module, stage: int, spared: Collection[Tensor] = ()) -> None:
        # Each module has its own seed, so that its values do not depend on which other modules were loaded.
        seed_all(derive_seed(seed, names[module], stage))
        try:
            stand_ins.call(function, module, spared)
        except Exception as error:
            error.add_note(f"Materialize was initialising {names[module] or 'the top module'}.")
            raise

    with preserved_randomness(run.state.device), recurrent_layers_relinked(tensors), stand_ins.in_place():
        for module in order:
            borrowed = [tensor for tensor in tensors[module].values() if owners[tensor] is not module]
            for stage, scheme in enumerate(schemes[module], 1):
                call(scheme, module, stage, borrowed)  # only its first owner initialises a tied weight
        for module in order:
            if init is not None:
                call(init, module, 0)

    own = {m: [n for n, t in tensors[m].items() if t in stand_ins.unset] + _meta_attributes(m) for m in tensors}
    if unset := [f"{names[module]}.{name}".lstrip(".") for module in own for name in own[module]]:
        raise ValueError(
            f"Nothing has given a value to {listed(unset)}. Set it in reset_parameters() of its module, or pass "
            "Materialize(init=...) a function that sets it. A tensor that is built with device='cpu' keeps its value."
        )
    if len(set(gather_json(run.state.layout, stand_ins.checksum))) > 1:
        raise ValueError(
            "The ranks have initialised different weights. Draw from the global generators, which Materialize "
            "seeds, and do not let init depend on the rank."
        )


def listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _meta_attributes(module: nn.Module) -> list[str]:
    """Tensors that are neither parameters nor buffers. The old weight and spectral norms compute theirs each pass."""
    names = [name for name, value in vars(module).items() if isinstance(value, Tensor) and value.is_meta]
    return [name for name in names if not {f"{name}_g", f"{name}_orig"} & module._parameters.keys()]


def _own_schemes(
    module: nn.Module, inherited: Init | None, adapters: Mapping[str, Any]
) -> Iterator[tuple[nn.Module, list[Init]]]:
    """Each module, children first, with the functions that would initialise it as the model is built."""
    inherited = _method(module, "_init_weights", arguments=1) or inherited  # Hugging Face's convention
    adapters = vars(module).get("peft_config", adapters)
    added = getattr(type(module), "adapter_layer_names", ()) if _method(module, "get_base_layer") else ()
    for name, child in module.named_children():
        if name not in added:
            yield from _own_schemes(child, inherited, adapters)
        else:  # a layer's usual initialisation would make an adapter change the model from the start
            for adapter, part in child.named_children():
                is_known = _is_plain_lora(module, adapters.get(adapter))
                yield from _own_schemes(part, None, {}) if is_known else ((each, []) for each in part.modules())
            yield child, []
    resets = filter(None, (_method(module, name) for name in ("reset_parameters", "_reset_parameters")))
    schemes: list[Init] = [partial(_without_module, reset) for reset in resets]
    for adapter, config in adapters.items() if added else ():
        if _is_plain_lora(module, config):
            schemes.append(partial(_without_module, partial(_reset_lora, module, adapter, config)))
    yield module, schemes + ([inherited] if inherited and not added else [])


def _method(module: nn.Module, name: str, arguments: int = 0) -> Any:
    """Look only at the module's own class, since a wrapper may forward the methods of what it wraps."""
    if not callable(getattr(type(module), name, None)):
        return None
    try:
        inspect.signature(getattr(module, name)).bind(*[module] * arguments)
    except TypeError:
        return None
    return getattr(module, name)


def _without_module(function: Callable[[], Any], module: nn.Module) -> None:
    function()


def _is_plain_lora(layer: nn.Module, config: Any) -> bool:
    """The other ways to start an adapter are computed from the base model's weights."""
    way = getattr(config, "init_lora_weights", None)
    return hasattr(type(layer), "reset_lora_parameters") and way in (True, False, "gaussian")


def _reset_lora(layer: Any, adapter: str, config: Any) -> None:
    layer.reset_lora_parameters(adapter, config.init_lora_weights)
