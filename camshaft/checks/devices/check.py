"""Trying a model on a GPU that is not there."""

import copy
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from camshaft.checks.devices.ledger import Ledger
from camshaft.checks.devices.origins import Origin
from camshaft.checks.devices.report import DeviceReport, Finding
from camshaft.checks.devices.simulation import DEVICE, simulate
from camshaft.checks.devices.walk import Held, restored, walk
from camshaft.kit import move, preserved_randomness


def check_devices(
    model: nn.Module,
    batch: Any,
    *,
    forward: Callable[[Any, Any], Any] | None = None,
    loss_fn: Callable[[Any, Any], Any] | None = None,
) -> DeviceReport:
    """Find the operations that would fail on a GPU because a tensor is on the wrong device. It needs no GPU.

    The model, the batch and a loss module are moved as `ToDevice` would move them, to a simulated device, and one
    forward pass is run on the CPU. Afterwards their tensors, gradients and attributes are as they were, and so are
    the random generators. The check needs memory for one more copy of them.

    It sees only the branches that this batch takes, and not the backward pass. Code that needs real CUDA raises its
    own error, with the faults found until then attached as a note.

    Args:
        model: The model on the CPU, in the mode (train or eval) to be checked.
        batch: A batch on the CPU. By default the check runs `model(batch)`.
        forward: Run as `forward(model, batch)` in place of `model(batch)`. For a Hugging Face model, pass
            `lambda model, batch: model(**batch)`.
        loss_fn: A loss to check as well. Without `forward`, the batch must be `(x, y)`, and the check runs
            `loss_fn(model(x), y)`. With `forward`, it runs `loss_fn(*forward(model, batch))`, as `TrainStep` does.

    Returns:
        A report that prints as a table. Its `ok` is false only if an operation would fail. `faults` lists those
        operations, and `notes` lists what stays on the CPU without doing harm. Each finding has `problem`, `fix`,
        `path`, `file` and `line`. A fault's line is the innermost one of your own code. If the tensor was made on
        another line, `problem` gives that line too.

    Raises:
        TypeError: `model` is not a module, or `loss_fn` is given and there is no pair to call it with.
        ValueError: A tensor is not on the CPU.

    Examples:
        >>> import torch
        >>> from camshaft.checks import check_devices
        >>> model = torch.nn.Linear(3, 1)
        >>> check_devices(model, torch.zeros(2, 3))
        No operation would fail on a GPU: 0 faults, 0 notes.
        >>> model.scale = torch.ones(3)  # not a buffer
        >>> check_devices(model, torch.zeros(2, 3), forward=lambda m, x: m(x * m.scale)).faults[0].path
        'model.scale'
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}.")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        model = _copy_lazy(model)
    everything = [
        held
        for held in walk(model=model, batch=batch, loss_fn=loss_fn, forward=forward)
        if not nn.parameter.is_lazy(held.value)
    ]
    _require_cpu(everything)
    ledger = Ledger()
    with preserved_randomness(), restored(everything), ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*CUDA is not available")  # autocast believes the disguise
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        _copy_memory(everything)
        with simulate(ledger):
            model.to(DEVICE)
            if isinstance(loss_fn, nn.Module):
                loss_fn.to(DEVICE)
            batch = move(batch, DEVICE)
        stranded = _mark_stranded(ledger, walk(model=model, batch=batch, loss_fn=loss_fn, forward=forward))
        try:
            with simulate(ledger):
                _run(model, batch, forward, loss_fn)
        except Exception as error:
            error.add_note(
                "check_devices could not finish the forward pass. If it runs on the CPU, then it "
                "calls something that needs a real GPU, such as torch.cuda or a custom kernel."
            )
            if ledger.faults:
                error.add_note(f"Found until then:\n{DeviceReport(tuple(ledger.faults), ())}")
            raise
    blamed = {fault.path for fault in ledger.faults}
    notes = [_note(origin, origin in ledger.moved) for origin in stranded if origin.path not in blamed]
    return DeviceReport(tuple(ledger.faults), tuple(notes))


def _run(model: nn.Module, batch: Any, forward: Any, loss_fn: Any) -> None:
    if loss_fn is None:
        model(batch) if forward is None else forward(model, batch)
        return
    pair = batch if forward is None else forward(model, batch)
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(
            "With loss_fn, the batch must be (input, target), or forward(model, batch) must return "
            "(prediction, target)."
        )
    loss_fn(model(pair[0]) if forward is None else pair[0], pair[1])


def _copy_lazy(model: nn.Module) -> nn.Module:
    """Lazy modules cannot be made lazy again, so a copy runs. Lazy buffers cannot copy themselves."""
    lazy = filter(nn.parameter.is_lazy, model.buffers())
    return copy.deepcopy(model, {id(old): type(old)().to(old.dtype) for old in lazy})


def _require_cpu(everything: list[Held]) -> None:
    for held in everything:
        if isinstance(held.value, Tensor) and not held.value.is_cpu:
            raise ValueError(
                f"check_devices starts from the CPU, but {held.path} is on {held.value.device}. "
                "Call it before moving the model and the batch, or use locate_tensors."
            )


def _copy_memory(everything: list[Held]) -> None:
    """Let the run write to copies. Registered tensors get theirs by being moved."""
    for held in everything:
        if isinstance(held.value, Tensor) and not held.registered:
            with torch.inference_mode(held.value.is_inference()):
                held.value.data = held.value.data.clone()


def _mark_stranded(ledger: Ledger, everything: list[Held]) -> list[Origin]:
    """Give what has not moved its path, so that a fault can name it."""
    stranded: dict[Origin, None] = {}
    for held in everything:
        in_batch = held.path.startswith("batch")
        packed = held.owner.value if held.owner else None
        if isinstance(packed, PackedSequence) and held.value is packed.batch_sizes:
            continue  # these belong on the CPU
        if isinstance(held.value, Tensor):
            module = held.hidden_module()
            if in_batch:
                origin = Origin("field", held.path)
            elif module is not None:
                origin = Origin("submodule", module.path)
            else:
                origin = Origin("attribute", held.path)
            if ledger.strand(held.value, origin):
                stranded[origin] = None
        elif in_batch and isinstance(held.value, np.ndarray) and held.value.dtype.kind in "biufc":
            origin = Origin("array", held.path)
            ledger.arrays[origin], stranded[origin] = held.value, None
    return list(stranded)


def _note(origin: Origin, moved: bool) -> Finding:
    harmless = "It is copied to the device before use" if moved else "No operation failed for it"
    return Finding(f"{origin.cause}. {harmless}.", origin.fix, origin.path)
