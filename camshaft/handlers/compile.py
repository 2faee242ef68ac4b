"""torch.compile."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.weak import WeakIdKeyDictionary

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import map_tensors, run_of


class Compile(Handler):
    """Compile the model with `torch.compile`, in place and after any sharding.

    The keys of the model's `state_dict` stay the same. Calls of the model itself are compiled, and calls of its other
    methods, such as `generate`, are not.

    Some options turn CUDA graphs on, such as `mode="reduce-overhead"` and `mode="max-autotune"`. Each call of a graph
    overwrites what the last call made. So the handler copies the model's outputs, and any gradients that must outlast
    another call, as with `Accumulate`. It does not copy a tensor that the model keeps in an attribute, or returns
    inside an object that is neither a container nor a dataclass. This has not run on a GPU.

    Args:
        name: The handler's label in messages and params.
        **options: Arguments for `torch.compile`, such as `mode`, `backend` or `dynamic`. torch checks them at once, so
            a bad option fails here and not at the first step.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import Compile
        >>> model = torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> state = engine.attach(Compile(backend="eager")).run([(torch.ones(2, 4), torch.ones(2, 1))])
        >>> list(model.state_dict())
        ['weight', 'bias']
    """

    needs = "model"
    claims = ("compile the model",)
    reported_metrics = ()

    def __init__(self, *, name: str | None = None, **options: Any) -> None:
        super().__init__(name=name)
        nn.Identity().compile(**options)  # a bad option fails here, and not at the first step
        self.options = options
        self._compiled: nn.Module | None = None

    def settings(self) -> dict[str, Any]:
        return {"backend": "inductor", **self.options}

    @on(Events.STARTED, phase=Phase.COMPILE)
    def _compile(self, engine: Engine) -> None:
        model = run_of(engine).state.model
        if self._compiled is not model:
            self._compiled = model
            guard = _GraphMemory(model) if _uses_cuda_graphs(self.options) else None
            # adopt() puts several models in a container, which is never called.
            for module in model.children() if type(model) in (nn.ModuleDict, nn.ModuleList) else [model]:
                _compile(module, self.options)
                if guard is not None:
                    module._compiled_call_impl = partial(guard.call, module._compiled_call_impl)


def _uses_cuda_graphs(options: dict[str, Any]) -> bool:
    return (
        options.get("mode") in ("reduce-overhead", "max-autotune")
        or options.get("backend") == "cudagraphs"
        or bool((options.get("options") or {}).get("triton.cudagraphs"))
    )


class _GraphMemory:
    """A call of a CUDA graph overwrites what the last one made: its outputs, and gradients that became `.grad`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._copies: Any = WeakIdKeyDictionary()

    def call(self, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        for parameter in self._model.parameters():
            if type(parameter.grad) is Tensor and parameter.grad not in self._copies:  # FSDP makes its shards itself
                parameter.grad = parameter.grad.clone()
                self._copies[parameter.grad] = True
        return map_tensors(compiled(*args, **kwargs), Tensor.clone)


def _compile(model: nn.Module, options: dict[str, Any]) -> None:
    """Dynamo never starts in torch's own code, so `compile()` alone would leave a Sequential as it is."""
    if _is_torchs(model):
        model._compiled_call_impl = _through_our_frame(model._call_impl, options)
    else:
        model.compile(**options)
    for module in model.modules():
        if isinstance(module, FSDPModule) and _is_torchs(module):  # it must start anew after FSDP's hooks
            module.forward = _through_our_frame(module.forward, options)


def _is_torchs(module: nn.Module) -> bool:
    return type(module).forward.__module__.startswith("torch.nn.")


def _through_our_frame(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    return torch.compile(lambda *args, **kwargs: function(*args, **kwargs), **options)
