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
    """Ignite's own events and ours, in the order in which they fire."""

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
    #: Once for each batch, however many forward passes the step makes of it.
    VALIDATION_BATCH_READ = StepEvents.VALIDATION_BATCH_READ
    VALIDATION_FORWARD_STARTED = StepEvents.VALIDATION_FORWARD_STARTED
    VALIDATION_FORWARD_COMPLETED = StepEvents.VALIDATION_FORWARD_COMPLETED
    VALIDATION_COMPLETED = StepEvents.VALIDATION_COMPLETED
    CHECKPOINT_SAVED = StepEvents.CHECKPOINT_SAVED
    TERMINATE_SINGLE_EPOCH = IgniteEvents.TERMINATE_SINGLE_EPOCH
    EPOCH_COMPLETED = IgniteEvents.EPOCH_COMPLETED
    TERMINATE = IgniteEvents.TERMINATE
    #: Before COMPLETED, whose listeners may replace the weights, and even where COMPLETED is skipped.
    RUN_ENDING = StepEvents.RUN_ENDING
    COMPLETED = IgniteEvents.COMPLETED
    EXCEPTION_RAISED = IgniteEvents.EXCEPTION_RAISED
    DATALOADER_STOP_ITERATION = IgniteEvents.DATALOADER_STOP_ITERATION
    INTERRUPT = IgniteEvents.INTERRUPT


class Phase(Enum):
    """The order within one event. Plain functions and ignite's handlers run at DEFAULT."""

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
        return list(Phase).index(self)
