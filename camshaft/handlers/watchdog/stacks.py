"""What this process's threads are doing, as their Python stacks show it. It costs the run's thread nothing."""

import gc
import sys
import threading
from collections.abc import Iterator
from enum import IntEnum
from types import FrameType
from typing import Any

from ignite.engine import Engine as IgniteEngine

from camshaft import Handler

_COLLECTIVES = ("camshaft.distributed.", "torch.distributed.", "torch.nn.parallel.", "ignite.distributed.")
#: Calls that wait for other ranks under DDP or NCCL, and may as well be stuck by themselves.
_PASSES = ("torch.autograd.", "torch.cuda.")
#: Frames that say nothing of what is waited for.
_PLUMBING = ("threading.", "contextlib.", "torch._ops.")
_COMPILERS = ("torch._dynamo.convert_frame.", "torch._inductor.compile_fx.")
_OUR_FIRING, _IGNITES_ENGINE = "camshaft.compat.listeners.", "ignite.engine.engine."
_LOOPS = (_IGNITES_ENGINE, "camshaft.core.engine.")
_MOST_FRAMES = 60


class Waiting(IntEnum):
    """Whether a thread waits for other ranks."""

    NO = 0
    PERHAPS = 1
    YES = 2


class Stack:
    """One thread's frames at one moment, from the innermost outwards."""

    def __init__(self, thread: int | None) -> None:
        self._frames = list(_outwards(_innermost_frames().get(thread or 0)))
        self._modules = [f"{frame.f_globals.get('__name__')}." for frame in self._frames]

    def is_within(self, *packages: str) -> bool:
        return any(module.startswith(packages) for module in self._modules)

    @property
    def waiting(self) -> Waiting:
        innermost = next((module for module in self._modules if not module.startswith(_PLUMBING)), "")
        if innermost.startswith(_COLLECTIVES):
            return Waiting.YES
        return Waiting.PERHAPS if innermost.startswith(_PASSES) else Waiting.NO

    def iterations(self) -> list[int]:
        """Return the iteration count of each running engine, such as an ignite evaluator within a listener."""
        frames = [frame for frame, name in zip(self._frames, self._modules, strict=True) if name.startswith(_LOOPS)]
        owners = [frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "run"]
        return [owner.state.iteration for owner in owners if isinstance(owner, IgniteEngine)]

    def listeners(self, latest_event: Any) -> list[tuple[FrameType | None, Any]]:
        """Each listener that is under way, with its event, from the outermost inwards. One in C has no frame.

        Wrapping every listener would tell the same, and would take about 1% of a 20 ms step.
        """
        found: list[tuple[FrameType | None, Any]] = []
        event = None
        for frame, module in zip(reversed(self._frames), reversed(self._modules), strict=True):
            if module not in (_OUR_FIRING, _IGNITES_ENGINE):
                found += [] if event is None else [(frame, event)]
                event = None
            elif names := {"event", "event_name"}.intersection(frame.f_code.co_varnames[: frame.f_code.co_argcount]):
                event = frame.f_locals.get(names.pop())
            elif module == _OUR_FIRING and event is None:  # the listeners of one event are being called one by one
                event = latest_event
        return found if event is None else [*found, (None, event)]

    def text(self) -> str:
        """Format the frames without their lines of source, since the disk that holds those may be what hangs."""
        frames = reversed(self._frames[:_MOST_FRAMES])
        return "\n".join(f'  File "{f.f_code.co_filename}", line {f.f_lineno} in {f.f_code.co_name}' for f in frames)


def described(listener: FrameType | None, event: Any) -> str:
    of_event = f"a listener of {getattr(event, 'name', event)}"
    if listener is None:
        return of_event
    code, owner = listener.f_code, listener.f_locals.get("self")
    if isinstance(owner, Handler) and code.co_varnames[:1] == ("self",):
        return f"{owner.name}.{code.co_name.removeprefix('_')}, {of_event}"
    return f"{code.co_qualname}, {of_event}"


def _innermost_frames() -> dict[int, FrameType]:
    # In these releases of Python, a collection within the call can deadlock the process.
    pauses = sys.version_info[:3] < (3, 11, 9) and gc.isenabled()
    if pauses:
        gc.disable()
    try:
        return sys._current_frames()  # noqa: SLF001
    finally:
        if pauses:
            gc.enable()


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def writing_thread() -> Stack | None:
    return next((Stack(each.ident) for each in threading.enumerate() if each.name == "camshaft-save"), None)


def is_saving_or_loading(own: Stack) -> bool:
    """A writer that waits for another rank's is not at work: that rank speaks for itself, if it can."""
    stack = writing_thread() or own
    return stack.is_within("camshaft.storage.") and stack.waiting is not Waiting.YES


def is_compiling() -> bool:
    """Look at every thread, since the backward pass of a CUDA model is compiled in a thread of autograd's."""
    return any(Stack(thread).is_within(*_COMPILERS) for thread in _innermost_frames())
