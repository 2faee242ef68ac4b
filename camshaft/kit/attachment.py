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
    """The object through which a handler tells the engine what it needs.

    The engine passes one to `Handler.on_attach`, so you do not make one yourself. What the handler asks for holds
    for every run of the engine, until the handler is detached. A handler is refused if it asks for another value
    of an option than an attached handler has, or adds another object under the same name.

    Args:
        run: The engine's `Run`.
        name: The handler's name, for messages.
        needs: The engine's own record, in which the requests are collected.

    Attributes:
        run: The engine's `Run`. The handler may keep it.

    Examples:
        >>> from camshaft import Engine, Handler
        >>> from camshaft.kit import Attachment, run_of
        >>> class Gallery(Handler):
        ...     def on_attach(self, attachment: Attachment):
        ...         attachment.claim("write the gallery")
        >>> engine = Engine(lambda engine, batch: None).attach(Gallery())
        >>> run_of(engine).claimant("write the gallery").name
        'Gallery'
    """

    def __init__(self, run: Run, name: str, needs: Needs) -> None:
        self.run = run
        self._name, self._needs = name, needs

    def claim(self, *claims: str) -> None:
        """Reserve jobs that no other handler of the engine may do as well.

        Use this for claims that depend on the handler's options. Fixed ones go in `Handler.claims`.

        Args:
            *claims: Members of `Claim`, or words of your own that end the sentence "both would ...".

        Raises:
            ValueError: Another handler has made one of these claims.
        """
        for claim in claims:
            if (other := self.run.claimant(claim)) is not None:
                raise ValueError(f"{self._name} and {other.name} conflict: both would {claim}. Attach only one.")
        self._needs.claims += claims

    def aim(self, step: str | None, *claims: str) -> dict[str, Step]:
        """Look up the steps that a handler's `step=` option selects, and make claims on each of them.

        Under `Alternate`, several named steps take turns. Two handlers may then make the same claim, as long as
        they are aimed at different steps.

        Args:
            step: The name of one of `Run.steps`, or None for all of them.
            *claims: The claims to make on each selected step, such as "clip the gradients".

        Returns:
            The selected steps by name. An engine's only step has the name "".

        Raises:
            ValueError: No step has this name, or another handler has made one of the claims on the same step.
        """
        steps = self.run.steps
        if step is not None:
            if "" in steps:
                raise ValueError(
                    f"{self._name} was given step={step!r}, which selects a step of an Alternate, but there is none "
                    "on this engine. Leave step= out."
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
        """Say how the engine must read the training data.

        Args:
            position: Keep track of the place in the data, which `Run.progress` needs.
            read_ahead: Read one batch early, and offer it as `Run.upcoming_batch`.
            samples: Count `window.samples` in every window. By default only the first window's are counted.
            uneven: What happens when a rank runs out of batches before the others. With "fill", the rank repeats a
                batch at zero weight. With "stop", the epoch ends on all ranks.
            window_samples: Have a `Loader` cut its batches so that each window has this many samples over all
                ranks. It may be a function of the number of earlier windows. It implies `position`.

        Raises:
            ValueError: `uneven` is unknown, or `window_samples` is neither a function nor a whole number above 0.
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
        """Choose the device, and how the ranks are grouped.

        The results are `state.device` and `state.layout`. They are set from `Phase.PARTITION` of `STARTED` on.
        A replica is one whole copy of the model, which may span several ranks.

        Args:
            device: This rank's device. By default it is the model's.
            ensemble_size: How many replicas get the same batch, or "all".
            tensor_size: How many ranks make up one replica.
            shard_size: How many replicas share one set of sharded weights, or "node" for those of one machine.
            timeout: How many seconds a collective waits for a rank that does not answer.
        """
        sizes = {"ensemble_size": ensemble_size, "tensor_size": tensor_size, "shard_size": shard_size}
        wanted = {**sizes, "device": device, "timeout": timeout}
        self._needs.layout |= {option: value for option, value in wanted.items() if value is not None}

    def wrap_passes(self, wrapper: PassWrapper, phase: Phase = Phase.DEFAULT) -> None:
        """Have each forward pass of the training made through a function of yours.

        To cover the backward pass as well, let the wrapper enter a context on `state.batch_contexts`.

        Args:
            wrapper: Called as `wrapper(forward, last)`. It must call `forward()` and return the result, which is
                the objective. `last` is true for the window's last pass.
            phase: The order among the wrappers of several handlers. The earliest phase's is outermost.
        """
        self._needs.wrappers.append((phase, wrapper))

    def add_state(self, name: str, holder: Any) -> None:
        """Have one more object saved and restored with the run.

        Args:
            name: The name under which a checkpoint holds the object's state.
            holder: An object with `state_dict` and `load_state_dict`.
        """
        self._needs.extra[name] = holder


def rate_claims(optimizers: Iterable[int], occasions: Iterable[str] = ("step", "epoch", "validation")) -> list[str]:
    """Return the claims of a handler that sets learning rates.

    Pass them to `Attachment.claim`. The handler is then refused together with a `Schedule` or `WarmupCosine` that
    would set the same rates on the same occasions.

    Args:
        optimizers: The indices of the optimizers in `state.optimizers`.
        occasions: After which of "step", "epoch" and "validation" the handler sets the rates.

    Returns:
        One claim for each optimizer and occasion.

    Examples:
        >>> from camshaft.kit import rate_claims
        >>> rate_claims([0], ["epoch"])
        ['set the rate of optimizer 0 after each epoch']
    """
    indices = list(optimizers)
    return [f"set the rate of optimizer {index} after each {when}" for when in occasions for index in indices]
