"""Measuring the model on the batches that it trains on."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from camshaft import Engine, Events, Every, Handler, Phase, on
from camshaft.kit import Attachment, Run, Scores, check_when, same_on_all_ranks, warn

from . import held
from .copying import keeps_its_own_sums, own_copy
from .metric_set import naming
from .period import Period
from .reporting import stale_entries, warn_of_unlogged
from .tally import by_path, check_metrics

_ENGINES_OWN = ("lr", "grad_norm", "loss_avg")
_MANY_STEPS, _MANY_BYTES = 16, 2**30


class TrainMetrics(Handler):
    """Report metrics as `train/<name>`, over the training batches of all ranks since the last report.

    The handler makes no forward pass of its own, and does not change the training. The metrics see each batch in
    training mode, with the weights from before that batch's update. `EarlyStopping`, `Checkpoint(score=...)` and
    `Schedule(metric=...)` can read `train/<name>` at each report, also with no `Validate`. The report is then in
    `state.validation`. If a metric fails to compute, the run is saved and then raises the error.

    What the metrics see:

    - A skipped update's batches are left out, as they are of `train/loss`. So is a filler, the batch that a rank
      repeats when it has run out of data before the others. Outputs are therefore held until their update. Beyond
      256 MiB they are counted at once, with a warning if the update is then skipped.
    - Each backward pass counts, so a `RolloutStep` is measured over the leads that have a loss. A step that pools
      several results in one pass lists each `Scored` in its output's `parts`. Batches that a step runs again for the
      same update, as SAM does, count only the first time.
    - If the model computes its own loss, the prediction is all that the model returns. Pick the logits in your
      function or in the metric's `output_transform`.
    - An adopted step function must return `{"y_pred": prediction, "y": target, "loss": loss}`.

    A run that resumes between two reports gives the same report as an uninterrupted one. For that, a checkpoint holds
    each attribute in which a metric differs from an unused copy:

    - Such attributes must be tensors, arrays, numbers or text, in lists, tuples, sets, dicts or further objects.
      With a `Checkpoint`, anything else is refused after the first step. Give such a metric `state_dict` and
      `load_state_dict`, which are then used instead. State outside the metric, such as a global, is not saved.
    - On another number of ranks, or with other metrics, the sums start again. A warning says which steps the next
      report leaves out.

    What it costs:

    - A metric that keeps its batches grows until the next report, and so do the checkpoints in between. On several
      ranks, batches are also kept for a metric that does not declare its sums, and each is copied to the host. A
      warning comes once a rank keeps over 1 GiB. Report more often, or use a metric that keeps only sums.
    - Otherwise the handler waits for a GPU only at a report, or for a function whose count cannot be read. A metric
      may wait by itself. To make that rarer, pass `device=` to ignite's, and `validate_args=False` to torchmetrics'.

    Args:
        metrics: Metrics by name, of any kind that `Validate` takes. The handler works on copies, so `Validate` may
            be given the same objects. The copies share modules that have parameters, such as a pretrained network.
        when: How often to report. There is also a report at the run's end. Sinks get each at once, as
            `training_metrics`, whatever the schedule of the `EventBus`.
        step: Under `Alternate`, the name of the step to measure, which is then required. The metrics are reported
            as `train/<step>/<name>`. Attach one handler for each step.
        name: The handler's label in messages, params and checkpoints. A second one for the same step needs a name.

    Raises:
        TypeError: `when` is not an `Every`, or `metrics` is not a dict of metric instances and functions.
        ValueError: There is no metric, or one has a name that is taken, such as "loss" or "lr".

    Examples:
        >>> import torch
        >>> from ignite.metrics import Accuracy
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import TrainMetrics
        >>> model = torch.nn.Linear(2, 2, bias=False)
        >>> _ = torch.nn.init.eye_(model.weight)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.CrossEntropyLoss()))
        >>> batches = [(torch.eye(2), torch.tensor([0, 1])), (torch.eye(2), torch.tensor([0, 0]))]
        >>> engine.attach(TrainMetrics({"accuracy": Accuracy()})).run(batches).metrics["train/accuracy"]
        0.75
    """

    needs = "model"
    reported_metrics = ()
    _run: Run

    def __init__(
        self,
        metrics: Mapping[str, Any],
        when: Every = Every(epochs=1),
        *,
        step: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name or (None if step is None else f"TrainMetrics({step})"))
        check_when(when)
        check_metrics(metrics)
        named = dict(by_path(metrics or {}))
        if not named:
            raise ValueError("TrainMetrics needs at least one metric, as in TrainMetrics({'accuracy': Accuracy()}).")
        self.metrics = dict(metrics)
        self.when = when
        self.step = step
        self._prefix = "train/" if step is None else f"train/{step}/"
        self._names = [self._prefix + name for name in named]
        _refuse_taken(self._prefix + name for name in named if name in _ENGINES_OWN)
        self._unused = own_copy(named)
        for key, metric in self._unused.items():
            if keeps_its_own_sums(metric):
                with naming(key):
                    metric.reset()
        self._period: Period | None = None
        self._loaded: dict[str, Any] | None = None
        self._held = held.Held()
        self._is_last_pass = self._has_all_passes = self._warned_of_size = False
        self._unlogged: set[str] = set()

    def on_attach(self, attachment: Attachment) -> None:
        if len(steps := attachment.aim(self.step)) > 1:
            raise ValueError(
                f"The outputs of the steps {' and '.join(steps)} cannot be mixed in one metric. "
                f"Give {self.name} a step= that names the step to measure."
            )
        attachment.claim(*(f"report {name}" for name in self._names))
        attachment.wrap_passes(self._note_pass)
        self._run = attachment.run

    def offered_scores(self) -> Scores:
        """The names of the metrics that this handler reports, and their schedule."""
        return Scores(self._names, self.when)

    @on(Events.STARTED, phase=Phase.PLAN)
    def _start(self, engine: Engine) -> None:
        state = self._run.state
        loaded, self._loaded = self._loaded if state.resumed else None, None
        if self._period is None or loaded is not None or not state.resumed:
            self._period = Period(self._unused, state)
        if loaded:
            if (misfit := self._period.misfit(loaded)) is None:
                self._period.load_state_dict(loaded)
            elif loaded["steps"]:
                warn(
                    f"{self.name} cannot use the running totals in the checkpoint, since {misfit}. Its next report "
                    f"covers only the steps after step {state.step}, and leaves out the {loaded['steps']} before."
                )

    # Taking the outputs

    @on(Events.STEP_STARTED, phase=Phase.PLACE)
    def _open_window(self, engine: Engine) -> None:
        self._held, self._has_all_passes = held.Held(), False

    def _note_pass(self, forward: Callable[[], Tensor], last: bool) -> Tensor:
        self._is_last_pass = last
        return forward()

    @on(Events.BACKWARD_COMPLETED, phase=Phase.PLACE)
    @same_on_all_ranks
    def _take_pass(self, engine: Engine) -> None:
        if self._has_all_passes:  # the window is being repeated, with other weights
            return
        self._has_all_passes = self._is_last_pass
        if self._is_its_turn() and not self._run.state.filler:
            self._add(self._held.hold(held.outputs_of_a_pass(self._run.state), last=self._is_last_pass))

    @on(Events.OPTIMIZER_STEPPED, phase=Phase.PLACE)
    @on(Events.ITERATION_COMPLETED, phase=Phase.SYNC)
    def _take_adopted_batch(self, engine: Engine) -> None:
        run, state = self._run, self._run.state
        if run.step is None and not self._has_all_passes:
            output, self._has_all_passes = held.output_of_an_adopted_step(state), not state.window.is_open
            if not state.filler:
                self._add(self._held.hold([output], last=self._has_all_passes))

    @on(Events.OPTIMIZER_STEPPED, phase=Phase.SYNC)
    def _add_window(self, engine: Engine) -> None:
        if self._period is not None and self._is_its_turn():
            self._check_names(self._names)
            self._add(self._held.take())
            self._period.steps += 1
            self._watch_size(self._period)

    @on(Events.STEP_SKIPPED, phase=Phase.SYNC)
    def _drop_window(self, engine: Engine) -> None:
        if self._held.overflowed:
            warn(
                f"An update was skipped, but {self.name} has counted some of its batches: their outputs, of over "
                f"{held.MOST_BYTES >> 20} MiB, were too large to hold back until the update."
            )
        self._held.take()

    def _is_its_turn(self) -> bool:
        return self.step in (None, self._run.state.window.turn)

    def _add(self, outputs: list[held.Output]) -> None:
        if outputs and self._period is not None:
            self._period.add(outputs)

    def _check_names(self, names: Iterable[str]) -> None:
        run = self._run
        _refuse_taken(name for name in names if name in run.state.metrics and name not in run.validated)

    def _watch_size(self, period: Period) -> None:
        if self._warned_of_size or period.steps < _MANY_STEPS or period.steps.bit_count() > 1:
            return
        if (size := period.kept_bytes()) > _MANY_BYTES:
            self._warned_of_size = True
            warn(
                f"After {period.steps} steps, the metrics of {self.name} keep {size / 2**30:.1f} GiB on this rank, "
                "and a checkpoint holds that too. Report more often with when=, or use metrics that keep only sums."
            )

    # Reporting

    @on(Events.ITERATION_COMPLETED, phase=Phase.VALIDATE)
    def _report_scores(self, engine: Engine) -> None:
        if results := self._measure_if_due():
            self._run.report_validation(results, "training_metrics")

    # An early end is decided after Phase.VALIDATE, and where ignite reads the data an epoch may end unannounced.
    @on(Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED | Events.RUN_ENDING, phase=Phase.MEASURE)
    def _catch_up(self, engine: Engine) -> None:
        if results := self._measure_if_due():
            self._run.state.metrics.update(results)
            self._run.validated.update(results)  # or the bus would send the numbers again, from state.metrics
            self._run.publish("training_metrics", results)

    def _measure_if_due(self) -> dict[str, Any]:
        run, state = self._run, self._run.state
        if self._period is None or not self._period.steps or not self.when.due(state):
            return {}
        try:
            results = {self._prefix + name: value for name, value in self._period.finish().items()}
            self._check_names(results)
        except Exception as error:  # the weights are sound, so they are saved first
            run.stop_and_raise(error)
            return {}
        for name in stale_entries(state.metrics, results):
            del state.metrics[name]
        warn_of_unlogged(run, results, self._unlogged)
        return results

    def state_dict(self) -> dict[str, Any]:
        if self._loaded is not None:
            return self._loaded
        return {} if self._period is None else self._period.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state  # until the run starts, when the ranks and the device are known


def _refuse_taken(names: Iterable[str]) -> None:
    for name in names:
        raise ValueError(f"{name} is reported already, so TrainMetrics cannot report it. Give the metric another name.")
