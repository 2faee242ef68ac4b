"""Saying where a run hangs."""

from typing import Any

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import check_flags, check_positive, run_of, same_on_all_ranks

from . import lateness
from .processes import dumping_stacks, file_in_memory
from .sentry import EVENT_BYTES
from .trail import Trail
from .watch import Watch


class Watchdog(Handler):
    """When the run makes no progress, say which rank the others wait for, and show that rank's stack.

    Attach it on every rank. It also works in one process, on an ignite engine, and outside the main thread. A slow
    validation, save or compilation is not taken for a hang. If a listener of your own takes longer than `seconds`, call
    `camshaft.kit.note_progress()` from it as it advances.

    The message is printed on the first rank's standard error, or on another rank's if the first is silent. It also goes
    to the sinks as an `incident` with the values `kind` ("hang"), `text`, `seconds` and, if one rank is to blame,
    `rank`. A `ConsoleSink` on the same terminal or file does not repeat it. Each hang is reported once. If the run
    moves again, an incident of the kind "hang_ended" follows.

    On several ranks, the first rank reports two metrics. With the default `seconds` they come about every 15 seconds,
    and cover the updates since the last time, up to 200.

    - `watchdog/slowest_rank` is the rank that is on average the last to reach a forward pass, a backward pass or the
      exchange of gradients.
    - `watchdog/wait_seconds` is how much later than the others that rank arrives, in seconds per update.

    The times are the host's. They show slow data and slow listeners. They do not show a slow GPU, or a delay within a
    pass that itself communicates, such as DDP's backward pass. With `Shard` and `Accumulate`, they show only the delay
    of an update's last batch.

    The handler makes no collective and opens no port, and the ranks' clocks need not agree. Each rank starts a small
    helper process, and holds one more connection to the process group's store. It makes about six small calls on that
    connection every 5 seconds, or every tenth of `seconds` if that is shorter. During a run, the handler takes over the
    signal SIGURG, with which it asks for stacks. It sends the signal only in a hang, and the signal may cut short a
    `sleep` or a `poll` in C code.

    Args:
        seconds: How long the run may go without progress. Until the first iteration has ended, the limit is three times
            as long. Keep it well below the `timeout` of `GradientSync` or `Shard`.
        abort: After the message, close the sinks and end the process on every rank with status 124, so that the
            launcher can restart the job from its last checkpoint. Otherwise the run goes on waiting.
        name: The handler's label in messages.

    Raises:
        ValueError: `seconds` is not a finite number above 0, or the handler is given to `evaluate` or `predict`.
        TypeError: `abort` is not True or False.

    Examples:
        >>> import time
        >>> from camshaft import Engine
        >>> from camshaft.handlers import EventBus, Watchdog
        >>> bus = EventBus()
        >>> bus.subscribe("incident", lambda message: print(message.values["kind"]))
        >>> engine = Engine(lambda engine, seconds: time.sleep(seconds))
        >>> state = engine.attach(Watchdog(seconds=1), bus).run([0, 3])
        hang
        hang_ended
    """

    claims = ("watch for hangs",)
    reported_metrics = ("watchdog/slowest_rank", "watchdog/wait_seconds")
    _trail: Trail | None = None
    _watch: Watch

    def __init__(self, seconds: float = 300, *, abort: bool = False, name: str | None = None) -> None:
        super().__init__(name=name)
        check_positive("seconds", seconds)
        check_flags(abort=abort)
        self.seconds = seconds
        self.abort = abort
        self._arrivals = lateness.Arrivals()

    def settings(self) -> dict[str, Any]:
        """How a job is watched does not bear on its result, and may differ between the starts of one run."""
        return {}

    @on(Events.STARTED, phase=Phase.PARTITION)  # the first phase in which the ranks have met
    def _begin_watching(self, engine: Engine) -> None:
        run = run_of(engine)
        if not run.is_active:  # the model is only being put in place
            if not run.state.optimizers:
                raise ValueError(f"{self.name} would do nothing in evaluate or predict. Leave it out.")
            return
        contexts = run.state.run_contexts
        events = contexts.enter_context(file_in_memory(EVENT_BYTES))
        self._trail, self._arrivals = Trail(events), lateness.Arrivals()
        contexts.callback(self._trail.close)
        contexts.callback(setattr, self, "_trail", None)
        contexts.enter_context(dumping_stacks())
        self._watch = Watch(run, self._trail, self._arrivals, float(self.seconds), abort=bool(self.abort))
        contexts.enter_context(self._watch.running(events))

    @on(Events.STARTED, phase=Phase.FINISH)  # after the sinks have opened, so that this runs before they close
    def _end_any_hang_with_the_run(self, engine: Engine) -> None:
        if self._trail is not None:
            run_of(engine).state.run_contexts.callback(self._watch.end_the_hang)

    @on(Events.EPOCH_STARTED | Events.GET_BATCH_STARTED | Events.GET_BATCH_COMPLETED, phase=Phase.PLACE)
    @on(Events.FORWARD_STARTED | Events.FORWARD_COMPLETED | Events.BACKWARD_STARTED, phase=Phase.PLACE)
    @on(Events.BACKWARD_COMPLETED | Events.OPTIMIZER_STEPPED | Events.EPOCH_COMPLETED, phase=Phase.PLACE)
    @on(Events.RUN_ENDING | Events.COMPLETED, phase=Phase.PLACE)
    @same_on_all_ranks
    def _begin_event(self, engine: Engine) -> None:
        if self._trail is not None:
            self._trail.begin(engine.last_event_name)

    @on(Events.EXCEPTION_RAISED, phase=Phase.PLACE)
    def _begin_failing(self, engine: Engine, error: BaseException) -> None:
        if self._trail is not None:
            self._trail.begin(Events.EXCEPTION_RAISED)

    @on(Events.ITERATION_STARTED, phase=Phase.PLACE)
    def _begin_iteration(self, engine: Engine) -> None:
        if self._trail is not None:
            self._trail.begin(Events.ITERATION_STARTED)
            self._arrivals.reach(lateness.BATCH)

    @on(Events.FORWARD_STARTED, phase=Phase.FINISH)
    def _reach_the_forward_pass(self, engine: Engine) -> None:
        self._arrivals.reach(lateness.FORWARD)

    @on(Events.BACKWARD_STARTED, phase=Phase.FINISH)
    def _reach_the_backward_pass(self, engine: Engine) -> None:
        self._arrivals.reach(lateness.BACKWARD)

    @on(Events.GRADIENTS_READY, phase=Phase.PLACE)
    @same_on_all_ranks
    def _reach_the_exchange(self, engine: Engine) -> None:
        if self._trail is not None:
            self._trail.begin(Events.GRADIENTS_READY)
            self._arrivals.reach(lateness.GRADIENTS)

    @on(Events.GRADIENTS_READY, phase=Phase.FINISH)
    @same_on_all_ranks
    def _leave_the_exchange(self, engine: Engine) -> None:
        self._arrivals.end_window()

    @on(Events.ITERATION_COMPLETED, phase=Phase.PLACE)
    def _end_iteration(self, engine: Engine) -> None:
        if self._trail is None:
            return
        self._trail.begin(Events.ITERATION_COMPLETED)
        if self._trail.is_starting:
            self._trail.is_starting = False
            self._watch.beat()  # so that the sentry knows of the shorter limit
        while self._watch.slowest:
            run_of(engine).state.metrics.update(zip(self.reported_metrics, self._watch.slowest.pop(0), strict=True))
