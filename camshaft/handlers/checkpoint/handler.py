"""Saving a run, and resuming it."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

from camshaft import Engine, Events, Every, Handler, Phase, on
from camshaft.kit import Attachment, Run, Score, check_choice, check_flags, check_when, notify, plain_numbers, warn
from camshaft.storage.choosing import choose, on_first_rank, settle
from camshaft.storage.errors import CheckpointError
from camshaft.storage.manifest import Manifest
from camshaft.storage.places import as_given, folder_at, location
from camshaft.storage.retention import Retention
from camshaft.storage.writer import Writer

from . import checking, restoring, telling
from .contents import Contents
from .locking import holding
from .settings import CLAIM, Change

_WAIT_FOR_OTHER_RANKS = timedelta(seconds=60)
_SAVE = "save a checkpoint"


class Checkpoint(Handler):
    """Save the whole run on a schedule, and resume it when the program is started again.

    A checkpoint is a folder such as `directory/step_00000500`. It holds the model, the optimizers, the handlers' state,
    the counters, and each rank's random state and position in the data. Nothing is pickled. Training waits only while
    the state is copied to host memory, and a background thread writes the files. The next save and the run's end wait
    for that write. Each finished save fires `Events.CHECKPOINT_SAVED`, and is sent to the sinks as `checkpoint`.

    A checkpoint stays if any of the `keep_*` rules keeps it, and the newest always stays. With no rule, all stay.
    Only files that camshaft wrote are deleted, and a step that is a link to another folder is never pruned.

    While ignite's `FastaiLRFinder` is attached, the handler neither resumes nor saves, and prints a notice. The
    training after the search resumes and saves as usual.

    Args:
        directory: The folder of one run, on a file system that all ranks share, or an `s3://`, `gs://` or `az://`
            URL. One step's folder is refused: pass its parent, and the step as `resume`.
        when: How often to save. The run also saves when it ends, and when it is stopped by `GracefulStop` or
            `request_stop()`.
        keep_last: Keep this many of the newest checkpoints.
        keep_best: Keep this many of the checkpoints with the best `score`. A tie goes to the earlier one.
        score: The validation metric that ranks the checkpoints, such as "valid/loss". `when` must include every step
            at which that metric is measured.
        mode: "min" if a lower `score` is better, or "max" if a higher one is.
        keep_last_models: Keep at least the weights of this many of the newest checkpoints. A checkpoint with only
            weights serves `load_model`, but cannot be resumed.
        keep_best_models: Keep at least the weights of this many of the best checkpoints.
        keep_every: Keep each checkpoint whose step is a multiple of this number.
        resume: True resumes from the newest whole checkpoint, if there is one. A number resumes from that step, and
            False starts from step 0. Checkpoints that are passed over move to the subfolder `earlier_<n>`.
        extra: Further objects to save and restore, by name. Each needs `state_dict` and `load_state_dict`.
        leave_out: The parts not to restore. A part is "optimizer", one of the optimizer's options such as "lr",
            "data" (the epoch starts again), "random", "end" (an early stop), "step" (the state of your own `Step`),
            or the name of a handler or of an object in `extra`. It applies at every start of the program. So unless
            it names only an optimizer's options, remove it before the job can be requeued.
        name: The handler's label in messages and params.
        resume_once: Apply a step or False in `resume` at the first start only. Later starts with the same `resume`
            go on from the newest checkpoint, so the job can be requeued.
        save_frozen: False leaves out the parameters that are frozen, or in no optimizer, when the run starts, and
            their `EMA` averages. The program must then give them the same values at every start, which is checked.
            Such a parameter is saved once it has changed. Buffers and a loss module are always saved.

    Attributes:
        last_saved: The folder or URL of the latest checkpoint that this handler wrote, or None before the first.

    Raises:
        ValueError: An option is out of range, or `keep_best` or `keep_best_models` is given without `score`.
        TypeError: `when` is not an `Every`, or an object in `extra` lacks `state_dict` or `load_state_dict`.
        CheckpointError: Raised by `engine.run`, if the folder cannot be used or resumed from, or a save fails.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, Every, TrainStep
        >>> from camshaft.handlers import Checkpoint
        >>> model = torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> checkpoint = Checkpoint("runs/demo", when=Every(steps=10), keep_last=2)
        >>> state = engine.attach(checkpoint).run([(torch.ones(2, 4), torch.ones(2, 1))], max_steps=25)
        >>> sorted(path.name for path in checkpoint.directory.glob("step_*"))
        ['step_00000020', 'step_00000025']
    """

    needs = "model"
    claims = (CLAIM,)
    reported_metrics = ()
    _run: Run
    _contents: Contents
    _writer: Writer

    def __init__(
        self,
        directory: str | os.PathLike[str],
        when: Every = Every(epochs=1),
        keep_last: int | None = None,
        keep_best: int | None = None,
        score: str | None = None,
        mode: str = "min",
        keep_last_models: int | None = None,
        keep_best_models: int | None = None,
        keep_every: int | None = None,
        resume: bool | int = True,
        extra: Mapping[str, Any] | None = None,
        *,
        leave_out: Iterable[str] = (),
        name: str | None = None,
        resume_once: bool = False,
        save_frozen: bool = True,
    ) -> None:
        super().__init__(name=name)
        check_when(when)
        check_choice("mode", mode, ("min", "max"))
        checking.check_resume(resume, resume_once)
        if (keep_best or keep_best_models) and score is None:
            raise ValueError("Keeping the best checkpoints needs a score, as in Checkpoint(..., score='valid/loss').")
        checking.check_extra(extra)
        check_flags(save_frozen=save_frozen)
        place = location("directory", directory)
        self.directory = as_given(place)
        self.when = when
        self.score = score
        self.mode = mode
        self.resume = resume
        self.resume_once = resume_once
        self.extra = dict(extra or {})
        self.save_frozen = save_frozen
        self.leave_out = [leave_out] if isinstance(leave_out, str) else list(leave_out)
        #: The latest checkpoint that this handler wrote, for listeners of CHECKPOINT_SAVED.
        self.last_saved: Path | str | None = None
        self._retention = Retention(keep_last, keep_best, keep_last_models, keep_best_models, keep_every)
        self._score = None if score is None else Score(score, mode)
        self._folder = folder_at(place.expanduser().absolute())
        self._has_run = self._due = self._idle = False
        self._demanded_in, self._change = -1, Change()
        self._saved: tuple[Any, ...] | None = None
        self._scores: tuple[int, dict[str, float]] = -1, {}
        self._scored_averages = True

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), **asdict(self._retention), "resume_once": self.resume_once or None}

    def save(self) -> Path | str:
        """Save now, and wait until the checkpoint is written.

        Every rank must call it, either between two updates or after the run. From a single rank, or while gradients
        are being accumulated, call `request_save` instead.

        Returns:
            The checkpoint's folder as a `Path`, or its URL as a `str`.

        Raises:
            CheckpointError: The run has not started, an update or a search for the learning rate is under way, not
                every rank called within 60 seconds, the weights are not finite, or the write failed.
        """
        if self._idle and self._run.is_active:
            raise CheckpointError(
                "Nothing is saved while FastaiLRFinder is attached. Call save() in the training after the search."
            )
        if not self._has_run:
            raise CheckpointError("There is nothing to save before the engine has started to run.")
        state, event = self._run.state, self._run.engine.last_event_name
        if state.window.is_open:
            raise CheckpointError(
                "save() was called in the middle of an update, and a checkpoint can be made only between updates. "
                "Call request_save() instead, which saves when the update is done."
            )
        if state.layout.world_size > 1:
            try:
                state.layout.host("on demand").gather(b"\0", _WAIT_FOR_OTHER_RANKS)
            except RuntimeError as error:
                raise CheckpointError("Not every rank called save(). From one rank, call request_save().") from error
        with ExitStack() as stack:
            if not self._run.is_active:
                stack.enter_context(self._holding_the_folder())
            self._take_snapshot()
            if not self._collect(wait=True):
                raise CheckpointError(f"Step {state.step} was not saved, since its weights are not finite.")
        # Handlers that have not yet had their turn in this iteration, such as a schedule, will change the state.
        self._demanded_in = state.iteration
        if event not in (Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED, Events.COMPLETED):
            self._saved = None
        return as_given(self._folder.step_path(state.step))

    def request_save(self) -> None:
        """Ask all ranks to save at the end of the current update. Any one rank may call this, at any time."""
        self._run.ask(_SAVE)

    def on_attach(self, attachment: Attachment) -> None:
        self._run, self._contents = attachment.run, Contents(attachment.run, save_frozen=self.save_frozen)
        attachment.need_data(position=True)
        for name, holder in self.extra.items():
            attachment.add_state(name, holder)

    @contextmanager
    def _holding_the_folder(self) -> Iterator[None]:
        layout = self._run.state.layout
        with holding(self._folder, self._run), ExitStack() as stack:
            self._writer = Writer(self._folder, self._retention, layout)
            if layout.world_size > 1:
                layout.host_group("on demand")
            stack.callback(self._contents.end)
            yield

    @on(Events.STARTED, phase=Phase.RESTORE)
    def _restore(self, engine: Engine) -> None:
        run, state = self._run, self._run.state
        run.resumed_from, self._idle = None, checking.is_rate_search(run)
        if self._idle:
            if state.layout.rank == 0:
                notify(f"FastaiLRFinder is attached, so this run is not resumed from {self.directory} or saved there.")
            return
        if self._score is not None:
            checking.check_schedules(run, self._score, self.when, self.name)
            self._score.check_mode(run, self.name)
        self._contents.begin()
        state.run_contexts.enter_context(self._holding_the_folder())
        # `resume` applies to this engine's first run. A second run goes on from the newest checkpoint.
        choice = choose(self._folder, state.layout, True if self._has_run else self.resume, once=self.resume_once)
        self._saved, self._scores, self._due, self._demanded_in = None, (-1, {}), False, -1
        progress, self._change = None, Change()
        if choice.reader is not None:
            progress, self._change = restoring.restore(self._contents, choice.reader, self.leave_out)
        run_id, rewound_from = on_first_rank(state.layout, lambda: settle(self._folder, choice))
        self._has_run = True
        if choice.reader is None or progress is None:
            return
        run.resume(progress, run_id or run.id, rewound_from)
        self._saved, self._scores = self._moment(), (state.step, choice.reader.manifest.scores)
        had_averages = self._score is not None and choice.reader.has("ema")
        self._scored_averages = not had_averages or choice.reader.manifest.scored_weights == "ema"
        best_step = on_first_rank(state.layout, lambda: self._folder.best_step(self._ranked_by()))
        run.resumed_from = telling.description(self._folder, choice.reader.manifest, self.score, best_step)
        if state.layout.rank == 0:
            telling.tell_of_resume(state, self.directory, choice.reader.folder)
            if not state.finished and progress.random is not None:
                restoring.warn_if_inexact(self._contents, choice.reader.manifest, progress.random)
            if state.finished and best_step is not None and choice.reader.manifest.ranked_by != self._ranked_by():
                telling.tell_of_unsaved_ranking(choice.reader.manifest, best_step)

    @on(Events.STARTED, phase=Phase.PLAN)
    def _know_the_frozen_weights(self, engine: Engine) -> None:
        if not self._idle:
            self._contents.frozen.settle(self._contents.averages())

    def _ranked_by(self) -> list[str] | None:
        return None if self.score is None else [self.score, self.mode]

    @on(Events.STARTED | Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED, phase=Phase.MEASURE)
    def _note_scores(self, engine: Engine) -> None:
        run, state = self._run, self._run.state
        if not state.validation or not run.new_scores:
            return
        scores = (self._scores[1] if self._scores[0] == state.step else {}) | plain_numbers(run.new_scores)
        if self._score is not None and (score := self._score.read(run, self.name)) is not None:
            if state.window.is_open:
                run.stop_and_raise(checking.scored_within_a_window(self._score, self.name))
                return
            scores[self._score.metric], self._scored_averages = score, self._score.is_of_averages(run)
            self._due = True  # before the first step too
        self._scores = state.step, {name: value for name, value in scores.items() if math.isfinite(value)}
        self._saved = None

    @on(Events.ITERATION_COMPLETED, phase=Phase.SAVE)
    def _save_after_window(self, engine: Engine) -> None:
        state = self._run.state
        self._collect(wait=False)
        if state.window.is_open:
            return
        self._contents.prove_once()
        self._due |= self._run.take(_SAVE) or state.stop_reason is not None or self.when.due(state)
        self._due |= self._demanded_in == state.iteration
        if not state.last_in_epoch:  # otherwise after EPOCH_COMPLETED, so that a resume need not repeat that
            self._save_if_due(engine)

    @on(Events.EPOCH_COMPLETED | Events.TERMINATE_SINGLE_EPOCH, phase=Phase.SAVE)
    def _save_after_epoch(self, engine: Engine, iter_counter: int = 0) -> None:
        if not self._run.state.in_epoch:
            self._save_if_due(engine)

    def _save_if_due(self, engine: Engine) -> None:
        if self._due and not self._idle and self._saved != self._moment():
            self._take_snapshot()
        self._due = False

    # After the report, or a kill could leave a checkpoint whose step was never reported.
    @on(Events.ITERATION_COMPLETED | Events.EPOCH_COMPLETED | Events.EPOCH_STARTED, phase=Phase.FINISH)
    def _start_writing(self, engine: Engine) -> None:
        if not self._idle:
            self._writer.start()

    @on(Events.EPOCH_STARTED, phase=Phase.SAVE)
    def _save_the_baseline(self, engine: Engine) -> None:
        if not self._run.state.iteration:
            self._save_if_due(engine)

    @on(Events.RUN_ENDING, phase=Phase.RESTORE)
    def _recall_why_it_ended(self, engine: Engine) -> None:
        state = self._run.state
        if state.stopped_early and state.stop_reason is None:
            state.stop_reason = self._contents.end_reason

    @on(Events.RUN_ENDING, phase=Phase.SAVE)
    def _save_at_the_end(self, engine: Engine) -> None:
        self._due |= self._run.state.iteration > 0
        self._save_if_due(engine)
        self._collect(wait=True)

    @on(Events.EXCEPTION_RAISED, phase=Phase.SAVE)
    def _finish_the_write_under_way(self, engine: Engine, error: BaseException) -> None:
        if not self._has_run or self._idle:
            return
        try:
            self._collect(wait=True)
        except CheckpointError as failure:
            if failure is not error:
                warn(str(failure))
        if isinstance(error, KeyboardInterrupt) and self._run.state.layout.rank == 0:
            telling.tell_of_interruption(self._run.state, self._folder)

    def _moment(self) -> tuple[Any, ...]:
        state = self._run.state
        return state.step, state.iteration, state.in_epoch, state.stopped_early

    def _take_snapshot(self) -> None:
        self._collect(wait=True)  # the new snapshot reuses the buffers of the previous write
        run, step = self._run, self._run.state.step
        snapshot = self._contents.snapshot()
        # Protect the old checkpoints now and not at the resume, since a changed program may never save.
        change, self._change = self._change, Change()
        if any(change):
            on_first_rank(run.state.layout, lambda: self._folder.protect_all(unranked=change.of_scores))
        manifest = Manifest(
            step=step,
            run_id=run.id,
            ranks=self._contents.ranks(),
            scores=self._scores[1] if self._scores[0] == step else {},
            ranked_by=self._ranked_by(),
            scored_weights="ema" if snapshot.has("ema") and self._scored_averages else "raw",
            files={},
        )
        self._writer.prepare(snapshot, manifest)
        self._saved = self._moment()

    def _collect(self, *, wait: bool) -> bool:
        """Pass on the outcome of a write that has ended. Returns whether it made a checkpoint."""
        if self._idle and self._run.is_active:
            return False
        written = self._writer.collect(wait=wait)
        if self._writer.failure is not None:
            if wait:
                raise self._writer.failure
            # Stop the run, so that all ranks raise the failure together as it ends.
            cast(Engine, self._run.engine).request_stop(reason="a checkpoint could not be written")
        if written is None:
            return False
        step = written.manifest.step
        if written.non_finite is not None:
            warn(f"Step {step} is not saved, since {written.non_finite} is not finite. The earlier checkpoints stay.")
            return False
        self.last_saved = as_given(self._folder.step_path(step))
        values = telling.description(self._folder, written.manifest, self.score, written.best_step)
        values["is_best"] = written.best_step == step and self._retention.keeps_the_best
        self._run.publish("checkpoint", values, step)
        self._run.fire(Events.CHECKPOINT_SAVED)
        return True
