"""What a handler can ask for as it is attached."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch

from camshaft.common.options import check_choice, check_integer
from camshaft.core.events import Phase
from camshaft.core.needs import Needs, PassWrapper
from camshaft.core.step import Step
from camshaft.kit.run import Run


class Attachment:
    """The argument of `Handler.on_attach`. What is asked for here holds for every run of the engine."""

    def __init__(self, run: Run, name: str, needs: Needs) -> None:
        #: The engine's `Run`, which the handler may keep.
        self.run = run
        self._name, self._needs = name, needs

    def claim(self, *claims: str) -> None:
        """Add to the handler's `claims`. It raises if another handler has made the same claim."""
        for claim in claims:
            if (other := self.run.claimant(claim)) is not None:
                raise ValueError(f"{self._name} and {other.name} conflict: both would {claim}. Attach only one.")
        self._needs.claims += claims

    def aim(self, step: str | None, *claims: str) -> dict[str, Step]:
        """For a handler's `step=` option: return that one of `Run.steps`, or all for None, and make claims on each."""
        steps = self.run.steps
        if step is not None:
            if "" in steps:
                raise ValueError(
                    f"{self._name} is aimed at one of an Alternate's steps, but there is none. Omit step=."
                )
            check_choice("step", step, steps)
            steps = {step: steps[step]}
        self.claim(*(f"{claim} of {name!r}" if name else claim for name in steps for claim in claims))
        return steps

    def need_data(
        self,
        *,
        position: bool = False,
        read_ahead: bool = False,
        samples: bool = False,
        uneven: str | None = None,
        window_samples: int | Callable[[int], int] | None = None,
    ) -> None:
        """Say how the data must be read.

        Args:
            position: keep the place in the data, for `Run.progress`.
            read_ahead: read one batch early, for `Run.upcoming_batch`.
            samples: count `window.samples` in every window, and not only in the first.
            uneven: what a rank does once it has run out of batches: "fill" or "stop".
            window_samples: have a `Loader` cut its batches so that each window has this many samples, over
                all ranks. A function is given the number of earlier windows. The place in the data is kept too.
        """
        if uneven is not None:
            check_choice("uneven", uneven, ("fill", "stop"))
        if window_samples is not None:
            if not callable(window_samples):
                check_integer("window_samples", window_samples)
            self._needs.data |= {"window_samples": window_samples, "position": True}
        wanted = {"position": position, "read_ahead": read_ahead, "samples": samples, "uneven": uneven}
        self._needs.data |= {option: value for option, value in wanted.items() if value}

    def need_layout(
        self,
        *,
        device: torch.device | None = None,
        ensemble_size: int | Literal["all"] | None = None,
        tensor_size: int | None = None,
        shard_size: int | Literal["node"] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Say where the run takes place. The result is `state.device` and `state.layout`, from Phase.PARTITION on.

        Args:
            device: this rank's device. By default it is the model's.
            ensemble_size: how many replicas get the same batch.
            tensor_size: how many ranks make up one replica.
            shard_size: how many replicas share one set of sharded weights.
            timeout: the seconds for which a collective waits for a silent rank.
        """
        sizes = {"ensemble_size": ensemble_size, "tensor_size": tensor_size, "shard_size": shard_size}
        wanted = {**sizes, "device": device, "timeout": timeout}
        self._needs.layout |= {option: value for option, value in wanted.items() if value is not None}

    def wrap_passes(self, wrapper: PassWrapper, phase: Phase = Phase.DEFAULT) -> None:
        """Have each training pass made as `wrapper(forward, last)`, which must return `forward()`, the objective.

        `last` says that this is the window's last pass. To cover the backward pass as well, enter a
        context on `state.batch_contexts`. Wrappers stack, and that of the earliest phase is outermost.
        """
        self._needs.wrappers.append((phase, wrapper))

    def add_state(self, name: str, holder: Any) -> None:
        """Make an object with `state_dict` and `load_state_dict` a part of the run's saved state."""
        self._needs.extra[name] = holder


def rate_claims(optimizers: Iterable[int], occasions: Iterable[str] = ("step", "epoch", "validation")) -> list[str]:
    """Return the claims of a handler that sets the learning rates of these optimizers, given by their indices."""
    indices = list(optimizers)
    return [f"set the rate of optimizer {index} after each {when}" for when in occasions for index in indices]
