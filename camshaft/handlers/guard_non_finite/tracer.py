"""Watching a replay, to find the first place from which a value that is not finite reaches a gradient."""

import bisect
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from camshaft import Events
from camshaft.kit import Listener, Run, named_parameters, unwrapped

from .origins import Origin, Origins
from .values import kind_of, readable

_IN_A_PASS = (Events.FORWARD_STARTED, Events.FORWARD_COMPLETED, Events.BACKWARD_STARTED, Events.BACKWARD_COMPLETED)
_BACKWARD = (Tensor.backward, torch.autograd.backward)
_IN_PLACE = re.compile(r"__(setitem|i(add|sub|mul|truediv|div|pow|mod))__|.*[^_]_")
#: The number that the next node of the graph will get.
_next_node = torch._C._autograd._get_sequence_nr


class Scope(NamedTuple):
    """A module, a listener, or a part of the step outside both."""

    place: str
    label: str


FORWARD_FUNCTION, LOSS = Scope("forward", "the step's forward function"), Scope("loss", "the loss")


class _Operation(NamedTuple):
    """The graph's nodes from this number on, up to those of the next operation, were made here."""

    first_node: int
    scope: Scope
    #: The origin of the values in the operation's arguments or result that were not finite.
    origin: Origin | None = None


class Tracer:
    """After the replay, `cause` is the origin of the first values that reached the gradient of a weight."""

    def __init__(self, run: Run) -> None:
        self._run, self.origins = run, Origins(self._made_here, self._found)
        self.cause: Origin | None = None
        #: The origin of the first loss that was not finite, for when no weight's gradient shows a cause.
        self.suspect: Origin | None = None
        self._scopes, self._operations = [FORWARD_FUNCTION], list[_Operation]()
        self._parameters = named_parameters(run.state.model, run.state.loss_fn)
        self._modules: dict[nn.Module, str] = {}
        self._crossings = self._calls = self._batches = 0
        self._is_in_backward = False
        #: The origin of the last activation that was not finite, among those of the current module or listener.
        self._in_hand: Origin | None = None
        #: What went wrong in looking at the values. The pass must go on all the same, since other ranks wait for it.
        self.failure: Exception | None = None

    @property
    def clock(self) -> tuple[int, ...]:
        """Ranks that exchange values call the same modules in the same order, and mostly the same operations."""
        return self._batches, self._crossings, self._calls

    def begin_batch(self) -> None:
        self._batches, self._crossings, self._calls = self._batches + 1, 0, 0
        self.enter_stage(FORWARD_FUNCTION)

    def enter_stage(self, scope: Scope) -> None:
        self._scopes[0] = scope

    # Where the pass is

    @contextmanager
    def watching_modules(self) -> Iterator[None]:
        state = self._run.state
        owners = [(unwrapped(state.model), "forward", "the model")]
        owners += [(state.loss_fn, "loss", "the loss")] if isinstance(state.loss_fn, nn.Module) else []
        with ExitStack() as hooks:
            for owner, place, whole in owners:
                for name, module in owner.named_modules():
                    if module not in self._modules:
                        self._modules[module] = name = name.replace("_orig_mod.", "")
                        kind = type(module).__name__.removeprefix("FSDP")
                        label = f"{whole}'s module {name!r} ({kind})" if name else f"{whole} ({kind})"
                        self._hook(module, Scope(place, label), module is owners[0][0], hooks)
            hooks.enter_context(self._run.around_listeners(self._within_listener))
            yield

    def _hook(self, module: nn.Module, scope: Scope, is_model: bool, hooks: ExitStack) -> None:
        def leave(*_: Any) -> None:
            self._cross(None)
            if is_model and self._run.step is None:  # an adopted step fires no event that would say so
                self.enter_stage(LOSS)

        with suppress(RuntimeError):  # a scripted module takes no hooks
            hooks.enter_context(module.register_forward_pre_hook(lambda *_: self._cross(scope), prepend=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))

    def _cross(self, into: Scope | None) -> None:
        if self._is_in_backward:  # activations are being recomputed
            return
        if into is not None:
            self._scopes.append(into)
        elif len(self._scopes) > 1:
            self._scopes.pop()
        self._crossings, self._calls, self._in_hand = self._crossings + 1, 0, None
        self._note_operation()

    @contextmanager
    def _within_listener(self, listener: Listener) -> Iterator[None]:
        """Ranks may have different listeners, so these do not move the clock."""
        if listener.event not in _IN_A_PASS:
            yield
            return
        name = listener.label.rpartition("<locals>.")[2]
        self._scopes.append(Scope("listener", f"the listener {name} on {listener.event.name}"))
        calls, self._in_hand = self._calls, None
        self._note_operation()
        try:
            yield
        finally:
            self._scopes.pop()
            self._calls = calls + (self._calls > calls)
            self._note_operation()

    def _note_operation(self, origin: Origin | None = None) -> None:
        self._operations.append(_Operation(_next_node(), self._scopes[-1], origin))

    def _made_here(self, operation: str, kind: str) -> Origin:
        place, label = self._scopes[-1]
        return Origin(place, f"the result of {operation.strip('_')} in {label}", kind, self.clock)

    def _found(self, tensor: Tensor, kind: str) -> Origin:
        """A sharded weight is another tensor while its module computes, so weights are looked up afresh."""
        memory = _memory_of(tensor)
        for module, prefix in self._modules.items():
            own: dict[str, Any] = {"weight": module._parameters, "buffer": module._buffers, "attribute": vars(module)}
            for role, name, each in ((key, *pair) for key in own for pair in own[key].items()):
                if isinstance(each, Tensor) and _memory_of(each) is memory:
                    path = f"{prefix}.{name}".lstrip(".")
                    return Origin("weight", f"the {role} {path!r}", kind, self.clock, is_given=True)
        if self._in_hand is not None:  # a collective or a custom kernel has copied it where we cannot see
            return self._in_hand
        place, label = self._scopes[-1]
        return Origin(place, f"a tensor that reached {label} from outside torch's operations", kind, self.clock, True)

    # What it computes

    def watch(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function in _BACKWARD:
            with self._watching_backward(_flat([args[0] if args else kwargs["tensors"]])[0]):
                return function(*args, **kwargs)
        first_node, result = _next_node(), function(*args, **kwargs)
        self._look(self._follow, getattr(function, "__name__", "an operation"), args, kwargs, result, first_node)
        return result

    def _look(self, method: Callable[..., None], *args: Any) -> None:
        if self.cause is None and self.failure is None:
            try:
                method(*args)
            except Exception as error:
                self.failure = error

    def _follow(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, first_node: int) -> None:
        results = [] if name == "__get__" else _flat([args[0] if name == "__setitem__" else result])[0]
        if not results:
            return
        self._calls += 1
        tensors, numbers = _flat([*args, *kwargs.values()])
        in_place = bool(_IN_PLACE.fullmatch(name) or kwargs.get("inplace") or kwargs.get("out") is not None)
        for each in results:
            self.origins.follow(name, tensors, numbers, each, in_place)
        in_hand = self.origins.of([each for each in tensors if each.requires_grad])
        self._in_hand = self._in_hand if in_hand is None or in_hand.is_mask else in_hand
        if _next_node() > first_node:
            origin = self.origins.of(results) or self.origins.of(tensors)
            self._operations.append(_Operation(first_node, self._scopes[-1], origin))
            self._note_operation()

    @contextmanager
    def _watching_backward(self, objectives: list[Tensor]) -> Iterator[None]:
        of_objective = self.origins.of(objectives)
        self.suspect, self._crossings, self._calls = self.suspect or of_objective, self._crossings + 1, 0
        arriving: dict[Any, Origin] = {}

        def origin_at(node: Any, gradients: Any) -> Origin | None:
            kind = next(filter(None, map(kind_of, gradients)), None)
            if kind is None or node in arriving:
                return arriving[node] if kind else None
            label = f"a gradient that a hook or a sum gave to {self._operation_of(node).scope.label}"
            return Origin("backward", label, kind, self.clock)

        def before_leaf(node: Any, gradients: Any) -> None:
            is_trained = isinstance(node.variable, nn.Parameter)
            if is_trained and (origin := origin_at(node, gradients)) is not None:
                self.cause = of_objective or origin

        def after(node: Any, made: Any, given: Any) -> None:
            self._calls += 1
            for (target, _), gradient in zip(node.next_functions, made, strict=False):
                if target not in arriving and (kind := kind_of(gradient)):
                    arriving[target] = origin_at(node, given) or self._made_by(node, kind)

        with ExitStack() as hooks:
            for node in _graph_of(objectives) if self.cause is None else ():
                if hasattr(node, "variable"):
                    hooks.enter_context(node.register_prehook(partial(self._look, before_leaf, node)))
                else:
                    hooks.enter_context(node.register_hook(partial(self._look, after, node)))
            hooks.callback(setattr, self, "_is_in_backward", False)
            self._is_in_backward = True
            yield
        self._crossings, self._calls = self._crossings + 1, 0

    def _operation_of(self, node: Any) -> _Operation:
        if hasattr(node, "variable"):
            name = next((name for name, each in self._parameters.items() if each is node.variable), None)
            return _Operation(0, Scope("weight", "a weight" if name is None else f"the weight {name!r}"))
        after = bisect.bisect_right(self._operations, node._sequence_nr(), key=lambda each: each.first_node)
        return self._operations[after - 1] if after else _Operation(0, FORWARD_FUNCTION)

    def _made_by(self, node: Any, kind: str) -> Origin:
        _, scope, origin = self._operation_of(node)
        label = f"{node.name()}, in the backward pass of {scope.label}"
        if origin is None or origin.is_mask:
            return Origin("backward", label, kind, self.clock)
        return origin._replace(
            remark=f"The loss was finite, but the value came back in {label}, since zero times {origin.kind} is NaN. "
            "Replace such values before that operation, and not after it."
        )


def _memory_of(tensor: Tensor) -> Any:
    return None if (values := readable(tensor)) is None else values.untyped_storage()


def _flat(values: list[Any]) -> tuple[list[Tensor], list[Any]]:
    """The tensors among an operation's arguments or results, and the rest."""
    leaves = [leaf for value in values for leaf in (value if isinstance(value, list | tuple) else [value])]
    return [each for each in leaves if isinstance(each, Tensor)], [each for each in leaves if type(each) is float]


def _graph_of(objectives: list[Tensor]) -> list[Any]:
    nodes = list(dict.fromkeys(each.grad_fn for each in objectives if each.grad_fn is not None))
    seen = set(nodes)
    for node in nodes:  # the list grows
        fresh = {target for target, _ in node.next_functions if target is not None} - seen
        seen |= fresh
        nodes += fresh
    return nodes
