"""Where handlers meet without knowing each other."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from camshaft.core.every import Every
from camshaft.core.loss import Counter


class Validation(NamedTuple):
    when: Every
    names: list[str]
    #: Whether there may be further names, such as the terms of a loss.
    open_ended: bool


@dataclass
class Wiring:
    """What handlers ask of the loop and offer to each other. Most of it is set when they attach."""

    handlers: list[Any] = field(default_factory=list)
    #: What only one handler may do, and which one does it.
    claims: dict[str, str] = field(default_factory=dict)
    #: Further objects with a state_dict that belong to the run.
    extra: dict[str, Any] = field(default_factory=dict)

    #: Whether the data's position must be kept, and whether the next batch is wanted early.
    track_position: bool = False
    read_ahead: bool = False
    count_samples: bool = False
    counter: Counter = field(default_factory=Counter)

    device: torch.device | None = None
    #: Whether something keeps the ranks' models equal, and whether it moves the model itself.
    synced: bool = False
    places_model: bool = False
    #: Whether each rank's buffers are its own, and so must be saved for each.
    own_buffers: bool = True
    uneven: str = "fill"
    layout_options: dict[str, Any] = field(default_factory=dict)
    #: Called as `around_pass(objective_fn, reduce)` in place of each training pass's `objective_fn()`.
    around_pass: Callable[[Callable[[], Tensor], bool], Tensor] | None = None

    #: By the prefix of their metrics.
    validations: dict[str, Validation] = field(default_factory=dict)
    #: Every name that a validation has reported.
    validated: set[str] = field(default_factory=set)
    #: Other versions of the parameters, by name, and the one that validation sees.
    weights: dict[str, Callable[[], dict[str, Tensor]]] = field(default_factory=dict)
    scored_weights: str = "raw"

    #: Each is called with a topic, a step and values.
    audience: list[Callable[[str, int, dict[str, Any]], None]] = field(default_factory=list)

    def announce(self, topic: str, step: int, values: dict[str, Any]) -> None:
        for listener in self.audience:
            listener(topic, step, values)
