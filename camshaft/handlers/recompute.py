"""Activation checkpointing."""

import functools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import Attachment, preserved_randomness, run_of, same_on_all_ranks, tensors_in

Layer = type[nn.Module] | nn.Module
_PLAIN = (int, float, str, type(None), Tensor)
_GENERATORS = frozenset((torch.Generator, random.Random, np.random.Generator, np.random.RandomState))
#: An unsaved buffer with more elements is taken for a table, such as a mask, whose copies would cost memory.
_LARGEST_COPIED = 2**16


class Recompute(Handler):
    """Save memory by keeping only the inputs of some layers, and running those layers again in the backward pass.

    This is also known as activation checkpointing. It works with `GradientSync`, `Shard` and `Compile`, and the model's
    keys stay the same.

    The update is the same bit for bit. The second pass finds the layer's buffers, and its attributes that are numbers,
    strings or tensors, as the first pass found them. Its changes to them are undone, so BatchNorm's statistics move
    only once. It draws the same random numbers, also from a generator that the layer holds or is given.

    These are the limits:

    - Other changes that a layer makes are not rewound: those to a list, a dict or another object, those made in place
      to a tensor that is not a buffer, and those made in place to a `persistent=False` buffer of over 65,536 elements.
      **If the layer's output depends on such a change, its gradients are wrong, and there is no error.**
    - Under `Compile`, only persistent buffers and torch's global generators are rewound.
    - A Hugging Face model's `config.use_cache` is off while a batch is trained on. The update is therefore that of
      `use_cache=False`, whose last bits may differ. A cache that is passed anyway is refused, which rules out prefix
      tuning.
    - A layer must not change its input in place, as one that begins with `ReLU(inplace=True)` does. That is an error.
    - On CUDA, do not recompute an `nn.LSTM`, `nn.GRU` or `nn.RNN` with dropout. cuDNN may draw other masks the second
      time.

    Args:
        layers: The layers to recompute: a module class, one of the model's modules, or a list of either, such as
            `model.blocks[::2]`.
        name: The handler's label in messages and params.

    Raises:
        TypeError: `layers` is empty, or has something other than modules and module classes.
        ValueError: The model has no such layer, or the layer has no `forward`, as an `nn.ModuleList` has none.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import Recompute
        >>> Block = torch.nn.TransformerEncoderLayer
        >>> model = torch.nn.Sequential(Block(4, 2, 8), Block(4, 2, 8))
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> _ = model[0].linear1.register_forward_hook(lambda *_: print("The first block runs."))
        >>> state = engine.attach(Recompute(Block)).run([(torch.ones(3, 4), torch.ones(3, 4))])
        The first block runs.
        The first block runs.
    """

    needs = "model"
    claims = ("recompute activations",)
    reported_metrics = ()

    def __init__(self, layers: Layer | Iterable[Layer], *, name: str | None = None) -> None:
        super().__init__(name=name)
        is_list = isinstance(layers, Iterable) and not isinstance(layers, type | nn.Sequential)
        self.layers: tuple[Any, ...] = tuple(layers) if is_list else (layers,)  # type: ignore[arg-type]
        kinds = [layer if isinstance(layer, type) else type(layer) for layer in self.layers]
        if not kinds or not all(issubclass(kind, nn.Module) for kind in kinds):
            raise TypeError(f"layers must be module classes, such as TransformerBlock, or modules, not {layers!r}.")
        self._modules: list[nn.Module] = []
        self._configs: list[Any] = []
        self._caches_off = ExitStack()
        self._buffers: list[tuple[Tensor, Tensor]] = []

    def on_attach(self, attachment: Attachment) -> None:
        modules = list(attachment.run.state.model.modules())
        for layer in self.layers:
            matches = [module for module in modules if _matches(module, layer)]
            label = layer.__name__ if isinstance(layer, type) else f"such {type(layer).__name__}"
            if not matches:
                present = sorted({type(module).__name__ for module in modules})
                raise ValueError(f"The model has no {label}. It has: {', '.join(present)}.")
            if any(type(module).forward is nn.Module.forward for module in matches):
                raise ValueError(
                    f"A {type(matches[0]).__name__} has no forward and is never called, so it cannot be recomputed. "
                    "Give Recompute the layers inside it."
                )

    @on(Events.STARTED, phase=Phase.DISTRIBUTE)
    def _wrap(self, engine: Engine) -> None:
        model = run_of(engine).state.model
        self._modules = list(dict.fromkeys(self._outermost(model)))
        configs = (vars(module).get("config") for module in model.modules())
        self._configs = list({id(each): each for each in configs if hasattr(each, "use_cache")}.values())
        for module in self._modules:
            if getattr(module, "recomputes_activations", False):
                continue
            # Inside the module's hooks, so that FSDP's run once. A partial, so that a deep copy calls its own layer.
            wrapped = functools.partial(_recomputed, module, module.forward)
            vars(module).update(forward=functools.update_wrapper(wrapped, module.forward), recomputes_activations=True)

    def _outermost(self, module: nn.Module) -> Iterator[nn.Module]:
        if any(_matches(module, layer) for layer in self.layers):
            yield module
        else:
            yield from (found for child in module.children() for found in self._outermost(child))

    @on(Events.ITERATION_STARTED, phase=Phase.FINISH)
    def _turn_caches_off(self, engine: Engine) -> None:
        """A Hugging Face model would add each layer's keys and values to its cache twice."""
        for config in self._configs:
            if config.use_cache:
                self._caches_off.callback(setattr, config, "use_cache", config.use_cache)
                config.use_cache = False

    @on(Events.ITERATION_COMPLETED | Events.RUN_ENDING | Events.EXCEPTION_RAISED, phase=Phase.PLACE)
    def _turn_caches_on(self, engine: Engine, error: BaseException | None = None) -> None:
        self._caches_off.close()

    @on(Events.BACKWARD_STARTED, phase=Phase.FINISH)
    def _remember_buffers(self, engine: Engine) -> None:
        """Copy the buffers, since a compiled layer's second pass cannot be rewound and may change them again."""
        if any(module._compiled_call_impl is not None for module in _called(run_of(engine).state.model)):
            self._buffers = [(each, each.clone()) for layer in self._modules for each in _saved_buffers(layer)]

    @on(Events.BACKWARD_COMPLETED, phase=Phase.PLACE)
    @same_on_all_ranks
    def _put_buffers_back(self, engine: Engine) -> None:
        while self._buffers:
            buffer, before = self._buffers.pop()
            buffer.data.copy_(before)

    @on(Events.EXCEPTION_RAISED)
    def _explain(self, engine: Engine, error: BaseException) -> None:
        if "modified by an inplace operation" in str(error):
            error.add_note(
                "Recompute keeps a layer's inputs for its second pass, so nothing may change them in place. "
                "If the layer begins with an activation that has inplace=True, turn that off."
            )


def _matches(module: nn.Module, layer: Layer) -> bool:
    return isinstance(module, layer) if isinstance(layer, type) else module is layer


def _called(model: nn.Module) -> Iterable[nn.Module]:
    """The model, or the several that a container holds."""
    return model.children() if type(model) in (nn.ModuleDict, nn.ModuleList) else [model]


def _recomputed(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    values, names = (*args, *kwargs.values()), tuple(kwargs)
    if any(hasattr(value, "get_seq_length") for value in values):
        if not layer.training:
            return forward(*args, **kwargs)
        raise ValueError(
            f"A recomputed {type(layer).__name__} was given a cache of keys and values, and would add to it twice. "
            "Call the model with use_cache=False and no cache, or leave Recompute out."
        )

    # All by position, since torch looks only there for the devices whose generators it must rewind.
    def call(*values: Any) -> Any:
        return forward(*values[: len(args)], **dict(zip(names, values[len(args) :], strict=False)))

    if torch.compiler.is_compiling():
        return checkpoint(call, *values, use_reentrant=False)
    rewind = _Rewind(layer, values)
    # torch does not look inside a dataclass or a graph, so each device is shown to it by an empty tensor.
    devices = {tensor.device for tensor in chain(tensors_in(values), islice(layer.parameters(), 1))}
    markers = [torch.empty(0, device=device) for device in devices if device.type != "cpu"]
    return checkpoint(call, *values, *markers, use_reentrant=False, context_fn=lambda: (nullcontext(), rewind))


def _saved_buffers(layer: nn.Module) -> Iterator[Tensor]:
    """Yield the persistent buffers. Another buffer may be a large table, which no pass changes."""
    for module in layer.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield buffer


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    """Return only plain values. Another object might hold the last pass's graph, and so leak memory."""
    return {name: _without_graph(each) for name, each in vars(module).items() if isinstance(each, _PLAIN)}


def _without_graph(value: Any) -> Any:
    return value.detach().requires_grad_() if isinstance(value, Tensor) and not value.is_leaf else value


def _copied(module: nn.Module, buffers: Mapping[str, Any]) -> dict[str, Any]:
    """Return the buffers, with a copy in place of each one that a pass may change in place."""
    unsaved = module._non_persistent_buffers_set
    return {
        name: _without_graph(each if name in unsaved and each.numel() > _LARGEST_COPIED else each.clone())
        for name, each in buffers.items()
        if each is not None
    } | {name: None for name, each in buffers.items() if each is None}


def _become(module: nn.Module, attributes: Mapping[str, Any], buffers: Mapping[str, Any]) -> None:
    vars(module).clear()
    vars(module).update(attributes)
    for name, buffer in buffers.items():
        module._buffers[name] = buffer


def _way_back(generator: Any) -> Callable[[], Any]:
    """A function that puts the generator in the state that it has now."""
    if isinstance(generator, np.random.Generator):
        return functools.partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    return functools.partial(generator.set_state, generator.get_state())


class _Rewind:
    """A context in which a layer finds its attributes, its buffers and the generators as it did before.

    Torch rewinds its global generators itself. It is entered once for each backward pass, so twice under a
    gradient penalty.
    """

    def __init__(self, layer: nn.Module, arguments: Iterable[Any]) -> None:
        self._before = [(each, _plain_attributes(each), _copied(each, each._buffers)) for each in layer.modules()]
        held = chain(arguments, *(vars(module).values() for module, _, _ in self._before))
        self._generators = {each: _way_back(each) for each in held if type(each) in _GENERATORS}
        self._python, self._numpy = random.getstate(), np.random.get_state(legacy=False)
        self._undo = ExitStack()

    def __enter__(self) -> None:
        self._undo.enter_context(preserved_randomness())
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        for generator, go_back in self._generators.items():
            self._undo.callback(_way_back(generator))
            go_back()
        for module, attributes, buffers in self._before:
            self._undo.callback(_become, module, dict(vars(module)), dict(module._buffers.items()))
            _become(module, vars(module) | attributes, _copied(module, buffers))

    def __exit__(self, *error: object) -> None:
        self._undo.close()
