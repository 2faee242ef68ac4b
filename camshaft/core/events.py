"""What happens in a run, and the order of the handlers within each event."""

from collections.abc import Iterator
from enum import Enum, auto
from functools import cached_property

from ignite.engine import EventEnum
from ignite.engine import Events as IgniteEvents


class StepEvents(EventEnum):
    STEP_STARTED = "step_started"
    FORWARD_STARTED = "forward_started"
    FORWARD_COMPLETED = "forward_completed"
    BACKWARD_STARTED = "backward_started"
    BACKWARD_COMPLETED = "backward_completed"
    GRADIENTS_READY = "gradients_ready"
    OPTIMIZER_STEPPED = "optimizer_stepped"
    STEP_SKIPPED = "step_skipped"
    VALIDATION_STARTED = "validation_started"
    VALIDATION_FORWARD_STARTED = "validation_forward_started"
    VALIDATION_FORWARD_COMPLETED = "validation_forward_completed"
    VALIDATION_COMPLETED = "validation_completed"
    VALIDATION_BATCH_READ = "validation_batch_read"
    CHECKPOINT_SAVED = "checkpoint_saved"
    RUN_ENDING = "run_ending"


#: The attribute of the state that a filter such as `every=2` counts.
COUNTERS: dict[EventEnum, str] = {
    **dict.fromkeys(StepEvents, "step"),
    StepEvents.STEP_STARTED: "next_step",
    StepEvents.GRADIENTS_READY: "next_step",
    StepEvents.STEP_SKIPPED: "skipped_steps",
    StepEvents.FORWARD_STARTED: "iteration",
    StepEvents.FORWARD_COMPLETED: "iteration",
    StepEvents.BACKWARD_STARTED: "iteration",
    StepEvents.BACKWARD_COMPLETED: "iteration",
}


class _Iterable(type):
    def __iter__(cls) -> Iterator[EventEnum]:
        return (member for member in vars(cls).values() if isinstance(member, EventEnum))


class Events(metaclass=_Iterable):
    """The moments of a run at which listeners are called, in the order in which they fire.

    The events that ignite has too are ignite's own objects. A *window* is the batches of one update.

    Call an event to filter it, as in `Events.OPTIMIZER_STEPPED(every=2)`. STEP_STARTED, GRADIENTS_READY and
    OPTIMIZER_STEPPED count steps, so `every=2` means steps 2, 4 and 6 for all three. The forward and backward events
    count iterations, the validation events count steps, and STEP_SKIPPED counts skipped steps.

    Attributes:
        STARTED: A run begins. The model is placed and a checkpoint is restored within this event.
        EPOCH_STARTED: An epoch begins, or a run resumes within one. On such a resume, what the listeners do to random
            states, optimizer options, their handler's state and a checkpoint's `extra` objects is undone, since they
            did it the first time too. What they do to the weights is not undone.
        GET_BATCH_STARTED: A batch is about to be read.
        GET_BATCH_COMPLETED: The batch is in `state.batch`.
        ITERATION_STARTED: The step is about to get the batch.
        STEP_STARTED: The batch is the first of a window. The last update's gradients have been dropped.
        FORWARD_STARTED: The forward pass is next. You may replace `state.batch`.
        FORWARD_COMPLETED: The loss is next. You may replace `state.prediction` and `state.target`.
        BACKWARD_STARTED: The backward pass is next. You may replace `state.objective`, which is the batch's mean loss.
        BACKWARD_COMPLETED: The batch's gradients have been added to the window's.
        GRADIENTS_READY: The window's last backward pass is done, and the update is next. This event fires for
            a skipped update too, so check `state.window.skipped`.
        OPTIMIZER_STEPPED: The update was applied, and `state.step` has counted it.
        STEP_SKIPPED: The update was left out. `state.window.skipped` gives the reason.
        ITERATION_COMPLETED: The batch is done. Validations, saves and reports that are due happen within this event.
        VALIDATION_STARTED: A validation begins. The modules enter eval mode after the phase DISTRIBUTE.
        VALIDATION_BATCH_READ: A validation batch has been read. This event fires once for each batch, however many
            forward passes the step makes of it.
        VALIDATION_FORWARD_STARTED: As FORWARD_STARTED, in a validation.
        VALIDATION_FORWARD_COMPLETED: As FORWARD_COMPLETED, in a validation.
        VALIDATION_COMPLETED: The validation is done, and the model has its training modes and weights again.
        CHECKPOINT_SAVED: This rank has noticed that a checkpoint is written, and `checkpoint.last_saved` is its folder.
            Ranks notice at different steps, so a listener of this event must not wait for other ranks.
        TERMINATE_SINGLE_EPOCH: `terminate_epoch()` has cut the epoch short.
        EPOCH_COMPLETED: The epoch is done. A save that is due on the epoch's last batch happens here.
        TERMINATE: The run was interrupted, as by `request_stop()`, `terminate()` or a signal.
        RUN_ENDING: The last checkpoint is made here, before listeners of COMPLETED can change the weights.
            This event fires even where COMPLETED is skipped.
        COMPLETED: The run has ended or was interrupted, without an exception.
        EXCEPTION_RAISED: The run has failed, and listeners are given the exception. This event fires once, and
            leads to no save. The exception is then raised, whether or not anything listens.
        DATALOADER_STOP_ITERATION: The data has run out. Only ignite's engine fires this event.
        INTERRUPT: `interrupt()` has paused the run. Only ignite's engine fires this event.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, Events, TrainStep
        >>> model = torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> _ = engine.add_event_handler(Events.OPTIMIZER_STEPPED(every=2), lambda: print(engine.state.step))
        >>> _ = engine.run([(torch.ones(8, 4), torch.ones(8, 1))], max_steps=5)
        2
        4
    """

    STARTED = IgniteEvents.STARTED
    EPOCH_STARTED = IgniteEvents.EPOCH_STARTED
    GET_BATCH_STARTED = IgniteEvents.GET_BATCH_STARTED
    GET_BATCH_COMPLETED = IgniteEvents.GET_BATCH_COMPLETED
    ITERATION_STARTED = IgniteEvents.ITERATION_STARTED
    STEP_STARTED = StepEvents.STEP_STARTED
    FORWARD_STARTED = StepEvents.FORWARD_STARTED
    FORWARD_COMPLETED = StepEvents.FORWARD_COMPLETED
    BACKWARD_STARTED = StepEvents.BACKWARD_STARTED
    BACKWARD_COMPLETED = StepEvents.BACKWARD_COMPLETED
    GRADIENTS_READY = StepEvents.GRADIENTS_READY
    OPTIMIZER_STEPPED = StepEvents.OPTIMIZER_STEPPED
    STEP_SKIPPED = StepEvents.STEP_SKIPPED
    ITERATION_COMPLETED = IgniteEvents.ITERATION_COMPLETED
    VALIDATION_STARTED = StepEvents.VALIDATION_STARTED
    VALIDATION_BATCH_READ = StepEvents.VALIDATION_BATCH_READ
    VALIDATION_FORWARD_STARTED = StepEvents.VALIDATION_FORWARD_STARTED
    VALIDATION_FORWARD_COMPLETED = StepEvents.VALIDATION_FORWARD_COMPLETED
    VALIDATION_COMPLETED = StepEvents.VALIDATION_COMPLETED
    CHECKPOINT_SAVED = StepEvents.CHECKPOINT_SAVED
    TERMINATE_SINGLE_EPOCH = IgniteEvents.TERMINATE_SINGLE_EPOCH
    EPOCH_COMPLETED = IgniteEvents.EPOCH_COMPLETED
    TERMINATE = IgniteEvents.TERMINATE
    RUN_ENDING = StepEvents.RUN_ENDING
    COMPLETED = IgniteEvents.COMPLETED
    EXCEPTION_RAISED = IgniteEvents.EXCEPTION_RAISED
    DATALOADER_STOP_ITERATION = IgniteEvents.DATALOADER_STOP_ITERATION
    INTERRUPT = IgniteEvents.INTERRUPT


class CallCount:
    """Numbers the calls of listeners, which shows whether one comes right after another."""

    begun = 0


class Phase(Enum):
    """The order of the listeners within one event. The phases run in the order of this list.

    Within a phase, handlers run in the order of their names. Plain functions and ignite's handlers run after
    them at DEFAULT, in the order in which they were added. Any phase can be used with any event.

    Attributes:
        PLACE: The model and the batches are moved to the device.
        PARTITION: Layers are split for tensor parallelism.
        DISTRIBUTE: The model is prepared for DDP, or is sharded.
        ALLOCATE: A model on the meta device gets its memory, which holds zeros until INITIALIZE.
        COMPILE: The model is compiled.
        SEED: The random generators are seeded.
        RESTORE: A checkpoint is loaded.
        INITIALIZE: A model that was on the meta device gets its values.
        PLAN: The run's length is known, so schedules are set up.
        SYNC: The gradients are averaged over the ranks.
        UNSCALE: The fp16 loss scale is taken out of the gradients.
        NORMALIZE: The gradients become those of the mean over all of the window's targets.
        GUARD: The gradients are checked.
        CLIP: The gradients are clipped.
        DEFAULT: Plain functions run, and the listeners that name no phase.
        SCALE: The objective is multiplied by the fp16 loss scale.
        AGREE: Requests, such as one to end the epoch, are settled.
        VALIDATE: Validations run.
        DECIDE: Early stopping and schedules act on the scores.
        MEASURE: The values of a report are summed up.
        SAVE: A checkpoint is saved.
        REPORT: The report is sent to the sinks.
        FINISH: Listeners run that must come last.

    Examples:
        >>> from camshaft import Phase
        >>> Phase.GUARD.position < Phase.CLIP.position < Phase.DEFAULT.position
        True
    """

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[str]) -> str:
        return name.lower()  # no numbers, so that a phase can be added anywhere

    PLACE = auto()
    PARTITION = auto()
    DISTRIBUTE = auto()
    ALLOCATE = auto()
    COMPILE = auto()
    SEED = auto()
    RESTORE = auto()
    INITIALIZE = auto()
    PLAN = auto()
    SYNC = auto()  # before UNSCALE, or one rank would skip an overflow that the others apply
    UNSCALE = auto()
    NORMALIZE = auto()
    GUARD = auto()
    CLIP = auto()
    DEFAULT = auto()
    SCALE = auto()  # after DEFAULT, so that what users add to the objective is scaled too
    AGREE = auto()
    VALIDATE = auto()
    DECIDE = auto()
    MEASURE = auto()  # before SAVE, so that the saved state knows what has been reported
    SAVE = auto()
    REPORT = auto()
    FINISH = auto()

    @cached_property
    def position(self) -> int:
        """The phase's place in the order, from 0. A later release may add phases, so only compare it."""
        return list(Phase).index(self)
