"""A GPU played by the CPU.

Every operation really runs on the CPU, so values, shapes and branches are the true ones, and a
fault does not end the run. A mark on each tensor's memory says where it would be. Marked tensors
report a CUDA `.device`, so that `device=x.device` hands the mark on.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from camshaft.checks.devices import rules
from camshaft.checks.devices.ledger import Ledger
from camshaft.checks.devices.origins import asked_by_torch, made_here
from camshaft.checks.devices.rules import tensors_among

DEVICE = torch.device("cuda", 0)
_ANSWERS = {"device": DEVICE, "is_cpu": False, "is_cuda": True, "get_device": 0}
# Bookkeeping of `Module.to` and autograd, which handles any mix of devices.
_UNCHECKED = ("__set__", "device", "_parse_to", "_has_compatible_shallow_copy_type", "backward")

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


@contextmanager
def simulate(ledger: Ledger) -> Iterator[None]:
    calls = _Calls(ledger)
    with _Kernels(calls), calls:
        yield


class _Calls(TorchFunctionMode):
    """Sees each call of torch's Python API, but not the calls which that makes in turn."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger = ledger
        self.busy = False
        self.read_as_numbers: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if self.busy or name in _UNCHECKED:
            return func(*args, **kwargs)
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        with self.working():
            return self._call(name.removesuffix(".default"), func, args, kwargs)

    @contextmanager
    def working(self) -> Iterator[None]:
        self.busy, self.read_as_numbers = True, []
        try:
            yield
        finally:
            self.busy = False

    def _call(self, name: str, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        ledger = self.ledger
        first = args[0] if args else None
        on_device = isinstance(first, Tensor) and ledger.on_device(first)
        if name in _ANSWERS:
            # Torch's own modules ask `is_cuda` in order to call cuDNN.
            truthful = not on_device or (name == "is_cuda" and asked_by_torch())
            return func(*args) if truthful else _ANSWERS[name]
        if name in rules.MOVES:
            return self._move(name, args, kwargs)
        if name in rules.NEEDS_HOST:
            if on_device and not kwargs.get("force"):
                ledger.needs_host(name)
                args = (args[0].detach(), *args[1:])
            return first if name == "pin_memory" else func(*args, **kwargs)
        if name in rules.HOST_LENGTHS and any(x.ndim and ledger.on_device(x) for x in tensors_among(args[1:2])):
            ledger.needs_host(name)

        wanted = self._take_device(name, first, kwargs)
        result = func(*args, **kwargs)
        if wanted is not None and isinstance(first, Tensor | np.ndarray) and name in rules.CONVERTERS:
            result = self._copy_to(first, result, wanted)
        elif wanted is not None or name in rules.FACTORIES:
            ledger.mark(result, None if wanted else made_here("made"))
        elif name == "grad" and len(args) > 1:  # each gradient is where its input is
            for source, gradient in zip(tensors_among(args[1]), result, strict=False):
                ledger.mark(gradient, ledger.origin(source))
        else:
            wanted = self._combine(name, args, kwargs, result)
        if kwargs.get("generator") is not None and (wanted or on_device):
            ledger.cpu_generator(name)
        return result

    def _take_device(self, name: str, first: Any, kwargs: Kwargs) -> bool | None:
        """Where the call asks for its result. The real call is pointed at the CPU."""
        device = kwargs.get("device")
        creates = name in rules.FACTORIES or (name in rules.CONVERTERS and not isinstance(first, Tensor))
        if device is None and creates and rules.means_device(default := torch.get_default_device()):
            device = default
        wanted = rules.means_device(device)
        if wanted:
            kwargs["device"] = "cpu"
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        return wanted

    def _move(self, name: str, args: Args, kwargs: Kwargs) -> Any:
        source, *rest = args
        keyword = next((key for key in ("device", "tensor", "other", "dtype") if key in kwargs), "")
        goal = rest[0] if rest else kwargs.get(keyword)
        if name in ("cpu", "cuda"):
            return self._copy_to(source, source, name == "cuda")
        if name == "type" and goal is None:
            return source.type().replace("torch.", "torch.cuda.") if self.ledger.on_device(source) else source.type()
        if name == "type" and isinstance(goal, str | type):
            legacy = goal if isinstance(goal, str) else f"{goal.__module__}.{goal.__name__}"
            return self._copy_to(source, source.type(legacy.replace(".cuda", "")), ".cuda" in legacy)
        if isinstance(goal, Tensor):
            wanted: bool | None = self.ledger.on_device(goal)
        elif (wanted := rules.means_device(goal)) is not None and rest:
            rest[0] = "cpu"
        else:
            wanted = self._take_device(name, source, kwargs)
        result = getattr(source, name)(*rest, **kwargs)
        return self._copy_to(source, result, self.ledger.on_device(source) if wanted is None else wanted)

    def _copy_to(self, source: Any, result: Tensor, to_device: bool) -> Tensor:
        origin = self.ledger.origin(source)
        if to_device != (origin is None):
            result = result.clone()  # as on a GPU, the two no longer share memory
            self.ledger.moved.add(origin)
            origin = None if to_device else made_here("copied")
        self.ledger.mark(result, origin)
        return result

    def _combine(self, name: str, args: Args, kwargs: Kwargs, result: Any) -> bool:
        """Check that an operation's tensors share a device, and put its results there."""
        ledger = self.ledger
        operands = rules.operands(name, args, kwargs)
        numbers = {id(tensor) for tensor in self.read_as_numbers if tensor.ndim == 0}
        operands[1:] = [tensor for tensor in operands[1:] if id(tensor) not in numbers]
        on_device = any(map(ledger.on_device, operands + rules.indices(name, args)))
        on_host = [tensor for tensor in operands if not ledger.on_device(tensor)]
        if on_device:
            for tensor in on_host:
                if not rules.passes_as_number(tensor, name, args, kwargs):
                    ledger.mixed(name, tensor)
        if name in ("_pack_padded_sequence", "_pad_packed_sequence"):
            ledger.mark(result[1], made_here("made"))
        if on_device:
            ledger.mark(result, None)
        elif any(True for _ in tensors_among(result)):
            source = max(on_host, key=Tensor.dim) if on_host else next(iter(args), None)
            ledger.mark(result, ledger.origin(source))
        return on_device


class _Kernels(TorchDispatchMode):
    """Sees what bypasses the Python API: TorchScript, `from_numpy`, `torch.FloatTensor`."""

    def __init__(self, calls: _Calls) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls = calls

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        calls, ledger, kwargs = self.calls, self.calls.ledger, kwargs or {}
        if calls.busy:
            # A tensor used as a size or a slice bound may be on either device.
            if func is torch.ops.aten._local_scalar_dense.default:
                calls.read_as_numbers.append(args[0])
            return func(*args, **kwargs)
        with calls.working():
            result = func(*args, **kwargs)
            inputs = list(tensors_among(*args, *kwargs.values()))
            if func is torch.ops.aten.lift_fresh.default:
                ledger.mark(result, ledger.array_at(result) or made_here("numpy"))
            elif any(map(ledger.on_device, inputs)):
                ledger.mark(result, None)
            else:
                ledger.mark(result, ledger.origin(inputs[0]) if inputs else made_here("made"))
            return result
