"""What the attached handlers have asked of the loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from torch import Tensor

from camshaft.core.events import Phase

#: Called as `wrapper(forward, last)`, and returns `forward()`. `last` marks the window's last pass.
PassWrapper = Callable[[Callable[[], Tensor], bool], Tensor]


class Claim(StrEnum):
    """A job that only one handler on an engine may do. List it in `Handler.claims`.

    The engine and the built-in handlers act on these claims. Any other text is a claim too, and only keeps two
    handlers from making it.

    Attributes:
        SYNC_GRADIENTS: Make the ranks' gradients equal. A run on several ranks is refused unless a handler claims
            this, or the model is distributed already.
        SYNC_BUFFERS: Keep the ranks' buffers equal, so that one rank's copy is enough to save.
        PLACE_MODEL: Put the model on the device, so that no other handler moves the whole model there.
        SPLIT_LAYERS: Cut single layers over ranks, so that each rank holds only a part of the model.
        COUNT_SAMPLES: Fix the samples of each update, so that the loader's batch size no longer changes the result.

    Examples:
        >>> from camshaft import Engine, Handler
        >>> from camshaft.kit import Claim
        >>> class MySync(Handler):
        ...     claims = (Claim.SYNC_GRADIENTS,)
        >>> Engine(lambda engine, batch: None).attach(MySync(name="one"), MySync(name="two"))
        Traceback (most recent call last):
        ValueError: ...both would synchronise the gradients...
    """

    SYNC_GRADIENTS = "synchronise the gradients"
    SYNC_BUFFERS = "keep the buffers equal"
    PLACE_MODEL = "move the model to the device"
    SPLIT_LAYERS = "split the layers over ranks"
    COUNT_SAMPLES = "set the number of samples in an update"


@dataclass
class Needs:
    """One handler's needs, or those of all handlers together."""

    claims: list[str] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    layout: dict[str, Any] = field(default_factory=dict)
    wrappers: list[tuple[Phase, PassWrapper]] = field(default_factory=list)
    #: Further objects with a state_dict that belong to the run, by name.
    extra: dict[str, Any] = field(default_factory=dict)


def combined(each: Sequence[Needs]) -> Needs:
    """The wrapper of the earliest phase comes first, and is the outermost."""
    wrappers = [wrapper for needs in each for wrapper in needs.wrappers]
    return Needs(
        [claim for needs in each for claim in needs.claims],
        {key: value for needs in each for key, value in needs.data.items()},
        {key: value for needs in each for key, value in needs.layout.items()},
        sorted(wrappers, key=lambda wrapper: wrapper[0].position),
        {name: holder for needs in each for name, holder in needs.extra.items()},
    )
