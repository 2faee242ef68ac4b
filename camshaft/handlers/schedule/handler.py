"""Driving a learning-rate scheduler."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import Attachment, Run, Score, check_choice, rate_claims, run_of

from .building import Builder, is_factory
from .driver import Driver, is_scheduler
from .lengths import warn_of_another_length


class Schedule(Handler):
    """Step a learning-rate scheduler, and keep its state in checkpoints.

    Give the handler a scheduler, or a function that builds one from the run's length. A ready-made scheduler draws a
    warning if it was built for another length than the run's. That is checked for torch's one-cycle, cosine,
    polynomial and falling linear schedules, and for those of transformers, diffusers and timm.

    A scheduler is given what its `step` method asks for, and options that do not fit it are refused before the first
    step:

    - torch's, transformers' and diffusers' schedulers get `step()`, after each update or with `per="epoch"`.
    - `ReduceLROnPlateau` and transformers' `GreedyLR` need `metric`, and get `step(score)`.
    - timm's need `per="epoch"`, and get `step(epochs completed)`. One with `t_in_epochs=False` needs no option, and
      gets `step_update(steps completed)`.
    - timm's `PlateauLRScheduler` needs `metric` and a validation that is scheduled in epochs. It gets
      `step(epochs completed, score)` after each epoch. A checkpoint keeps the patience that timm's own state omits.
    - In your own scheduler, a required parameter of `step` gets the epochs completed, the steps completed or the
      score, if it has a name such as `epoch`, `step` or `metric`.

    Under `Alternate`, each optimizer's schedule counts that optimizer's updates. If another step's skips give it more
    updates than were planned, those keep the last rate.

    Args:
        scheduler: A scheduler, or a function `(optimizer, total_steps)` that returns one. The function is called for
            each optimizer as a run starts. `total_steps` is the number of updates, or with `per="epoch"` the number
            of epochs, an unfinished last one included. If a resumed run has another length, or the function sets
            other options, the new schedule is built and advanced to the run's step.
        per: "step" steps the scheduler after each applied update, and "epoch" after each epoch.
        metric: The name of a metric, such as "valid/loss". The scheduler is then stepped after each validation, with
            that metric's value. Do not give `per` as well.
        name: The handler's label in messages, params and checkpoints.
        step: Under `Alternate`, the name of the one step whose optimizers are scheduled.

    Raises:
        TypeError: `scheduler` is neither a scheduler nor a function of two arguments.
        ValueError: `per` or `metric` does not fit the scheduler.

    Examples:
        >>> import torch
        >>> from torch.optim.lr_scheduler import LinearLR
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import Schedule
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> engine = Engine(TrainStep(model, optimizer, torch.nn.MSELoss()))
        >>> schedule = Schedule(lambda optimizer, total_steps: LinearLR(optimizer, 1.0, 0.1, total_steps))
        >>> _ = engine.attach(schedule).run([(torch.ones(2, 4), torch.ones(2, 1))], max_steps=10)
        >>> round(optimizer.param_groups[0]["lr"], 6)
        0.01
    """

    needs = "model"
    shared_state = True
    reported_metrics = ()

    def __init__(
        self,
        scheduler: Any,
        *,
        per: str = "step",
        metric: str | None = None,
        name: str | None = None,
        step: str | None = None,
    ) -> None:
        super().__init__(name=name or (step and f"Schedule({step})"))
        if not is_scheduler(scheduler) and not is_factory(scheduler):
            raise TypeError(
                "scheduler must be a learning-rate scheduler with optimizer, step, state_dict and load_state_dict, "
                "such as one from torch.optim.lr_scheduler, or a function (optimizer, total_steps) that builds one, "
                f"not {scheduler!r}."
            )
        check_choice("per", per, ("step", "epoch"))
        self.scheduler = scheduler
        self.per = per if metric is None else "validation"
        self.metric = metric
        self.step = step
        self._per = per
        self._score = None if metric is None else Score(metric)
        self._given = Driver(scheduler, per, metric) if is_scheduler(scheduler) else None
        self._drivers = [] if self._given is None else [self._given]
        self._builders: list[Builder] = []

    def settings(self) -> dict[str, Any]:
        return super().settings() | ({} if self._given is None else self._given.settings())

    def offered_schedulers(self) -> list[tuple[Any, dict[str, Any]]]:
        """Each scheduler with its options, for the run's params. Those of a function exist once the run has started."""
        return [(driver.scheduler, driver.settings()) for driver in self._drivers]

    def on_attach(self, attachment: Attachment) -> None:
        optimizers = list(
            dict.fromkeys(each for step in attachment.aim(self.step).values() for each in step.optimizers)
        )
        occasions = {self.per}
        if self._given is None:
            self._builders = [Builder(self.scheduler, each, self._per, self.metric) for each in optimizers]
        elif self.scheduler.optimizer in optimizers:
            optimizers = [self.scheduler.optimizer]
            occasions |= {"epoch"} if self._given.takes_epoch and self.metric else set()
        else:
            owner = "this engine" if self.step is None else repr(self.step)
            raise ValueError(
                f"The scheduler drives an optimizer that {owner} does not step. "
                "Build the scheduler on the optimizer that you gave to the step."
            )
        attachment.claim(*rate_claims(map(attachment.run.state.optimizers.index, optimizers), sorted(occasions)))

    @on(Events.STARTED, phase=Phase.SEED)
    def _note_options(self, engine: Engine) -> None:
        for builder in self._builders:
            builder.note_options()

    @on(Events.STARTED, phase=Phase.PLAN)
    def _check(self, engine: Engine) -> None:
        run = run_of(engine)
        if self._given is not None:
            warn_of_another_length(run, self._given)
        elif run.state.epoch_length != 0:  # the loop has the better message for empty data
            run.state.run_contexts.enter_context(self._built(run))
        # Where steps take turns, one's skips give the others more updates than were planned.
        for driver in self._drivers if len(run.steps) > 1 and self.per == "step" else ():
            driver.last_update = run.total_updates(driver.scheduler.optimizer) or math.inf
        if self._score is None:
            return
        self._score.check(run, self.name)
        for driver in self._drivers:
            if getattr(driver.scheduler, "mode", None) == "min":
                Score(self._score.metric).check_mode(run, type(driver.scheduler).__name__)
            if driver.takes_epoch and any(when.steps or when.minutes for when in self._score.schedules(run)):
                raise self._not_by_epoch(driver, "Validate with when=Every(epochs=1).")

    @contextmanager
    def _built(self, run: Run) -> Iterator[None]:
        try:
            self._drivers = [builder.build(run, self.name) for builder in self._builders]
            yield
        finally:
            for builder in self._builders:
                builder.note_end()

    @on(Events.OPTIMIZER_STEPPED, phase=Phase.DECIDE)
    def _after_step(self, engine: Engine) -> None:
        run = run_of(engine)
        for driver in self._drivers:
            if (optimizer := driver.scheduler.optimizer) in run.state.window.optimizers:
                driver.after_update(run.state.epoch, run.updates(optimizer))

    @on(Events.EPOCH_COMPLETED, phase=Phase.PLAN)
    def _after_epoch(self, engine: Engine) -> None:
        if self._score is None:
            self._end_epoch(run_of(engine))

    @on(Events.EPOCH_COMPLETED, phase=Phase.DECIDE)
    def _after_scored_epoch(self, engine: Engine) -> None:
        if self._score is not None:
            self._after_validation(engine)  # a watched evaluator may have run on this event
            self._end_epoch(run_of(engine))

    def _end_epoch(self, run: Run) -> None:
        for driver in self._drivers:
            driver.after_epoch(run.state.epoch, run.updates(driver.scheduler.optimizer))

    @on(Events.STARTED | Events.ITERATION_COMPLETED, phase=Phase.DECIDE)
    def _after_validation(self, engine: Engine) -> None:
        run = run_of(engine)
        if self._score is None or (score := self._score.read(run, self.name)) is None:
            return
        state = run.state
        for driver in self._drivers:
            updates = run.updates(driver.scheduler.optimizer)
            driver.after_validation(state.epoch, updates, score, ends_epoch=state.last_in_epoch)
            within_an_epoch = state.iteration and not state.last_in_epoch and not state.finished
            if driver.takes_epoch and within_an_epoch and not self._score.schedules(run):
                run.stop_and_raise(self._not_by_epoch(driver, "Run the evaluator on EPOCH_COMPLETED."))

    def _not_by_epoch(self, driver: Driver, remedy: str) -> ValueError:
        kind = type(driver.scheduler).__name__
        return ValueError(
            f"{kind} takes one score for each epoch, but {self.metric} is measured within epochs. {remedy}"
        )

    def state_dict(self) -> dict[str, Any]:
        if self._given is not None:
            return self._given.state_dict()
        return {"type": "function", "each": [builder.state_dict() for builder in self._builders]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._given is not None:
            self._given.load_state_dict(state, self.name)
            return
        # What a ready-made scheduler has saved is of no use to a function, whose schedule is joined at the run's step.
        each = state.get("each", [])
        for index, builder in enumerate(self._builders):
            builder.load_state_dict(each[index] if len(each) == len(self._builders) else None)
