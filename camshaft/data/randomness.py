"""The global random generators of torch, `random` and numpy, as one thing."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]


def random_state(device: torch.device | None = None) -> RandomState:
    """Return the states of the global random generators.

    Args:
        device: A device whose generator is included too. By default only the host's generators are.

    Returns:
        The states under "torch", "python" and "numpy", and a device's under its type, such as "cuda".

    Examples:
        >>> from camshaft.kit import random_state
        >>> list(random_state())
        ['torch', 'python', 'numpy']
    """
    state: RandomState = {
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
    }
    if device is not None and device.type not in ("cpu", "meta"):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def restore(state: RandomState, device: torch.device | None = None) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if device is not None and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def preserved_randomness(device: torch.device | None = None) -> Iterator[None]:
    """Restore the global random generators after a block, so that the block's draws change no later ones.

    It covers the generators of torch, `random` and numpy.

    Args:
        device: A device whose generator is restored too. By default only the host's generators are.

    Yields:
        Nothing. Use it in a `with` statement.

    Examples:
        >>> import torch
        >>> from camshaft.kit import preserved_randomness
        >>> with preserved_randomness():
        ...     inside = torch.rand(3)
        >>> torch.equal(inside, torch.rand(3))
        True
    """
    state = random_state(device)
    try:
        yield
    finally:
        restore(state, device)


def seed_host(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def seed_all(seed: int) -> None:
    """Seed the global generators of torch on every device, of `random` and of numpy.

    Args:
        seed: The seed. Numpy gets its lowest 32 bits.

    Examples:
        >>> import random
        >>> from camshaft.kit import seed_all
        >>> seed_all(0)
        >>> round(random.random(), 3)
        0.844
    """
    seed_host(seed)
    torch.manual_seed(seed)  # the devices' generators too


#: A generator that some object keeps for itself.
Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random


def state_of(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def derive_seed(*numbers: object) -> int:
    """Make a new seed from several values, such as a run's seed, a rank and a step.

    The values are hashed. With a sum such as `seed + rank`, rank 1 of the run with seed 0 would draw the same
    numbers as rank 0 of the run with seed 1.

    Args:
        *numbers: Numbers, or other values whose `str` is the same in every process.

    Returns:
        A seed from 0 to 2**63 - 1, which is the same in every process.

    Examples:
        >>> from camshaft.kit import derive_seed
        >>> derive_seed(0, 1) == derive_seed(0, 1) != derive_seed(1, 0)
        True
    """
    digest = hashlib.blake2b(",".join(map(str, numbers)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
