"""Noting how a model is called in training: its arguments, and the types and sizes of their tensors."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from camshaft.kit import Listener, Run, unwrapped

_IN_OWN_TURN, _WITH_GRADIENTS = 2, 1


@contextmanager
def noting_the_training_call(run: Run, model: nn.Module, note: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    """Pass `note` a description of the step's first call of the model, and of each later one that has more "merit".

    The best is one with gradients in the model's own turn. After that turn, nothing is left on the model.
    """
    undo, state, listening = ExitStack(), run.state, list[Listener]()
    best, noted_in = -1, -1

    @contextmanager
    def apart(listener: Listener) -> Iterator[None]:
        listening.append(listener)
        try:
            yield
        finally:
            listening.pop()

    def look(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal best, noted_in
        if torch.compiler.is_compiling() or listening or not state.window.is_open:
            return
        is_own_turn, window = state.model._modules.get(state.window.turn, model) is model, state.step
        merit = _IN_OWN_TURN * is_own_turn + _WITH_GRADIENTS * torch.is_grad_enabled()
        if merit > best:
            best, noted_in = merit, window
            note({**_describe(unwrapped(model), args, kwargs), "merit": merit})
        if best == _IN_OWN_TURN + _WITH_GRADIENTS or (best == _IN_OWN_TURN and window != noted_in):
            undo.close()

    undo.enter_context(run.around_listeners(apart))
    compiled = model._compiled_call_impl
    if compiled is None:
        undo.callback(model.register_forward_pre_hook(look, with_kwargs=True, prepend=True).remove)
    else:  # a hook would become a part of the compiled graph

        def look_and_call(*args: Any, **kwargs: Any) -> Any:
            look(model, args, kwargs)
            return compiled(*args, **kwargs)

        model._compiled_call_impl = look_and_call
        undo.callback(setattr, model, "_compiled_call_impl", compiled)
    with undo:
        yield


def _describe(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    inputs: dict[str, dict[str, Any]] = {}

    def node(value: Any, name: str) -> dict[str, Any]:
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
            is_half = value.is_floating_point() and value.itemsize < 4
            dtype = "float32" if is_half else str(value.dtype).removeprefix("torch.")
            inputs[name] = {"dtype": dtype, "shape": list(value.shape)}
            return {"tensor": name}
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            # A batch may also carry text or ids. The trial shows whether the model does without them.
            inner = {key: item for key, item in value.items() if isinstance(item, Tensor | Mapping)}
            return {"dict": {key: node(item, f"{name}.{key}" if name else key) for key, item in inner.items()}}
        if type(value) in (tuple, list):
            items = [node(item, f"{name}.{index}" if name else str(index)) for index, item in enumerate(value)]
            return {"items": items, "is_tuple": type(value) is tuple}
        raise TypeError(f"its argument {name or 'input'} is of the type {type(value).__name__}, and no dense tensor")

    def argument(value: Any, name: str) -> dict[str, Any]:
        return {"value": value} if type(value) in (type(None), bool, int, float, str) else node(value, name)

    names = [f"input_{index}" for index in range(len(args))]
    with suppress(TypeError, ValueError):  # a scripted model has no signature
        parameters = inspect.signature(model.forward).parameters.values()
        own = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        names = own[: len(args)] + names[len(own) :]
    try:
        positional = [
            argument(value, "" if len(args) == 1 and not kwargs else name)
            for name, value in zip(names, args, strict=True)
        ]
        keywords = {name: argument(value, name) for name, value in kwargs.items()}
    except TypeError as error:
        return {"problem": str(error)}
    if not inputs:
        return {"problem": "it is called with no tensor"}
    return {"call": {"args": {"items": positional, "is_tuple": True}, "kwargs": {"dict": keywords}}, "inputs": inputs}
