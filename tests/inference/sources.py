"""The same samples, as each kind of data that a user may bring."""

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from camshaft import Loader
from camshaft.kit import launch
from tests.support import Stream, batched


class Flow(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def distributed(samples, size, **options):
    return DataLoader(samples, size, sampler=DistributedSampler(samples, launch().world_size, launch().rank, **options))


def backwards(samples, size):
    order = list(range(len(samples)))[::-1]
    return DataLoader(samples, batch_sampler=[order[first : first + size] for first in range(0, len(order), size)])


SOURCES = {
    "loader": Loader,
    "shuffled loader": lambda samples, size: Loader(samples, size, shuffle=True),
    "dataloader": DataLoader,
    "shuffled dataloader": lambda samples, size: DataLoader(
        samples, size, shuffle=True, generator=torch.Generator().manual_seed(launch().rank)
    ),
    "batch sampler": backwards,
    "distributed sampler": lambda samples, size: distributed(samples, size, shuffle=False),
    "shuffled distributed sampler": lambda samples, size: distributed(samples, size, drop_last=True),
    "list": batched,
    "stream": lambda samples, size: Stream(batched(samples, size)),
    "iterable dataset": lambda samples, size: DataLoader(Flow(samples), size),
    "generator": lambda samples, size: iter(batched(samples, size)),
    "batched dataset": lambda samples, size: DataLoader(batched(samples, size), batch_size=None),
}
