"""A torch profiler trace of a few steps."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile, record_function

from camshaft.core.engine import Engine
from camshaft.core.events import Events, Phase
from camshaft.core.handler import Handler, on
from camshaft.core.ignite_internals import Slot, listeners_wrapped
from camshaft.core.notices import warn
from camshaft.core.options import check_integer


class Profile(Handler):
    """After `skip` steps, record `record` steps to `directory/rank_<n>.json`, for Perfetto or Chrome.

    The trace names `data`, `forward`, `backward` and `optimizer`, and each listener as
    `<EVENT>/<PHASE> <handler>`. Steps are counted from the start of this run, resumed or not.
    """

    claims = ("run the torch profiler",)

    def __init__(
        self,
        skip: int = 5,
        record: int = 3,
        directory: str | os.PathLike[str] = "profile",
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        check_integer("skip", skip, minimum=0)
        check_integer("record", record)
        self.skip = skip
        self.record = record
        self.directory = Path(directory)
        self._windows = 0
        self._recording = ExitStack()
        self._part = ExitStack()

    @on(Events.STARTED, phase=Phase.REPORT)
    def prepare(self, engine: Engine) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        self._windows = 0
        engine.state.run_contexts.callback(self._recording.close)
        self._start_if_due(engine)

    @on(Events.ITERATION_COMPLETED, phase=Phase.FINISH)
    def count(self, engine: Engine) -> None:
        if not engine.state.window.is_open:
            self._windows += 1
            self._start_if_due(engine)
            if self._windows == self.skip + self.record:
                self._recording.close()

    @on(Events.COMPLETED, phase=Phase.REPORT)
    def complain_if_short(self, engine: Engine) -> None:
        if 0 < self._windows <= self.skip:
            warn(f"The run made {self._windows} steps, and Profile skips {self.skip}, so nothing was recorded.")

    @on(Events.GET_BATCH_STARTED | Events.FORWARD_STARTED | Events.BACKWARD_STARTED, phase=Phase.FINISH)
    @on(Events.GRADIENTS_READY, phase=Phase.FINISH)
    def open_part(self, engine: Engine) -> None:
        if self.skip <= self._windows < self.skip + self.record:
            self._part.enter_context(record_function(_PARTS[getattr(engine.last_event_name, "name", "")]))

    @on(Events.GET_BATCH_COMPLETED | Events.FORWARD_COMPLETED | Events.BACKWARD_COMPLETED, phase=Phase.PLACE)
    @on(Events.OPTIMIZER_STEPPED | Events.STEP_SKIPPED, phase=Phase.PLACE)
    def close_part(self, engine: Engine) -> None:
        self._part.close()

    def _start_if_due(self, engine: Engine) -> None:
        if self._windows == self.skip and not engine.state.finished:
            self._recording.enter_context(self._trace(engine))

    @contextmanager
    def _trace(self, engine: Engine) -> Iterator[None]:
        activities = [
            ProfilerActivity.CPU,
            *([ProfilerActivity.CUDA] if engine.state.device.type == "cuda" else []),
        ]
        with profile(activities=activities) as profiler, listeners_wrapped(engine, self._named), self._part:
            yield
        profiler.export_chrome_trace(str(self.directory / f"rank_{engine.state.layout.rank}.json"))

    def _named(self, event: Any, slot: Slot, function: Callable[..., Any]) -> Callable[..., Any]:
        name = getattr(event, "name", event)

        def call(*args: Any, **kwargs: Any) -> Any:
            if slot.owner == self.name:
                return function(*args, **kwargs)
            with record_function(f"{name}/{slot.phase.name} {slot.label}"):
                return function(*args, **kwargs)

        return call


_PARTS = {
    "GET_BATCH_STARTED": "data",
    "FORWARD_STARTED": "forward",
    "BACKWARD_STARTED": "backward",
    "GRADIENTS_READY": "optimizer",
}
