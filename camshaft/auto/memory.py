"""How much memory training will take, worked out without allocating it."""

import copy
import gc
import logging
import multiprocessing
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from camshaft.data.batches import map_tensors, tensors_in
from camshaft.data.calling import as_pair
from camshaft.losses.reading import as_loss
from camshaft.steps.train_step import TrainStep

_TRACE_SECONDS = 120


@dataclass(frozen=True)
class Memory:
    """Bytes for one whole replica."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    #: The weights of the largest part that sharding gathers at once.
    largest_unit: int = 0
    #: Where the estimate had to guess.
    notes: tuple[str, ...] = ()

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations

    def sharded(self, ranks: int, *, offload: bool = False) -> float:
        resident = 0 if offload else (self.weights + self.gradients + self.optimizer) / ranks
        # One unit computes, with its whole gradients, while the next is gathered.
        return resident + 3 * self.largest_unit + self.activations


def estimate(
    step: TrainStep, batch: Any, *, units: list[nn.Module], autocast: torch.dtype | None, gradients_persist: bool
) -> Memory:
    """`gradients_persist` means that gradients are in memory during the forward pass, as with accumulation."""
    model, notes = step.model, []
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    gradients = sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    try:
        state = sum(_state_bytes(optimizer) for optimizer in step.optimizers)
    except Exception as error:
        state = 2 * gradients
        notes.append(
            f"The optimizer could not be tried ({type(error).__name__}), so the estimate assumes Adam's state."
        )
    try:
        peak = _in_a_child(lambda: _traced_peak(step, batch, autocast, gradients_persist))
        activations = peak if gradients_persist else max(peak - gradients, 0)
    except ChildProcessError as error:
        activations = _rough_activations(model, batch, autocast)
        notes.append(f"The model could not be traced ({error}), so its activations are a rough guess.")
    in_units = {parameter for unit in units for parameter in unit.parameters()}
    rest = sum(parameter.nbytes for parameter in model.parameters() if parameter not in in_units)
    largest = max([rest, *(sum(parameter.nbytes for parameter in unit.parameters()) for unit in units)])
    return Memory(weights, gradients, state, activations, largest, tuple(notes))


def _in_a_child(measure: Callable[[], int]) -> int:
    """Measure in a forked process, since a fake tensor that the model caches would break the real training."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def work() -> None:
        gc.disable()  # the parent's garbage may hold its workers and files
        logging.disable()  # torch logs a whole traceback for a failed trace
        torch.set_num_threads(1)
        try:
            answer = str(measure())
        except Exception as error:
            answer = type(error).__name__
        writer.send_bytes(answer.encode())

    child = context.Process(target=work)
    try:
        child.start()
    except (AssertionError, OSError) as error:  # a daemon, such as a pool's worker, may have no children
        reader.close()
        raise ChildProcessError("no process could be started for it") from error
    finally:
        writer.close()
    try:
        answer = reader.recv_bytes().decode() if reader.poll(_TRACE_SECONDS) else "it took too long"
    except EOFError:
        answer = "it crashed"
    finally:
        child.kill()
        child.join()
        reader.close()
    if not answer.isdecimal():
        raise ChildProcessError(answer)
    return int(answer)


def _state_bytes(optimizer: Optimizer) -> int:
    """Step a small copy of the optimizer, and see how much state it keeps for each byte of a parameter."""
    total = 0.0
    for group in optimizer.param_groups:
        probe = nn.Parameter(torch.ones(64, 64, device="cpu"))
        probe.grad = torch.ones_like(probe)
        twin = type(optimizer).__new__(type(optimizer))
        options = {key: value for key, value in group.items() if key not in ("params", "param_names", "capturable")}
        Optimizer.__init__(twin, [{**options, "params": [probe]}], {**optimizer.defaults, "capturable": False})
        twin.step()
        ratio = sum(tensor.nbytes for tensor in tensors_in(twin.state[probe]) if tensor.ndim) / probe.nbytes
        total += ratio * sum(parameter.nbytes for parameter in group["params"] if parameter.requires_grad)
    return round(total)


class _PeakBytes(TorchDispatchMode):
    def __init__(self, existing: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak = self._live = 0
        self._known = weakref.WeakSet(tensor.untyped_storage() for tensor in existing)

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for storage in (tensor.untyped_storage() for tensor in tensors_in(result)):
            if storage not in self._known:
                self._known.add(storage)
                self._live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self._live)
        return result

    def _free(self, size: int) -> None:
        self._live -= size


def _traced_peak(step: TrainStep, batch: Any, autocast: torch.dtype | None, gradients_persist: bool) -> int:
    """Run a pass on tensors that have shapes and no data."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def hollow(tensor: Tensor) -> Tensor:
        with mode:
            empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            if isinstance(tensor, nn.Parameter):
                empty = nn.Parameter(empty, tensor.requires_grad)
                empty.grad = torch.empty_like(empty) if gradients_persist and tensor.requires_grad else None
            return empty

    modules = [module for module in (step.model, step.loss_fn) if isinstance(module, nn.Module)]
    stand_ins = {
        id(tensor): hollow(tensor) for module in modules for tensor in (*module.parameters(), *module.buffers())
    }
    existing = list(stand_ins.values())
    model, *loss = copy.deepcopy(modules, stand_ins)
    batch = map_tensors(batch, hollow)
    with mode, _PeakBytes(existing + [t.grad for t in existing if t.grad is not None]) as tracker:
        with torch.autocast("cpu", autocast, enabled=autocast is not None, cache_enabled=False):
            prediction, target = as_pair(step.forward(model, batch), batch, own_loss=True)
            result = (loss[0] if loss else step.loss_fn)(prediction, target)
        found = as_loss(result)
        torch.autograd.backward(list(found.values()) if isinstance(found, dict) else found.value)
    return int(tracker.peak)


def _rough_activations(model: nn.Module, batch: Any, autocast: torch.dtype | None) -> int:
    """Guess that each weight matrix keeps its input and its output for each token."""
    first = next(iter(tensors_in(batch)), torch.zeros(1))
    rows = len(first) if first.is_floating_point() else first.numel()
    width = sum(sum(parameter.shape[:2]) for parameter in model.parameters() if parameter.ndim > 1)
    return int(2 * rows * width * (autocast or torch.float32).itemsize)
