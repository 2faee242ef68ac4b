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
    """The host's generators, and the device's if one is given."""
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
    """Put the generators back afterwards, so that the block's random draws change no later ones."""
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
    """Seed torch on every device, `random` and numpy."""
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
    """Hashed, since with `seed + rank` two runs of neighbouring seeds would share streams."""
    digest = hashlib.blake2b(",".join(map(str, numbers)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1
