"""What a handler can do with the run, beyond reading its state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from ignite.engine import Engine as IgniteEngine
from torch import Tensor, nn
from torch.optim import Optimizer

from camshaft.common.metric_writes import Metrics
from camshaft.compat.adopt import prepare
from camshaft.compat.adopted_step import AdoptedStep
from camshaft.compat.listeners import Listener
from camshaft.core.controller import Controller
from camshaft.core.events import Events, Phase
from camshaft.core.state import State
from camshaft.core.step import Step
from camshaft.data import randomness
from camshaft.data.run_length import total_epochs

if TYPE_CHECKING:
    from camshaft.kit.handler import Handler


class Progress(NamedTuple):
    """How far this rank has come. Each part can be saved as a `state_dict` can."""

    #: The step, the epoch and so on. They are the same on all ranks.
    counters: dict[str, Any]
    #: The place in the data, and the global random generators. With None, each starts anew.
    data: dict[str, Any] | None
    random: dict[str, Any] | None


class Run:
    """An engine as handlers see it. `run_of(engine)` returns it, and it lasts as long as the engine."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self.engine: IgniteEngine = controller.engine
        #: `engine.state` without what users have assigned to it, so that `model` is always the model.
        self.state: State = controller.state
        #: Every name in `state.metrics` whose value is published by the handler that measures it, as a validation's is.
        self.validated: set[str] = set()
        #: The checkpoint that this run was resumed from, with the values of a `checkpoint` message, or None.
        self.resumed_from: dict[str, Any] | None = None
        self._collectors: list[dict[str, Any]] = []
        self._reported_at: dict[str, tuple[int, bool]] = {}

    @property
    def id(self) -> str:
        """What the sinks know the run by. A resumed run keeps it. It is empty before the first run."""
        return self._controller.id

    @property
    def rewound_from(self) -> str | None:
        """The id of the run that this one branches off, after a rewind or in a copy of its checkpoints."""
        return self._controller.rewound_from

    @property
    def is_active(self) -> bool:
        """Whether `engine.run` is under way."""
        return self._controller.active

    @property
    def step(self) -> Step | None:
        """The engine's process function, or None if that is not a `Step`."""
        return None if isinstance(self._controller.step, AdoptedStep) else self._controller.step

    @property
    def steps(self) -> dict[str, Step]:
        """The steps that take turns, by name. An engine with one step has it under the name ""."""
        return dict(self._controller.turns.cycle)

    def updates(self, optimizer: Optimizer) -> int:
        """Return how many updates an optimizer has made. Unless steps take turns, that is `state.step`."""
        made = self._controller.turns.updates()
        return sum(made.get(name, 0) for name, step in self.steps.items() if optimizer in step.optimizers)

    def total_updates(self, optimizer: Optimizer) -> int | None:
        """Return an optimizer's share of `state.total_steps`."""
        total, share = self.state.total_steps, self._controller.turns.share
        owners = [name for name, step in self.steps.items() if optimizer in step.optimizers]
        return None if total is None else sum(share(name, total) for name in owners)

    def total_epochs(self) -> int | None:
        """Return the epoch in which the run will end, if that can be known. Call it from Phase.PLAN of STARTED on."""
        return total_epochs(self.state, self._controller.epochs.feed, self.state.total_steps)

    @property
    def modules(self) -> list[nn.Module]:
        """The model, and the loss function if that is a module."""
        return [module for module in (self.state.model, self.state.loss_fn) if isinstance(module, nn.Module)]

    @property
    def upcoming_batch(self) -> Any:
        """The next batch if it has been read ahead, and otherwise None."""
        return self._controller.epochs.feed.upcoming

    def eval_weights(self) -> AbstractContextManager[list[Tensor]]:
        """Return a context in which optimizers that have `train()` and `eval()` are in eval mode.

        It yields the parameters of those optimizers, and afterwards puts back every bit of them.
        """
        return self._controller.modes.evaluating(self.state.optimizers)

    @contextmanager
    def collecting_metrics(self, assigned: dict[str, Any]) -> Iterator[None]:
        """Within this context, each assignment to `state.metrics` is also made in `assigned`."""
        values = self.state.metrics
        metrics = self.state.metrics = values if isinstance(values, Metrics) else Metrics(values)
        self._collectors.append(assigned)
        metrics.copy_writes_to(self._collectors)
        try:
            yield
        finally:
            self._collectors[:] = [each for each in self._collectors if each is not assigned]
            metrics.copy_writes_to(self._collectors)

    # The other handlers

    @property
    def handlers(self) -> list[Handler]:
        """The attached handlers, in order of name."""
        return sorted((handler for handler, _ in self._controller.attached), key=lambda handler: handler.name)

    def handlers_with(self, method: str) -> list[Any]:
        """Return the handlers whose class defines an optional method, such as "offered_scores"."""
        return [handler for handler in self.handlers if callable(getattr(type(handler), method, None))]

    def claimant(self, claim: str) -> Handler | None:
        """Return the handler that has made a claim, or None."""
        return next((handler for handler, needs in self._controller.attached if claim in needs.claims), None)

    def stateful(self) -> dict[str, Any]:
        """Return all that has a `state_dict`, apart from `modules` and the optimizers, by "<kind>/<name>"."""
        extra = self._controller.needs.extra
        holders = {f"handler/{handler.name}": handler for handler in self.handlers} | {"step/step": self.step}
        own = {key: each for key, each in holders.items() if hasattr(each, "state_dict")}
        if any(each is self.step for each in extra.values()):
            own.pop("step/step", None)
        return own | {f"extra/{name}": each for name, each in extra.items()}

    def listeners(self) -> list[Listener]:
        """Return what runs on each event, in order."""
        return self._controller.listeners.all()

    def around_listeners(
        self, around: Callable[[Listener], AbstractContextManager[Any]]
    ) -> AbstractContextManager[None]:
        """Return a context in which every listener is called inside the context `around(listener)`."""
        return self._controller.listeners.wrapped(around)

    def detach(self, handler: Handler) -> None:
        """Remove a handler's listeners and claims, and what it asked for in `on_attach`."""
        if self.is_active:
            raise RuntimeError(f"{handler.name} cannot be detached during a run. Detach it before or after.")
        self._controller.listeners.remove(handler)
        self._controller.set_attached([pair for pair in self._controller.attached if pair[0] is not handler])

    # Asking all ranks

    def ask(self, request: str, reason: str = "") -> None:
        """Ask for something under a name of your choice, from any one rank and at any time."""
        self._controller.agreement.ask(request, reason)

    def take(self, request: str) -> bool:
        """Return whether the ranks have agreed on a request since it was last taken. All ranks get one answer."""
        return self._controller.agreement.agreed.pop(request, None) is not None

    def stop_and_raise(self, error: BaseException) -> None:
        """Raise an error only after the run has stopped in good order, so that its work is saved."""
        self._controller.failure = self._controller.failure or error
        self._controller.request_stop(reason=str(error))

    # Telling the other handlers

    def fire(self, event: Any) -> None:
        """Call an event's listeners."""
        self._controller.fire(event)

    def publish(self, topic: str, values: Mapping[str, Any], step: int | None = None) -> None:
        """Give values to every handler that has `on_publish`, and so to the sinks.

        `step` defaults to the current one. The topic "incident" is sent at once, and may come from any thread.
        """
        for handler in self.handlers_with("on_publish"):
            handler.on_publish(topic, self.state.step if step is None else step, values)

    def report_validation(self, scores: Mapping[str, Any], topic: str = "validation") -> None:
        """Make scores a validation. Call it on all ranks, by Phase.VALIDATE of ITERATION_ or EPOCH_COMPLETED."""
        state = self.state
        self._reported_at |= dict.fromkeys(scores, (state.iteration, state.in_epoch))
        state.metrics.update(scores)
        state.validation = {**state.validation, **scores}
        self.validated.update(scores)
        self.publish(topic, scores)

    @property
    def new_scores(self) -> dict[str, Any]:
        """`state.validation`, but on EPOCH_COMPLETED without what the epoch's last iteration had reported."""
        now = self.state.iteration, self.state.in_epoch
        return {name: value for name, value in self.state.validation.items() if self._reported_at.get(name, now) == now}

    # Saving and resuming

    def progress(self) -> Progress:
        """Return how far the run has come. Call it between windows. It needs `need_data(position=True)`."""
        if "position" not in self._controller.needs.data:
            raise RuntimeError("The place in the data is not kept. Call need_data(position=True) in on_attach.")
        epochs = self._controller.epochs
        random = randomness.random_state(self.state.device) if self.is_active else epochs.random
        return Progress(epochs.counters(), epochs.feed.position(), random)

    def resume(self, progress: Progress, run_id: str, rewound_from: str | None = None) -> None:
        """Carry on from saved progress. Call it at Phase.RESTORE of STARTED."""
        controller, epochs, counters = self._controller, self._controller.epochs, dict(progress.counters)
        if progress.data is None:  # the epoch starts again
            counters.update(epoch=counters["epoch"] - counters["in_epoch"], in_epoch=False)
            epochs.earlier_feed = None
        epochs.load_counters(counters)
        epochs.position, epochs.random, self.state.resumed = progress.data, progress.random, True
        controller.id, controller.rewound_from = run_id, rewound_from

    def set_up(self) -> None:
        """Outside a run, put the model in place as a run would: call STARTED's handlers up to Phase.COMPILE."""
        phases = range(0 if self.is_active else Phase.COMPILE.position + 1)
        for _, call in self._controller.listeners.calls(Events.STARTED, phases):
            call()


def run_of(engine: IgniteEngine) -> Run:
    """Return the `Run` of a camshaft or ignite engine."""
    run: Run | None = getattr(engine, "camshaft_run", None)
    if run is None:
        run = vars(engine)["camshaft_run"] = Run(prepare(engine))
    return run
