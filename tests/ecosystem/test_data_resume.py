"""torchdata's loaders and Hugging Face's streams resume to the batches and bits of an uninterrupted run."""

import random
import shutil

import datasets
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from camshaft import Loader
from tests.data.resumed import assert_resumes, train
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning:camshaft", "ignore:.*set_vital")

NUMBERS = [float(number) for number in range(12)]
TABLE = datasets.Dataset.from_dict({"x": NUMBERS})


class Noisy:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + torch.rand(())


class SizedStream(IterableDataset):
    def __len__(self):
        return 12

    def __iter__(self):
        yield from torch.randperm(12)


def shuffled():
    return TABLE.to_iterable_dataset(2).shuffle(seed=0, buffer_size=6)


def looked_at():
    stream = shuffled().batch(4)
    next(iter(stream))
    return stream


DATA = {
    "torch's sampler": lambda: StatefulDataLoader(Noisy(), 4, sampler=WeightedRandomSampler([1.0] * 12, 12)),
    "ranks' sampler": lambda: StatefulDataLoader(NUMBERS, 4, sampler=StatefulDistributedSampler(NUMBERS, 1, 0)),
    "stream that was looked at": looked_at,
    "shuffle": lambda: StatefulDataLoader(Noisy(), 4, shuffle=True),
    "generator": lambda: StatefulDataLoader(Noisy(), 4, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "stream with a length": lambda: StatefulDataLoader(SizedStream(), 4),
    "stream": lambda: TABLE.to_iterable_dataset(2).batch(4),
    "shuffle buffer": lambda: shuffled().batch(4),
    "shuffle buffer in a loader": lambda: StatefulDataLoader(shuffled(), 4),
}


@pytest.mark.parametrize("kind", DATA)
def test_within_an_epoch_and_at_its_end(kind):
    assert_resumes(DATA[kind], (2, 3) if "looked" in kind else (3, 4), epochs=2)


@pytest.mark.parametrize(("dataset", "steps"), [(Noisy, (3, 4)), (shuffled, (1,))])
def test_workers(dataset, steps):
    assert_resumes(lambda: StatefulDataLoader(dataset(), 4, num_workers=1), steps, epochs=2)


def test_workers_and_a_sampler_for_ranks():
    def data():
        return StatefulDataLoader(Noisy(), 4, sampler=StatefulDistributedSampler(NUMBERS, 1, 0), num_workers=1)

    assert_resumes(data, (4,), epochs=2)


@pytest.mark.parametrize("kind", ["generator", "ranks' sampler", "shuffle buffer in a loader"])
def test_after_an_epoch_that_was_cut_short(kind):
    assert_resumes(DATA[kind], (2,), cut_at=2, epochs=2)


def test_a_mixed_stream_whose_next_batch_comes_from_its_unshuffled_part():
    def mixed():
        parts = [TABLE.take(6).to_iterable_dataset().map(dict) for _ in range(2)]
        return datasets.interleave_datasets([parts[0], parts[1].shuffle(seed=0, buffer_size=4)]).batch(1)

    assert_resumes(mixed, (6,), epochs=1)


class Pool(SizedStream):
    def __init__(self, generator=None):
        self.generator = generator

    def __iter__(self):
        pool = list(NUMBERS)
        while pool:
            yield pool.pop((self.generator or random).randrange(len(pool))) + torch.rand(())


def test_a_stream_with_a_length_that_shuffles_with_the_global_generators():
    for folder in ("run", "again"):
        train(lambda: StatefulDataLoader(Pool(), 2), folder, stop=3)
    batches = train(lambda: StatefulDataLoader(Pool(), 2), "again", epochs=1, leave_out=["data"])[1]
    assert sorted(int(x) for batch in batches for x in batch) == NUMBERS
    with pytest.warns(UserWarning, match="will not equal.*a generator of its own"):
        train(lambda: StatefulDataLoader(Pool(), 2), "run")
    assert_resumes(lambda: StatefulDataLoader(Pool(random.Random(0)), 2), (3, 9), epochs=2)


def test_a_buffer_that_is_too_long_ago_to_replay_is_warned_of(monkeypatch):
    monkeypatch.setattr("camshaft.data.stateful._MOST_BATCHES_REPLAYED", 0)

    def make(kind=StatefulDataLoader):
        return kind(TABLE.to_iterable_dataset(2).map(dict).shuffle(seed=0, buffer_size=6), 2)

    whole, batches = train(make, "whole", epochs=1)
    first = train(make, "run", stop=2, epochs=1)[1]
    for copy in ("replayed", "again"):
        shutil.copytree("run", copy)
    with pytest.warns(UserWarning, match=r"will not equal.*shuffle buffer.*torch's DataLoader.*leave_out=\['data'\]"):
        assert first + train(make, "run", epochs=1)[1] != batches
    state, rest = train(lambda: make(DataLoader), "replayed", epochs=1)
    assert first + rest == batches
    assert_same(state.model, whole.model)
    assert train(make, "again", epochs=1, leave_out=["data"])[1] == batches


def test_a_sampler_that_is_too_far_on_to_replay_is_warned_of(monkeypatch):
    monkeypatch.setattr("camshaft.data.stateful._MOST_BATCHES_REPLAYED", 0)
    for kind in ("torch's sampler", "shuffle"):
        train(DATA[kind], kind, stop=1)
    with pytest.warns(UserWarning, match="if the sampler draws random numbers.*may be skipped"):
        train(DATA["torch's sampler"], "torch's sampler", epochs=1)
    train(DATA["shuffle"], "shuffle", epochs=1)
    train(DATA["torch's sampler"], "again", stop=1)
    assert sum(map(len, train(DATA["torch's sampler"], "again", epochs=1, leave_out=["data"])[1])) == len(NUMBERS)


def test_workers_that_are_too_far_on_to_replay_are_warned_of(monkeypatch):
    monkeypatch.setattr("camshaft.data.stateful._MOST_BATCHES_REPLAYED", 0)
    train(lambda: StatefulDataLoader(Noisy(), 4, num_workers=1), "run", stop=1)
    with pytest.warns(UserWarning, match="if the dataset draws random numbers.*camshaft.Loader"):
        train(lambda: StatefulDataLoader(Noisy(), 4, num_workers=1), "run", epochs=1)
    assert_resumes(lambda: Loader(Noisy(), 4, num_workers=1), (1,), epochs=1)
