"""What this process's threads are doing, as their Python stacks show it. It costs the run's thread nothing."""

import gc
import sys
import threading
from collections.abc import Iterator
from enum import IntEnum
from types import FrameType

from ignite.engine import Engine as IgniteEngine

from camshaft.kit import Run

_COLLECTIVES = ("camshaft.distributed.", "torch.distributed.", "torch.nn.parallel.", "ignite.distributed.")
#: Calls that wait for other ranks under DDP or NCCL, and may as well be stuck by themselves.
_PASSES = ("torch.autograd.", "torch.cuda.")
#: Frames that say nothing of what is waited for.
_PLUMBING = ("threading.", "contextlib.", "torch._ops.")
_COMPILERS = ("torch._dynamo.convert_frame.", "torch._inductor.compile_fx.")
_LOOPS = ("ignite.engine.engine.", "camshaft.core.engine.")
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
        """Those of each engine that is running, such as an ignite evaluator within a listener."""
        frames = [frame for frame, name in zip(self._frames, self._modules, strict=True) if name.startswith(_LOOPS)]
        owners = [frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "run"]
        return [owner.state.iteration for owner in owners if isinstance(owner, IgniteEngine)]

    def listener_of_started(self, run: Run) -> str | None:
        """The listeners of an event that is firing cannot be wrapped, so they are looked for among the frames."""
        labels = {each.label: each.handler for each in run.listeners() if getattr(each.event, "name", "") == "STARTED"}
        for frame in reversed(self._frames):
            code = frame.f_code
            for label, handler in labels.items():
                if handler is None and label == code.co_qualname:
                    return label
                if handler and label == f"{handler.name}.{code.co_name}" and frame.f_locals.get("self") is handler:
                    return label
        return None

    def text(self) -> str:
        """With no lines of source, since the disk that holds them may be what hangs."""
        frames = reversed(self._frames[:_MOST_FRAMES])
        return "\n".join(f'  File "{f.f_code.co_filename}", line {f.f_lineno} in {f.f_code.co_name}' for f in frames)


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
    """In any thread, since the backward pass of a CUDA model is compiled in one of autograd's."""
    return any(Stack(thread).is_within(*_COMPILERS) for thread in _innermost_frames())
