"""The bridge from a run to whatever watches it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

from ignite.engine import Engine as IgniteEngine

from camshaft import Engine, Events, Every, Handler, Phase, on
from camshaft.kit import Attachment, Means, Run, Scores, check_when, run_of, same_on_all_ranks
from camshaft.sinks import Message, Sink
from camshaft.sinks.incidents import is_incident

from .dispatch import Dispatcher
from .divergence import DivergenceCheck
from .evaluators import Evaluators
from .incidents import Incidents
from .published import for_sinks, showable
from .summary import first_update, introduction, optimizer_options, outcome, running_average
from .uneven import end_with_own_share
from .unreported import Unreported


class EventBus(Handler):
    """Turn a run into messages, and send them to sinks and subscribers on the first rank.

    A `training_step` message comes on the schedule `when`. It has the loss and its terms as means over all ranks'
    targets since the last report, and the other numbers that were put in `state.metrics` in that step. The bus adds
    `train/grad_norm` and `train/loss_avg`, a running average of the loss that decays by 0.98 a step. That average is
    not finite in a report whose loss is not. Validations, saves and incidents do not wait for `when`.

    A number in `state.metrics` is sent once each time that it is assigned, even if it equals the last one. Changing a
    tensor in place is no assignment. When the number is sent depends on when it was assigned:

    - In a step that is reported: in that step's `training_step`.
    - In a step between two reports: with the next report, as `training_metrics` of its own step, unless it has been
      assigned again by then.
    - On STARTED or EPOCH_STARTED, or during an update that is skipped: as if it were assigned in the next step.
    - On EPOCH_COMPLETED or COMPLETED, as ignite's metrics are: at once, as `training_metrics` of the last step.

    The run's params hold the optimizer's options as the run first had them. What a schedule or the optimizer changes
    later is no new param, even after a resume. With `OneCycleLR`, `optimizer.lr` is the peak.

    The run is reported as FAILED if a trained parameter is not finite at its end, or a saved buffer has become NaN.
    The reason names the tensor, and `run` returns as usual.

    Args:
        *sinks: Where the messages go, such as `ConsoleSink()`. A sink that raises as the run starts stops the run.
            After that, a sink that raises gets one warning, and training goes on.
        when: How often the training is reported.
        name: The handler's label in messages and params.

    Raises:
        TypeError: A sink is a class or has no `receive` method, or `when` is not an `Every`.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, Every, TrainStep
        >>> from camshaft.handlers import EventBus
        >>> model = torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> bus = EventBus(when=Every(steps=2))
        >>> bus.subscribe("training_step", lambda message: print(message.step, sorted(message.values)))
        >>> state = engine.attach(bus).run([(torch.ones(2, 4), torch.ones(2, 1))] * 4)
        2 ['epoch', 'train/grad_norm', 'train/loss', 'train/loss_avg', 'train/lr']
        4 ['epoch', 'train/grad_norm', 'train/loss', 'train/loss_avg', 'train/lr']
    """

    reported_metrics = ("train/grad_norm",)

    def __init__(self, *sinks: Sink, when: Every = Every(steps=10), name: str | None = None) -> None:
        super().__init__(name=name)
        check_when(when)
        for sink in sinks:
            if isinstance(sink, type) or not hasattr(sink, "receive"):
                raise TypeError(f"EventBus takes sink instances, such as ConsoleSink(), not {sink!r}.")
        self.sinks = sinks
        self.when = when
        self._dispatcher = Dispatcher(sinks)
        self._queue: list[Message] = []
        self._losses = Means()
        self._steps = 0
        self._smoothed = [0.0, 0.0]
        self._run: Run | None = None
        self._has_updated = False
        self._unreported = Unreported()
        self._evaluators = Evaluators()
        self._incidents = Incidents()
        self._unshowable: set[str] = set()
        #: What sinks have learnt of the model. It is saved, since a resumed run may have no batch left to show it.
        self._model_notes: dict[str, Any] = {}
        self._divergence = DivergenceCheck()
        #: The optimizers' options as they are logged, and as they were when the run last stopped.
        self._options: dict[str, Any] = {}
        self._options_at_stop: dict[str, Any] = {}
        self._last_start: dict[str, Any] = {}
        self._last_ending: dict[str, Any] | None = None

    def subscribe(self, topic: str, fn: Callable[[Message], Any]) -> None:
        """Call a function with each message of a topic, on the first rank.

        Args:
            topic: A topic such as "validation", or "*" for all.
            fn: Takes the `Message`. If it raises, there is one warning, and training goes on.
        """
        self._dispatcher.subscribe(topic, fn)

    def publish(self, topic: str, values: Mapping[str, Any]) -> None:
        """Send values to the sinks at the current step, also before or after the run.

        Values are recorded under their own names, with no prefix for the topic. They are copied, so you may go on
        changing a list or an array. Only a figure is not copied, so make a new one each time if a `MemorySink` is
        to keep them. What is published before the run waits for it to start. What is published after the run is
        wrapped in another `run_started` and `run_ended`.

        These values can be published:

        - A number becomes a point of a curve.
        - Text stays text. None, lists and dicts of plain values, and objects that print as something readable, such
          as a date or an `argparse.Namespace`, become text.
        - A vector (a list, an array or a tensor of numbers) becomes a histogram with those counts.
        - A matrix becomes a heat map, in which white is zero, blue is positive and red is negative. Up to 24 rows
          and columns, the cells show their numbers. A stack of matrices becomes a grid. `JsonlSink` and `MLflowSink`
          also keep the numbers, up to about a million of them.
        - A figure (anything with `savefig`) or a PIL image becomes a picture.
        - So does a tensor or an array of floats, bytes or booleans with the shape (C, H, W) or (H, W, C), with 1, 3
          or 4 channels and at least 4 pixels a side. For floats, black and white are 0 and 1, or else -1 and 1, or
          else the smallest and the largest value. A batch (N, C, H, W), or a list of equal images, becomes one grid.
        - A `pathlib.Path` is recorded as a copy of the file, with any secrets that it holds. Of a folder, only the
          path is recorded. The same goes, with a warning, for a missing file or one over 64 MiB.

        Small pictures are enlarged, and a value that is not finite is drawn in magenta. Drawing needs neither
        matplotlib nor PIL.

        Args:
            topic: A word of your own, by which subscribers choose messages. An "incident" with a `kind` and a `text`
                may be published from any thread.
            values: The values by name.

        Raises:
            TypeError: No sink could show one of the values. Nothing is sent then.
            ValueError: `topic` is "run_started", "run_ended" or "checkpoint", or `values` is not a dict.
        """
        if topic in ("run_started", "run_ended", "checkpoint") or not isinstance(values, Mapping):
            raise ValueError("publish takes a topic of your own and a dict, such as publish('test', {'test/f1': 0.9}).")
        shown = {name: for_sinks(name, value) for name, value in values.items()}
        self._send_now(topic, self._run.state.step if self._run else 0, shown)

    def _send_now(self, topic: str, step: int, values: dict[str, Any]) -> None:
        run, message, send = self._run, Message(topic, step, values), self._dispatcher.send
        if is_incident(topic, values):
            message, send = self._incidents.counted(step, values), self._dispatcher.send_from_any_thread
        reopens = run is not None and not run.is_active and not self._dispatcher.is_open
        if run is None or not reopens or self._last_ending is None:
            send(message)
            return
        self._start(run, {**self._last_start, "resumed": True, "rewound_from": None, "resumed_from": None})
        self._dispatcher.send(message)
        self._end(run, self._last_ending)

    def watch(self, evaluator: IgniteEngine, prefix: str = "valid") -> None:
        """Publish an ignite evaluator's metrics as `<prefix>/<name>` whenever it completes.

        `EarlyStopping`, `Checkpoint(score=...)` and `Schedule(metric=...)` can read them by those names. For
        that, run the evaluator on EPOCH_COMPLETED, ITERATION_COMPLETED or OPTIMIZER_STEPPED, on every rank.

        The bus cannot tell two validation sets apart, so it warns if the evaluator gives two results at one step.
        Make an evaluator for each set, and watch each with its own prefix.

        Args:
            evaluator: Your own ignite engine, which your own listener runs.
            prefix: What the names begin with. If the evaluator runs on the trainer's own data object as well as
                on other data, its results on the training data are `train_set/<name>`.
        """
        watcher = self._evaluators.add(evaluator, prefix)

        def take_metrics() -> None:
            watcher.add(evaluator.state, self._run.state if self._run else None)
            if not self._dispatcher.is_open:  # otherwise with the next report, when all of this step's runs are known
                for message in self._evaluators.take_messages():
                    self.publish(message.topic, message.values)

        evaluator.add_event_handler(Events.STARTED, lambda: end_with_own_share(evaluator, prefix, self._run))
        evaluator.add_event_handler(Events.COMPLETED, take_metrics)

    def offered_scores(self) -> list[Scores]:
        """What the watched evaluators report."""
        return self._evaluators.offers()

    def on_attach(self, attachment: Attachment) -> None:
        self._run = attachment.run

    def on_publish(self, topic: str, step: int, values: Mapping[str, Any]) -> None:
        """Take what another handler publishes. An incident is sent at once, and the rest with the next report."""
        shown = showable(values, self._unshowable)
        if is_incident(topic, shown):
            self._send_now(topic, step, shown)
        elif topic == "run_ended":  # the process is about to exit without unwinding
            self._dispatcher.close_from_any_thread(Message(topic, step, shown))
        else:
            self._queue.append(Message(topic, step, shown))

    @on(Events.STARTED, phase=Phase.SEED)
    def _find_evaluators(self, engine: Engine) -> None:
        self._evaluators.start(run_of(engine))

    # Before VALIDATE, whose collectives a rank that evaluates alone would miss.
    @on(Events.STARTED | Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED, phase=Phase.AGREE)
    def _take_scores(self, engine: Engine) -> None:
        if self._evaluators.wanted:
            self._evaluators.settle()

    @on(Events.STARTED, phase=Phase.SYNC)
    def _open(self, engine: Engine) -> None:
        run = run_of(engine)
        if not run.state.resumed:
            self._losses, self._steps, self._smoothed, self._options = Means(), 0, [0.0, 0.0], {}
        self._has_updated = False
        run.state.run_contexts.enter_context(self._unreported.following(run))
        self._divergence.start(run)
        # What a schedule or the optimizer itself has changed since the first start is no new choice.
        self._options = {
            name: self._options.get(name, value) if self._options_at_stop.get(name) == value else value
            for name, value in optimizer_options(run.state).items()
        }
        self._last_start = introduction(run, self._options)
        for sink in self.sinks if run.state.layout.rank == 0 else ():
            if hasattr(type(sink), "watch_model"):
                run.state.run_contexts.enter_context(cast(Any, sink).watch_model(run, self._model_notes))
        run.state.run_contexts.enter_context(self._reporting(run))
        if restart := self._incidents.start(run):
            self._dispatcher.send(restart)

    @on(Events.STEP_SKIPPED, phase=Phase.REPORT)
    def _tell_of_skip(self, engine: Engine) -> None:
        if skip := self._incidents.skip(run_of(engine).state):
            self._dispatcher.send(skip)

    @contextmanager
    def _reporting(self, run: Run) -> Iterator[None]:
        self._start(run, self._last_start)
        try:
            yield
        except BaseException as error:
            self._stop(run, outcome(run, error))
            raise
        self._stop(run, outcome(run, None, self._divergence.non_finite))

    def _stop(self, run: Run, values: dict[str, Any]) -> None:
        self._options_at_stop = optimizer_options(run.state)
        self._queue += self._unreported.take_final() + self._incidents.take_last_skip()
        self._end(run, values)

    def _start(self, run: Run, values: dict[str, Any]) -> None:
        step = run.state.step
        self._dispatcher.silent = run.state.layout.rank > 0
        self._dispatcher.open(
            Message("run_started", step, values), lambda error: Message("run_ended", step, outcome(run, error))
        )

    def _end(self, run: Run, values: dict[str, Any]) -> None:
        self._report(run.engine)
        self._last_ending = values
        self._dispatcher.close(Message("run_ended", run.state.step, values))

    @on(Events.GRADIENTS_READY, phase=Phase.AGREE)
    @same_on_all_ranks
    def _measure_gradients(self, engine: Engine) -> None:
        state = run_of(engine).state
        name = state.window.prefix + "grad_norm"
        if name not in state.metrics and not state.window.skipped and self.when.due_after_update(state):
            state.metrics[name] = state.window.gradient_norm()

    @on(Events.ITERATION_COMPLETED, phase=Phase.MEASURE)
    def _collect(self, engine: Engine) -> None:
        run = run_of(engine)
        if run.state.window.applied:
            self._losses.merge(run.state.window.means, run.state.window.prefix.removeprefix("train/"))
            self._steps += 1
        self._summarize(run)
        if not self._has_updated and run.state.window.applied:
            self._has_updated = True
            if params := first_update(run.state, self._last_start):
                # Ahead of the first report, since it may withdraw the total that the console would show there.
                self._queue.insert(0, Message("params", run.state.step, params))

    @on(Events.ITERATION_COMPLETED, phase=Phase.FINISH)
    def _begin_step(self, engine: Engine) -> None:
        self._unreported.begin_step()

    # As a listener of this event, the bus has its state put back if a resumed run fires the event again.
    @on(Events.EPOCH_STARTED, phase=Phase.PLACE)
    def _begin_epoch(self, engine: Engine) -> None:
        self._queue += self._unreported.take_final()
        self._unreported.begin_epoch()

    @on(Events.EPOCH_COMPLETED | Events.TERMINATE | Events.RUN_ENDING, phase=Phase.PLACE)
    def _begin_ending(self, engine: Engine) -> None:
        self._unreported.begin_ending()

    # Where ignite reads a stream, only these events tell that its last batch has been.
    @on(Events.EPOCH_COMPLETED | Events.RUN_ENDING, phase=Phase.MEASURE)
    def _catch_up(self, engine: Engine) -> None:
        self._summarize(run_of(engine))
        self._queue += self._unreported.take_final()

    @on(Events.RUN_ENDING, phase=Phase.SAVE)
    def _check_weights(self, engine: Engine) -> None:
        self._divergence.check(run_of(engine))
        self._evaluators.finish()

    def _summarize(self, run: Run) -> None:
        state = run.state
        if not self._steps or not self.when.due(state):
            return
        values: dict[str, Any] = {"epoch": state.epoch}
        for name, mean in self._losses.over_ranks(state.layout).items():
            values["train/" + name] = mean
        if "train/loss" in values:
            values["train/loss_avg"] = running_average(self._smoothed, values["train/loss"], self._steps)
        self._incidents.add_to_report(state, values)
        earlier = self._unreported.move_into(values)
        self._queue.insert(0, Message("training_step", state.step, values))
        if earlier:
            self._queue[:0] = earlier
        self._losses, self._steps = Means(), 0

    @on(Events.STARTED | Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED, phase=Phase.REPORT)
    @on(Events.RUN_ENDING, phase=Phase.REPORT)
    def _report(self, engine: IgniteEngine) -> None:
        if self._evaluators.watchers:
            self._queue += self._evaluators.take_messages()
        while self._queue:
            self._dispatcher.send(self._queue.pop(0))

    def state_dict(self) -> dict[str, Any]:
        run = self._run if self._dispatcher.is_open else None
        return {
            "losses": self._losses.totals(),
            "steps": self._steps,
            "smoothed": list(self._smoothed),
            "unreported": self._unreported.saved(),
            "evaluators": self._evaluators.saved(),
            "incidents": self._incidents.saved(),
            "model_notes": self._model_notes,
            "options": self._options,
            "options_at_stop": optimizer_options(run.state) if run else self._options_at_stop,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses, self._steps, self._smoothed = Means(state["losses"]), state["steps"], list(state["smoothed"])
        self._unreported.load(state.get("unreported", {}))
        self._evaluators.load(state.get("evaluators", {}))
        self._incidents.load(state.get("incidents", {}))
        self._model_notes.update(state.get("model_notes", {}))
        self._options, self._options_at_stop = state.get("options", {}), state.get("options_at_stop", {})
