"""The bookkeeping of a run, shared by our loop and ignite's."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ignite.engine import Engine as IgniteEngine
from torch import Tensor

from camshaft.common.clock import Clock
from camshaft.common.metric_writes import Metrics
from camshaft.common.models import device_of, is_distributed, warn_of_eval_mode
from camshaft.common.modes import OptimizerModes
from camshaft.common.notices import warn
from camshaft.common.optimizers import check_optimizers, refuse_per_sample_gradients
from camshaft.compat.ignite_internals import process_function
from camshaft.compat.listeners import Listeners
from camshaft.compat.shared_state import share_state
from camshaft.core.epochs import END_EPOCH, Epochs
from camshaft.core.events import Events, Phase
from camshaft.core.needs import Claim, Needs, combined
from camshaft.core.passes import Passes
from camshaft.core.skips import Skips
from camshaft.core.turns import Turns
from camshaft.core.window import WindowKeeper
from camshaft.distributed.agreement import Agreement
from camshaft.distributed.failures import explain_lost_peer
from camshaft.distributed.joining import foretell_layout, take_place
from camshaft.distributed.layout import Layout

if TYPE_CHECKING:
    from camshaft.core.step import Step

STOP, END, TERMINATE = "camshaft: stop", "camshaft: end", "camshaft: terminate"


class Controller:
    """Starts and ends an engine's runs, and decides whether a run goes on. An engine has one for life."""

    step: Step

    def __init__(self, engine: IgniteEngine) -> None:
        self.listeners = Listeners(engine)
        self.engine, self.state, self.fire = engine, share_state(engine), self.listeners.fire
        vars(engine)["camshaft_controller"] = self
        #: Each attached handler with its needs, and all their needs together.
        self.attached: list[tuple[Any, Needs]] = []
        self.needs = Needs()
        self.agreement = Agreement()
        #: Warnings that come only once.
        self.said: set[str] = set()
        self.turns = Turns(self.state)
        self.keeper = WindowKeeper(self)
        self.skips = Skips(self)
        self.epochs = Epochs(self)
        self.modes = OptimizerModes()
        self.training = Passes(self, training=True)
        self.listening = self.active = self.interrupted = False
        self.id = ""
        self.rewound_from: str | None = None
        self.failure: BaseException | None = None
        self._ended = self._half_trained = False

    def use(self, step: Step) -> None:
        state = self.state
        self.step, state.model, state.loss_fn, state.device = step, step.model, step.loss_fn, device_of(step.model)
        state.optimizers = state.window.optimizers = step.optimizers
        self.turns.cycle = list(step.cycle)

    def listen(self) -> None:
        self.listening, self.state.metrics = True, Metrics(self.state.metrics)
        self.listeners.keep_in_phase_order()
        for event, phase, method in (
            (Events.STARTED, Phase.PARTITION, self._join),
            # Before and after a restore, since a checkpoint may lack an optimizer's mode, or may hold eval mode.
            (Events.STARTED, Phase.SEED, self._start_training),
            (Events.STARTED, Phase.PLAN, self._start_training),
            (Events.STARTED, Phase.PLAN, self._warn_of_slips),
            *self.epochs.listeners(),
            (Events.GRADIENTS_READY, Phase.NORMALIZE, self.keeper.normalize),
            (Events.ITERATION_COMPLETED, Phase.MEASURE, self._settle_iteration),
            (Events.EPOCH_COMPLETED, Phase.MEASURE, self._settle),
            (Events.COMPLETED, Phase.PLACE, self._end),
        ):
            self.listeners.add(event, method, phase)

    def set_attached(self, attached: list[tuple[Any, Needs]]) -> None:
        self.attached = attached
        self.needs = combined([needs for _, needs in sorted(attached, key=lambda pair: pair[0].name)])
        # Any other engine, such as an evaluator, leaves the layout to the run that it may be a part of.
        if self.needs.layout.keys() - {"device"} or (self.state.optimizers and self._is_synced()):
            foretell_layout(self.state.device, self.needs.layout)

    def _is_synced(self) -> bool:
        return Claim.SYNC_GRADIENTS in self.needs.claims or is_distributed(self.state.model)

    @contextmanager
    def running(self, *, afresh: bool) -> Iterator[None]:
        state, engine = self.state, self.engine
        share_state(engine, state)  # ignite lets users replace the state between runs
        if afresh or not self.id:
            self.id = uuid.uuid4().hex
        if afresh:
            self.epochs.start_over()
        state.resumed, state.stop_reason, state.validation = not afresh, None, {}
        state.last_in_epoch, state.clock, self.training = False, Clock(), Passes(self, training=True)
        self.keeper.abandon()
        self.agreement, self.skips, self.failure, self.rewound_from = Agreement(), Skips(self), None, None
        self.active, self._ended = True, False
        engine.should_terminate = engine.should_terminate_single_epoch = False
        try:
            with state.run_contexts:
                try:
                    yield
                    self._end(engine)
                    if self.failure is not None:
                        raise self.failure
                except BaseException as error:
                    for contexts in (state.update_contexts, state.batch_contexts, self.epochs.reentry):
                        contexts.close()
                    explain_lost_peer(error)
                    self.fire(Events.EXCEPTION_RAISED, error)
                    raise
        finally:
            self.active, self.interrupted = False, self._ended and not state.finished
            self._half_trained = not self._ended and state.step > 0 and bool(state.optimizers)
            state.prediction = state.target = state.loss = state.objective = None
            self.epochs.pause(interrupted=self.interrupted)

    def request_stop(self, *, reason: str = "a stop was requested") -> None:
        self.agreement.ask(STOP, str(reason or "a stop was requested"))

    def request_end(self, *, reason: str = "an end was requested") -> None:
        self.agreement.ask(END, str(reason or "an end was requested"))

    def goes_on(self) -> bool:
        """Whether there is another batch, in this epoch or the next."""
        state = self.state
        if state.window.is_open:
            if state.optimizers or not self.engine.should_terminate:
                return True
            state.window.is_open = state.last_in_epoch = False  # an engine that trains nothing has no update to finish
        if self.agreement.agreed or self.engine.should_terminate:
            self._take_requests()
        return state.stop_reason is None and not state.finished

    @property
    def terminated(self) -> bool:
        return TERMINATE in self.agreement.agreed

    def agree(self, *, totals: bool = False, point: int = -1) -> None:
        """Exchange requests with all ranks. `totals` adds up the window's counts, and `point` names the caller."""
        layout, window = self.state.layout, self.keeper.window
        if layout.world_size == 1:
            (count, samples, more, seconds), copies = self._own_numbers(totals), 1
        else:
            if not self.agreement.is_under_way:
                self._start_agreement(totals, point)
            (count, samples, more, seconds), copies = self.agreement.finish(), layout.world_size // layout.data_size
            self.skips.take()
        if totals:
            window.count, window.samples = count / copies, samples / copies
            self.state.clock.now = seconds / layout.world_size
        self.epochs.settle_stream(int(more))

    def start_agreeing(self) -> None:
        """Overlap the agreement with the window's last backward pass, unless its result is not known before then."""
        if self.state.layout.world_size == 1 or isinstance(self.keeper.own_count, Tensor):
            return
        if all(listener.same_on_all_ranks for listener in self.listeners.of(Events.BACKWARD_COMPLETED)):
            self._start_agreement(True, -1)

    def _start_agreement(self, totals: bool, point: int) -> None:
        state = self.state
        self.notice_ignites_flags()
        self.skips.ask()
        rates = [group.get("lr") for optimizer in state.optimizers for group in optimizer.param_groups]
        known = [rate for rate in rates if isinstance(rate, float)]  # a tensor would have to be waited for
        plan = known, state.max_steps, state.max_epochs, state.max_iters
        self.agreement.start(self._own_numbers(totals), (state.step, point), plan)

    def _own_numbers(self, totals: bool) -> tuple[float, ...]:
        counts = (float(self.keeper.own_count), self.keeper.own_samples) if totals else (0.0, 0.0)
        return *counts, self.epochs.stream_has_more(), self.state.clock.own_reading()

    def notice_ignites_flags(self) -> None:
        if self.engine.should_terminate:
            self.agreement.ask(TERMINATE, "terminate() was called")
        if self.engine.should_terminate_single_epoch:
            self.agreement.ask(END_EPOCH, str(self.engine.should_terminate_single_epoch))

    def _take_requests(self) -> None:
        state, agreed = self.state, self.agreement.agreed
        if self.engine.should_terminate:
            self.notice_ignites_flags()
        if agreed:
            state.stopped_early = state.stopped_early or END in agreed
            state.stop_reason = agreed.get(END, agreed.get(STOP, agreed.get(TERMINATE)))

    def _join(self, engine: IgniteEngine) -> None:
        state = self.state
        state.device = self.needs.layout.get("device") or device_of(state.model)
        check_optimizers(state.model, state.optimizers, state.loss_fn)
        synced = self._is_synced()
        # An engine that trains nothing, such as an evaluator, may well run on one rank alone.
        state.layout = take_place(state.device, self.needs.layout, synced=synced) if state.optimizers else Layout()
        if state.layout.world_size > 1 and Claim.SYNC_GRADIENTS in self.needs.claims:
            refuse_per_sample_gradients(state.optimizers)
        self.agreement.join(state.layout)

    def _start_training(self, engine: IgniteEngine) -> None:
        self.modes.start_training(self.state.optimizers)

    def _warn_of_slips(self, engine: IgniteEngine) -> None:
        if self.step is process_function(engine):  # another step function may set the modes itself
            warn_of_eval_mode(self.state.model)
        if self._half_trained and not self.state.resumed:
            warn(
                "The last run failed, so the counters and schedules start over, but the model keeps the weights "
                "that it had reached. To resume after a failure, save checkpoints of the run."
            )

    def _settle_iteration(self, engine: IgniteEngine) -> None:
        if self.keeper.inbox.values:
            self.keeper.take_values()
        if self.state.validation:  # agree now, so that a stop which the scores led to comes before the next update
            self.agree()
        if not self.keeper.window.is_open and (self.agreement.agreed or engine.should_terminate):
            self._take_requests()

    def _settle(self, engine: IgniteEngine) -> None:
        self.agree()
        self._take_requests()

    def _end(self, engine: IgniteEngine) -> None:
        if self.active and not self._ended:
            self._ended = True
            self.modes.end_training(self.state.optimizers)
            self.fire(Events.RUN_ENDING)


def controller_of(engine: IgniteEngine, step: Step | None = None) -> Controller:
    """Return the engine's controller, or make one that does not listen yet."""
    controller: Controller | None = getattr(engine, "camshaft_controller", None)
    if controller is None:
        controller = Controller(engine)
        if step is not None:
            controller.use(step)
    return controller
