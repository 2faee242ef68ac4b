"""A torch profiler trace of a few steps."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch.profiler import ProfilerActivity, profile, record_function

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import Listener, check_integer, local_path, run_of, same_on_all_ranks, warn


class Profile(Handler):
    """Record a few steps with the torch profiler, as a trace for Perfetto or Chrome.

    The trace has ranges named `data`, `forward`, `backward` and `optimizer`, and one for each listener, named
    `<EVENT>/<PHASE> <handler>`. An adopted step function has no `forward` and `backward` ranges. Steps are counted
    from the call of `engine.run`, so a resumed run is recorded again. A run that ends before any step is recorded
    gives a warning.

    Args:
        skip: The number of steps before the recording begins.
        record: The number of steps to record.
        directory: A local folder. Each rank writes `rank_<n>.json` there, in place of any earlier trace.
        name: The handler's label in messages and params.

    Raises:
        ValueError: `skip` is below 0, `record` is below 1, or `directory` is a URL.

    Examples:
        >>> import os
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import Profile
        >>> model = torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> _ = engine.attach(Profile(skip=1, record=2)).run([(torch.ones(2, 4), torch.ones(2, 1))], max_steps=4)
        >>> os.listdir("profile")
        ['rank_0.json']
    """

    claims = ("run the torch profiler",)
    reported_metrics = ()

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
        self.directory = local_path("directory", directory)
        self._windows = 0
        self._recording = ExitStack()
        self._part = ExitStack()

    @on(Events.STARTED, phase=Phase.REPORT)
    def _prepare(self, engine: Engine) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        self._windows = 0
        run_of(engine).state.run_contexts.callback(self._recording.close)
        self._start_if_due(engine)

    @on(Events.ITERATION_COMPLETED, phase=Phase.FINISH)
    def _count(self, engine: Engine) -> None:
        if not run_of(engine).state.window.is_open:
            self._windows += 1
            self._start_if_due(engine)
            if self._windows == self.skip + self.record:
                self._recording.close()

    @on(Events.COMPLETED, phase=Phase.REPORT)
    def _complain_if_short(self, engine: Engine) -> None:
        if 0 < self._windows <= self.skip:
            warn(
                f"The run made {self._windows} steps, and Profile skips {self.skip}, so nothing was recorded. "
                "Pass a smaller skip, or run for longer."
            )

    @on(Events.GET_BATCH_STARTED | Events.FORWARD_STARTED | Events.BACKWARD_STARTED, phase=Phase.FINISH)
    @on(Events.GRADIENTS_READY, phase=Phase.FINISH)
    @same_on_all_ranks
    def _open_part(self, engine: Engine) -> None:
        if self.skip <= self._windows < self.skip + self.record:
            self._part.enter_context(record_function(_PARTS[getattr(engine.last_event_name, "name", "")]))

    @on(Events.GET_BATCH_COMPLETED | Events.FORWARD_COMPLETED | Events.BACKWARD_COMPLETED, phase=Phase.PLACE)
    @on(Events.OPTIMIZER_STEPPED | Events.STEP_SKIPPED, phase=Phase.PLACE)
    @same_on_all_ranks
    def _close_part(self, engine: Engine) -> None:
        self._part.close()

    def _start_if_due(self, engine: Engine) -> None:
        if self._windows == self.skip and not run_of(engine).state.finished:
            self._recording.enter_context(self._trace(engine))

    @contextmanager
    def _trace(self, engine: Engine) -> Iterator[None]:
        run = run_of(engine)
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if run.state.device.type == "cuda" else [])]
        with profile(activities=activities) as profiler, run.around_listeners(self._named), self._part:
            yield
        (path := self.directory / f"rank_{run.state.layout.rank}.json").unlink(missing_ok=True)
        profiler.export_chrome_trace(str(path))
        if not path.exists():  # torch raises nothing
            warn(f"Profile could not write {path}. Check that the folder exists, and that the disk has room.")

    def _named(self, listener: Listener) -> AbstractContextManager[Any]:
        if listener.handler is self:  # a range here would cut across the ranges that Profile's listeners open
            return nullcontext()
        event = getattr(listener.event, "name", listener.event)
        return record_function(f"{event}/{listener.phase.name} {listener.label}")


_PARTS = {
    "GET_BATCH_STARTED": "data",
    "FORWARD_STARTED": "forward",
    "BACKWARD_STARTED": "backward",
    "GRADIENTS_READY": "optimizer",
}
