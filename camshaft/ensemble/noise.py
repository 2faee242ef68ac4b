"""Noise that belongs to a step, a sample and a member, whichever rank makes that member."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from camshaft.kit import derive_seed


@dataclass
class NoiseKeys:
    """What `EnsembleGather` knows of one batch."""

    #: The run's seed and the step.
    step: tuple[Any, ...]
    #: Where the batch stands among those of the step. It tells samples apart that have no ids.
    place: tuple[int, int]
    repeat: int | None
    #: Given this rank's number of members, returns the number of the first in the whole ensemble.
    first_member: Callable[[int], int]
    training: bool
    calls: int = 0

    def seeds(self, shape: Sequence[int], samples: Any) -> list[int]:
        """One for each member of each sample, in the order in which they lie in memory."""
        if self.repeat is None and len(shape) < 2:
            raise ValueError(f"member_noise needs a shape of [batch, members, ...], not {tuple(shape)}.")
        if self.repeat is not None and (not shape or shape[0] % self.repeat):
            raise ValueError(f"member_noise needs a shape of [batch * {self.repeat}, ...], not {tuple(shape)}.")
        size, members = shape[:2] if self.repeat is None else (shape[0] // self.repeat, self.repeat)
        if samples is None:
            ids: list[Any] = [(*self.place, row) for row in range(size)]
        else:
            ids = samples.reshape(-1).tolist() if hasattr(samples, "reshape") else list(samples)
            ids = ids[:: self.repeat] if len(ids) == shape[0] else ids  # a tensor was repeated with the batch
            if len(ids) != size:
                raise ValueError(f"samples must have one id for each of the {size} samples, but has {len(ids)}.")
        first, self.calls = self.first_member(members), self.calls + 1
        return [derive_seed(*self.step, self.calls, id_, first + member) for id_ in ids for member in range(members)]


# Not context variables, since a backward pass on a GPU runs in another thread.
_in_force: list[NoiseKeys | None] = []
_remembered: dict[int, list[int]] = {}


@contextmanager
def keyed_by(keys: NoiseKeys | None) -> Iterator[None]:
    """With None, the keys of a pass that is under way are set aside."""
    _in_force.append(keys)
    try:
        yield
    finally:
        _in_force.pop()


def forget_draws() -> None:
    """After a backward pass, nothing will be recomputed."""
    _remembered.clear()


def member_noise(
    shape: Sequence[int],
    *,
    samples: Tensor | Sequence[Any] | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """Return standard normal noise that is the same however an ensemble's members are spread over ranks.

    Call it in the model's forward pass, in place of `torch.randn`. One rank with four members then equals two ranks
    with two members each, in training, validation and forecasts. It needs `EnsembleGather`, even in one process.
    Without that handler it is `torch.randn`.

    A member's noise follows from the run's `Seed`, the step, the sample and the member. Each further call for the
    same batch gives other noise, so every lead of a rollout has its own. A pass that activation checkpointing
    recomputes gets the same noise again. So does a window that a step repeats, as LBFGS and SAM do. In an adopted
    step function each call gives new noise, also within a closure.

    Every validation has the same noise, so its scores differ only through the weights. For a forecast with other
    members, give `predict` another `Seed`.

    Args:
        shape: `[batch, members, ...]`, or `[batch * k, ...]` with `EnsembleGather(repeat=k)`.
        samples: An id for each sample, such as its index or its start time. With ids, the noise is also the same
            for any batch size, accumulation and number of data-parallel groups. Ids on a GPU are read back at each
            call. By default a sample is known by its place among the step's batches.
        dtype: As for `torch.randn`.
        device: As for `torch.randn`. Each kind of device has its own random numbers.

    Returns:
        The noise, of the given shape.

    Raises:
        ValueError: Under `EnsembleGather`, the shape is not as above, or `samples` has the wrong length.

    Examples:
        >>> import torch
        >>> from camshaft import predict
        >>> from camshaft.ensemble import member_noise
        >>> from camshaft.handlers import EnsembleGather
        >>> class Noisy(torch.nn.Module):
        ...     def forward(self, x):
        ...         return x + member_noise(x.shape)
        >>> two, four = (predict(Noisy(), [torch.zeros(3, 5)], handlers=[EnsembleGather(repeat=k)]) for k in (2, 4))
        >>> torch.equal(two, four[:, :2])
        True
    """
    draw = torch.compiler.disable(_draw) if torch.compiler.is_compiling() else _draw
    noise: Tensor = draw(shape, samples, dtype, device)
    return noise


def _draw(shape: Sequence[int], samples: Any, dtype: Any, device: Any) -> Tensor:
    keys = _in_force[-1] if _in_force else None
    if keys is not None and not keys.training:
        seeds: list[int] | None = keys.seeds(shape, samples)
    elif keys is not None or (_remembered and not _in_force):
        # Activation checkpointing puts the global generator back, so a recomputed call finds its own seeds again.
        ticket = int(torch.randint(2**62, (), device="cpu"))
        if keys is not None and ticket not in _remembered:
            _remembered[ticket] = keys.seeds(shape, samples)
        seeds = _remembered.get(ticket)
    else:
        seeds = None
    if not seeds:
        return torch.randn(tuple(shape), dtype=dtype, device=device)
    noise = torch.empty(tuple(shape), dtype=dtype, device=device)
    generator = torch.Generator(noise.device)
    for seed, member in zip(seeds, noise.view(len(seeds), math.prod(shape) // len(seeds)), strict=True):
        member.normal_(generator=generator.manual_seed(seed))
    return noise
