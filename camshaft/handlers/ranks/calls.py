"""Calling a sharded model, or any method of it, from anywhere."""

import functools
import inspect
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from camshaft import State


class Calls:
    """FSDP gathers the root's weights only for `model(...)`. This class gathers them for the other methods too.

    A method gathers when it first calls a layer with weights, so one that only counts them can run on one rank.
    Those named in `methods` gather at once. Weights that are gathered as `dtype` are used under autocast.
    """

    def __init__(
        self,
        root: Any,
        state: State,
        dtype: torch.dtype | None,
        methods: Collection[str],
        on_gather: Callable[[nn.Module], None],
    ) -> None:
        self._root, self._state, self._dtype, self._on_gather = root, state, dtype, on_gather
        #: For each call that is under way, what to undo at its end.
        self._open: list[ExitStack] = []
        root.register_forward_pre_hook(torch.compiler.disable(self._before_forward))
        root.register_forward_hook(torch.compiler.disable(self._after_forward), always_call=True)
        for name in {*_own_methods(root), *(name for name in methods if hasattr(root, name))}:
            setattr(root, name, self._wrapped(getattr(root, name), name, at_once=name in methods))

    def abandon(self) -> None:
        """End the calls that Ctrl-C has interrupted, since torch runs no hook then."""
        while self._open:
            self._open.pop().close()

    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        self._open.append(ExitStack())
        self._autocast(self._open[-1])

    def _after_forward(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if self._open:
            self._open.pop().close()

    def _autocast(self, stack: ExitStack) -> None:
        device = self._state.device.type
        if self._dtype is not None and not torch.is_autocast_enabled(device):
            stack.enter_context(torch.autocast(device, self._dtype, cache_enabled=False))

    def _wrapped(self, method: Callable[..., Any], name: str, *, at_once: bool) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._open:
                return method(*args, **kwargs)
            return self._as_a_pass(functools.partial(method, *args, **kwargs), name, at_once)

        return call

    def _as_a_pass(self, method: Callable[[], Any], name: str, at_once: bool) -> Any:
        root, fsdp = self._root, self._root._get_fsdp_state()
        triggers, contexts, gathered, result = ExitStack(), ExitStack(), False, None

        def gather(*_: Any) -> None:
            nonlocal gathered
            triggers.close()
            fsdp._pre_forward(root, (), {})
            gathered = True
            self._on_gather(root)
            self._autocast(contexts)

        self._open.append(contexts)
        hook = torch.compiler.disable(gather)
        try:
            if at_once:
                gather()
            for module in () if at_once else filter(_has_weights, root.modules()):
                triggers.enter_context(module.register_forward_pre_hook(hook, prepend=True))
            result = method()
        except RuntimeError as error:
            if not at_once and "DTensor" in str(error):
                error.add_note(f"If {name} uses a weight before it calls a layer, pass Shard(methods=[{name!r}]).")
            raise
        finally:
            triggers.close()
            self.abandon()
            if gathered:
                result = fsdp._post_forward(root, (), result)
                if not self._state.window.is_open:  # no backward pass will free them, and they would go stale
                    root.reshard()
        return result


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _own_methods(model: nn.Module) -> list[str]:
    """Find the public methods that the model's class adds to those of `nn.Module`."""
    kind = type(model)
    names = [
        name for name in dir(kind) if not (name[0] == "_" or hasattr(nn.Module, name) or hasattr(FSDPModule, name))
    ]
    return [name for name in names if inspect.isfunction(inspect.getattr_static(kind, name))]
