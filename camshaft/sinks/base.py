"""What the bus hands to its sinks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from time import time as now
from typing import Any


@dataclass(frozen=True, slots=True)
class Message:
    """One report. Numbers in `values` are Python numbers, never tensors.

    | topic | values |
    |---|---|
    | `run_started` | `run_id`, `resumed`, `resumed_from`, `rewound_from`, `total_steps`, `params`, `tags` and more |
    | `params` | settings that are known only after the first step |
    | `training_step` | `epoch`, `train/loss`, `train/lr` and the other training metrics |
    | `training_metrics` | numbers from `state.metrics` that were set between two reports; those of `TrainMetrics` |
    | `validation` | the validation metrics |
    | `checkpoint` | `path`, `score`, `best` |
    | `incident` | `kind`, `text`, `count` and any further numbers: a skip, a rollback, a hang, a restart |
    | `run_ended` | `status`, `reason`, `urgent` |

    Any other topic is the user's, and its values are what `EventBus.publish` takes. A vector or a matrix
    arrives as lists, and an image as an object that has `savefig`, like a figure.
    """

    topic: str
    step: int
    values: Mapping[str, Any]
    time: float = field(default_factory=now)


class Sink:
    """Where messages go. Override `receive`.

    Each run sends `run_started` first and `run_ended` last, whatever happens between them, so
    open and close resources there. Only the first rank's sinks receive anything. An `incident`
    may come on another thread, but never while `receive` is still at work on a message.
    """

    def receive(self, message: Message) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define receive(message).")
