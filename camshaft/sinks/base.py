"""What the bus hands to its sinks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from time import time as now
from typing import Any


@dataclass(frozen=True, slots=True)
class Message:
    """One report from a run, as the `EventBus` gives it to sinks and subscribers.

    These are the topics and their values. Any other topic is one that you or a handler published.

    - `run_started`: `run_id` (the same after a resume), `resumed`, `resumed_from` (the `path`, `score` and `best` of
      that checkpoint, or None), `rewound_from` (the id of the run that a rewind or a copy branches off),
      `total_steps`, `params`, `defaults` (the default of each param that has one), `tags`, `summary` (a sentence or
      two on the run) and `description` (the table of listeners). The last two are Markdown.
    - `params`: params that are known only after the first step. `total_steps` is "unknown" if an adopted step turns
      out to accumulate gradients by itself.
    - `training_step`: `epoch`, `train/loss`, `train/lr` and the other training metrics.
    - `training_metrics`: the reports of `TrainMetrics`, and numbers that were put in `state.metrics` between two
      reports, or as an epoch or the run ended.
    - `validation`: the validation metrics. Several messages may share a step.
    - `checkpoint`: `path`, `score`, `best` (the path of the best checkpoint that is kept) and `is_best` (whether
      this one beats all before it; always False if the `keep_*` rules may delete the best). The message is sent
      when the write ends, so later steps may come first.
    - `incident`: `kind`, `text`, `count` and any further numbers.
    - `run_ended`: `status` ("FINISHED", "FAILED" or "KILLED"), `reason`, and `urgent`, which asks sinks not to
      wait long.

    Args:
        topic: What kind of report this is.
        step: The number of updates that had been made when the values were measured.
        values: The values by name. A number is a Python number, never a tensor. A vector or a matrix is a list, a
            file is its path, and an image is an object that has `savefig`, as a figure has.
        time: When the message was made, in seconds since 1970. The default is now.

    Examples:
        >>> from camshaft.sinks import Message
        >>> message = Message("validation", 100, {"valid/loss": 0.25})
        >>> message.step, message.values["valid/loss"]
        (100, 0.25)
    """

    topic: str
    step: int
    values: Mapping[str, Any]
    time: float = field(default_factory=now)


class Sink:
    """The base class of whatever records a run. Override `receive`, and give an instance to the `EventBus`.

    Each run sends `run_started` first and `run_ended` last, also when it fails, so open and close resources on those
    messages. One sink may serve several runs in turn. Only the first rank's sinks receive anything.

    Examples:
        >>> import torch
        >>> from camshaft import Engine, TrainStep
        >>> from camshaft.handlers import EventBus
        >>> from camshaft.sinks import Sink
        >>> class Topics(Sink):
        ...     def receive(self, message):
        ...         print(message.step, message.topic)
        >>> model = torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> state = engine.attach(EventBus(Topics())).run([(torch.ones(2, 4), torch.ones(2, 1))] * 10)
        0 run_started
        1 params
        10 training_step
        10 run_ended
    """

    def receive(self, message: Message) -> None:
        """Record one message.

        This runs on the training thread, so keep it quick. An incident may come on another thread, but a sink is
        never given two messages at once. An exception on `run_started` stops the run before its first step. A later
        exception gives one warning, and training goes on.

        Args:
            message: The report. Other sinks get the same object, so do not change its values.
        """
        raise NotImplementedError(f"{type(self).__name__} must define receive(message).")
